# SPDX-License-Identifier: GPL-2.0
#
# For a Kbuild that knows no MO=, and builds an external module in its source folder. scripts/lib.sh gives it the
# output folder as that, with a Kbuild file that sets $(src) and includes this one.

include $(firstword $(wildcard $(src)/Kbuild) $(src)/Makefile)

$(obj)/%.o: $(src)/%.c FORCE
	$(call if_changed_rule,cc_o_c)

$(obj)/%.o: $(src)/%.rs FORCE
	+$(call if_changed_rule,rustc_o_rs)

# This Kbuild also names each crate after its file, and rustc takes only one name.
$(obj)/%.o: private cmd_rustc_o_rs = \
	$(subst --crate-name $(basename $(@F)) --sysroot,--sysroot,$(rust_common_cmd)) --emit=obj=$@ $< $(cmd_objtool)

$(shell mkdir -p $(obj) $(addprefix $(obj)/,$(sort $(dir $(targets) $(foreach module,$(obj-m),$($(module:.o=-y)))))))
