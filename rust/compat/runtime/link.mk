# SPDX-License-Identifier: GPL-2.0
#
# For a kernel without CONFIG_RUST: each Rust module links what it uses of the kernel's crates, which
# scripts/prepare-kernel has built. Nothing of them is exported, so they need no symbol versions.
#
# The including file sets runtime-source to this folder, runtime-objects to where objects.mk has built it, and
# runtime-user to an object that every Rust module has.

runtime-helpers := $(runtime-objects)/helpers.o
runtime-crates := $(addprefix $(objtree)/rust/,core.o compiler_builtins.o ffi.o bindings.o uapi.o kernel.o)
runtime-script := $(runtime-source)/sections.lds
$(obj)/$(runtime-user): $(runtime-crates) $(runtime-helpers) $(runtime-script)

# The pruning fails if it drops a table that the kernel would have read. `ld -r` keeps the undefined symbols of the
# dropped code, and modpost would refuse them.
runtime = $(@:.o=.runtime)
link-runtime = \
	LC_ALL=C $(LD) $(KBUILD_LDFLAGS) -r --gc-sections --print-gc-sections -T $(runtime-script) \
		$$($(NM) -uj @$< | sed 's/^/-u /') -o $(runtime) $(runtime-crates) $(runtime-helpers) 2>$(runtime).log || \
		{ cat $(runtime).log >&2; false; }; \
	if grep -Ev "section '(\.(text|rodata|data|bss|debug|comment)|__patchable)" $(runtime).log >&2; then false; fi; \
	$(NM) -uj $(runtime) >$(runtime).undefined; \
	$(OBJCOPY) --strip-unneeded-symbols=$(runtime).undefined --redefine-sym _printk=runtime_printk $(runtime);

uses-rust = $(filter $(obj)/$(runtime-user),$^)
$(obj)/%.o: private cmd_ld_multi_m = $(if $(uses-rust),$(link-runtime)) \
	$(LD) $(ld_flags) -r -o $@ @$< $(if $(uses-rust),$(runtime)) $(cmd_objtool)
