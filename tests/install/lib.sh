# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Assertions for the scripts that run in the throwaway root.

# The first two leave the command's output in $output.

# succeeds_with TEXT COMMAND...
succeeds_with() {
	output=$("${@:2}" 2>&1) || { echo "$output" && false; }
	says "$1"
}

# fails_with TEXT COMMAND...
fails_with() {
	if output=$("${@:2}" 2>&1); then echo "$output" && false; fi
	says "$1"
}

# says PATTERN: that output holds the text, in which "*" stands for anything.
says() {
	# shellcheck disable=SC2053
	[[ $output == *$1* ]]
}
