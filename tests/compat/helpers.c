// SPDX-License-Identifier: GPL-2.0
/* What the checks observe from C: the state of interrupts, a size, a count, and a poller like epoll. */
#include <linux/device.h>
#include <linux/irq_work.h>
#include <linux/poll.h>

bool test_interrupts_are_off(void);
size_t test_irq_work_size(void);
u32 test_references(const struct device *device);
poll_table *test_poll_table(void);
u32 test_poll_events(void);

static struct wait_queue_entry poller;
static u32 events;

bool test_interrupts_are_off(void)
{
	return irqs_disabled();
}

size_t test_irq_work_size(void)
{
	return sizeof(struct irq_work);
}

u32 test_references(const struct device *device)
{
	return kref_read(&device->kobj.kref);
}

static int woken(struct wait_queue_entry *entry, unsigned int mode, int sync, void *key)
{
	events |= 1 | (__force u32)key_to_poll(key);
	if (key_to_poll(key) & POLLFREE)
		list_del_init(&entry->entry);
	return 0;
}

static void enqueue(struct file *file, wait_queue_head_t *queue, poll_table *table)
{
	init_waitqueue_func_entry(&poller, woken);
	add_wait_queue(queue, &poller);
}

poll_table *test_poll_table(void)
{
	static poll_table table;

	events = 0;
	init_poll_funcptr(&table, enqueue);
	return &table;
}

/* 1 once the poller has been woken, and the bits that it was woken with. */
u32 test_poll_events(void)
{
	return events;
}
