/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The events of ib_core's MAD layer. They have the names of Linux's, and so do
 * the fields that both have. Values are in host order, and no key is recorded.
 */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM ib_mad

#if !defined(_TRACE_IB_MAD_CORE_H) || defined(TRACE_HEADER_MULTI_READ)
#define _TRACE_IB_MAD_CORE_H

#include <linux/tracepoint.h>
#include <trace/ib_mad_fields.h>

/* An event that turns on the hooks of observe.rs while it is enabled. */
#define IB_MAD_EVENT(class, name, proto, args) \
	DEFINE_EVENT_FN(class, name, PARAMS(proto), PARAMS(args), ib_mad_observe, ib_mad_unobserve)

#define IB_MAD_PLACE_FIELDS	\
	__field(u32, dev_index)	\
	__field(u32, port_num)	\
	__field(u32, qp_num)	\
	__field(u32, hi_tid)

#define IB_MAD_PLACE_ASSIGN(place, agent)	\
	__entry->dev_index = (place)->device;	\
	__entry->port_num = (place)->port;	\
	__entry->qp_num = (place)->qp;		\
	__entry->hi_tid = (agent)

#define IB_MAD_PLACE_FORMAT "%u:%u QP%u agent %u"
#define IB_MAD_PLACE_VALUES __entry->dev_index, __entry->port_num, __entry->qp_num, __entry->hi_tid

#define IB_MAD_PACKET_PROTO const struct ib_mad_ctl_packet *packet, const struct ib_mad_hdr *hdr

DECLARE_EVENT_CLASS(ib_mad_packet,
	TP_PROTO(IB_MAD_PACKET_PROTO),
	TP_ARGS(packet, hdr),
	TP_STRUCT__entry(
		IB_MAD_PLACE_FIELDS
		IB_MAD_HEADER_FIELDS
		__field(u32, length)
		__field(u32, lid)
		__field(u32, rqpn)
		__field(u8, sl)
	),
	TP_fast_assign(
		IB_MAD_PLACE_ASSIGN(&packet->place, packet->agent);
		IB_MAD_HEADER_ASSIGN(hdr);
		__entry->length = packet->length;
		__entry->lid = packet->peer.lid;
		__entry->rqpn = packet->peer_qp;
		__entry->sl = packet->sl;
	),
	TP_printk(IB_MAD_PLACE_FORMAT " lid %u rqpn %u sl %u length %u " IB_MAD_HEADER_FORMAT,
		  IB_MAD_PLACE_VALUES, __entry->lid, __entry->rqpn, __entry->sl, __entry->length,
		  IB_MAD_HEADER_VALUES)
);

IB_MAD_EVENT(ib_mad_packet, ib_mad_ib_send_mad, TP_PROTO(IB_MAD_PACKET_PROTO), TP_ARGS(packet, hdr));
IB_MAD_EVENT(ib_mad_packet, ib_mad_recv_done_handler, TP_PROTO(IB_MAD_PACKET_PROTO), TP_ARGS(packet, hdr));

#define IB_MAD_ROUTE_PROTO const struct ib_mad_hdr *hdr, const u8 *paths

DECLARE_EVENT_CLASS(ib_mad_route,
	TP_PROTO(IB_MAD_ROUTE_PROTO),
	TP_ARGS(hdr, paths),
	TP_STRUCT__entry(
		__field(u64, tid)
		__field(u8, hop_ptr)
		__field(u8, hop_cnt)
		__array(u8, initial_path, 64)
		__array(u8, return_path, 64)
	),
	TP_fast_assign(
		__entry->tid = be64_to_cpu(hdr->tid);
		__entry->hop_ptr = be16_to_cpu(hdr->class_specific) >> 8;
		__entry->hop_cnt = be16_to_cpu(hdr->class_specific);
		memcpy(__entry->initial_path, paths, 64);
		memcpy(__entry->return_path, paths + 64, 64);
	),
	TP_printk("tid 0x%016llx hop_ptr %u hop_cnt %u initial_path %s return_path %s",
		  __entry->tid, __entry->hop_ptr, __entry->hop_cnt,
		  __print_hex(__entry->initial_path, (__entry->hop_cnt & 63) + 1),
		  __print_hex(__entry->return_path, (__entry->hop_cnt & 63) + 1))
);

IB_MAD_EVENT(ib_mad_route, ib_mad_handle_ib_smi, TP_PROTO(IB_MAD_ROUTE_PROTO), TP_ARGS(hdr, paths));
IB_MAD_EVENT(ib_mad_route, ib_mad_handle_out_ib_smi, TP_PROTO(IB_MAD_ROUTE_PROTO), TP_ARGS(hdr, paths));
IB_MAD_EVENT(ib_mad_route, ib_mad_handle_opa_smi, TP_PROTO(IB_MAD_ROUTE_PROTO), TP_ARGS(hdr, paths));
IB_MAD_EVENT(ib_mad_route, ib_mad_handle_out_opa_smi, TP_PROTO(IB_MAD_ROUTE_PROTO), TP_ARGS(hdr, paths));

#define IB_MAD_DONE_PROTO \
	const struct ib_mad_ctl_place *place, u32 agent, const struct ib_mad_hdr *hdr, u32 wc_status, u32 retry
#define IB_MAD_DONE_ARGS place, agent, hdr, wc_status, retry

DECLARE_EVENT_CLASS(ib_mad_done,
	TP_PROTO(IB_MAD_DONE_PROTO),
	TP_ARGS(IB_MAD_DONE_ARGS),
	TP_STRUCT__entry(
		IB_MAD_PLACE_FIELDS
		IB_MAD_HEADER_FIELDS
		__field(u32, wc_status)
		__field(u32, retry)
	),
	TP_fast_assign(
		IB_MAD_PLACE_ASSIGN(place, agent);
		IB_MAD_HEADER_ASSIGN(hdr);
		__entry->wc_status = wc_status;
		__entry->retry = retry;
	),
	TP_printk(IB_MAD_PLACE_FORMAT " wc_status %u retry %u " IB_MAD_HEADER_FORMAT,
		  IB_MAD_PLACE_VALUES, __entry->wc_status, __entry->retry, IB_MAD_HEADER_VALUES)
);

IB_MAD_EVENT(ib_mad_done, ib_mad_send_done_handler, TP_PROTO(IB_MAD_DONE_PROTO), TP_ARGS(IB_MAD_DONE_ARGS));
IB_MAD_EVENT(ib_mad_done, ib_mad_send_done_agent, TP_PROTO(IB_MAD_DONE_PROTO), TP_ARGS(IB_MAD_DONE_ARGS));
IB_MAD_EVENT(ib_mad_done, ib_mad_error_handler, TP_PROTO(IB_MAD_DONE_PROTO), TP_ARGS(IB_MAD_DONE_ARGS));
IB_MAD_EVENT(ib_mad_done, ib_mad_timeout, TP_PROTO(IB_MAD_DONE_PROTO), TP_ARGS(IB_MAD_DONE_ARGS));

#define IB_MAD_AGENT_PROTO const struct ib_mad_ctl_place *place, u32 agent, u8 mgmt_class, u8 version
#define IB_MAD_AGENT_ARGS place, agent, mgmt_class, version

DECLARE_EVENT_CLASS(ib_mad_agent,
	TP_PROTO(IB_MAD_AGENT_PROTO),
	TP_ARGS(IB_MAD_AGENT_ARGS),
	TP_STRUCT__entry(
		IB_MAD_PLACE_FIELDS
		__field(u8, mgmt_class)
		__field(u8, mgmt_class_version)
	),
	TP_fast_assign(
		IB_MAD_PLACE_ASSIGN(place, agent);
		__entry->mgmt_class = mgmt_class;
		__entry->mgmt_class_version = version;
	),
	TP_printk(IB_MAD_PLACE_FORMAT " class 0x%02x class_ver 0x%02x",
		  IB_MAD_PLACE_VALUES, __entry->mgmt_class, __entry->mgmt_class_version)
);

IB_MAD_EVENT(ib_mad_agent, ib_mad_create_agent, TP_PROTO(IB_MAD_AGENT_PROTO), TP_ARGS(IB_MAD_AGENT_ARGS));
IB_MAD_EVENT(ib_mad_agent, ib_mad_unregister_agent, TP_PROTO(IB_MAD_AGENT_PROTO), TP_ARGS(IB_MAD_AGENT_ARGS));
IB_MAD_EVENT(ib_mad_agent, ib_mad_recv_done_agent, TP_PROTO(IB_MAD_AGENT_PROTO), TP_ARGS(IB_MAD_AGENT_ARGS));

TRACE_EVENT_FN(ib_mad_drop,
	TP_PROTO(const struct ib_mad_ctl_place *place, u32 agent, const char *reason, size_t len),
	TP_ARGS(place, agent, reason, len),
	TP_STRUCT__entry(
		IB_MAD_PLACE_FIELDS
		__string_len(reason, reason, len)
	),
	TP_fast_assign(
		IB_MAD_PLACE_ASSIGN(place, agent);
		__assign_str(reason);
	),
	TP_printk(IB_MAD_PLACE_FORMAT " reason %s", IB_MAD_PLACE_VALUES, __get_str(reason)),
	ib_mad_observe, ib_mad_unobserve
);

#endif /* _TRACE_IB_MAD_CORE_H */

#define TRACE_INCLUDE_FILE ib_mad_core
#include <trace/define_trace.h>
