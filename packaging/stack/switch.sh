# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash disable=SC2154 # modules.sh sets $running_release.
# Reloads the RDMA modules on another stack.

# The parameters go in a file, because udev may load a module before we do. Its name comes last, so its values win.
options_file=/run/modprobe.d/zzz-ib-mad-stack.conf

# Prints the modules that depend on this one, each after those that depend on it in turn, and then the module.
dependants() {
	local holder
	for holder in "/sys/module/$1/holders"/*; do dependants "${holder##*/}"; done
	echo "$1"
}

unloading_order() { [[ ! -d /sys/module/ib_core ]] || dependants ib_core | awk '!seen[$0]++'; }

unload() {
	local module
	for module in $(unloading_order); do rmmod "$module" || return; done
}

# insert MODULE [FILE]. Parameters given here also win over those on the kernel's command line.
insert() {
	local words
	mapfile -t words < <(sed -n "s/^options $1 //p" "$options_file")
	modprobe ${2:+--ignore-install} "${2:-$1}" "${words[@]}"
}

# load CORE-FILE UMAD-FILE MODULE...: ib_umad precedes the drivers, or udev would load the default one.
load() {
	local module status=0
	insert ib_core "$1" || return
	[[ -z $2 ]] || insert ib_umad "$2" || return
	for module in "${@:3}"; do insert "$module" || status=1; done
	return "$status"
}

# devices_return COUNT: a driver that loads may still fail to start its device.
devices_return() {
	local devices deadline=$((SECONDS + 30))
	until devices=(/sys/class/infiniband/*) && ((${#devices[@]} >= $1)); do
		((SECONDS < deadline)) || return
		sleep 0.2
	done
}

# way_back MODULE: the file of the running build. If that has been replaced or removed, the stock one stands in.
way_back() {
	local file
	[[ -d /sys/module/$1 ]] || return 0
	file=$(file_of "$running_release" "$1" rust)
	if runs_file "$1" "$file"; then echo "$file"; else require_file "$1" c; fi
}

# loadable MODULE rust|c: prints the file, or fails with the reason not to load it.
loadable() {
	local file reason=
	file=$(require_file "$@")
	[[ $2 == c ]] || reason=$(objection "$running_release" "$file")
	[[ -z $reason ]] || die "nothing was changed, because $reason"
	echo "$file"
}

# check_machine MODULE...: fails unless this process can see every user, and can bring those modules back.
check_machine() {
	local tool module
	for tool in ethtool ip jq nsenter objcopy rdma readelf tc; do
		command -v "$tool" >/dev/null || die "nothing was changed: a switch needs the command $tool"
	done
	# The kernel gives the first PID namespace this number.
	[[ $(readlink /proc/self/ns/pid) == 'pid:[4026531836]' && /proc/self/ns/net -ef /proc/1/ns/net ]] ||
		die "nothing was changed: run this in the host's own namespaces, where it can see every user"
	[[ $(running_stack) != *other* ]] || die "another vendor's RDMA modules are loaded, and could not be brought back"
	for module; do
		[[ $(loaded_kind "$module") == c ]] || continue
		runs_file "$module" "$(file_of "$running_release" "$module" c | grep . || modinfo -n "$module")" ||
			die "nothing was changed: the installed $module is not the one that runs, so the kernel has been replaced. Reboot."
		return
	done
}

# A setting outlives the mount through which it was made. The folders mounted here are added to $mounted.
mount_settings() {
	local pair folder
	for pair in configfs:config debugfs:debug tracefs:tracing; do
		folder=/sys/kernel/${pair#*:}
		if [[ -d $folder ]] && ! mountpoint -q "$folder" && mount -t "${pair%:*}" none "$folder" 2>/dev/null; then
			mounted+=("$folder")
		fi
	done
}

clean_up() {
	rm -f "$options_file"
	((!${#mounted[@]})) || umount -l "${mounted[@]}"
}

indent() { echo $'\n'"  ${1//$'\n'/$'\n'  }"; }

# switch STACK CORE-KIND UMAD-KIND
switch() {
	local new_core new_umad old_core old_umad modules others busy hidden='' names='' settings='' lost='' failed=''
	local devices=(/sys/class/infiniband/*)
	new_core=$(loadable ib_core "$2")
	new_umad=$(loadable ib_umad "$3")
	if runs_file ib_core "$new_core" && runs_file ib_umad "$new_umad"; then
		echo "running: $1"
		return
	fi
	mapfile -t modules < <(unloading_order | tac)
	mapfile -t others < <(unloading_order | tac | grep -vxE 'ib_(core|umad)')
	check_machine "${modules[@]}"
	old_core=$(way_back ib_core)
	old_umad=$(way_back ib_umad)
	mounted=()
	trap clean_up EXIT
	mount_settings
	if ((${#modules[@]})); then
		hidden=$(hidden_parameters "${modules[@]}")
		busy=$(users "${modules[@]}"; unreadable_parameters "$hidden")
		[[ -z $busy ]] || die "nothing was changed, because:$(indent "$busy")"
		names=$(names)
		settings=$(settings "${modules[@]}")
	fi

	mkdir -p "${options_file%/*}"
	module_options "$hidden" "${modules[@]}" >"$options_file"
	trap '' HUP INT TERM PIPE # A lost terminal must not leave the machine without its drivers.
	if ! { unload && load "$new_core" "$new_umad" "${others[@]}" && devices_return ${#devices[@]} &&
		[[ $(running_stack) == "$1" ]]; }; then
		failed=1
		say "the switch to $1 failed (see dmesg); going back" || true
		unload || true
		[[ -z $old_core ]] || { load "$old_core" "$old_umad" "${others[@]}" && devices_return ${#devices[@]}; } ||
			say "not every module or device came back" || true
	fi
	[[ -z $settings ]] || lost=$(restore "$names" "$settings" "${modules[@]}") || lost=$settings
	[[ -z $lost ]] || say "these did not come back:$(indent "$lost")"
	[[ -z $failed$lost ]] || die "running: $(running_stack)"
	echo "running: $1"
}
