# SPDX-License-Identifier: GPL-2.0
# Builds the C samples. They need libibumad's development files.

OUT := ../build/samples
CFLAGS := -O2 -Wall -Wextra -Werror -I../include/uapi

all: $(patsubst %.c,$(OUT)/%,$(wildcard *.c))

$(OUT)/%: %.c number.h ../include/uapi/rdma/ib_user_mad_ext.h
	@mkdir -p $(OUT)
	$(CC) $(CFLAGS) -o $@ $< -libumad

.PHONY: all
