/* SPDX-License-Identifier: GPL-2.0 */
/* What printk's %pA does, for a kernel without CONFIG_RUST. */

#include <linux/minmax.h>

/* Longer messages are cut. */
#define RUST_MESSAGE_SIZE 256

/* The kernel crate's. Like snprintf, it counts what does not fit, but it writes no NUL. */
char *rust_fmt_argument(char *text, char *end, const void *arguments);

static inline void format_rust_message(char text[static RUST_MESSAGE_SIZE], const void *arguments)
{
	char *last = text + RUST_MESSAGE_SIZE - 1;
	char *end = rust_fmt_argument(text, last, arguments);

	*min(end, last) = '\0';
}
