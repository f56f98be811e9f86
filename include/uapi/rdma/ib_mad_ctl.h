/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * /dev/infiniband/madctl: listings of the MAD layer's state, limits, and packet capture.
 *
 * The arguments of ioctls follow the rules of ib_user_mad_ext.h. Records only
 * grow at the end. A caller sees only the devices of its network namespace.
 */
#ifndef IB_MAD_CTL_H
#define IB_MAD_CTL_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* A QP: the netlink index of its device, its port, and 0 or 1. */
struct ib_mad_ctl_place {
	__u32 device;
	__u32 port;
	__u32 qp;
};

enum {
	IB_MAD_CTL_HAS_LID = 1 << 0,
	IB_MAD_CTL_HAS_GID = 1 << 1,
};

/* Another port. */
struct ib_mad_ctl_address {
	__u32 flags;		/* IB_MAD_CTL_HAS_* */
	__u32 lid;
	__u8 gid[16];
};

/*
 * The kinds of listing. They need CAP_NET_ADMIN, but CAP_NET_RAW will do for
 * QPs, and anyone may list subscriptions.
 */
enum {
	IB_MAD_CTL_QPS,
	IB_MAD_CTL_AGENTS,
	IB_MAD_CTL_COUNTERS,
	IB_MAD_CTL_REQUESTS,
	IB_MAD_CTL_REASSEMBLIES,
	IB_MAD_CTL_PEERS,
	IB_MAD_CTL_SUBSCRIPTIONS,
	IB_MAD_CTL_LOG,
	IB_MAD_CTL_LATENCIES,
	IB_MAD_CTL_SLOWEST,
	IB_MAD_CTL_LIMITS,
};

#define IB_MAD_CTL_END (~(__u64)0)

/*
 * One page of a listing. Start with a cursor of 0, and call until it is
 * IB_MAD_CTL_END. The ioctl returns how many records it wrote, which can be 0
 * before the end. Each is cut, or padded with zeros, to record_size. A record
 * that exists throughout a listing appears exactly once.
 */
struct ib_mad_ctl_list {
	__u32 size;
	__u32 kind;
	__aligned_u64 cursor;		/* in and out */
	__aligned_u64 records;
	__u32 count;
	__u32 record_size;		/* 1 to 1024 */
	struct ib_mad_ctl_place place;	/* ignored for QPs and subscriptions */
	__u32 reserved;
};

struct ib_mad_ctl_qp {
	struct ib_mad_ctl_place place;
	__u32 outstanding;	/* sends that have not completed */
	__u32 in_flight;	/* packets in the send queue */
	char device_name[64];
};

enum {
	IB_MAD_CTL_AGENT_RMPP		= 1 << 0,	/* the kernel runs RMPP for it */
	IB_MAD_CTL_AGENT_LISTENS	= 1 << 1,
	IB_MAD_CTL_AGENT_OVERRIDES	= 1 << 2,
	IB_MAD_CTL_AGENT_REDIRECTS	= 1 << 3,
	IB_MAD_CTL_AGENT_BACKS_OFF	= 1 << 4,
	IB_MAD_CTL_AGENT_HAS_BACKLOG	= 1 << 5,	/* unread and oldest_ms are known */
};

struct ib_mad_ctl_agent {
	__u32 id;
	__u32 flags;
	__u32 pid;		/* in the initial PID namespace; 0 for a module */
	char name[16];		/* need not end in a zero */
	__u32 outstanding;
	__u32 unread;		/* of the agent's whole umad file */
	__u32 oldest_ms;
	__aligned_u64 method_mask[2];
	__u32 oui;
	__u8 mgmt_class;	/* 0 if it takes no requests */
	__u8 mgmt_class_version;
	__u16 num_attrs;
	__u16 attrs[16];
	__u16 traps[16];	/* that it subscribes to */
	__u32 num_traps;
	__u32 reserved;
};

/* The names are those of the port's "mad" folder in sysfs. */
struct ib_mad_ctl_counter {
	__aligned_u64 value;
	__u32 agent;		/* 0 for the whole QP */
	char name[36];
};

/* What a send waits for. */
enum {
	IB_MAD_CTL_BACKLOG,	/* flow control */
	IB_MAD_CTL_QUEUED,	/* room in the send queue */
	IB_MAD_CTL_SENDING,	/* the device */
	IB_MAD_CTL_WAITING,	/* a response or an ACK */
	IB_MAD_CTL_BUSY,	/* the end of a pause after a Busy status */
	IB_MAD_CTL_ENDING,	/* its completion handler */
};

struct ib_mad_ctl_request {
	__u32 agent;
	__u32 state;
	__u8 header[24];
	struct ib_mad_ctl_address peer;
	__u32 age_ms;
	__u32 timeout_ms;
	__u32 retries;
	__u32 retries_used;
	__u32 segments;		/* 0 unless the kernel sends it by RMPP */
	__u32 acked;
	__u32 window;
	__u32 idle_ms;		/* since an ACK last made progress, roughly */
	__u8 path[64];		/* of a directed SMP */
};

struct ib_mad_ctl_reassembly {
	__u32 agent;
	__u32 age_ms;
	__u8 header[24];
	struct ib_mad_ctl_address peer;
	__u32 segments;		/* 0 if the sender announced no length */
	__u32 received;		/* in order */
	__u32 early;		/* beyond a gap */
	__u32 window;
};

struct ib_mad_ctl_peer {
	__aligned_u64 packets;	/* since it entered the table */
	struct ib_mad_ctl_address peer;
	__u32 mgmt_class;
	__u32 reserved;
};

enum {
	IB_MAD_CTL_SUBSCRIPTION_WAITING,	/* for an SA to answer */
	IB_MAD_CTL_SUBSCRIPTION_IN_FORCE,
	IB_MAD_CTL_SUBSCRIPTION_REFUSED,
};

/* A port's subscription to one trap. */
struct ib_mad_ctl_subscription {
	struct ib_mad_ctl_place place;
	__u32 state;		/* IB_MAD_CTL_SUBSCRIPTION_* */
	__u32 clients;
	__u32 trap;
	char device_name[64];
};

enum {
	IB_MAD_CTL_HAS_CLASS	= 1 << 0,
	IB_MAD_CTL_HAS_MAD	= 1 << 1,	/* method and attr_id */
	IB_MAD_CTL_HAS_PATH	= 1 << 2,	/* of a directed SMP */
};

/* A peer and a kind of MAD, as far as they are known. */
struct ib_mad_ctl_subject {
	struct ib_mad_ctl_address peer;
	__u16 flags;
	__u16 attr_id;
	__u8 mgmt_class;
	__u8 method;
	__u8 hops;
	__u8 reserved;
	__u8 path[64];
};

/* An entry of a QP's log. Documentation/monitoring.md lists the events and reasons. */
struct ib_mad_ctl_entry {
	__aligned_u64 sequence;	/* new whenever the entry changes */
	__aligned_u64 first_ns;	/* CLOCK_REALTIME */
	__aligned_u64 last_ns;
	__aligned_u64 count;
	struct ib_mad_ctl_subject subject;
	char event[16];		/* these three need not end in a zero */
	char reason[24];
	char name[16];		/* of the program or the module, or empty */
	__u32 pid;
	/*
	 * port: its LID and the SM's. abort: the RMPP status. send-error: the
	 * completion's status and vendor error. trap, subscription: the trap's
	 * number. reset: the QP's number.
	 */
	__u32 values[2];
	__u32 reserved;
};

/*
 * A histogram of microseconds. Bucket n < 4 counts n. Any other starts at
 * (4 + n % 4) << (n / 4 - 1), and the last has no end.
 */
struct ib_mad_ctl_latency {
	__u32 class_group;	/* SM, SA, performance, CM, other */
	__u32 stage;		/* queue, wire, firmware, server */
	__aligned_u64 sum_us;
	__aligned_u64 buckets[100];
};

/* The longest recent wait for one of the slowest peers. */
struct ib_mad_ctl_slow {
	__aligned_u64 time_ns;
	struct ib_mad_ctl_subject subject;
	__u32 micros;
	__u32 reserved;
};

enum {
	IB_MAD_CTL_LIMIT_MATCH_CLASS	= 1 << 0,
	IB_MAD_CTL_LIMIT_EACH_PEER	= 1 << 1,	/* not with a peer */
};

/*
 * A limit on the requests that reach a QP's agents. Its flags, class and peer
 * name it: setting it again replaces it, and deleting one that does not exist
 * gives ENOENT. A QP takes 32, and then gives ENOSPC. Needs CAP_NET_ADMIN.
 */
struct ib_mad_ctl_limit {
	__u32 size;
	__u32 flags;
	struct ib_mad_ctl_place place;
	__u32 mgmt_class;
	struct ib_mad_ctl_address peer;	/* a LID, a GID, or zeros for any */
	__u32 rate;			/* 1 to 10,000,000 a second */
	__u32 burst;			/* 1 to 10,000,000 */
	__aligned_u64 passed;		/* in listings */
	__aligned_u64 dropped;
};

enum {
	IB_MAD_CTL_MATCH_DEVICE	= 1 << 0,
	IB_MAD_CTL_MATCH_PORT	= 1 << 1,
	IB_MAD_CTL_MATCH_ATTR	= 1 << 2,
	/* Leave management keys unmasked. Also needs CAP_NET_ADMIN. */
	IB_MAD_CTL_SHOW_KEYS	= 1 << 3,
	/*
	 * With IB_MAD_CTL_MATCH_DEVICE, also pass any device called device_name.
	 * A device that goes and returns has a new index.
	 */
	IB_MAD_CTL_MATCH_NAME	= 1 << 4,
};

/*
 * Starts the file's one capture, which ends when it is closed. Needs
 * CAP_NET_RAW. A read then gives whole packets, and needs room for 4096 bytes.
 */
struct ib_mad_ctl_capture {
	__u32 size;
	__u32 flags;
	__u32 buffer_size;	/* 4 KiB to 256 MiB */
	__u32 device;
	__u32 port;
	__u32 attr_id;
	__u8 classes[32];	/* bit n % 8 of byte n / 8 passes class n */
	__u8 methods[32];	/* likewise, with the response bit */
	char device_name[64];
};

struct ib_mad_ctl_totals {
	__u32 size;
	__u32 reserved;
	__aligned_u64 captured;	/* out */
	__aligned_u64 lost;	/* out: the buffer was full */
};

enum {
	IB_MAD_CTL_PACKET_SENT	= 1 << 0,
	/* A directed SMP, or its response, that stayed on this node. */
	IB_MAD_CTL_PACKET_LOCAL	= 1 << 1,
	IB_MAD_CTL_PACKET_OPA	= 1 << 2,	/* on an Omni-Path port */
};

/* The MAD follows at header_size, and the next packet right after it, unaligned. */
struct ib_mad_ctl_packet {
	__u16 header_size;
	__u16 length;
	__u32 lost;		/* since the packet before */
	__aligned_u64 time_ns;	/* CLOCK_REALTIME */
	struct ib_mad_ctl_place place;
	__u32 flags;
	__u32 agent;		/* that sent it, or 0 */
	__u32 peer_qp;
	struct ib_mad_ctl_address peer;
	__u8 local_gid[16];
	__u16 pkey;
	__u8 sl;
	__u8 path_bits;
	__u32 reserved;
};

#define IB_MAD_CTL_IOCTL(nr)	_IO(0x1b, 0xe0 + (nr))
#define IB_MAD_CTL_LIST		IB_MAD_CTL_IOCTL(0)
#define IB_MAD_CTL_CAPTURE	IB_MAD_CTL_IOCTL(1)
#define IB_MAD_CTL_TOTALS	IB_MAD_CTL_IOCTL(2)
#define IB_MAD_CTL_SET_LIMIT	IB_MAD_CTL_IOCTL(3)
#define IB_MAD_CTL_DEL_LIMIT	IB_MAD_CTL_IOCTL(4)

#endif /* IB_MAD_CTL_H */
