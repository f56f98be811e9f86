// SPDX-License-Identifier: GPL-2.0

//! Runs one script in a fresh guest.

use harness::{ensure, Config, Result, PATIENCE};
use std::{process::ExitCode, time::Duration};

const USAGE: &str =
    "usage: [STACK=NAME] scripts/in-guest [--cpus N] [--memory MIB] [--timeout SECONDS] \
                     [--kernel-arg WORD]... [--no-load] SCRIPT";

fn main() -> Result<ExitCode> {
    let mut args = pico_args::Arguments::from_env();
    ensure!(!args.contains(["-h", "--help"]), USAGE);
    let mut config = Config::new("in-guest")?;
    config.cpus = args.opt_value_from_str("--cpus")?.unwrap_or(config.cpus);
    config.memory = args
        .opt_value_from_str("--memory")?
        .unwrap_or(config.memory);
    config.kernel_args = args.values_from_str("--kernel-arg")?;
    config.load_stack = !args.contains("--no-load");
    let limit = args.opt_value_from_str("--timeout")?;
    let script: Option<String> = args.opt_free_from_str()?;
    let (Some(script), true) = (script, args.finish().is_empty()) else {
        harness::bail!(USAGE);
    };

    let mut guest = config.boot()?;
    let output = guest.run_for(&script, limit.map_or(PATIENCE, Duration::from_secs))?;
    print!("{}", output.stdout);
    eprint!("{}", output.stderr);
    guest.check()?;
    Ok(ExitCode::from(u8::try_from(output.code)?))
}
