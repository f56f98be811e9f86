/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Opt-in extensions of rdma/ib_mad.h.
 *
 * A module that needs them names ib_mad_ext directly. One that should also
 * load on the C MAD layer uses symbol_get(ib_mad_ext), which gives NULL there.
 */
#ifndef IB_MAD_EXT_H
#define IB_MAD_EXT_H

#include <rdma/ib_mad.h>
#include <rdma/ib_user_mad_ext.h>

/* Registration flags for kernel agents, beside those of the uapi header. */
enum {
	/*
	 * Nothing waits for this agent's successful send completions. This is
	 * a hint, and the layer is free to deliver them at once, as it does.
	 */
	IB_MAD_LAZY_COMPLETION = 1 << 24,
	/*
	 * The agent never writes to what it receives, so a message that has
	 * listeners need not be copied for it. Each of its receives is part of
	 * a struct ib_mad_shared_recv.
	 */
	IB_MAD_SHARED_RECV = 1 << 25,
	/*
	 * The agent's handlers never wait for anything slow, such as firmware,
	 * memory reclaim or a user's page fault. They then run in the loop that
	 * serves the whole QP, which saves a change of thread for each MAD.
	 */
	IB_MAD_NONBLOCKING_HANDLERS = 1 << 26,
};

/**
 * struct ib_mad_shared_recv - a receive that several agents may hold at once
 * @wc: What the receive handler is given.
 * @memory: The bytes of kernel memory that the whole message occupies.
 * @holders: Zero at first. ib_umad uses it to count that memory once.
 */
struct ib_mad_shared_recv {
	struct ib_mad_recv_wc wc;
	u32 memory;
	atomic_t holders;
};

/* Why an agent discarded a receive, or a send of its client. */
enum ib_mad_agent_drop {
	IB_MAD_DROP_UNREAD_LIMIT,
	IB_MAD_DROP_NO_MEMORY,
	IB_MAD_DROP_BAD_ADDRESS,
	IB_MAD_DROP_SEND_LIMIT,
};

/* The receives that an agent holds for a reader who has not yet taken them. */
struct ib_mad_backlog {
	u32 unread;
	u32 oldest_ms;
};

/* Returns false if the agent keeps no such queue. May sleep, and run beside the handlers. */
typedef bool (*ib_mad_backlog_handler)(struct ib_mad_agent *agent, struct ib_mad_backlog *backlog);

/**
 * struct ib_mad_agent_attr - the arguments of ib_register_mad_agent(), and more
 * @size: sizeof(struct ib_mad_agent_attr).
 * @flags: IB_MAD_USER_RMPP, IB_MAD_LISTEN, IB_MAD_OVERRIDE, IB_MAD_REDIRECT,
 *	IB_MAD_BACKOFF, and those at the top of this file.
 * @port_num: The port.
 * @qp_type: IB_QPT_SMI or IB_QPT_GSI.
 * @rmpp_version: 0 or 1.
 * @pid: The process that the agent serves, or 0. Only shown to administrators.
 * @name: Its name, or the module's. Only shown to administrators.
 * @req: The requests to receive, or NULL.
 * @filter: Narrows @req, or NULL.
 * @send_handler: As for ib_register_mad_agent().
 * @recv_handler: Likewise.
 * @context: Likewise.
 * @backlog_handler: Tells administrators how far behind the agent is, or NULL.
 */
struct ib_mad_agent_attr {
	u32 size;
	u32 flags;
	u32 port_num;
	u32 qp_type;
	u32 rmpp_version;
	u32 pid;
	char name[16];
	const struct ib_mad_reg_req *req;
	const struct ib_mad_filter *filter;
	ib_mad_send_handler send_handler;
	ib_mad_recv_handler recv_handler;
	void *context;
	ib_mad_backlog_handler backlog_handler;
};

/* Where a datagram goes: a port of the local subnet, without a GRH. */
struct ib_mad_datagram_addr {
	u32 remote_qpn;
	u16 pkey_index;
	u16 dlid;
	u8 sl;
	u8 path_bits;
};

/**
 * struct ib_mad_ext_ops - the extensions
 * @size: The size of this struct in the running ib_core. It only grows.
 * @features: IB_MAD_FEATURE_*.
 * @register_agent: Returns an agent for ib_unregister_mad_agent(), or an error
 *	pointer. May sleep.
 * @set_send_policy: Before a post, replaces the agent's IB_MAD_REDIRECT and
 *	IB_MAD_BACKOFF for one buffer. With either, the request ends within
 *	deadline_ms of the post; 0 means timeout_ms * (retries + 1).
 * @flush_completions: Waits until the completions that the device has already
 *	reported have reached their handlers. Not for use in a handler.
 * @count_drop: Counts a receive that the agent had to discard.
 * @send_datagram: Sends one MAD of 256 bytes that expects no response. It needs
 *	no buffer and no address handle, and no completion follows. -EAGAIN means
 *	that it cannot go this way now, and is to be posted instead. May sleep.
 * @count_refusal: Counts a registration that a limit of the caller's own has
 *	refused. May sleep.
 * @count_dropped_recv: Like @count_drop, for a receive that the caller has not
 *	yet freed. The log then names its sender and its kind.
 */
struct ib_mad_ext_ops {
	u32 size;
	u32 features;
	struct ib_mad_agent *(*register_agent)(struct ib_device *device,
					       const struct ib_mad_agent_attr *attr);
	int (*set_send_policy)(struct ib_mad_send_buf *buf, u32 flags, u32 deadline_ms);
	void (*flush_completions)(struct ib_mad_agent *agent);
	void (*count_drop)(struct ib_mad_agent *agent, enum ib_mad_agent_drop reason);
	int (*send_datagram)(struct ib_mad_agent *agent, const struct ib_mad_datagram_addr *to,
			     const struct ib_mad *mad);
	void (*count_refusal)(struct ib_device *device, u32 port_num, enum ib_qp_type qp_type);
	void (*count_dropped_recv)(struct ib_mad_agent *agent, enum ib_mad_agent_drop reason,
				   struct ib_mad_recv_wc *recv);
};

extern const struct ib_mad_ext_ops ib_mad_ext;

#endif /* IB_MAD_EXT_H */
