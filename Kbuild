# SPDX-License-Identifier: GPL-2.0

include $(src)/rust/crates.mk

obj-m := ib_core.o ib_umad.o

# ib_core is the kernel's own, less the C MAD layer. Its file list comes from the kernel's Makefile.
linux-source := $(if $(wildcard $(srctree)/drivers/infiniband/core/device.c),$(srctree),$(realpath $(objtree)/source))
linux-core := $(linux-source)/drivers/infiniband/core
linux-core-objs := $(shell printf 'include $(linux-core)/Makefile\n$$(info $$(ib_core-y))\nall:;@:' | \
	MAKEFLAGS= $(MAKE) -s -f $(objtree)/include/config/auto.conf -f - all)

ib_core-y := $(addprefix linux/,$(filter-out mad.o smi.o agent.o mad_rmpp.o,$(linux-core-objs))) \
	rust/mad/lib.o rust/mad/glue.o rust/mad/trace.o $(rdma-objs)
ib_umad-y := rust/umad/lib.o rust/umad/trace.o $(rdma-objs)

$(obj)/linux/%.o: $(linux-core)/%.c FORCE
	$(call if_changed_rule,cc_o_c)

# Drivers check a CRC for each symbol, which depends on the types that the exporting file has seen. So the stock mad.c
# is compiled, though not linked, and its CRCs are noted for our exports. modpost takes the last one noted.
ifdef CONFIG_MODVERSIONS
targets += linux/mad.o
$(obj)/linux/mad.o: private part-of-module := y
$(obj)/rust/mad/glue.o: $(obj)/linux/mad.o
$(obj)/rust/mad/glue.o: private cmd_gen_symversions_c = $(call gen_symversions,c); \
	grep '^$(pound)SYMVER' $(obj)/linux/.mad.o.cmd >>$(dot-target).cmd
endif

ccflags-y := -I$(src)/include -I$(src)/include/uapi -I$(linux-core)

$(eval $(call crate,rust/rdma/lib.o,rdma,mad_proto rdma_bindings))
$(eval $(call crate,rust/mad/lib.o,ib_mad,mad_proto rdma_bindings rdma))
$(eval $(call crate,rust/umad/lib.o,ib_umad,mad_proto rdma_bindings rdma))

# A module outside this tree needs only the crates, and the CRC of ib_mad_ext, which compiling glue.c gives.
ifdef IB_MAD_CRATES
obj-m :=
always-y += $(rdma-objs) rust/mad/glue.o
$(addprefix $(obj)/,$(rdma-objs) rust/mad/glue.o): private part-of-module := y
endif
