/* SPDX-License-Identifier: GPL-2.0 WITH Linux-syscall-note */
/*
 * Opt-in extensions of /dev/infiniband/umadN.
 *
 * Every struct has fixed-width fields and starts with its size. The kernel
 * reads missing trailing fields as zero, and answers E2BIG to trailing bytes
 * that it does not know and that are not zero. Reserved fields must be zero.
 */
#ifndef IB_USER_MAD_EXT_H
#define IB_USER_MAD_EXT_H

#include <linux/ioctl.h>
#include <linux/types.h>

/* Features. The last two need only this ib_umad; the others need this ib_core. */
enum {
	IB_MAD_FEATURE_LISTEN		= 1 << 0,
	IB_MAD_FEATURE_ATTR_FILTER	= 1 << 1,
	IB_MAD_FEATURE_SUBSCRIBE	= 1 << 2,
	IB_MAD_FEATURE_REDIRECT		= 1 << 3,
	IB_MAD_FEATURE_BACKOFF		= 1 << 4,
	IB_MAD_FEATURE_BATCH		= 1 << 5,
	IB_MAD_FEATURE_SEND_ERRORS	= 1 << 6,
};

/* Registration flags, for IB_USER_MAD_REGISTER_AGENT2 and _EXT. */
enum {
	/* Get copies of requests, and never answer them. */
	IB_MAD_LISTEN	= 1 << 16,
	/* Own the filter's attributes although another agent owns the method. */
	IB_MAD_OVERRIDE	= 1 << 17,
	/* Requests follow ClassPortInfo redirects. */
	IB_MAD_REDIRECT	= 1 << 18,
	/* Requests back off after a Busy status or a timeout. */
	IB_MAD_BACKOFF	= 1 << 19,
};

/* Flags of a file, for IB_USER_MAD_SET_FLAGS. */
enum {
	/* Report every failed send as a record, not only timeouts. */
	IB_USER_MAD_SEND_ERRORS = 1 << 0,
};

enum {
	IB_MAD_MAX_ATTRS	= 16,
	IB_MAD_MAX_TRAPS	= 16,
	IB_USER_MAD_MAX_BATCH	= 1024,
};

/*
 * Whenever a subscription has been made or renewed, its agent gets a Report
 * from this LID, with a generic notice of this trap number. It means that
 * earlier notices may have been missed, and that later ones will come.
 */
enum {
	IB_MAD_GAP_LID	= 0xffff,
	IB_MAD_GAP_TRAP	= 0xffff,
};

/**
 * struct ib_mad_filter - narrows what an agent receives
 * @num_attrs: Entries used in @attrs. With 0, the agent takes every attribute.
 * @num_traps: Entries used in @traps. If not 0, the core subscribes to these
 *	notices at the SA. The agent must be a listener for SA Reports alone,
 *	in class version 2, and hears no other notices.
 * @attrs: Attribute ids, in host order.
 * @traps: Generic trap numbers, in host order.
 * @lid_first: With @lid_last, limits notices about a LID. Both 0 for all.
 * @lid_last: The last LID of that range.
 * @reserved: Zero.
 * @gid_first: With @gid_last, limits notices about a GID. Both 0 for all.
 * @gid_last: The last GID of that range.
 */
struct ib_mad_filter {
	__u32 num_attrs;
	__u32 num_traps;
	__u16 attrs[IB_MAD_MAX_ATTRS];
	__u16 traps[IB_MAD_MAX_TRAPS];
	__u16 lid_first;
	__u16 lid_last;
	__u32 reserved;
	__u8 gid_first[16];
	__u8 gid_last[16];
};

/* As struct ib_user_mad_reg_req2, with a filter. */
struct ib_user_mad_reg_ext {
	__u32 size;
	__u32 id;		/* out */
	__u32 qpn;
	__u32 flags;
	__aligned_u64 method_mask[2];
	__u32 oui;
	__u8 mgmt_class;
	__u8 mgmt_class_version;
	__u8 rmpp_version;
	__u8 reserved;
	struct ib_mad_filter filter;
};

struct ib_user_mad_features {
	__u32 size;
	__u32 features;		/* out: IB_MAD_FEATURE_* */
};

struct ib_user_mad_flags {
	__u32 size;
	__u32 flags;
};

/* One buffer of a batch. It holds what one write() takes or one read() gives. */
struct ib_user_mad_vec {
	__aligned_u64 addr;
	__u32 len;
	__u32 reserved;
};

/*
 * A batch ioctl returns how many records it moved, and fails only if the first
 * one fails. Receiving blocks for the first record alone. The length of each
 * received record is the length field of its header.
 */
struct ib_user_mad_batch {
	__u32 size;
	__u32 count;
	__aligned_u64 vecs;	/* struct ib_user_mad_vec[count] */
};

/* The size is in the struct and not in the number, so that structs can grow. */
#define IB_USER_MAD_EXT_IOCTL(nr)	_IO(0x1b, 0xc0 + (nr))
#define IB_USER_MAD_QUERY_FEATURES	IB_USER_MAD_EXT_IOCTL(0)
#define IB_USER_MAD_REGISTER_AGENT_EXT	IB_USER_MAD_EXT_IOCTL(1)
#define IB_USER_MAD_SET_FLAGS		IB_USER_MAD_EXT_IOCTL(2)
#define IB_USER_MAD_SEND_BATCH		IB_USER_MAD_EXT_IOCTL(3)
#define IB_USER_MAD_RECV_BATCH		IB_USER_MAD_EXT_IOCTL(4)

#endif /* IB_USER_MAD_EXT_H */
