# SPDX-License-Identifier: GPL-2.0
# The modules that only tests load. Kbuild includes this when IB_MAD_TESTS is set.

obj-m += tests/ib_loopback.o
tests/ib_loopback-y := tests/loopback/loopback.o tests/loopback/helpers.o $(rdma-bindings-objs)
$(eval $(call crate,tests/loopback/loopback.o,ib_loopback,rdma_bindings))

obj-m += tests/ib_mad_compat.o
tests/ib_mad_compat-y := tests/compat/lib.o tests/compat/helpers.o $(rdma-bindings-objs)
$(eval $(call crate,tests/compat/lib.o,ib_mad_compat,rdma_bindings))

obj-m += tests/ib_mad_kagent.o
tests/ib_mad_kagent-y := $(addprefix tests/kagent/,main.o send.o event.o churn.o)

obj-m += samples/srp_discover.o
samples/srp_discover-y := samples/srp_discover/lib.o $(rdma-objs)
$(eval $(call crate,samples/srp_discover/lib.o,srp_discover,mad_proto rdma_bindings rdma))
