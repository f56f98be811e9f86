# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Follows the developers' manual word for word. A comment before a block of the page says what the block is:
#
#   <!-- file: PATH -->   a file to write
#   <!-- run: WHEN -->    commands, for "clone", "packages", "both" of those, or the "guest" that has the adapter
#   <!-- prints -->       lines that the guest's commands print, in which "..." stands for anything

manual=/src/Documentation/developers/agents.md
developer=/home/developer

# blocks PATTERN: prints the blocks whose comment matches, in order. A file comes as the command that writes it.
blocks() {
	awk -v wanted="^<!-- ($1) -->\$" '
		$0 ~ wanted { chosen = 1; path = $2 == "file:" ? $3 : ""; next }
		chosen && /^```/ {
			inside = chosen = !inside
			if (path != "" && inside) print "install -D -m 644 /dev/stdin " path " <<\\END-OF-FILE"
			if (path != "" && !inside) print "END-OF-FILE"
			next
		}
		inside' "$manual" | grep ''
}

# follow_the_manual clone|packages: as an ordinary user with sudo, in an empty home folder.
follow_the_manual() {
	local proxies
	apt-get install -y sudo
	useradd --create-home --skel /dev/null developer
	echo 'developer ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/developer
	echo 'APT::Get::Assume-Yes "true";' >/etc/apt/apt.conf.d/yes
	[[ ! -f /cache/cargo/config.toml ]] || install -D -m 644 /cache/cargo/config.toml /.cargo/config.toml
	git config --system safe.directory '*' 2>/dev/null || true
	# In a chroot, uname would name the host's kernel.
	printf '%s\n' '#!/bin/sh' "[ \"\$*\" = -r ] && echo $KVER || exec /usr/bin/uname \"\$@\"" | install /dev/stdin /usr/local/bin/uname

	blocks "file: .*|run: ($1|both)" | sed 's,\bURL\b,file:///srv/ib-mad-rs,' >/tmp/manual
	blocks 'run: guest' >/root/manual-commands
	blocks prints >/root/manual-output
	mapfile -t proxies < <(env | grep -i '^[a-z]*_proxy=')
	runuser -u developer -- env -i -C $developer HOME=$developer USER=developer PATH=/usr/local/bin:/usr/bin "${proxies[@]}" \
		sh -ex /tmp/manual
	[[ ! -e $developer/.cache/ib-mad-rs ]] # The kernel that root prepared has served.
}

# In the guest, with the subnet up.
run_the_manuals_commands() {
	local line
	succeeds_with '' env -C $developer sh -e /root/manual-commands
	while read -r line; do says "${line//.../*}"; done </root/manual-output
}
