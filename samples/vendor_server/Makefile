# SPDX-License-Identifier: GPL-2.0

obj-m := vendor_server.o
vendor_server-y := lib.o

IB_MAD_RS ?= /usr/share/ib-mad-rs
include $(IB_MAD_RS)/module.mk
