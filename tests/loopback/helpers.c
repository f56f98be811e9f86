// SPDX-License-Identifier: GPL-2.0
/* The macros and inline functions that the loopback HCA needs. See helpers.rs. */
#include <linux/irq_work.h>
#include <rdma/ib_verbs.h>

struct ib_device *loopback_alloc_device(size_t size);
int loopback_make_switch(struct ib_device *device);
void loopback_init_interrupt(struct irq_work *work, void (*handler)(struct irq_work *));
bool loopback_can_sleep(void);
unsigned int loopback_cpu(void);
bool loopback_interrupts_were_on(void);
void loopback_end_probe(void);

struct ib_device *loopback_alloc_device(size_t size)
{
#ifdef ib_alloc_device_with_net
	return _ib_alloc_device(size, &init_net);
#else
	return _ib_alloc_device(size);
#endif
}

/*
 * ib_core keeps port data only for port 0 of a switch, yet its SA client reads
 * that of port 1, and the C MAD layer that of the external ports. So have the
 * array allocated while the device still looks like an adapter.
 */
int loopback_make_switch(struct ib_device *device)
{
	int err = ib_device_set_netdev(device, NULL, 1);
	struct ib_port_data *port0 = device->port_data;

	if (err)
		return err;
	port0->ib_dev = device;
	spin_lock_init(&port0->pkey_list_lock);
	INIT_LIST_HEAD(&port0->pkey_list);
	spin_lock_init(&port0->netdev_lock);
	device->is_switch = 1;
	return 0;
}

void loopback_init_interrupt(struct irq_work *work, void (*handler)(struct irq_work *))
{
	init_irq_work(work, handler);
}

bool loopback_can_sleep(void)
{
	return !in_atomic() && !irqs_disabled() && !rcu_preempt_depth();
}

unsigned int loopback_cpu(void)
{
	return raw_smp_processor_id();
}

static void do_nothing(struct irq_work *work)
{
}

static struct irq_work probe = IRQ_WORK_INIT_HARD(do_nothing);

/* Raises an interrupt, and tells whether the one of the call before has been taken. */
bool loopback_interrupts_were_on(void)
{
	return irq_work_queue(&probe);
}

void loopback_end_probe(void)
{
	irq_work_sync(&probe);
}
