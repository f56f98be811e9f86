// SPDX-License-Identifier: GPL-2.0
/* The agent's handlers, and the queue from which a test reads what they saw. */
#include <linux/delay.h>
#include <linux/sched/task_stack.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "agent.h"

struct event {
	struct list_head node;
	struct kagent_event report;
	/* Held until the test asks, perhaps after the agent and device are gone. */
	struct ib_mad_recv_wc *recv;
	struct ib_wc wc;
};

int kagent_pause(struct kagent *agent, u32 ms)
{
	WRITE_ONCE(agent->pause_ms, ms);
	wake_up(&agent->wait);
	return 0;
}

int kagent_running(struct kagent *agent)
{
	guard(spinlock_irqsave)(&agent->lock);
	return agent->running[0] + agent->running[1];
}

static struct event *enter_handler(struct kagent *agent, struct ib_mad_send_buf *buf,
				   bool is_receive)
{
	u32 pause_ms = READ_ONCE(agent->pause_ms);
	struct event *event;

	WARN(READ_ONCE(agent->caller) == current, "handler called from post or modify\n");
	WARN(in_atomic() || irqs_disabled() || rcu_preempt_depth(), "handler cannot sleep\n");

	event = kzalloc(sizeof(*event), GFP_KERNEL | __GFP_NOFAIL);
	event->report.is_receive = is_receive;
	event->report.cpu = raw_smp_processor_id();
	scoped_guard(spinlock_irqsave, &agent->lock) {
		memcpy(event->report.running, agent->running, sizeof(agent->running));
		agent->running[is_receive]++;
	}
	if (pause_ms)
		wait_event_timeout(agent->wait,
				   !READ_ONCE(agent->pause_ms) || READ_ONCE(agent->closing),
				   msecs_to_jiffies(pause_ms));

	/* A local SMP comes with its sender's buffer, which may be a stranger's. */
	if (buf && buf->mad_agent->context != agent)
		event->report.id = U32_MAX;
	else if (buf && buf->context[1])
		event->report.id = ((struct kagent_send *)buf->context[1])->id;
	return event;
}

static void queue_event(struct kagent *agent, struct event *event)
{
	guard(spinlock_irqsave)(&agent->lock);
	agent->running[event->report.is_receive]--;
	list_add_tail(&event->node, &agent->events);
	wake_up(&agent->wait);
}

void kagent_send_handler(struct ib_mad_agent *mad, struct ib_mad_send_wc *wc)
{
	struct kagent_send *send = wc->send_buf->context[1];
	struct kagent *agent = mad->context;
	struct event *event = enter_handler(agent, wc->send_buf, false);

	event->report.status = wc->status;
	event->report.vendor_err = wc->vendor_err;
	event->report.retries = wc->send_buf->retries;
	if (send) {
		guard(spinlock_irqsave)(&agent->lock);
		WARN(!send->posted, "completion of a send that is not posted\n");
		send->posted = false;
		if (agent->closing || !(send->options & KAGENT_KEEP))
			kagent_release_send(send);
	} else {
		rdma_destroy_ah(wc->send_buf->ah, RDMA_DESTROY_AH_SLEEPABLE);
		ib_free_send_mad(wc->send_buf);
	}
	queue_event(agent, event);
}

static void echo(struct ib_mad_agent *mad, struct ib_mad_recv_wc *recv)
{
	struct kagent *agent = mad->context;
	struct ib_mad_send_buf *buf;
	struct ib_ah *ah;
	int err;

	ah = ib_create_ah_from_wc(mad->qp->pd, recv->wc, recv->recv_buf.grh, mad->port_num);
	if (WARN_ON(IS_ERR(ah)))
		return;
	buf = ib_create_send_mad(mad, recv->wc->src_qp, recv->wc->pkey_index, 0,
				 IB_MGMT_MAD_HDR, IB_MGMT_MAD_DATA, GFP_KERNEL,
				 IB_MGMT_BASE_VERSION);
	if (!WARN_ON(IS_ERR(buf))) {
		memcpy(buf->mad, recv->recv_buf.mad, IB_MGMT_MAD_SIZE);
		((struct ib_mad_hdr *)buf->mad)->method = IB_MGMT_METHOD_GET_RESP;
		buf->ah = ah;
		err = ib_post_send_mad(buf, NULL);
		if (!err)
			return;
		/* Our layer takes no more posts from an agent that is being unregistered. */
		WARN_ON(err != -ENODEV || !READ_ONCE(agent->closing));
		ib_free_send_mad(buf);
	}
	rdma_destroy_ah(ah, RDMA_DESTROY_AH_SLEEPABLE);
}

void kagent_recv_handler(struct ib_mad_agent *mad, struct ib_mad_send_buf *buf,
			 struct ib_mad_recv_wc *recv)
{
	struct kagent *agent = mad->context;
	struct event *event = enter_handler(agent, buf, true);

	WARN_ON(recv->rmpp_list.next != &recv->recv_buf.list);
	event->recv = recv;
	event->wc = *recv->wc;
	event->report.wc_on_stack = object_is_on_stack(recv->wc);
	if (agent->options & KAGENT_SLOW)
		msleep(50);
	if (agent->options & KAGENT_ECHO && !ib_response_mad(&recv->recv_buf.mad->mad_hdr))
		echo(mad, recv);
	queue_event(agent, event);
}

static int report_receive(struct event *event, u8 __user *data, size_t capacity)
{
	struct kagent_event *report = &event->report;
	struct ib_mad_recv_wc *recv = event->recv;
	struct ib_grh *grh = recv->recv_buf.grh;
	/* The C layer's completion for a local SMP is gone once the handler returns. */
	struct ib_wc *wc = grh ? recv->wc : &event->wc;
	struct ib_mad_recv_buf *seg;

	report->status = wc->status;
	report->src_qp = wc->src_qp;
	report->slid = wc->slid;
	report->sl = wc->sl;
	report->path_bits = wc->dlid_path_bits;
	report->pkey_index = wc->pkey_index;
	report->wc_flags = wc->wc_flags;
	report->vlan_id = wc->vlan_id;
	report->mad_len = recv->mad_len;
	report->seg_size = recv->mad_seg_size;
	report->has_grh = !!grh;
	if (grh)
		memcpy(report->grh, grh, sizeof(report->grh));

	list_for_each_entry(seg, &recv->rmpp_list, list) {
		size_t offset = report->segments++ * recv->mad_seg_size;
		size_t len = min_t(size_t, recv->mad_seg_size,
				   max(recv->mad_len, IB_MGMT_MAD_SIZE));

		if (offset + len > capacity)
			return -EMSGSIZE;
		if (copy_to_user(data + offset, seg->mad, len))
			return -EFAULT;
	}
	return 0;
}

static struct event *take_event(struct kagent *agent)
{
	struct event *event;

	guard(spinlock_irqsave)(&agent->lock);
	event = list_first_entry_or_null(&agent->events, struct event, node);
	if (event)
		list_del(&event->node);
	return event;
}

static void free_event(struct kagent *agent, struct event *event)
{
	guard(spinlock_irqsave)(&agent->lock);
	if (event->recv)
		ib_free_recv_mad(event->recv);
	kfree(event);
}

int kagent_next_event(struct kagent *agent, struct kagent_event *args)
{
	struct event *event = NULL;
	int err = 0;

	wait_event_interruptible_timeout(agent->wait, event || (event = take_event(agent)),
					 msecs_to_jiffies(args->wait_ms));
	if (!event)
		return -EAGAIN;
	if (event->recv)
		err = report_receive(event, u64_to_user_ptr(args->data), args->capacity);
	*args = event->report;
	free_event(agent, event);
	return err;
}

void kagent_drop_events(struct kagent *agent)
{
	struct event *event;

	while ((event = take_event(agent)))
		free_event(agent, event);
}
