// SPDX-License-Identifier: GPL-2.0
/* Posts and cancels in a loop, as ib_cm does, so that a benchmark sees no system calls. */
#include "agent.h"

#define CHURN_TIMEOUT_MS	600000
/* The loop waits for its completions after so many cancels. */
#define CHURN_BURST		64

void kagent_churn_handler(struct ib_mad_agent *mad, struct ib_mad_send_wc *wc)
{
	struct kagent *agent = mad->context;
	bool cancelled = wc->send_buf->context[0];

	WARN_ON_ONCE(wc->status != IB_WC_WR_FLUSH_ERR);
	rdma_destroy_ah(wc->send_buf->ah, 0);
	ib_free_send_mad(wc->send_buf);
	if (cancelled && atomic_dec_and_test(&agent->cancelling))
		wake_up(&agent->wait);
}

static int post_request(struct kagent *agent, struct kagent_churn *args)
{
	struct ib_mad_agent *mad = agent->mad;
	struct rdma_ah_attr attr = {
		.type = rdma_ah_find_type(mad->device, mad->port_num),
		.port_num = mad->port_num,
	};
	struct ib_mad_send_buf *buf;
	struct ib_mad_hdr *hdr;
	struct ib_ah *ah;
	int err;

	rdma_ah_set_dlid(&attr, args->dlid);
	ah = rdma_create_ah(mad->qp->pd, &attr, 0);
	if (IS_ERR(ah))
		return PTR_ERR(ah);
	buf = ib_create_send_mad(mad, 1, 0, 0, IB_MGMT_MAD_HDR, IB_MGMT_MAD_DATA,
				 GFP_ATOMIC, IB_MGMT_BASE_VERSION);
	if (IS_ERR(buf)) {
		err = PTR_ERR(buf);
		goto destroy_ah;
	}

	hdr = buf->mad;
	hdr->base_version = IB_MGMT_BASE_VERSION;
	hdr->mgmt_class = args->mgmt_class;
	hdr->class_version = 1;
	hdr->method = IB_MGMT_METHOD_GET;
	hdr->tid = cpu_to_be64((u64)mad->hi_tid << 32 | agent->next_tid++);
	buf->ah = ah;
	buf->timeout_ms = CHURN_TIMEOUT_MS;
	buf->context[0] = args->cancel ? agent : NULL;
	err = ib_post_send_mad(buf, NULL);
	if (err)
		goto free_buf;
	if (!args->cancel)
		return 0;
	atomic_inc(&agent->cancelling);
	return ib_modify_mad(buf, 0);

free_buf:
	ib_free_send_mad(buf);
destroy_ah:
	rdma_destroy_ah(ah, 0);
	return err;
}

int kagent_churn(struct kagent *agent, struct kagent_churn *args)
{
	int err = 0;
	u32 done;

	guard(mutex)(&agent->mutex);
	if (!agent->mad || !(agent->options & KAGENT_CHURNING))
		return -ENXIO;
	for (done = 1; done <= args->count && !err; done++) {
		err = post_request(agent, args);
		if (!err && (done % CHURN_BURST == 0 || done == args->count))
			err = wait_event_killable(agent->wait, !atomic_read(&agent->cancelling));
	}
	return err;
}
