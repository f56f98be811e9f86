/* SPDX-License-Identifier: GPL-2.0 */
/* The events of ib_umad, under Linux's names. Values are in host order. */
#undef TRACE_SYSTEM
#define TRACE_SYSTEM ib_umad

#if !defined(_TRACE_IB_UMAD_FILE_H) || defined(TRACE_HEADER_MULTI_READ)
#define _TRACE_IB_UMAD_FILE_H

#include <linux/tracepoint.h>
#include <trace/ib_mad_fields.h>

#define IB_UMAD_PROTO u32 device, u32 port, const struct ib_user_mad_hdr *record, const struct ib_mad_hdr *hdr
#define IB_UMAD_ARGS device, port, record, hdr

/* An event that turns on the hooks of observe.rs while it is enabled. */
#define IB_UMAD_EVENT(name)								\
	DEFINE_EVENT_FN(ib_umad_record, name, TP_PROTO(IB_UMAD_PROTO), TP_ARGS(IB_UMAD_ARGS),	\
			ib_umad_observe, ib_umad_unobserve)

DECLARE_EVENT_CLASS(ib_umad_record,
	TP_PROTO(IB_UMAD_PROTO),
	TP_ARGS(IB_UMAD_ARGS),
	TP_STRUCT__entry(
		IB_MAD_HEADER_FIELDS
		__field(u32, dev_index)
		__field(u32, port_num)
		__field(u32, id)
		__field(u32, status)
		__field(u32, timeout_ms)
		__field(u32, retries)
		__field(u32, qpn)
		__field(u16, lid)
		__field(u16, pkey_index)
		__field(u8, sl)
	),
	TP_fast_assign(
		IB_MAD_HEADER_ASSIGN(hdr);
		__entry->dev_index = device;
		__entry->port_num = port;
		__entry->id = record->id;
		__entry->status = record->status;
		__entry->timeout_ms = record->timeout_ms;
		__entry->retries = record->retries;
		__entry->qpn = be32_to_cpu(record->qpn);
		__entry->lid = be16_to_cpu(record->lid);
		__entry->pkey_index = record->pkey_index;
		__entry->sl = record->sl;
	),
	TP_printk("%u:%u id %u status %u timeout_ms %u retries %u qpn %u lid %u sl %u pkey_index %u "
		  IB_MAD_HEADER_FORMAT,
		  __entry->dev_index, __entry->port_num, __entry->id, __entry->status, __entry->timeout_ms,
		  __entry->retries, __entry->qpn, __entry->lid, __entry->sl, __entry->pkey_index,
		  IB_MAD_HEADER_VALUES)
);

IB_UMAD_EVENT(ib_umad_write);
IB_UMAD_EVENT(ib_umad_read_recv);
IB_UMAD_EVENT(ib_umad_read_send);

#endif /* _TRACE_IB_UMAD_FILE_H */

#define TRACE_INCLUDE_FILE ib_umad_file
#include <trace/define_trace.h>
