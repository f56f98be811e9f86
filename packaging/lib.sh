# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# What the scripts that build and install for a kernel share.
shopt -s nullglob
# shellcheck source=scripts/lib.sh
. "$(dirname "${BASH_SOURCE[0]}")/../scripts/lib.sh"
# shellcheck source=packaging/stack/modules.sh
. "$TOP/packaging/stack/modules.sh"

sum() { cat "$@" | sha256sum | cut -d ' ' -f 1; }

# fingerprint RELEASE HEADERS: changes when the kernel or its headers are replaced under the same name.
fingerprint() { sum "$(file_of "$1" ib_core c)" "$2"/{.config,Module.symvers}; }

# annotate MODULE-FILE KEY=VALUE...: adds fields for modinfo.
annotate() {
	objcopy --dump-section .modinfo="$1.modinfo" "$1"
	printf '%s\0' "${@:2}" >>"$1.modinfo"
	objcopy --update-section .modinfo="$1.modinfo" "$1"
	rm "$1.modinfo"
}
