// SPDX-License-Identifier: GPL-2.0
/* Send buffers: create, post, modify and free, from the context a test asks for. */
#include <linux/completion.h>
#include <linux/slab.h>
#include <linux/string.h>
#include <linux/timer.h>
#include <linux/uaccess.h>

#include "agent.h"

#ifndef timer_container_of /* The series before the timer functions were renamed */
#define timer_destroy_on_stack destroy_timer_on_stack
#endif

struct call {
	struct kagent *agent;
	int (*fn)(struct call *call);
	struct kagent_send *sends[KAGENT_MAX_CHAIN];
	void *args;
	int result;
	struct timer_list timer;
	struct completion done;
};

static int call_locked(struct call *call)
{
	int result;

	guard(spinlock_irqsave)(&call->agent->lock);
	WRITE_ONCE(call->agent->caller, current);
	result = call->fn(call);
	WRITE_ONCE(call->agent->caller, NULL);
	/* With PREEMPT_RT, the lock has left them on. */
	WARN(!IS_ENABLED(CONFIG_PREEMPT_RT) && !irqs_disabled(), "the MAD layer turned interrupts on\n");
	return result;
}

static void call_from_timer(struct timer_list *timer)
{
	struct call *call = container_of(timer, struct call, timer);

	call->result = call_locked(call);
	complete(&call->done);
}

static int call_in(u32 context, struct call *call)
{
	switch (context) {
	case KAGENT_PROCESS:
		WRITE_ONCE(call->agent->caller, current);
		call->result = call->fn(call);
		WRITE_ONCE(call->agent->caller, NULL);
		return call->result;
	case KAGENT_LOCKED:
		return call_locked(call);
	case KAGENT_TIMER:
		init_completion(&call->done);
		timer_setup_on_stack(&call->timer, call_from_timer, 0);
		mod_timer(&call->timer, jiffies);
		wait_for_completion(&call->done);
		timer_delete_sync(&call->timer);
		timer_destroy_on_stack(&call->timer);
		return call->result;
	default:
		return -EDOM;
	}
}

/* The caller holds the agent's lock, or alone knows of @send. */
void kagent_release_send(struct kagent_send *send)
{
	if (send->ah)
		rdma_destroy_ah(send->ah, 0);
	if (send->buf)
		ib_free_send_mad(send->buf);
	send->ah = NULL;
	send->buf = NULL;
}

/* From now on the send handler frees the others. */
void kagent_release_idle_sends(struct kagent *agent)
{
	struct kagent_send *send;
	unsigned long id;

	guard(mutex)(&agent->mutex);
	guard(spinlock_irqsave)(&agent->lock);
	agent->closing = true;
	wake_up(&agent->wait);
	xa_for_each(&agent->sends, id, send)
		if (!send->posted)
			kagent_release_send(send);
}

static int do_create(struct call *call)
{
	struct ib_mad_agent *mad = call->agent->mad;
	struct kagent_create *args = call->args;
	struct kagent_send *send = call->sends[0];
	bool atomic = args->context != KAGENT_PROCESS;
	struct rdma_ah_attr attr = {
		.type = rdma_ah_find_type(mad->device, mad->port_num),
		.port_num = mad->port_num,
	};
	struct ib_mad_send_buf *buf;
	struct ib_ah *ah;

	rdma_ah_set_dlid(&attr, args->dlid);
	rdma_ah_set_path_bits(&attr, args->path_bits);
	if (args->options & KAGENT_GRH) {
		rdma_ah_set_grh(&attr, NULL, 0, 0, 1, 0);
		rdma_ah_set_dgid_raw(&attr, args->dgid);
	}
	ah = rdma_create_ah(mad->qp->pd, &attr, atomic ? 0 : RDMA_CREATE_AH_SLEEPABLE);
	if (IS_ERR(ah))
		return PTR_ERR(ah);
	send->ah = ah;

	buf = ib_create_send_mad(mad, args->remote_qpn, args->pkey_index,
				 args->rmpp_active, args->hdr_len, args->data_len,
				 atomic ? GFP_ATOMIC : GFP_KERNEL, args->base_version);
	if (IS_ERR(buf))
		return PTR_ERR(buf);
	send->buf = buf;
	return 0;
}

static bool is_pristine(struct ib_mad_agent *mad, struct ib_mad_send_buf *buf,
			struct kagent_create *args)
{
	size_t size = IB_MGMT_MAD_SIZE;

	if (args->rmpp_active)
		size = IB_MGMT_MAD_HDR;
	else if (args->base_version == OPA_MGMT_BASE_VERSION)
		size = rdma_max_mad_size(mad->device, mad->port_num);

	return mem_is_zero(buf->mad, size) && buf->mad_agent == mad &&
	       !buf->next && !buf->ah && !buf->context[0] && !buf->context[1] &&
	       !buf->timeout_ms && !buf->retries &&
	       buf->hdr_len == args->hdr_len && buf->data_len == args->data_len;
}

static int fill(struct ib_mad_send_buf *buf, struct kagent_create *args)
{
	const u8 __user *data = u64_to_user_ptr(args->data);
	int left = buf->data_len, seg;

	if (!args->rmpp_active)
		return copy_from_user(buf->mad, data, buf->hdr_len + left) ? -EFAULT : 0;

	/* The RMPP header, between these two, is the MAD layer's. */
	if (copy_from_user(buf->mad, data, IB_MGMT_MAD_HDR) ||
	    copy_from_user(buf->mad + IB_MGMT_RMPP_HDR, data + IB_MGMT_RMPP_HDR,
			   buf->hdr_len - IB_MGMT_RMPP_HDR))
		return -EFAULT;

	data += buf->hdr_len;
	for (seg = 1; left > 0; seg++, left -= buf->seg_size, data += buf->seg_size)
		if (copy_from_user(ib_get_rmpp_segment(buf, seg), data,
				   min(left, buf->seg_size)))
			return -EFAULT;
	return 0;
}

int kagent_create(struct kagent *agent, struct kagent_create *args)
{
	struct call call = { .agent = agent, .fn = do_create, .args = args };
	struct kagent_send *send;
	int err;

	if (args->hdr_len < (args->rmpp_active ? IB_MGMT_RMPP_HDR : IB_MGMT_MAD_HDR) ||
	    args->hdr_len >= IB_MGMT_MAD_SIZE || args->data_len > SZ_256M)
		return -EDOM;

	guard(mutex)(&agent->mutex);
	if (!agent->mad || agent->closing)
		return -ENXIO;
	send = kzalloc(sizeof(*send), GFP_KERNEL);
	if (!send)
		return -ENOMEM;

	call.sends[0] = send;
	err = call_in(args->context, &call);
	if (!err) {
		args->pristine = is_pristine(agent->mad, send->buf, args);
		err = fill(send->buf, args);
	}
	if (!err)
		err = xa_alloc(&agent->sends, &send->id, send, xa_limit_31b, GFP_KERNEL);
	if (err) {
		kagent_release_send(send);
		kfree(send);
		return err;
	}

	send->options = args->options;
	send->buf->ah = send->ah;
	send->buf->context[1] = send;
	send->buf->timeout_ms = args->timeout_ms;
	send->buf->retries = args->retries;
	args->id = send->id;
	args->seg_count = send->buf->seg_count;
	args->seg_size = send->buf->seg_size;
	return 0;
}

static int do_post(struct call *call)
{
	struct ib_mad_send_buf **bad = call->args;
	struct kagent_send *first = call->sends[0];
	struct ib_ah *ah = NULL;
	int err;

	if (first->options & KAGENT_DROP_AH)
		swap(ah, first->ah);
	err = ib_post_send_mad(first->buf, bad);
	if (ah)
		rdma_destroy_ah(ah, 0);
	return err;
}

/* Links the buffers named by @ids, and returns their number. */
static int make_chain(struct call *call, const u32 *ids)
{
	int count, i;

	guard(spinlock_irqsave)(&call->agent->lock);
	for (count = 0; count < KAGENT_MAX_CHAIN && ids[count]; count++) {
		struct kagent_send *send = xa_load(&call->agent->sends, ids[count]);

		if (!send || !send->buf || !send->ah || send->posted)
			return 0;
		call->sends[count] = send;
	}
	for (i = 0; i < count; i++) {
		call->sends[i]->buf->next = i + 1 < count ? call->sends[i + 1]->buf : NULL;
		call->sends[i]->posted = true;
	}
	return count;
}

int kagent_post(struct kagent *agent, struct kagent_post *args)
{
	struct ib_mad_send_buf *bad = NULL;
	struct call call = { .agent = agent, .fn = do_post, .args = &bad };
	int count, err;

	guard(mutex)(&agent->mutex);
	count = make_chain(&call, args->ids);
	if (!count)
		return -ESTALE;
	err = call_in(args->context, &call);
	if (!err)
		return 0;

	/* The bad buffer and those behind it are still ours. */
	guard(spinlock_irqsave)(&agent->lock);
	while (count--) {
		call.sends[count]->posted = false;
		if (bad && call.sends[count]->buf == bad) {
			args->bad_id = call.sends[count]->id;
			break;
		}
	}
	return err;
}

static int do_modify(struct call *call)
{
	struct kagent_modify *args = call->args;
	struct kagent_send *send = xa_load(&call->agent->sends, args->id);

	if (args->id && (!send || !send->buf))
		return -ESTALE;
	return ib_modify_mad(send ? send->buf : NULL, args->timeout_ms);
}

int kagent_modify(struct kagent *agent, struct kagent_modify *args)
{
	struct call call = { .agent = agent, .fn = do_modify, .args = args };

	guard(mutex)(&agent->mutex);
	return call_locked(&call);
}

int kagent_free(struct kagent *agent, u32 id, bool even_if_posted)
{
	struct kagent_send *send;

	guard(mutex)(&agent->mutex);
	guard(spinlock_irqsave)(&agent->lock);
	send = xa_load(&agent->sends, id);
	if (!send || !send->buf || (send->posted && !even_if_posted))
		return -ESTALE;
	kagent_release_send(send);
	return 0;
}
