# SPDX-License-Identifier: GPL-2.0
#
# Kbuild's half of ../module.mk. $(IB_MAD_OBJECTS) is the folder in which our crates have been built for this kernel.

include $(IB_MAD_OBJECTS)/crates.vars

ccflags-y += -I$(IB_MAD_RS)/include -I$(IB_MAD_RS)/include/uapi

# Each Rust module links its own copy of our crates, which this joins into one object.
quiet_cmd_join_crates = LD      $@
      cmd_join_crates = $(LD) $(KBUILD_LDFLAGS) -r -o $@ $(crate-objects)

crate-objects := $(addprefix $(IB_MAD_OBJECTS)/,$(rdma-objs))
$(obj)/ib-mad-rs.o: $(crate-objects) FORCE
	$(call if_changed,join_crates)

# Kbuild does not let a module of several objects have a part with its own name, so NAME.rs gives NAME-crate.o.
$(obj)/%-crate.o: $(src)/%.rs FORCE
	+$(call if_changed_rule,rustc_o_rs)

# $(call rust-module,MODULE,OBJECT OF ITS CRATE)
define rust-module
$(1)-y += ib-mad-rs.o
RUSTFLAGS_$(2) += --crate-name $(subst -,_,$(notdir $(1))) $$(ulp-rustflags)
$(obj)/$(2): $(obj)/ib-mad-rs.o
endef

# Gives an object back if it comes from Rust. Of two sources with one name, Kbuild takes that in C.
if-rust = $(if $(wildcard $(src)/$(1:.o=.c)),,$(if $(wildcard $(src)/$(1:.o=.rs)),$(1)))

# $(call add-crate,MODULE,ITS OBJECTS FROM RUST)
add-crate = $(if $(word 2,$(2)),$(error $(1) can have one Rust crate, whose other files are named by "mod", not by $(1)-y: $(2)), \
	$(if $(2),$(call rust-module,$(1),$(2))))

# $(call add-crates,MODULE)
define add-crates
ifneq ($($(1)-y)$($(1)-objs),)
$(call add-crate,$(1),$(strip $(foreach part,$($(1)-y) $($(1)-objs),$(call if-rust,$(part)))))
else ifneq ($(call if-rust,$(1).o),)
$(1)-y := $(1)-crate.o
$(call rust-module,$(1),$(1)-crate.o)
endif
endef

$(foreach module,$(obj-m:.o=),$(eval $(call add-crates,$(module))))

ifdef RUST_IN_MODULES
runtime-source := $(IB_MAD_RS)/rust/compat/runtime
runtime-objects := $(IB_MAD_OBJECTS)/rust/compat/runtime
runtime-user := ib-mad-rs.o
include $(runtime-source)/link.mk
endif
