# SPDX-License-Identifier: GPL-2.0

obj-m := srp_discover.o
srp_discover-y := lib.o

IB_MAD_RS ?= /usr/share/ib-mad-rs
include $(IB_MAD_RS)/module.mk
