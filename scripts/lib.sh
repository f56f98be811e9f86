# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Paths and helpers shared by the scripts.

TOP=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
HOME=${HOME:-~} # A service that runs apt, and so DKMS, may have none.
CACHE=${IB_MAD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ib-mad-rs}
export TOP CACHE

# The kernel series that the modules support, oldest first.
# shellcheck disable=SC2034
SERIES=(6.12 7.2 7.3)

# In the build environment: the userland of the arm64 guests.
# shellcheck disable=SC2034
ARM64_ROOT=/opt/arm64

die() {
	echo "ib-mad-rs: $*" >&2
	exit 1
}

# Prints a path from a make variable, in which the user's shell may have left a "~".
untilde() { printf '%s\n' "${1/#\~\//"$HOME"/}"; }

# Prints the value of a make variable in lower case, and without white space.
word() { tr -d '[:space:]' <<<"${1,,}"; }

# The options of a .config, but for the C compiler's name and those that Debian leaves out of /boot/config.
kernel_options() {
	grep ^CONFIG_ "$1" | grep -vE '^CONFIG_(CC_VERSION_TEXT|BUILD_SALT|MODULE_SIG_(ALL|KEY)|SYSTEM_TRUSTED_KEYS)='
}

# step TITLE COMMAND...: runs a long command, showing the time taken so far, and its output only if it fails.
step() {
	local title=$1 log start=$SECONDS pid status=0
	shift
	log=$(mktemp)
	printf '%s ' "$title" >&2
	"$@" >"$log" 2>&1 </dev/null &
	pid=$!
	until timeout 5 tail --pid="$pid" -s 0.1 -f /dev/null; do printf . >&2; done
	wait "$pid" || status=$?
	if ((status)); then
		echo " failed with status $status" >&2
		tail -n 60 "$log" >&2
	else
		echo " $((SECONDS - start)) s" >&2
	fi
	rm -f "$log"
	return "$status"
}

# external_modules KDIR SOURCE OBJECTS [VARIABLE=VALUE...]: has Kbuild build the modules in SOURCE, in OBJECTS.
external_modules() {
	if grep -qsw srcroot "$1"/{,source/}scripts/Makefile.build; then
		make -C "$1" M="$2" MO="$3" "${@:4}" modules
	else
		printf '%s\n' "src := $2" "include $TOP/rust/compat/in-place.mk" >"$3/Kbuild"
		make -C "$1" M="$3" "${@:4}" modules
	fi
}

# built_modules OBJECTS: prints the path of each module that external_modules has built there.
built_modules() {
	local object
	while read -r object; do
		object=${object#"$1"/}
		echo "$1/${object%.o}.ko"
	done <"$1/modules.order"
}

# own_apt FOLDER ARCH [ROOT]: sets $apt to the options that keep apt's lists and downloads in a new FOLDER, and make it
# see the archive as the tree ROOT of that architecture would. The build environment's own lists stay as they are.
# shellcheck disable=SC2034
own_apt() {
	mkdir -p "$1"/{lists,archives}/partial
	apt=(-o "Dir::State::lists=$1/lists" -o "Dir::Cache=$1" -o Dir::Cache::pkgcache=cache -o Debug::NoLocking=1
		-o "Dir::State::status=${3:-}/var/lib/dpkg/status" -o APT::Sandbox::User=root -o Acquire::Languages=none
		-o "APT::Architecture=$2" -o "APT::Architectures=$2")
}

# In the build environment, for the kernel that KERNEL, ARCH and FLAVOUR name: sets $kernel to its folder, $built to the
# folder of our build for it, and $arch to amd64 or arm64. It fails if they name none.
# shellcheck disable=SC2034
find_kernel() {
	local where
	where=$("$TOP/scripts/env/kernel" --where)
	{ read -r kernel && read -r built && read -r arch; } <<<"$where"
}

# for_arch ARCH COMMAND...: runs a command with the variables by which the kernel's make knows a Debian architecture.
for_arch() {
	if [[ $1 == arm64 ]]; then
		env ARCH=arm64 CROSS_COMPILE=aarch64-linux-gnu- "${@:2}"
	else
		env -u ARCH "${@:2}"
	fi
}

# Like find_kernel, but also gets the kernel, and sets $kbuild to the command that builds for it.
# shellcheck disable=SC2034
use_kernel() {
	"$TOP/scripts/env/kernel" >/dev/null
	find_kernel
	kbuild=(for_arch "$arch" make -j"$(nproc)" KDIR="$kernel/build" BUILD="$built")
}
