# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What was set at run time, and goes when the modules are unloaded.
#
# Each setting is listed as the command that makes it. To restore a list is to run those of its lines that a new list
# lacks, so nothing is written that already has its value.

# For jq. The tools print a switch as a boolean or as a word.
on_off='def on_off: if . == true or . == "on" then "on" else "off" end; '

# as_command WORD...: prints the words as a line for the shell.
as_command() { echo "${*@Q}"; }

# put FILE VALUE. A node description would keep a newline, and IPoIB's mode needs one.
put() {
	local end=$'\n'
	[[ $1 != */node_desc ]] || end=
	printf '%s%s' "$2" "$end" >"$1"
}

# file_settings PATH...: the files there that can be read and written, but for counters and second views of a value.
file_settings() {
	local file value
	(($#)) || return 0
	while IFS= read -r -d '' file && IFS= read -r value; do
		as_command put "$file" "$value"
	done < <(find "$@" -regextype posix-extended -regex '.*/(power|diag_counters|uevent|carrier|proto_down)' -prune -o \
		-regex '.*/(byte_queue_limits/limit|base_reachable_time|retrans_time|unres_qlen)' -o \
		-type f -perm -u=rw -print0 2>/dev/null | sort -z | xargs -0r grep -asHZ '')
}

# identity FOLDER: what tells a device or an interface from the others, whatever its name.
identity() {
	local file=$1/node_guid
	[[ -f $file ]] || file=$1/dev_port
	echo "$(realpath "$1/device") $(<"$file")"
}

# Prints "CLASS NAME IDENTITY" for each device and IPoIB interface.
names() {
	local path name
	for path in /sys/class/infiniband/*; do echo "infiniband ${path##*/} $(identity "$path")"; done
	for name in $(interfaces); do echo "net $name $(identity "/sys/class/net/$name")"; done
}

# rename CLASS OLD NEW
rename() {
	if [[ $1 == net ]]; then ip link set dev "$2" name "$3"; else rdma dev set "$2" name "$3"; fi
}

# restore_names LIST. Each goes by way of a spare name, because another may hold the one that it had.
restore_names() {
	local now class name identity current spare moves=() move
	now=$(names)
	while read -r class name identity; do
		! grep -qxF "$class $name $identity" <<<"$now" || continue
		current=$(grep -vxF "$1" <<<"$now" | awk -v class="$class" -v identity="$identity" \
			'$1 == class && $3 " " $4 == identity && !found++ { print $2 }') || true
		spare=ibswitch${#moves[@]}
		if [[ $current ]] && rename "$class" "$current" "$spare"; then moves+=("$class $spare $name"); fi
	done <<<"$1"
	for move in "${moves[@]}"; do
		read -r class spare name <<<"$move"
		rename "$class" "$spare" "$name" || true
	done
}

# with_cm_folder DEVICE COMMAND...: rdma_cm shows a device's RoCE defaults only while configfs has a folder for it.
with_cm_folder() {
	local folder=/sys/kernel/config/rdma_cm/$1 status=0
	mkdir "$folder" || return
	"${@:2}" || status=$?
	rmdir "$folder"
	return "$status"
}

device_settings() {
	local path name words line
	rdma system | sed -n 's/.*privileged-qkey \(on\|off\).*/rdma system set privileged-qkey \1/p'
	rdma -j -d dev | jq -r "$on_off"'.[] | select(has("adaptive-moderation")) |
		["rdma", "dev", "set", .ifname, "adaptive-moderation", (."adaptive-moderation" | on_off)] | @sh'
	# These two print what their "set" takes, and fail for a device that has no such counters.
	while read -ra words; do
		[[ ${words[2]:-} != auto ]] || as_command rdma statistic qp set "${words[@]}"
		[[ ${words[2]:-} != optional-counters ]] || as_command rdma statistic set "${words[@]}"
	done < <(rdma statistic qp mode 2>/dev/null || true; rdma statistic mode 2>/dev/null)
	for path in /sys/class/infiniband/*; do
		name=${path##*/}
		file_settings "$path/"
		[[ -d /sys/kernel/config/rdma_cm ]] || continue
		with_cm_folder "$name" file_settings "/sys/kernel/config/rdma_cm/$name" | while read -r line; do
			echo "with_cm_folder ${name@Q} $line"
		done
	done
}

# interrupts DEVICE-FOLDER: prints the number of each of its interrupts, and then the device's own number for it, which
# stays the same when the driver requests it again.
interrupts() {
	local numbers=("$1"/msi_irqs/*) number
	((${#numbers[@]})) || [[ ! -f $1/irq ]] || numbers=("$(<"$1/irq")")
	for number in "${numbers[@]##*/}"; do
		[[ $number == 0 || ! -f /proc/irq/$number/smp_affinity_list ]] || echo "$number $(<"/sys/kernel/irq/$number/hwirq")"
	done
}

# set_affinity DEVICE-FOLDER VECTOR CPUS
set_affinity() {
	local number vector
	while read -r number vector; do
		[[ $vector != "$2" ]] || put "/proc/irq/$number/smp_affinity_list" "$3"
	done < <(interrupts "$1")
}

interrupt_settings() {
	local path number vector
	for path in /sys/class/infiniband/*/device; do
		path=$(realpath "$path")
		while read -r number vector; do
			as_command set_affinity "$path" "$vector" "$(<"/proc/irq/$number/smp_affinity_list")"
		done < <(interrupts "$path")
	done
}

# The RDMA drivers' other writable files in debugfs are counters or commands, and to read one may disturb the device.
debugfs_settings() {
	file_settings /sys/kernel/debug/{mlx5/*/{cc_params,delay_drop,mr_cache/*/limit},bnxt_re/*/{cc_config,cq_coal_cfg},hfi1/*/fault}
}

# ethtool_settings NAME SHOW-OPTION SET-OPTION FILTER: the filter makes a pair of words of each entry that can be set.
ethtool_settings() {
	{ ethtool --json "$2" "$1" 2>/dev/null || true; } | jq -r --arg name "$1" --arg set "$3" \
		"$on_off"'.[] | to_entries[] | ["ethtool", $set, $name] + ('"$4"') | @sh'
}

interface_settings() {
	local sizes='select((.key | test("^(rx|tx|other|combined)$")) and (.value | numbers)) | [.key, .value]'
	file_settings "/sys/class/net/$1/"
	file_settings /proc/sys/net/*/{conf,neigh}/"$1"
	ip -j -d address show dev "$1" | jq -r '.[] | ["dev", .ifname] as $dev |
		(to_entries[] | select(.key | test("^g[sr]o_.*max_")) | ["ip", "link", "set"] + $dev + [.key, .value]),
		(.altnames[]? | ["ip", "link", "property", "add"] + $dev + ["altname", .]),
		(.addr_info[] | ["ip", "address", "replace"] +
			if .address then [.local, "peer", "\(.address)/\(.prefixlen)"] else ["\(.local)/\(.prefixlen)"] end + $dev +
			[to_entries[] | (select(.key | IN("broadcast", "label", "metric", "scope")) | .key, .value),
				(select(.key | IN("autojoin", "home", "mngtmpaddr", "nodad", "noprefixroute")) | .key)]) | @sh'
	ethtool_settings "$1" -k -K 'select(.value.fixed? == false) | [.key, (.value.active | on_off)]'
	ethtool_settings "$1" -c -C 'select(.value | numbers) // (select(.key | IN("rx", "tx")) |
		{key: "adaptive-\(.key)", value: (.value | on_off)}) | [.key, .value]'
	ethtool_settings "$1" -g -G "$sizes"
	ethtool_settings "$1" -l -L "$sizes"
}

# settings MODULE...
settings() {
	local module name limits
	for module; do file_settings "/sys/module/$module/parameters"; done
	file_settings /proc/sys/net/{iw_cm,rdma_ucm} /proc/sys/sunrpc/rdma_* /proc/sys/sunrpc/svc_rdma/max_*
	mapfile -t limits < <(find /sys/fs/cgroup -name rdma.max 2>/dev/null)
	file_settings "${limits[@]}" | grep '=[0-9]' || true
	device_settings
	interrupt_settings
	debugfs_settings
	for name in $(interfaces); do interface_settings "$name"; done
}

# lacking SAVED NOW: the lines of the first list that the second lacks.
lacking() { grep -vxFf <(echo "$2") <<<"$1" || true; }

# Waits until udev and rdma-core's units have named and described the new devices, or they would undo our work.
settle() {
	local deadline=$((SECONDS + 60))
	udevadm settle 2>/dev/null || true
	while ((SECONDS < deadline)) && [[ $(systemctl list-jobs --no-legend 'rdma-*' 2>/dev/null) == *rdma-* ]]; do sleep 0.2; done
	udevadm settle 2>/dev/null || true
}

# restore NAMES SETTINGS MODULE...: prints what did not come back. One setting may change another, as IPoIB's mode
# does its MTU, so there is more than one round.
restore() {
	local round missing line class name
	settle
	restore_names "$1"
	settle
	for round in 1 2 3 4; do
		missing=$(lacking "$2" "$(settings "${@:3}")")
		[[ $missing && $round != 4 ]] || break
		while read -r line; do eval "$line" &>/dev/null </dev/null || true; done <<<"$missing"
	done
	lacking "$1" "$(names)" | while read -r class name _; do [[ -z $name ]] || echo "/sys/class/$class/$name"; done
	echo "$missing"
}
