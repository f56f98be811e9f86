# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What a switch would cut off or lose. Each function prints one line for each reason not to switch.

# process PID: a name for it. A process chooses its own, so that may hold anything.
process() { echo "$(tr -cd '[:print:]' 2>/dev/null <"/proc/$1/comm" || true) (pid $1)"; }

# Prints a path to each network namespace that a mount, a thread or an open file holds. A mount gives the best name.
namespace_paths() {
	local folder id path
	{
		while read -r _ folder; do
			while read -r id path; do
				printf '%s %s%b\n' "$id" "${folder%/ns}/root" "$path"
			done < <(awk '$4 ~ /^net:\[/ { print $4, $5 }' "${folder%/ns}/mountinfo" 2>/dev/null)
		done < <(find /proc/[0-9]*/ns/mnt -printf '%l %h\n' 2>/dev/null | awk '!seen[$1]++')
		find /proc/[0-9]*/task/*/ns/net /proc/[0-9]*/fd -lname 'net:*' -printf '%l %p\n' 2>/dev/null || true
	} | awk -v own="$(readlink /proc/self/ns/net)" '$1 != own && !seen[$1]++' | cut -d ' ' -f 2-
}

namespace_name() {
	local pid=${1#/proc/}
	if [[ $1 == /proc/*/root/* ]]; then
		echo "the network namespace ${1#/proc/*/root}" | tr -cd '[:print:]'
	else
		echo "the network namespace of $(process "${pid%%/*}")"
	fi
}

# unit_of PID: the service whose main process that is.
unit_of() {
	local unit
	unit=$(grep -soE '[^/]+\.service$' "/proc/$1/cgroup" | sed -n 1p) || return 0
	[[ $(systemctl show --value -p MainPID "$unit" 2>/dev/null) != "$1" ]] || echo "$unit"
}

# holder PID WHAT: names whoever has that open. systemd holds the sockets of its socket units.
holder() {
	local unit units=
	if [[ $1 == 1 && $2 == *netlink* ]]; then
		units=$(systemctl list-sockets --no-legend --full --show-types 2>/dev/null | awk '$1 == "rdma" { print $4 }') || true
	fi
	for unit in $units; do echo "the unit $unit has $2 open: systemctl stop $unit"; done
	[[ -z $units ]] || return 0
	unit=$(unit_of "$1")
	echo "$(process "$1") has $2 open${unit:+: systemctl stop $unit}"
}

# busy_processes NAMESPACE...: those with an RDMA device open, or an RDMA netlink socket here or in those namespaces.
busy_processes() {
	local tests=(-lname '/dev/infiniband/*') path inode folder file
	for path in /proc/self/ns/net "$@"; do
		while read -r inode; do
			tests+=(-o -lname "socket:\[$inode\]")
		done < <(nsenter --net="$path" cat /proc/self/net/netlink 2>/dev/null | awk '$2 == 20 && $3 != 0 { print $10 }')
	done
	while read -r folder file; do
		[[ $file != socket:* ]] || file='an RDMA netlink socket'
		holder "${folder//[^0-9]/}" "${file//[^[:print:]]/}"
	done < <(find /proc/[0-9]*/fd \( "${tests[@]}" \) -printf '%h %l\n' 2>/dev/null | sort -u) | uniq
}

# kernel_connections [COMMAND...]: the command enters a namespace. A connection need not hold a reference to a module.
kernel_connections() {
	"$@" rdma -j resource show cm_id |
		jq -r '.[] | select(.pid == null and .state != "LISTEN") | "\(.comm) has a connection on \(.ifname)"' | sort -u
}

# Whatever has been moved to another namespace would come back in the host's.
namespace_users() {
	local enter=(nsenter --net="$1")
	"${enter[@]}" ip -j link | jq -r '.[] | select(.link_type == "infiniband") | "the IPoIB interface \(.ifname) is"' || return
	if [[ $(</sys/module/ib_core/parameters/netns_mode) == N ]]; then
		"${enter[@]}" rdma -j dev | jq -r '.[] | "the device \(.ifname) is"' || return
	fi
	kernel_connections "${enter[@]}"
}

busy_namespaces() {
	local path found line
	for path; do
		found=$(namespace_users "$path" 2>/dev/null) || [[ ! -e $path ]] || found='nothing can be listed'
		[[ $found ]] || continue
		while read -r line; do echo "$line in $(namespace_name "$path")"; done <<<"$found"
	done
}

# The host's IPoIB interfaces.
interfaces() {
	local path
	for path in /sys/class/net/*/type; do
		[[ $(<"$path") != 32 ]] || basename "${path%/type}"
	done
}

# interface_objections NAME: what that interface does or has, and settings.sh cannot bring back.
interface_objections() {
	local path=/sys/class/net/$1 upper
	((!($(<"$path/flags") & 1))) || echo 'is up'
	[[ $(<"$path/iflink") == "$(<"$path/ifindex")" ]] || echo 'is a child that would be lost'
	[[ $(<"$path/addr_assign_type") != 3 ]] || echo 'has a hardware address that was set by hand'
	for upper in "$path"/upper_*; do echo "carries ${upper##*/upper_}"; done
	[[ -z $(ip neighbour show dev "$1" nud permanent) ]] || echo 'has permanent neighbours'
	tc -j qdisc show dev "$1" | jq -r '.[] | select(.handle != "0:") | "has the queueing discipline \(.kind)"'
	ip -j -d address show dev "$1" | jq -r '.[] | (select(.xdp) | "has an XDP program"),
		(.addr_info[] | select(.dynamic or .deprecated) | "has the address \(.local), which expires")'
}

# What the kernel would tear down without a word, as it holds no reference to a module.
busy_devices() {
	local name line path
	for name in $(interfaces); do
		interface_objections "$name" | while read -r line; do echo "the IPoIB interface $name $line"; done
	done
	for path in /sys/class/scsi_host/*; do
		! grep -qsxE 'ib_srp|iscsi_iser' "$path/proc_name" || echo "the SCSI host ${path##*/} runs over RDMA"
	done
	for path in /sys/class/nvme/*; do
		! grep -qsx rdma "$path/transport" || echo "the NVMe controller ${path##*/} runs over RDMA"
	done
	for path in /sys/class/infiniband/*; do
		[[ -e $path/device && ! -e $path/parent ]] || echo "the software device ${path##*/} would be lost"
	done
	rdma -j -d dev | jq -r '.[] | select(.parent) | "the sub-device \(.ifname) would be lost"'
	kernel_connections
}

# Modules outside the RDMA subsystem, such as smc and rds_rdma, keep tables that settings.sh knows nothing of.
busy_modules() {
	local module holders extra
	for module; do
		holders=("/sys/module/$module/holders"/*)
		extra=$(($(<"/sys/module/$module/refcnt") - ${#holders[@]}))
		((extra <= 0)) || echo "the module $module is in use (references: $extra)"
		case $module:$(modinfo -n "$module" 2>/dev/null) in
		ib_core:* | ib_umad:* | rpcrdma:?* | nvme_rdma:?* | nvmet_rdma:?* | */drivers/infiniband/*) ;;
		*:) echo "the module $module is not installed, so it could not be loaded again" ;;
		*) echo "the module $module may hold settings that would be lost: modprobe -r $module" ;;
		esac
	done
}

# Debug messages and trace events belong to one build of a module, so another build may not have them.
busy_debugging() {
	local module file events
	events=$(grep -sE " __tracepoint_.*\[($(IFS='|' && echo "$*"))\]" /proc/kallsyms | awk '{ print substr($3, 14) }') || true
	for file in /sys/kernel/tracing/{,instances/*/}set_event; do
		[[ -r $file && $events ]] || continue
		awk -F : -v file="$file" 'NR == FNR { ours[$0]; next } $2 in ours { print "the trace event " $0 " is on in " file }' \
			<(echo "$events") "$file" 2>/dev/null || true
	done
	file=/proc/dynamic_debug/control
	[[ -r $file ]] || return 0
	while read -r module; do
		[[ " $* " != *" $module "* ]] || echo "the module $module has debug messages on: echo 'module $module =_' >$file"
	done < <(sed -n 's/^[^ ]* \[\([^]]*\)\][^ ]* =[^_ ]*p.*/\1/p' "$file" | sort -u)
}

# users MODULE...: every reason not to unload those modules.
users() {
	local namespaces
	mapfile -t namespaces < <(namespace_paths)
	busy_modules "$@" # First, because the socket of the rdma command is a reference too.
	busy_processes "${namespaces[@]}"
	busy_namespaces "${namespaces[@]}"
	busy_devices
	busy_debugging "$@"
}
