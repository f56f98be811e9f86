# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154 # modules.sh sets $running_release.
# The values of loaded modules' parameters.
#
# A hidden parameter, such as ib_core's force_mr, has no file in sysfs, and the kernel keeps no record of how a module was
# loaded. Its value is therefore read from the kernel's memory, through /proc/kcore.

# peek ADDRESS BYTES d|u: the signed or unsigned number at that address of the kernel.
peek() {
	local type offset start size distance
	while read -r type offset start _ size _; do
		[[ $type == LOAD ]] || continue
		distance=$(($1 - start))
		((distance >= 0 && distance < size)) || continue
		dd if=/proc/kcore iflag=skip_bytes skip=$((offset + distance)) bs="$2" count=1 status=none |
			od -An -t "$3$2" | grep -oE -- '-?[0-9]+'
		return
	done < <(readelf -lW /proc/kcore 2>/dev/null)
	false
}

# hidden_value SYMBOLS ADDRESS: the value of the "struct kernel_param" there, if it is a number or a switch.
hidden_value() {
	local operations variable
	operations=$(peek $(($2 + 16)) 8 d) && variable=$(peek $(($2 + 32)) 8 d) || return
	case $(awk -v address="$(printf %x "$operations")" '$1 == address && $3 ~ /^param_ops_/ { print $3 }' <<<"$1") in
	*_bool | *_byte) peek "$variable" 1 u ;;
	*_short) peek "$variable" 2 d ;;
	*_ushort) peek "$variable" 2 u ;;
	*_int) peek "$variable" 4 d ;;
	*_uint | *_hexint) peek "$variable" 4 u ;;
	*_long) peek "$variable" 8 d ;;
	*_ulong | *_ullong) peek "$variable" 8 u ;;
	*) false ;;
	esac
}

# declared SYMBOLS MODULE: prints the name and the address of each parameter. If the kernel lists no data symbols, the
# stock module's file gives the names.
declared() {
	if [[ $1 == *param_ops_* ]]; then
		awk -v module="[$2]" '$4 == module && $3 !~ /^__param_(str|arr|string)_/ && sub(/^__param_/, "", $3) { print $3, "0x" $1 }' <<<"$1"
	else
		modinfo -p "$(file_of "$running_release" "$2" c | grep . || echo "$2")" | sed -n 's/^\([[:alnum:]_]*\):.*/\1 0/p'
	fi
}

# hidden_parameters MODULE...: prints "MODULE NAME VALUE" for each, with no value if it cannot be read.
hidden_parameters() {
	local symbols module name address
	symbols=$(grep -sE ' (__param_.*\]|param_ops_)' /proc/kallsyms) || true
	for module; do
		while read -r name address; do
			[[ -e /sys/module/$module/parameters/$name ]] || echo "$module $name $(hidden_value "$symbols" "$address" || true)"
		done < <(declared "$symbols" "$module")
	done
}

# unreadable_parameters HIDDEN: a reason not to switch for each line of hidden_parameters that has no value.
unreadable_parameters() {
	awk 'NF == 2 { print "the parameter " $2 " of " $1 " is hidden, and its value cannot be read through /proc/kallsyms and /proc/kcore:",
		"use ib-mad-stack default, and reboot" }' <<<"$1"
}

# module_options HIDDEN MODULE...: all their parameters, as lines for modprobe.d. ib_core's netns_mode follows
# "rdma system set".
module_options() {
	local module file value
	awk 'NF == 3 { print "options", $1, $2 "=" $3 }' <<<"$1"
	for module in "${@:2}"; do
		for file in "/sys/module/$module/parameters"/*; do
			[[ $file != */broken_invariants ]] || continue # A counter, not a setting.
			IFS= read -r value 2>/dev/null <"$file" || continue
			[[ $value != *' '* ]] || value=\"$value\"
			[[ -z $value || $value == '(null)' ]] || echo "options $module ${file##*/}=$value"
		done
	done
}
