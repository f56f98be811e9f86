/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Wrappers for the inline functions and macros that Rust cannot call.
 * bindgen reads this list as declarations, and helpers.c as definitions.
 */

#include <linux/cgroup.h>
#include <linux/memcontrol.h>
#include <linux/module.h>
#include <linux/nospec.h>
#include <linux/nsproxy.h>
#include <linux/random.h>
#include <linux/ratelimit.h>
#include <linux/sched/mm.h>
#include <linux/uaccess.h>
#include <net/net_namespace.h>
#include <rdma/ib_mad_ext.h>
#include <rdma/ib_verbs.h>

#ifndef HELPER
#define HELPER(type, name, parameters, ...) type rdma_helper_##name parameters;
#endif

/* Ports */
HELPER(u32, start_port, (const struct ib_device *dev), return rdma_start_port(dev))
HELPER(u32, end_port, (const struct ib_device *dev), return rdma_end_port(dev))
HELPER(enum rdma_ah_attr_type, ah_type, (struct ib_device *dev, u32 port), return rdma_ah_find_type(dev, port))
/* A task that is exiting has lost its namespaces by the time its files are released. */
HELPER(bool, visible, (const struct ib_device *dev),
       return current->nsproxy && rdma_dev_access_netns(dev, current->nsproxy->net_ns))
HELPER(bool, same_netns, (const struct ib_device *a, const struct ib_device *b),
       return rdma_dev_access_netns(a, read_pnet(&b->coredev.rdma_net)))
HELPER(const char *, device_name, (const struct ib_device *dev), return dev_name(&dev->dev))
HELPER(void *, client_data, (struct ib_device *dev, struct ib_client *client), return ib_get_client_data(dev, client))

/* Verbs */
HELPER(struct ib_qp *, create_qp, (struct ib_pd *pd, struct ib_qp_init_attr *attr),
       return ib_create_qp_kernel(pd, attr, "ib_core"))
HELPER(bool, pd_is_used, (struct ib_pd *pd), return atomic_read(&pd->usecnt))
HELPER(void, destroy_ah, (struct ib_ah *ah), rdma_destroy_ah(ah, RDMA_DESTROY_AH_SLEEPABLE))

/* DMA */
HELPER(int, dma_map, (struct ib_device *dev, void *cpu, size_t size, int direction, u64 *dma),
       *dma = ib_dma_map_single(dev, cpu, size, direction);
       return ib_dma_mapping_error(dev, *dma))
HELPER(void, dma_unmap, (struct ib_device *dev, u64 dma, size_t size, int direction),
       ib_dma_unmap_single(dev, dma, size, direction))
HELPER(void, dma_sync_for_cpu, (struct ib_device *dev, u64 dma, size_t size, int direction),
       ib_dma_sync_single_for_cpu(dev, dma, size, direction))
HELPER(void, dma_sync_for_device, (struct ib_device *dev, u64 dma, size_t size, int direction),
       ib_dma_sync_single_for_device(dev, dma, size, direction))
HELPER(bool, dma_need_sync, (struct ib_device *dev, u64 dma),
       return !ib_uses_virt_dma(dev) && (IS_ENABLED(CONFIG_DMA_API_DEBUG) || dma_need_sync(dev->dma_device, dma)))
HELPER(size_t, dma_alignment, (void), return max(dma_get_cache_alignment(), L1_CACHE_BYTES))

/* Time and work */
HELPER(void, cond_resched, (void), cond_resched())
HELPER(u64, jiffies, (void), return get_jiffies_64())
HELPER(struct workqueue_struct *, alloc_workqueue, (const char *name),
       return alloc_workqueue("%s", WQ_UNBOUND | WQ_HIGHPRI | WQ_MEM_RECLAIM, WQ_UNBOUND_MAX_ACTIVE, name))
HELPER(struct workqueue_struct *, system_workqueue, (void), return system_dfl_wq)
HELPER(void, init_delayed_work, (struct delayed_work *work, work_func_t run, struct lock_class_key *class),
       INIT_DELAYED_WORK(work, run);
       if (class)
		lockdep_init_map(&work->work.lockdep_map, "ib_mad_work", class, 0))
HELPER(void, mod_delayed_work, (struct workqueue_struct *queue, struct delayed_work *work, unsigned long delay),
       mod_delayed_work(queue, work, delay))
HELPER(void, queue_delayed_work, (struct workqueue_struct *queue, struct delayed_work *work, unsigned long delay),
       queue_delayed_work(queue, work, delay))
HELPER(bool, delayed_work_pending, (struct delayed_work *work), return delayed_work_pending(work))

/* Cgroups */
#ifdef CONFIG_CGROUPS
HELPER(u64, cgroup_id, (void), guard(rcu)(); return cgroup_id(task_dfl_cgroup(current)))
#else
HELPER(u64, cgroup_id, (void), return 0)
#endif
#ifdef CONFIG_MEMCG
HELPER(void *, memcg_get, (void),
       struct mem_cgroup *memcg = get_mem_cgroup_from_mm(current->mm);
       return memcg && parent_mem_cgroup(memcg) ? memcg : NULL)
HELPER(bool, memcg_has_room, (void *memcg, size_t bytes),
       for (struct mem_cgroup *at = memcg; at; at = parent_mem_cgroup(at))
		if (page_counter_read(&at->memory) + bytes / PAGE_SIZE >
		    min(READ_ONCE(at->memory.max), READ_ONCE(at->memory.high)) / 2)
			return false;
       return true)
#else
HELPER(void *, memcg_get, (void), return NULL)
HELPER(bool, memcg_has_room, (void *memcg, size_t bytes), return false)
#endif
HELPER(void, memcg_put, (void *memcg), mem_cgroup_put(memcg))
HELPER(void, memcg_charge, (void *memcg, void *object),
       struct mem_cgroup *before = set_active_memcg(memcg);
       kmem_cache_charge(object, GFP_NOWAIT | __GFP_NOWARN);
       set_active_memcg(before))

/* The rest */
HELPER(size_t, total_memory, (void), return totalram_pages() << PAGE_SHIFT)
HELPER(void, pagefault_disable, (void), pagefault_disable())
HELPER(void, pagefault_enable, (void), pagefault_enable())
HELPER(bool, capable_noaudit, (int capability), return ns_capable_noaudit(&init_user_ns, capability))
HELPER(struct kmem_cache *, cache_create, (const char *name, unsigned int size, unsigned int start, unsigned int len),
       return kmem_cache_create_usercopy(name, size, 0, 0, start, len, NULL))
HELPER(void *, cache_alloc, (struct kmem_cache *cache, gfp_t gfp), return kmem_cache_alloc(cache, gfp))
HELPER(void, sysfs_attr_init, (struct attribute *attr), sysfs_attr_init(attr))
HELPER(size_t, index_nospec, (size_t index, size_t size), return array_index_nospec(index, size))
HELPER(struct net *, get_current_net, (void), return current->nsproxy ? get_net(current->nsproxy->net_ns) : NULL)
HELPER(void, put_net, (struct net *net), if (net) put_net(net))
HELPER(void, ratelimit_init, (struct ratelimit_state *state), ratelimit_default_init(state))
HELPER(bool, ratelimit, (struct ratelimit_state *state), return ___ratelimit(state, "ib_mad"))
HELPER(u64, random, (void), return get_random_u64())

/* Members that only some series put in anonymous unions */
HELPER(void, set_show, (struct device_attribute *attr, ssize_t (*show)(struct device *, struct device_attribute *, char *)),
       attr->show = show)
HELPER(void, set_attrs, (struct attribute_group *group, struct attribute **attrs), group->attrs = attrs)
HELPER(void *, inode_cdev, (struct inode *inode), return inode->i_cdev)

/* The caller's module depends on ib_core, which keeps the table in place without this reference. */
HELPER(const struct ib_mad_ext_ops *, mad_ext, (void),
       const struct ib_mad_ext_ops *ops = __symbol_get("ib_mad_ext");
       if (ops)
		__symbol_put("ib_mad_ext");
       return ops)

#undef HELPER
