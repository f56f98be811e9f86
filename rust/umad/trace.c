// SPDX-License-Identifier: GPL-2.0

/* The tracepoints, which Rust cannot yet declare. observe.rs calls ib_umad_trace(). */

#include <rdma/ib_mad.h>

enum ib_umad_event { IB_UMAD_WRITTEN, IB_UMAD_READ_RECEIVED, IB_UMAD_READ_FAILED };

void ib_umad_trace(enum ib_umad_event event, u32 device, u32 port, const struct ib_user_mad_hdr *record,
		   const struct ib_mad_hdr *hdr);

atomic_t ib_umad_observers __read_mostly;

static __maybe_unused int ib_umad_observe(void)
{
	atomic_inc(&ib_umad_observers);
	return 0;
}

static __maybe_unused void ib_umad_unobserve(void)
{
	atomic_dec(&ib_umad_observers);
}

#define CREATE_TRACE_POINTS
#include <trace/events/ib_umad_file.h>

void ib_umad_trace(enum ib_umad_event event, u32 device, u32 port, const struct ib_user_mad_hdr *record,
		   const struct ib_mad_hdr *hdr)
{
	switch (event) {
	case IB_UMAD_WRITTEN:
		trace_ib_umad_write(device, port, record, hdr);
		break;
	case IB_UMAD_READ_RECEIVED:
		trace_ib_umad_read_recv(device, port, record, hdr);
		break;
	case IB_UMAD_READ_FAILED:
		trace_ib_umad_read_send(device, port, record, hdr);
		break;
	}
}
