/* SPDX-License-Identifier: GPL-2.0 */
#ifndef KAGENT_AGENT_H
#define KAGENT_AGENT_H

#include <linux/mutex.h>
#include <linux/spinlock.h>
#include <linux/wait.h>
#include <linux/xarray.h>
#include <rdma/ib_mad.h>

#include "kagent.h"

struct kagent {
	struct list_head node;		/* among the registered agents */
	struct mutex mutex;		/* serialises calls, and guards mad */
	struct ib_mad_agent *mad;
	u32 options;

	spinlock_t lock;		/* guards the rest, and each send */
	struct task_struct *caller;	/* who is inside post or modify */
	struct xarray sends;		/* changes under mutex */
	struct list_head events;
	wait_queue_head_t wait;
	bool closing;
	u32 pause_ms;
	u32 running[2];			/* send handlers and receive handlers */

	u32 next_tid;			/* of a churning agent, under mutex */
	atomic_t cancelling;		/* its cancels that have not completed */
};

/* It outlives its buffer, so that a stale id gets an error. */
struct kagent_send {
	struct ib_mad_send_buf *buf;
	struct ib_ah *ah;
	u32 id;
	u32 options;
	bool posted;
};

/* send.c */
int kagent_create(struct kagent *agent, struct kagent_create *args);
int kagent_post(struct kagent *agent, struct kagent_post *args);
int kagent_modify(struct kagent *agent, struct kagent_modify *args);
int kagent_free(struct kagent *agent, u32 id, bool even_if_posted);
void kagent_release_send(struct kagent_send *send);
void kagent_release_idle_sends(struct kagent *agent);

/* churn.c */
int kagent_churn(struct kagent *agent, struct kagent_churn *args);
void kagent_churn_handler(struct ib_mad_agent *mad, struct ib_mad_send_wc *wc);

/* event.c */
void kagent_send_handler(struct ib_mad_agent *mad, struct ib_mad_send_wc *wc);
void kagent_recv_handler(struct ib_mad_agent *mad, struct ib_mad_send_buf *buf,
			 struct ib_mad_recv_wc *recv);
int kagent_pause(struct kagent *agent, u32 ms);
int kagent_running(struct kagent *agent);
int kagent_next_event(struct kagent *agent, struct kagent_event *args);
void kagent_drop_events(struct kagent *agent);

#endif
