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
.B madctl log \-\-since 10m
Show what has gone wrong in the last ten minutes.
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

/// Writes a subsection for a command, or for each of its verbs.
fn describe(command: &Command, out: &mut dyn Write) -> Result<()> {
    let verbs: Vec<_> = command.get_subcommands().collect();
    let name = command.get_name();
    if verbs.is_empty() {
        return subsection(name, command, command, out);
    }
    for &verb in &verbs {
        // A lone verb says less than its command.
        let about = if verbs.len() == 1 { command } else { verb };
        subsection(&format!("{name} {}", verb.get_name()), about, verb, out)?;
    }
    Ok(())
}

fn subsection(title: &str, about: &Command, leaf: &Command, out: &mut dyn Write) -> Result<()> {
    let text = about.get_long_about().or(about.get_about());
    let text = text.unwrap_or_default().to_string();
    let text = text.trim_end_matches('.').replace("\n\n", ".\n.PP\n");
    writeln!(out, ".SS madctl {title}\n{text}.")?;
    let mut options = Vec::new();
    Man::new(leaf.clone().disable_help_flag(true)).render_options_section(&mut options)?;
    let options = String::from_utf8_lossy(&options);
    out.write_all(options.replace(".SH OPTIONS\n", "").as_bytes())
}
