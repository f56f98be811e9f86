# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Which modules are installed, which are loaded, and which would load. It needs nullglob.
# The kind of a module is rust, c, none, or "other" for another vendor's.

running_release=$(uname -r)
stock_folder=kernel/drivers/infiniband/core
# The kinds of each stack's ib_core and ib_umad.
declare -A stacks=([rust]='rust rust' [c]='c c' [rust-core]='rust c' [rust-umad]='c rust')

# The installed kernels, oldest first.
releases() {
	local folder
	for folder in /usr/lib/modules/*/; do
		[[ ! -f $folder/modules.dep || ! -d $folder/kernel ]] || basename "$folder"
	done | sort -V
}

# file_of RELEASE MODULE rust|c: prints nothing if there is none. DKMS spells our files with "-" (see dkms.conf), and
# each distribution has its own folder for them.
file_of() {
	local tree=/usr/lib/modules/$1
	local files=("$tree/$stock_folder/$2".ko*)
	[[ $3 == c ]] || files=("$tree"/{updates/dkms,updates,extra}/"${2/_/-}".ko* "$tree/updates/ib-mad-rs/$2".ko*)
	echo "${files[0]:-}"
}

# require_file MODULE rust|c: the same for the running kernel, but it fails if there is none.
require_file() {
	file_of "$running_release" "$@" | grep . || die "the $2 $1 is not installed for Linux $running_release"
}

loaded_kind() {
	local folder=/sys/module/$1
	if [[ ! -d $folder ]]; then
		echo none
	elif [[ $(<"$folder/taint") != *O* ]]; then
		echo c
	elif [[ -d /sys/module/mlx_compat || -d /sys/module/compat ]]; then # What OFED's modules rest on.
		echo other
	else
		echo rust
	fi
}

# runs_file MODULE FILE: whether the loaded module is the build in that file, by its GNU build id.
runs_file() (
	local unpack=(cat) scratch
	[[ -f $2 ]] || return
	case $2 in
	*.xz) unpack=(xz -dc) ;;
	*.zst) unpack=(zstd -dc) ;;
	*.gz) unpack=(gzip -dc) ;;
	esac
	scratch=$(mktemp -d)
	trap 'rm -rf "$scratch"' EXIT
	"${unpack[@]}" "$2" >"$scratch/module" 2>/dev/null &&
		objcopy -O binary -j .note.gnu.build-id "$scratch/module" "$scratch/id" 2>/dev/null &&
		[[ $(od -An -tx1 "$scratch/id") == "$(od -An -tx1 "/sys/module/$1/notes/.note.gnu.build-id")" ]]
)

signatures_enforced() {
	grep -qsx Y /sys/module/module/parameters/sig_enforce ||
		grep -qsE '\[(integrity|confidentiality)\]' /sys/kernel/security/lockdown
}

# The certificates that DKMS may have signed with.
certificates() {
	grep -hs '^ *mok_certificate=' /etc/dkms/framework.conf /etc/dkms/framework.conf.d/*.conf | cut -d = -f 2 | tr -d "\"'" || true
	printf '%s\n' /var/lib/dkms/mok.pub /var/lib/shim-signed/mok/MOK.der
}

# signature_objection FILE: says why the kernel would refuse the module's signature. Only root sees the kernel's keys.
signature_objection() {
	local serial certificate text key
	signatures_enforced || return 0
	serial=$(modinfo -F sig_key "$1" 2>/dev/null) || true
	if [[ -z $serial ]]; then
		echo "the kernel loads only signed modules, and ours are not signed. Install openssl, install our" \
			"package again, and enrol the key that it then names."
		return
	fi
	((EUID == 0)) || return 0
	while read -r certificate; do
		text=$(openssl x509 -inform DER -in "$certificate" -noout -serial -ext subjectKeyIdentifier 2>/dev/null) || continue
		[[ $text == "serial=${serial//:/}"$'\n'* ]] || continue
		key=${text##* }
		grep -qsiF "${key//:/}" /proc/keys ||
			echo "the kernel does not trust the key that signed ours. Enrol it with \"mokutil --import $certificate\"," \
				"and confirm that at the next boot."
		return
	done < <(certificates)
}

# misfit RELEASE FILE: says why that module of ours must not run. "built_for" is the sum of the stock ib_core that was
# there when it was built. A module that was staged for a kernel on another machine has none.
misfit() {
	local built_for stock
	built_for=$(modinfo -F built_for "$2" 2>/dev/null) || { echo "$2 is damaged or missing." && return; }
	stock=$(file_of "$1" ib_core c)
	if [[ $built_for && (-z $stock || $(sha256sum <"$stock") != "$built_for "*) ]]; then
		echo "ours were built for another build of Linux $1. Install the package again, or run \"make install\" again."
	fi
}

# objection RELEASE FILE: says why that module of ours would not load, or must not.
objection() { misfit "$@" | grep . || signature_objection "$2"; }

# preferred_file RELEASE MODULE: the file that depmod chose, if it is ours.
preferred_file() {
	modinfo -k "$1" -n "$2" 2>/dev/null | grep -E '/ib-(core|umad)\.ko|/updates/ib-mad-rs/' || true
}

# held_back RELEASE: says why the script "load" will pass over the modules that depmod chose.
held_back() {
	local file
	file=$(preferred_file "$1" ib_core)
	[[ $file ]] || file=$(preferred_file "$1" ib_umad)
	[[ -z $file ]] || objection "$1" "$file"
}

# default_kind RELEASE MODULE
default_kind() {
	local file
	file=$(preferred_file "$@")
	if [[ $file ]]; then
		if [[ $(objection "$1" "$file") ]]; then echo c; else echo rust; fi
		return
	fi
	case $(modinfo -k "$1" -n "$2" 2>/dev/null) in
	*/"$stock_folder"/*) echo c ;;
	'') echo none ;;
	*) echo other ;;
	esac
}

# describe CORE-KIND UMAD-KIND
describe() {
	local name
	for name in "${!stacks[@]}"; do
		[[ ${stacks[$name]} != "$1 $2" ]] || { echo "$name" && return; }
	done
	if [[ $1 == none ]]; then echo none; else echo "ib_core $1, ib_umad $2"; fi
}

running_stack() { describe "$(loaded_kind ib_core)" "$(loaded_kind ib_umad)"; }

default_stack() { describe "$(default_kind "$1" ib_core)" "$(default_kind "$1" ib_umad)"; }
