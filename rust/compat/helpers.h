/* SPDX-License-Identifier: GPL-2.0 */
/* The C side of the stand-ins. bindgen reads this, and helpers.c defines those that the kernel needs. */

#include <linux/cdev.h>
#include <linux/irq_work.h>
#include <linux/miscdevice.h>
#include <linux/poll.h>
#include <linux/vmalloc.h>

void compat_dev_print(char level, const struct device *device, const void *arguments);
void compat_fsleep(unsigned long microseconds);
void compat_init_completion(struct completion *completion);
s64 compat_ktime_get_real(void);
void compat_poll_queue_free(void *queue);
void compat_poll_wait(struct file *file, void *queue, void *table);
void compat_spin_lock_irq(spinlock_t *lock);
bool compat_spin_trylock_irq(spinlock_t *lock);
void compat_spin_unlock_irq(spinlock_t *lock);
