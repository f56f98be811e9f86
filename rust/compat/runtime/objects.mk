# SPDX-License-Identifier: GPL-2.0
#
# For a kernel without CONFIG_RUST: builds the C that its Rust crates call. link.mk links both into each module.

runtime-source := $(src)/rust/compat/runtime
runtime-objects := $(obj)/rust/compat/runtime
runtime-user := rust/compat/runtime/missing.o
include $(runtime-source)/link.mk

compat-objs += $(runtime-user)
RUSTFLAGS_rust/compat/lib.o += --cfg lacks_vmalloc

# The kernel's own C helpers, compiled as part of a module.
targets += rust/compat/runtime/helpers.o
CFLAGS_rust/compat/runtime/helpers.o := -ffunction-sections
CFLAGS_REMOVE_rust/compat/runtime/helpers.o := -Wmissing-prototypes -Wmissing-declarations $(CC_FLAGS_FTRACE)
$(runtime-helpers): private part-of-module := y
$(runtime-helpers): $(objtree)/rust/helpers/helpers.c FORCE
	$(call if_changed_rule,cc_o_c)
