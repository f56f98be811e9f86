// SPDX-License-Identifier: GPL-2.0

#include <linux/delay.h>
#include <linux/device.h>
#include <linux/percpu.h>

#include "format.h"
#include "helpers.h"

#ifdef lacks_device_print
void compat_dev_print(char level, const struct device *device, const void *arguments)
{
	const char prefix[] = { KERN_SOH_ASCII, level, '\0' };
	char text[RUST_MESSAGE_SIZE];

	if (IS_ENABLED(CONFIG_RUST)) {
		_dev_printk(prefix, device, "%pA", arguments);
	} else {
		format_rust_message(text, arguments);
		_dev_printk(prefix, device, "%s", text);
	}
}
#endif

#ifdef lacks_fsleep
void compat_fsleep(unsigned long microseconds)
{
	fsleep(microseconds);
}
#endif

#ifdef lacks_completion
void compat_init_completion(struct completion *completion)
{
	init_completion(completion);
}
#endif

#ifdef lacks_ktime_get_real
s64 compat_ktime_get_real(void)
{
	return ktime_get_real();
}
#endif

#ifdef lacks_poll
void compat_poll_wait(struct file *file, void *queue, void *table)
{
	poll_wait(file, queue, table);
}
#endif

#ifdef lacks_poll_box
struct compat_poll_queue {
	wait_queue_head_t head;
	struct rcu_head rcu;
};

/* epoll may still be looking at the queue, under RCU, after it has been told to let go. */
void compat_poll_queue_free(void *memory)
{
	struct compat_poll_queue *queue = memory;

	wake_up_pollfree(&queue->head);
	kfree_rcu(queue, rcu);
}
#endif

#ifdef lacks_spinlock_irq
/*
 * Rust may drop guards in any order, so flags that each guard saved would turn interrupts on too early. The first lock
 * that a CPU takes saves them, and the last one that it releases restores them. With PREEMPT_RT, handlers are threads
 * and spinlocks sleep, so interrupts stay on.
 */
static DEFINE_PER_CPU(unsigned int, locks_held);
static DEFINE_PER_CPU(unsigned long, saved_flags);

static void hold_interrupts(void)
{
	unsigned long flags;

	if (IS_ENABLED(CONFIG_PREEMPT_RT))
		return;
	local_irq_save(flags);
	if (__this_cpu_inc_return(locks_held) == 1)
		__this_cpu_write(saved_flags, flags);
}

static void release_interrupts(void)
{
	if (!IS_ENABLED(CONFIG_PREEMPT_RT) && __this_cpu_dec_return(locks_held) == 0)
		local_irq_restore(__this_cpu_read(saved_flags));
}

void compat_spin_lock_irq(spinlock_t *lock)
{
	hold_interrupts();
	spin_lock(lock);
}

bool compat_spin_trylock_irq(spinlock_t *lock)
{
	hold_interrupts();
	if (spin_trylock(lock))
		return true;
	release_interrupts();
	return false;
}

void compat_spin_unlock_irq(spinlock_t *lock)
{
	if (IS_ENABLED(CONFIG_PREEMPT_RT))
		return spin_unlock(lock);

	/* A task that was woken under the lock can preempt this one only once interrupts are on. */
	preempt_disable();
	spin_unlock(lock);
	release_interrupts();
	preempt_enable();
}
#endif
