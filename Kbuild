# SPDX-License-Identifier: GPL-2.0

include $(src)/rust/crates.mk

linux-core := $(srctree)/drivers/infiniband/core

ccflags-y := -I$(src)/include -I$(src)/include/uapi -I$(linux-core)

$(eval $(call crate,rust/bindings/lib.o,rdma_bindings))

ifdef IB_MAD_TESTS
-include $(src)/tests/kernel.mk
endif
