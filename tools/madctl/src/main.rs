// SPDX-License-Identifier: GPL-2.0

//! `madctl`: shows what the InfiniBand MAD layer is doing, and captures its packets.

mod cli;
mod decode;
mod kernel;
mod latency;
mod limit;
mod log;
mod manual;
mod metrics;
mod monitor;
mod names;
mod notice;
mod output;
mod pcapng;
mod presence;
mod private;
mod report;
mod show;
mod stop;
mod sysfs;
mod top;

use anyhow::Result;
use clap::{CommandFactory, Parser};
use cli::{Cli, Command, Limit, Notice, Show};
use output::Printer;
use std::{io::stdout, process::ExitCode};

fn run(cli: Cli) -> Result<()> {
    let out = Printer::new(cli.json);
    match cli.command {
        Command::Agent(Show::Show(at)) => out.list(show::agents(&at)?),
        Command::Stat(Show::Show(at)) => out.list(show::statistics(&at)?),
        Command::Request(Show::Show(at)) => out.list(show::requests(&at)?),
        Command::Rmpp(Show::Show(at)) => out.list(show::transfers(&at)?),
        Command::Peer(Show::Show(options)) => out.list(show::peers(&options)?),
        Command::Log(options) => log::run(&options, out),
        Command::Latency(Show::Show(at)) => out.list(latency::show(&at)?),
        Command::Top(options) => top::run(&options, cli.json),
        Command::Metrics(options) => metrics::run(&options),
        Command::Report(options) => report::run(&options),
        Command::Limit(Limit::Add(options)) => limit::add(&options),
        Command::Limit(Limit::Del(requests)) => limit::delete(&requests),
        Command::Limit(Limit::Show(at)) => out.list(limit::show(&at)?),
        Command::Monitor(options) => monitor::run(&options, cli.json),
        Command::Notice(Notice::Show(at)) => out.list(notice::list(&at)?),
        Command::Notice(Notice::Watch(options)) => notice::watch(&options, out),
        Command::Completion { shell } => {
            clap_complete::generate(shell, &mut Cli::command(), "madctl", &mut stdout());
            Ok(())
        }
        Command::Man => Ok(manual::write(&mut stdout())?),
    }
}

fn main() -> ExitCode {
    // SAFETY: These install no handler.
    unsafe {
        // A closed pipe ends the program quietly, and a file that may grow no more is an error.
        libc::signal(libc::SIGPIPE, libc::SIG_DFL);
        libc::signal(libc::SIGXFSZ, libc::SIG_IGN);
    }
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("madctl: {error:#}");
            ExitCode::FAILURE
        }
    }
}
