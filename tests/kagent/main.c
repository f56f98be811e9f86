// SPDX-License-Identifier: GPL-2.0
/*
 * A MAD agent for tests, which stands for the kernel's unmodified C users: it
 * needs only <rdma/ib_mad.h>. This file has its device file and registration.
 */
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/unaligned.h>
#include <rdma/ib_mad_ext.h>

#include "agent.h"

/* Guards devices and agents, and is held while an agent comes or goes. */
static DEFINE_MUTEX(registry_mutex);
static DEFINE_XARRAY(devices);
static LIST_HEAD(agents);

static struct ib_device *find_device(const char *name)
{
	struct ib_device *device;
	unsigned long index;

	xa_for_each(&devices, index, device)
		if (!strncmp(dev_name(&device->dev), name, IB_DEVICE_NAME_MAX))
			return device;
	return NULL;
}

/* As ib_register_mad_agent(), but with the flags of the extensions. */
static struct ib_mad_agent *
register_extended(struct ib_device *device, u32 port, enum ib_qp_type qp_type,
		  struct ib_mad_reg_req *req, u8 rmpp_version, ib_mad_send_handler send,
		  ib_mad_recv_handler recv, void *context, u32 flags)
{
	const struct ib_mad_ext_ops *ext = symbol_get(ib_mad_ext);
	struct ib_mad_agent_attr attr = {
		.size = sizeof(attr),
		.flags = flags,
		.port_num = port,
		.qp_type = qp_type,
		.rmpp_version = rmpp_version,
		.req = req,
		.send_handler = send,
		.recv_handler = recv,
		.context = context,
	};
	struct ib_mad_agent *mad;

	if (!ext)
		return ERR_PTR(-EOPNOTSUPP);
	mad = ext->register_agent(device, &attr);
	symbol_put(ib_mad_ext);
	return mad;
}

static int kagent_register(struct kagent *agent, struct kagent_register *args)
{
	bool request = args->mgmt_class || args->options & KAGENT_ALWAYS_REQUEST;
	struct ib_mad_reg_req req = {
		.mgmt_class = args->mgmt_class,
		.mgmt_class_version = args->class_version,
	};
	struct ib_device *device;
	struct ib_mad_agent *mad;

	guard(mutex)(&registry_mutex);
	guard(mutex)(&agent->mutex);
	if (agent->mad)
		return -EBUSY;
	device = find_device(args->device);
	if (!device)
		return -ENXIO;

	put_unaligned_be24(args->oui, req.oui);
	bitmap_from_arr64(req.method_mask, args->methods, IB_MGMT_MAX_METHODS);
	agent->options = args->options;
	mad = (args->options & KAGENT_EXTENDED ? register_extended : ib_register_mad_agent)(
		device, args->port, args->qp_type,
		request ? &req : NULL, args->rmpp_version,
		args->options & KAGENT_CHURNING ? kagent_churn_handler :
		args->options & KAGENT_NO_SEND_HANDLER ? NULL : kagent_send_handler,
		args->options & KAGENT_NO_RECV_HANDLER ? NULL : kagent_recv_handler,
		agent, args->flags);
	if (IS_ERR(mad))
		return PTR_ERR(mad);

	WARN_ON(mad->device != device || mad->port_num != args->port);
	WARN_ON(mad->context != agent || mad->rmpp_version != args->rmpp_version);
	WARN_ON(mad->qp->qp_type != args->qp_type || mad->qp->pd->device != device);
	args->hi_tid = mad->hi_tid;
	args->kernel_rmpp = ib_mad_kernel_rmpp_agent(mad);
	agent->mad = mad;
	list_add(&agent->node, &agents);
	return 0;
}

/* Other calls go on while this waits: one may free the buffer it waits for. */
static void kagent_unregister(struct kagent *agent)
{
	struct ib_mad_agent *mad;

	lockdep_assert_held(&registry_mutex);
	scoped_guard(mutex, &agent->mutex) {
		mad = agent->mad;
		agent->mad = NULL;
	}
	if (!mad)
		return;
	ib_unregister_mad_agent(mad);
	list_del(&agent->node);
}

static void kagent_close(struct kagent *agent)
{
	kagent_release_idle_sends(agent);
	kagent_unregister(agent);
}

static int kagent_classify(struct kagent_classify *args)
{
	struct ib_mad_hdr hdr;

	memcpy(&hdr, args->header, sizeof(hdr));
	args->is_response = !!ib_response_mad(&hdr);
	args->is_rmpp = !!ib_is_mad_class_rmpp(hdr.mgmt_class);
	args->data_offset = ib_get_mad_data_offset(hdr.mgmt_class);
	return 0;
}

/* Evaluates @call with the argument copied to args, then copies that back. */
#define WITH_ARGS(type, call) ({					\
	long result = -EFAULT;						\
	type args;							\
									\
	if (!copy_from_user(&args, user, sizeof(args))) {		\
		result = (call);					\
		if (copy_to_user(user, &args, sizeof(args)))		\
			result = -EFAULT;				\
	}								\
	result;								\
})

static long kagent_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	struct kagent *agent = file->private_data;
	void __user *user = (void __user *)arg;

	switch (cmd) {
	case KAGENT_REGISTER:
		return WITH_ARGS(struct kagent_register, kagent_register(agent, &args));
	case KAGENT_UNREGISTER:
		scoped_guard(mutex, &registry_mutex)
			kagent_unregister(agent);
		return 0;
	case KAGENT_CREATE:
		return WITH_ARGS(struct kagent_create, kagent_create(agent, &args));
	case KAGENT_POST:
		return WITH_ARGS(struct kagent_post, kagent_post(agent, &args));
	case KAGENT_MODIFY:
		return WITH_ARGS(struct kagent_modify, kagent_modify(agent, &args));
	case KAGENT_FREE:
	case KAGENT_RECLAIM:
		return WITH_ARGS(u32, kagent_free(agent, args, cmd == KAGENT_RECLAIM));
	case KAGENT_EVENT:
		return WITH_ARGS(struct kagent_event, kagent_next_event(agent, &args));
	case KAGENT_PAUSE:
		return WITH_ARGS(u32, kagent_pause(agent, args));
	case KAGENT_RUNNING:
		return kagent_running(agent);
	case KAGENT_CHURN:
		return WITH_ARGS(struct kagent_churn, kagent_churn(agent, &args));
	case KAGENT_CLASSIFY:
		return WITH_ARGS(struct kagent_classify, kagent_classify(&args));
	default:
		return -ENOTTY;
	}
}

static int kagent_open(struct inode *inode, struct file *file)
{
	struct kagent *agent = kzalloc(sizeof(*agent), GFP_KERNEL);

	if (!agent)
		return -ENOMEM;
	mutex_init(&agent->mutex);
	spin_lock_init(&agent->lock);
	xa_init_flags(&agent->sends, XA_FLAGS_ALLOC1);
	INIT_LIST_HEAD(&agent->events);
	init_waitqueue_head(&agent->wait);
	file->private_data = agent;
	return 0;
}

static int kagent_release(struct inode *inode, struct file *file)
{
	struct kagent *agent = file->private_data;
	struct kagent_send *send;
	unsigned long id;

	scoped_guard(mutex, &registry_mutex)
		kagent_close(agent);
	kagent_drop_events(agent);
	xa_for_each(&agent->sends, id, send) {
		WARN(send->buf, "unregister left send %lu behind\n", id);
		kfree(send);
	}
	xa_destroy(&agent->sends);
	kfree(agent);
	return 0;
}

static const struct file_operations kagent_fops = {
	.owner = THIS_MODULE,
	.open = kagent_open,
	.release = kagent_release,
	.unlocked_ioctl = kagent_ioctl,
};

static struct miscdevice kagent_misc = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "ib_mad_kagent",
	.fops = &kagent_fops,
};

static int kagent_add_device(struct ib_device *device)
{
	guard(mutex)(&registry_mutex);
	return xa_insert(&devices, device->index, device, GFP_KERNEL);
}

static void kagent_remove_device(struct ib_device *device, void *data)
{
	struct kagent *agent, *next;

	guard(mutex)(&registry_mutex);
	xa_erase(&devices, device->index);
	list_for_each_entry_safe(agent, next, &agents, node)
		if (agent->mad->device == device)
			kagent_close(agent);
}

static struct ib_client kagent_client = {
	.name = "kagent",
	.add = kagent_add_device,
	.remove = kagent_remove_device,
};

static int __init kagent_init(void)
{
	int err = ib_register_client(&kagent_client);

	if (err)
		return err;
	err = misc_register(&kagent_misc);
	if (err)
		ib_unregister_client(&kagent_client);
	return err;
}

static void __exit kagent_exit(void)
{
	misc_deregister(&kagent_misc);
	ib_unregister_client(&kagent_client);
}

module_init(kagent_init);
module_exit(kagent_exit);
MODULE_DESCRIPTION("InfiniBand MAD agent for tests");
MODULE_LICENSE("GPL");
