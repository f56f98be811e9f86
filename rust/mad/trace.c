// SPDX-License-Identifier: GPL-2.0

/* The tracepoints, which Rust cannot yet declare. abi/observe.rs calls these functions. */

#include <rdma/ib_mad.h>
#include <rdma/ib_mad_ctl.h>
#include <rdma/ib_smi.h>
#include <rdma/opa_smi.h>

enum ib_mad_agent_event { IB_MAD_AGENT_CREATED, IB_MAD_AGENT_UNREGISTERED, IB_MAD_AGENT_RECEIVED };

int ib_mad_observe(void);
void ib_mad_unobserve(void);
void ib_mad_trace_packet(const struct ib_mad_ctl_packet *packet, const u8 *mad);
void ib_mad_trace_agent(enum ib_mad_agent_event event, const struct ib_mad_ctl_place *place, u32 agent,
			u8 mgmt_class, u8 version);
void ib_mad_trace_done(const struct ib_mad_ctl_place *place, u32 agent, const struct ib_mad_hdr *hdr,
		       u32 status, u32 retries);
void ib_mad_trace_drop(const struct ib_mad_ctl_place *place, u32 agent, const char *reason, size_t len);

#define CREATE_TRACE_POINTS
#include <trace/events/ib_mad_core.h>

atomic_t ib_mad_observers __read_mostly;

int ib_mad_observe(void)
{
	atomic_inc(&ib_mad_observers);
	return 0;
}

void ib_mad_unobserve(void)
{
	atomic_dec(&ib_mad_observers);
}

static void trace_route(const struct ib_mad_hdr *hdr, const u8 *mad, size_t length, bool sent)
{
	bool opa = hdr->class_version == OPA_SM_CLASS_VERSION;
	size_t paths = opa ? offsetof(struct opa_smp, route.dr.initial_path) : offsetof(struct ib_smp, initial_path);

	if (length < paths + 2 * IB_SMP_MAX_PATH_HOPS)
		return;
	if (opa && sent)
		trace_ib_mad_handle_out_opa_smi(hdr, mad + paths);
	else if (opa)
		trace_ib_mad_handle_opa_smi(hdr, mad + paths);
	else if (sent)
		trace_ib_mad_handle_out_ib_smi(hdr, mad + paths);
	else
		trace_ib_mad_handle_ib_smi(hdr, mad + paths);
}

void ib_mad_trace_packet(const struct ib_mad_ctl_packet *packet, const u8 *mad)
{
	bool sent = packet->flags & IB_MAD_CTL_PACKET_SENT;
	struct ib_mad_hdr hdr = {};

	memcpy(&hdr, mad, min_t(size_t, packet->length, sizeof(hdr)));
	if (sent)
		trace_ib_mad_ib_send_mad(packet, &hdr);
	else
		trace_ib_mad_recv_done_handler(packet, &hdr);
	if (hdr.mgmt_class == IB_MGMT_CLASS_SUBN_DIRECTED_ROUTE)
		trace_route(&hdr, mad, packet->length, sent);
}

void ib_mad_trace_agent(enum ib_mad_agent_event event, const struct ib_mad_ctl_place *place, u32 agent,
			u8 mgmt_class, u8 version)
{
	switch (event) {
	case IB_MAD_AGENT_CREATED:
		trace_ib_mad_create_agent(place, agent, mgmt_class, version);
		break;
	case IB_MAD_AGENT_UNREGISTERED:
		trace_ib_mad_unregister_agent(place, agent, mgmt_class, version);
		break;
	case IB_MAD_AGENT_RECEIVED:
		trace_ib_mad_recv_done_agent(place, agent, mgmt_class, version);
		break;
	}
}

void ib_mad_trace_done(const struct ib_mad_ctl_place *place, u32 agent, const struct ib_mad_hdr *hdr,
		       u32 status, u32 retries)
{
	trace_ib_mad_send_done_agent(place, agent, hdr, status, retries);
	trace_ib_mad_send_done_handler(place, agent, hdr, status, retries);
	if (status == IB_WC_RESP_TIMEOUT_ERR)
		trace_ib_mad_timeout(place, agent, hdr, status, retries);
	else if (status != IB_WC_SUCCESS && status != IB_WC_WR_FLUSH_ERR)
		trace_ib_mad_error_handler(place, agent, hdr, status, retries);
}

void ib_mad_trace_drop(const struct ib_mad_ctl_place *place, u32 agent, const char *reason, size_t len)
{
	trace_ib_mad_drop(place, agent, reason, len);
}
