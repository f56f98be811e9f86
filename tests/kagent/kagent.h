/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The interface of /dev/ib_mad_kagent. Each open file is one kernel MAD agent,
 * which a test drives call by call. tests/conformance/src/kagent.rs mirrors it.
 */
#ifndef KAGENT_H
#define KAGENT_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define KAGENT_REGISTER		_IO('K', 1)	/* struct kagent_register */
#define KAGENT_UNREGISTER	_IO('K', 2)
#define KAGENT_CREATE		_IO('K', 3)	/* struct kagent_create */
#define KAGENT_POST		_IO('K', 4)	/* struct kagent_post */
#define KAGENT_MODIFY		_IO('K', 5)	/* struct kagent_modify */
#define KAGENT_FREE		_IO('K', 6)	/* __u32 id */
#define KAGENT_EVENT		_IO('K', 7)	/* struct kagent_event */
#define KAGENT_CLASSIFY		_IO('K', 8)	/* struct kagent_classify */
#define KAGENT_RECLAIM		_IO('K', 9)	/* __u32 id; frees it even if posted */
#define KAGENT_PAUSE		_IO('K', 10)	/* __u32 ms that each handler sleeps; 0 wakes them */
#define KAGENT_RUNNING		_IO('K', 11)	/* returns how many handlers are running */
#define KAGENT_CHURN		_IO('K', 20)	/* struct kagent_churn */

/* Where a call is made. Modify and the frees always use KAGENT_LOCKED. */
enum kagent_context {
	KAGENT_PROCESS,
	KAGENT_LOCKED,	/* interrupts off, under a lock that the handlers take */
	KAGENT_TIMER,	/* likewise, in a timer */
};

#define KAGENT_NO_SEND_HANDLER	0x01
#define KAGENT_NO_RECV_HANDLER	0x02
#define KAGENT_ALWAYS_REQUEST	0x04	/* pass a request even for class 0 */
#define KAGENT_ECHO		0x08	/* answer requests from the handler */
#define KAGENT_SLOW		0x10	/* sleep in the receive handler */
#define KAGENT_CHURNING		0x800	/* sends only by KAGENT_CHURN */
#define KAGENT_EXTENDED		0x100	/* register through ib_mad_ext */

struct kagent_register {
	char device[64];
	__u64 methods[2];
	__u32 port;
	__u32 qp_type;
	__u32 mgmt_class;
	__u32 class_version;
	__u32 oui;
	__u32 rmpp_version;
	__u32 flags;
	__u32 options;
	/* Returned. */
	__u32 hi_tid;
	__u32 kernel_rmpp;
};

#define KAGENT_KEEP	0x01	/* the send handler does not free the buffer */
#define KAGENT_DROP_AH	0x02	/* destroy the AH as soon as post returns */
#define KAGENT_GRH	0x04

struct kagent_create {
	__u64 data;		/* hdr_len + data_len bytes */
	__u8 dgid[16];
	__u32 context;
	__u32 options;
	__u32 remote_qpn;
	__u32 pkey_index;
	__u32 rmpp_active;
	__u32 hdr_len;
	__u32 data_len;
	__u32 base_version;
	__u32 dlid;
	__u32 path_bits;
	__s32 timeout_ms;
	__u32 retries;
	/* Returned. */
	__u32 id;
	__u32 seg_count;
	__u32 seg_size;
	__u32 pristine;		/* zeroed, with the fields that callers read set */
};

#define KAGENT_MAX_CHAIN 6

struct kagent_post {
	__u32 context;
	__u32 ids[KAGENT_MAX_CHAIN];	/* ends at the first 0 */
	__u32 bad_id;			/* returned, also on failure */
};

struct kagent_modify {
	__u32 id;		/* 0 passes NULL */
	__u32 timeout_ms;
};

struct kagent_event {
	__u64 data;		/* gets each segment of a receive, whole */
	__u32 capacity;
	__u32 wait_ms;
	/* Returned. */
	__u32 is_receive;
	__u32 id;		/* of the send buffer passed to the handler, or 0 */
	__u32 status;
	__u32 vendor_err;
	__u32 retries;
	__u32 mad_len;
	__u32 seg_size;
	__u32 segments;
	__u32 src_qp;
	__u32 slid;
	__u32 sl;
	__u32 path_bits;
	__u32 pkey_index;
	__u32 wc_flags;
	__u32 vlan_id;
	__u32 wc_on_stack;	/* the completion lay on the stack of the handler's caller */
	__u32 cpu;		/* on which the handler began */
	__u32 running[2];	/* the other send and receive handlers that were running then */
	__u32 has_grh;
	__u8 grh[40];
};

struct kagent_churn {
	__u32 count;
	__u32 cancel;		/* if 0, the requests stay outstanding */
	__u32 dlid;
	__u32 mgmt_class;
};

struct kagent_classify {
	__u8 header[24];
	/* Returned. */
	__u32 is_response;
	__u32 is_rmpp;
	__u32 data_offset;
};

#endif
