// SPDX-License-Identifier: GPL-2.0
/* What the kernel's crates call, and a kernel without CONFIG_RUST does not have. */

#include <linux/printk.h>
#include <linux/uaccess.h>

#include "../format.h"

/*
 * The crates' calls of _printk are renamed to this. The format is a level and "%s: %pA", with the module's name, or
 * KERN_CONT and "%pA".
 */
int runtime_printk(const char *format, ...);
int runtime_printk(const char *format, ...)
{
	char text[RUST_MESSAGE_SIZE];
	const char *module = NULL;
	va_list list;

	va_start(list, format);
	if (printk_get_level(format) != 'c')
		module = va_arg(list, const char *);
	format_rust_message(text, va_arg(list, const void *));
	va_end(list);
	return _printk("%.2s%s%s%s", format, module ?: "", module ? ": " : "", text);
}

#ifdef INLINE_COPY_FROM_USER
unsigned long _copy_from_user(void *to, const void __user *from, unsigned long size)
{
	return _inline_copy_from_user(to, from, size);
}
#endif

#ifdef INLINE_COPY_TO_USER
unsigned long _copy_to_user(void __user *to, const void *from, unsigned long size)
{
	return _inline_copy_to_user(to, from, size);
}
#endif
