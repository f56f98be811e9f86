# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Paths and helpers shared by the scripts.

TOP=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
HOME=${HOME:-~} # A service that runs apt, and so DKMS, may have none.
CACHE=${IB_MAD_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/ib-mad-rs}
export TOP CACHE

die() {
	echo "ib-mad-rs: $*" >&2
	exit 1
}

# Prints a path from a make variable, in which the user's shell may have left a "~".
untilde() { printf '%s\n' "${1/#\~\//"$HOME"/}"; }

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
		echo " failed" >&2
		tail -n 60 "$log" >&2
	else
		echo " $((SECONDS - start)) s" >&2
	fi
	rm -f "$log"
	return "$status"
}
