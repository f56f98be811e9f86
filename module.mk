# SPDX-License-Identifier: GPL-2.0
#
# Builds kernel modules in Rust or in C that use ib-mad-rs, in any folder. Their Makefile sets obj-m and NAME-y as for
# Kbuild, and then includes this file. Documentation/developers/agents.md has the recipe and the variables.

ifdef IB_MAD_OBJECTS # Kbuild is reading that Makefile.
include $(IB_MAD_RS)/rust/module.mk
else

ib-mad-rs := $(dir $(lastword $(MAKEFILE_LIST)))
MAKEFLAGS += --no-print-directory

# Where the objects go, and where the finished modules do.
BUILD := build
MODULES := .

# DKMS names the kernel in KERNELRELEASE.
KVER ?= $(KERNELRELEASE)
export KDIR KVER

.PHONY: modules clean

modules:
	+@'$(ib-mad-rs)scripts/build-module' '$(BUILD)' '$(MODULES)'

clean:
	rm -rf $(addprefix '$(BUILD)'/,objects ib-mad-rs) $(addprefix '$(MODULES)'/,$(notdir $(obj-m:.o=.ko)))
	@[ ! -d '$(BUILD)' ] || rmdir --ignore-fail-on-non-empty '$(BUILD)'

endif
