# SPDX-License-Identifier: GPL-2.0
#
# Builds rust/compat, and the crates that the newest kernel has and this one lacks.

compat-objs := rust/compat/lib.o rust/compat/helpers.o

kernel-has-crate = $(wildcard $(objtree)/rust/lib$(1).rmeta)

# The file holds "lacks_NAME" for each probe that fails.
lacks-file := $(obj)/rust/compat/lacks
lacks = $(call read-file,$(lacks-file))
targets += rust/compat/lacks

quiet_cmd_compat_probe = PROBE   $@
      cmd_compat_probe = $(src)/rust/compat/probe env $(filter-out --emit=%,$(rust_common_cmd)) \
	--emit=metadata=$@.rmeta >$@

$(lacks-file): private part-of-module := y
$(lacks-file): private modfile = probe
$(lacks-file): private RUSTC_OR_CLIPPY = $(RUSTC)
$(lacks-file): $(src)/rust/compat/probes $(objtree)/rust/libkernel.rmeta FORCE
	$(call if_changed,compat_probe)

$(addprefix $(obj)/,$(compat-objs)): $(lacks-file)
RUSTFLAGS_rust/compat/lib.o = $(addprefix --cfg ,$(lacks))
CFLAGS_rust/compat/helpers.o = $(addprefix -D,$(lacks))

ifeq ($(call kernel-has-crate,pin_init),)
$(eval $(call bare-crate,rust/compat/pin_init.o,pin_init))
compat-objs += rust/compat/pin_init.o
standard-crates += pin_init
# This kernel's `pin_init!` recurses several times for each field.
compat-rustflags := -Zcrate-attr='recursion_limit="512"'
endif

ifeq ($(call kernel-has-crate,zerocopy),)
zerocopy := $(abspath $(obj))/zerocopy
zerocopy-lock := $(src)/rust/compat/zerocopy/Cargo.lock

# In a package, scripts/vendor-crates has put the sources beside the lock file, so cargo needs no network.
quiet_cmd_compat_cargo = CARGO   $@
      cmd_compat_cargo = cd $(dir $<); unset RUSTC_BOOTSTRAP MAKEFLAGS; \
	cargo build -q --locked --target-dir $(zerocopy)/target -p zerocopy-derive; \
	source=$$(cargo metadata -q --locked --format-version 1 | grep -oE '/[^"]*/zerocopy(-[0-9.]+)?/src/lib[.]rs'); \
	mkdir -p $(zerocopy)/src; cp -r "$${source%/src/lib.rs}/." $(zerocopy)/; \
	cp $(zerocopy)/target/debug/libzerocopy_derive.so $(abspath $@)

$(obj)/libzerocopy_derive.so: $(zerocopy-lock) $(objtree)/rust/libkernel.rmeta
	$(call cmd,compat_cargo)

zerocopy-obj := zerocopy/src/lib.o
$(obj)/$(zerocopy-obj:.o=.rs): $(obj)/libzerocopy_derive.so ;
$(eval $(call bare-crate,$(zerocopy-obj),zerocopy))
$(obj)/$(zerocopy-obj): private RUSTC_OR_CLIPPY = CARGO_PKG_VERSION=0.8 $(RUSTC)
RUSTFLAGS_$(zerocopy-obj) += --cap-lints=allow --cfg no_fp_fmt_parse
compat-objs += $(zerocopy-obj)
standard-crates += zerocopy zerocopy_derive
crate-object-zerocopy_derive := $(obj)/libzerocopy_derive.so
endif

ifdef RUST_IN_MODULES
include $(src)/rust/compat/runtime/objects.mk
endif
