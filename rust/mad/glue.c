// SPDX-License-Identifier: GPL-2.0

/* What Rust cannot yet declare: module parameters, exported symbols, and who owns an address. */

#include <linux/kallsyms.h>
#include <linux/module.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_mad_ext.h>

int ib_mad_send_queue_size = 128;
module_param_named(send_queue_size, ib_mad_send_queue_size, int, 0444);
MODULE_PARM_DESC(send_queue_size, "MADs that the send queue of QP0 or QP1 holds (64 to 8192)");

int ib_mad_recv_queue_size = 512;
module_param_named(recv_queue_size, ib_mad_recv_queue_size, int, 0444);
MODULE_PARM_DESC(recv_queue_size, "MADs that the receive queue of QP0 or QP1 holds (64 to 8192)");

EXPORT_SYMBOL(ib_create_send_mad);
EXPORT_SYMBOL(ib_free_recv_mad);
EXPORT_SYMBOL(ib_free_send_mad);
EXPORT_SYMBOL(ib_get_mad_data_offset);
EXPORT_SYMBOL(ib_get_rmpp_segment);
EXPORT_SYMBOL(ib_is_mad_class_rmpp);
EXPORT_SYMBOL(ib_mad_kernel_rmpp_agent);
EXPORT_SYMBOL(ib_modify_mad);
EXPORT_SYMBOL(ib_post_send_mad);
EXPORT_SYMBOL(ib_register_mad_agent);
EXPORT_SYMBOL(ib_response_mad);
EXPORT_SYMBOL(ib_unregister_mad_agent);

EXPORT_SYMBOL_GPL(ib_mad_ext);

/* Writes the name of the module whose code lies at @address, or "kernel". */
void ib_mad_module_name(unsigned long address, char *name, size_t size);
void ib_mad_module_name(unsigned long address, char *name, size_t size)
{
	char symbol[KSYM_SYMBOL_LEN];
	char *module;

	/* The text is "function [module]". No exported function gives the module alone. */
	sprint_symbol_no_offset(symbol, address);
	module = strrchr(symbol, '[');
	if (module)
		strreplace(++module, ']', '\0');
	strscpy(name, module ?: "kernel", size);
}
