# SPDX-License-Identifier: GPL-2.0
# The modules that only tests load. "make IB_MAD_TESTS=1" in the folder above builds them, and the samples.

obj-m += ib_loopback.o
ib_loopback-y := loopback/loopback.o loopback/helpers.o

obj-m += ib_mad_compat.o
ib_mad_compat-y := compat/lib.o compat/helpers.o

obj-m += ib_mad_kagent.o
ib_mad_kagent-y := $(addprefix kagent/,main.o send.o event.o churn.o)

obj-m += ib_mad_ulp.o
ib_mad_ulp-y := ulp/lib.o

ifdef IB_MAD_OBJECTS # Kbuild is reading this file.
export RDMA_EXAMPLES := $(abspath $(obj))/examples.rs
$(obj)/ulp/lib.o: $(obj)/examples.rs
$(obj)/examples.rs: $(IB_MAD_RS)/scripts/doc-examples $(IB_MAD_OBJECTS)/rust/rdma/lib.o
	$(Q)$< >$@
endif

IB_MAD_RS ?= ..
include $(IB_MAD_RS)/module.mk
