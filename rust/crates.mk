# SPDX-License-Identifier: GPL-2.0
#
# What Kbuild lacks for modules of several crates: dependencies between crates, and bindgen out of tree.

# $(call bare-crate,OBJECT,NAME[,NAMES OF THE CRATES IT USES])
# Kbuild's own `modfile` would be several words for an object that several modules link.
define bare-crate
crate-object-$(2) := $(obj)/$(1)
$(obj)/$(1): private modfile = $(2)
RUSTFLAGS_$(1) += --crate-name $(2) --emit=metadata=$(obj)/lib$(2).rmeta -L $(obj) $(addprefix --extern ,$(3))
$(obj)/$(1): $(foreach name,$(3),$(crate-object-$(name)))
endef

# The crates that the newest kernel gives to every crate, and that we have to supply on this one.
standard-crates :=
include $(src)/rust/compat/compat.mk
$(eval $(call bare-crate,rust/proto/lib.o,mad_proto,$(standard-crates)))
$(eval $(call bare-crate,rust/bindings/lib.o,rdma_bindings,$(standard-crates)))
$(eval $(call bare-crate,rust/compat/lib.o,compat,rdma_bindings $(standard-crates)))

# $(call crate,OBJECT,NAME[,NAMES OF THE CRATES IT USES]): a crate that sees rust/compat as `kernel`.
define crate
$(call bare-crate,$(1),$(2),$(3) $(standard-crates))
RUSTFLAGS_$(1) += --extern kernel=$(obj)/libcompat.rmeta $(compat-rustflags)
$(obj)/$(1): $(crate-object-compat)
endef

# The objects that a module links to use the `rdma` crate.
rdma-objs := rust/bindings/lib.o rust/bindings/helpers.o $(compat-objs) rust/proto/lib.o rust/rdma/lib.o rust/rdma/invariant.o

# What rust/module.mk needs to know of this build, to compile and link a crate in another folder.
define crates-vars
rdma-objs := $(rdma-objs)
ulp-rustflags := -L $(abspath $(obj)) $(addprefix --extern ,mad_proto rdma_bindings rdma $(standard-crates)) \
	--extern kernel=$(abspath $(obj))/libcompat.rmeta $(compat-rustflags)
endef

always-y += crates.vars
$(obj)/crates.vars: FORCE
	@:$(file >$@,$(crates-vars))

# Clang knows few of GCC's code generation flags. These are the ones that decide types and layouts.
bindgen-c-flags = $(NOSTDINC_FLAGS) $(LINUXINCLUDE) -Wp,-MMD,$(depfile) \
	$(filter -D% -I% -std=% -m64 -mfentry -fms-extensions -fshort-wchar -funsigned-char -fcf-protection=%, \
		$(KBUILD_CPPFLAGS) $(KBUILD_CFLAGS) $(ccflags-y)) \
	$(if $(CONFIG_ARM64),--target=aarch64-linux-gnu) -DMODULE -DKBUILD_MODNAME='"rdma"' -D__BINDGEN__ -fno-builtin -w

# Zero is valid for each structure and union, since bindgen makes enums integers and function pointers optional.
ifneq ($(call kernel-has-crate,pin_init),)
bindgen-zeroable := $(foreach kind,struct union,--with-derive-custom-$(kind) '.*=pin_init::MaybeZeroable')
make-zeroable = 's/pub struct __BindgenOpaqueArray[0-9]* *< *T *> *\( *pub T *\) *;/$(pound)[derive(Zeroable)] &/'
else
make-zeroable = -z 's/(($(pound) *\[[^]]*\]\s*)*)pub (struct|union) (\w+) *\{/unsafe impl Zeroable for \4 {}\n&/g'
endif

quiet_cmd_rdma_bindgen = BINDGEN $@
      cmd_rdma_bindgen = $(BINDGEN) $< -o $@ --rust-target 1.85 $(bindgen-zeroable) \
	$(shell grep -hEv '^$(pound)|^$$' $(src)/rust/bindings/bindgen_parameters) -- $(bindgen-c-flags); \
	sed -Ei $(make-zeroable) $@

rdma-generated := $(obj)/rust/bindings/generated.rs
targets += rust/bindings/generated.rs
export RDMA_BINDINGS := $(abspath $(rdma-generated))

$(rdma-generated): $(src)/rust/bindings/bindings.h FORCE
	$(call if_changed_dep,rdma_bindgen)

$(obj)/rust/bindings/lib.o: $(rdma-generated)

# With IB_MAD_DOC=FOLDER, rustdoc runs on the crates that a ULP uses. The second links to the first.
ifdef IB_MAD_DOC
quiet_cmd_rdma_rustdoc = RUSTDOC $<
      cmd_rdma_rustdoc = $(filter-out --emit=% --out-dir $(dir $@), \
	$(subst $(RUSTC_OR_CLIPPY) ,$(RUSTDOC) ,$(rust_common_cmd)) $(RUSTFLAGS_rust/$*/lib.o)) \
	--output $(IB_MAD_DOC) $<

always-y += rust/proto/doc rust/rdma/doc
$(obj)/rust/rdma/doc: $(obj)/rust/proto/doc
$(obj)/rust/%/doc: $(src)/rust/%/lib.rs $(obj)/rust/%/lib.o FORCE
	$(call cmd,rdma_rustdoc)
endif
