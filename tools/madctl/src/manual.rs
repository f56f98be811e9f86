// SPDX-License-Identifier: GPL-2.0

//! The manual page: one page for every command, made from the command line's own description.

use crate::cli::Cli;
use clap::{Command, CommandFactory};
use clap_mangen::Man;
use std::io::{Result, Write};

const ENDING: &str = r".SH EXIT STATUS
0 on success, 1 on failure, and 2 for a wrong command line.
.SH EXAMPLES
.TP
.B madctl monitor \-c sa \-a PathRecord
Print path queries and their answers.
.TP
.B madctl monitor \-w \- | wireshark \-k \-i \-
Watch every MAD in Wireshark.
.SH SEE ALSO
.BR rdma (8),
.BR opensm (8),
.BR tshark (1)
";

pub fn write(out: &mut dyn Write) -> Result<()> {
    let top = Cli::command();
    let page = Man::new(top.clone()).section("8");
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_description_section(out)?;
    page.render_options_section(out)?;
    writeln!(out, ".SH COMMANDS")?;
    for command in top.get_subcommands() {
        describe(command, out)?;
    }
    out.write_all(ENDING.as_bytes())
}

/// Writes a subsection. A command has at most one verb, which holds its options.
fn describe(command: &Command, out: &mut dyn Write) -> Result<()> {
    let verb = command.get_subcommands().next();
    let (name, about) = (command.get_name(), command.get_about().unwrap_or_default());
    let verb_name = verb.map_or("", Command::get_name);
    writeln!(out, ".SS madctl {name} {verb_name}\n{about}.")?;
    let mut options = Vec::new();
    let leaf = verb.unwrap_or(command).clone().disable_help_flag(true);
    Man::new(leaf).render_options_section(&mut options)?;
    let options = String::from_utf8_lossy(&options);
    out.write_all(options.replace(".SH OPTIONS\n", "").as_bytes())
}
