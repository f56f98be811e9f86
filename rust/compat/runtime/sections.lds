/* SPDX-License-Identifier: GPL-2.0 */
/* Merges the crates' sections, of which there is one for each function, after the unused ones have gone. */

SECTIONS {
	.text 0 : { *(.text .text.*) }
	.rodata 0 : { *(.rodata .rodata.*) }
	.data 0 : { *(.data .data.*) }
	.bss 0 : { *(.bss .bss.*) }

	/* Nothing refers to these tables, so the linker would drop them. */
	__bug_table 0 : { KEEP(*(__bug_table)) }
	.smp_locks 0 : { KEEP(*(.smp_locks)) }
	.altinstructions 0 : { KEEP(*(.altinstructions)) }
	__ex_table 0 : { KEEP(*(__ex_table)) }
	__jump_table 0 : { KEEP(*(__jump_table)) }
	.discard.reachable 0 : { KEEP(*(.discard.reachable)) }
	.discard.retpoline_safe 0 : { KEEP(*(.discard.retpoline_safe)) }
}
