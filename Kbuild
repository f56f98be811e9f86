# SPDX-License-Identifier: GPL-2.0

include $(src)/rust/crates.mk

obj-m := ib_core.o ib_umad.o

# ib_core is the kernel's own, less the C MAD layer. Its file list comes from the kernel's Makefile.
linux-core := $(srctree)/drivers/infiniband/core
linux-core-objs := $(shell printf 'include $(linux-core)/Makefile\n$$(info $$(ib_core-y))\nall:;@:' | \
	MAKEFLAGS= $(MAKE) -s -f $(objtree)/include/config/auto.conf -f - all)

ib_core-y := $(addprefix linux/,$(filter-out mad.o smi.o agent.o mad_rmpp.o,$(linux-core-objs))) \
	rust/mad/lib.o rust/mad/glue.o rust/mad/trace.o $(rdma-objs)
ib_umad-y := rust/umad/lib.o rust/umad/trace.o $(rdma-objs)

$(obj)/linux/%.o: $(linux-core)/%.c FORCE
	$(call if_changed_rule,cc_o_c)

ccflags-y := -I$(src)/include -I$(src)/include/uapi -I$(linux-core)

$(eval $(call crate,rust/proto/lib.o,mad_proto))
$(eval $(call crate,rust/bindings/lib.o,rdma_bindings))
$(eval $(call crate,rust/rdma/lib.o,rdma,mad_proto rdma_bindings))
$(eval $(call crate,rust/mad/lib.o,ib_mad,mad_proto rdma_bindings rdma))
$(eval $(call crate,rust/umad/lib.o,ib_umad,mad_proto rdma_bindings rdma))

ifdef IB_MAD_TESTS
-include $(src)/tests/kernel.mk
endif
