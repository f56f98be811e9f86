// SPDX-License-Identifier: GPL-2.0

/*
 * The kernel's side of mad_proto::invariant. The Rust crates that several modules link keep no state, so each module
 * has its warning and its counter here.
 */

#include <linux/atomic.h>
#include <linux/bug.h>
#include <linux/moduleparam.h>
#include <linux/sysfs.h>

static atomic_long_t broken_invariants;

void rdma_invariant_broken(const char *file, size_t len, u32 line);
void rdma_invariant_broken(const char *file, size_t len, u32 line)
{
	WARN(atomic_long_inc_return(&broken_invariants) == 1, "%.*s:%u: an invariant is broken\n", (int)len, file, line);
}

static int refuse(const char *text, const struct kernel_param *param)
{
	return -EPERM;
}

static int show(char *text, const struct kernel_param *param)
{
	return sysfs_emit(text, "%ld\n", atomic_long_read(&broken_invariants));
}

static const struct kernel_param_ops counter_ops = { .set = refuse, .get = show };
module_param_cb(broken_invariants, &counter_ops, NULL, 0444);
MODULE_PARM_DESC(broken_invariants, "How often the module has found a bug in itself (read-only)");
