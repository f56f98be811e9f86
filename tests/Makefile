# SPDX-License-Identifier: GPL-2.0
# The modules that only tests load. "make IB_MAD_TESTS=1" in the folder above builds them, and the samples.

obj-m += ib_loopback.o
ib_loopback-y := loopback/loopback.o loopback/helpers.o

obj-m += ib_mad_compat.o
ib_mad_compat-y := compat/lib.o compat/helpers.o

obj-m += ib_mad_kagent.o
ib_mad_kagent-y := $(addprefix kagent/,main.o send.o event.o churn.o)

IB_MAD_RS ?= ..
include $(IB_MAD_RS)/module.mk
