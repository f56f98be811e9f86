// SPDX-License-Identifier: GPL-2.0

//! `madctl`: shows what the InfiniBand MAD layer is doing.

use clap::{CommandFactory, Parser, Subcommand};

/// Show what the InfiniBand MAD layer is doing, and capture its packets
#[derive(Parser)]
#[command(name = "madctl", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Print the completion script for a shell
    Completion { shell: clap_complete::Shell },
    /// Print the manual page
    Man,
}

fn main() -> anyhow::Result<()> {
    let out = &mut std::io::stdout();
    match Cli::parse().command {
        Command::Completion { shell } => {
            clap_complete::generate(shell, &mut Cli::command(), "madctl", out)
        }
        Command::Man => clap_mangen::Man::new(Cli::command())
            .section("8")
            .render(out)?,
    }
    Ok(())
}
