// SPDX-License-Identifier: GPL-2.0

//! `make run`: a user's script, in a guest with the subnet up.

use crate::{Cards, Cluster};
use harness::{Context, Fixture, Result};
use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    path::Path,
    thread,
    time::Duration,
};
use tavor::Topology;

/// How often the script's output is passed on.
const POLL: Duration = Duration::from_millis(100);
/// After how many polls the guest must show that it is alive.
const POLLS_PER_CHECK: usize = 50;

/// A bash script.
pub struct Script {
    text: Vec<u8>,
}

impl Script {
    /// Reads the file that `SCRIPT` names.
    pub fn from_env() -> Result<Self> {
        let file = env::var_os("SCRIPT").filter(|file| !file.is_empty());
        let file = file.context("name a bash script: make run SCRIPT=FILE")?;
        let text = fs::read(file).context("cannot read SCRIPT")?;
        Ok(Self {
            text: with_unix_line_ends(&text),
        })
    }

    /// Runs it, passes its output on as it comes, and returns its exit status.
    pub fn run(&self, cards: Cards, topology: &Topology) -> Result<u8> {
        let mut c = Cluster::single("run", cards, topology)?;
        let logs = c.on(0).logs().to_owned();
        fs::write(logs.join("script"), &self.text)?;
        let (mut output, mut errors) = (follow(&logs, "stdout")?, follow(&logs, "stderr")?);
        c.on(0).spawn(
            "script",
            "PATH=$PATH:/src/build/cargo/debug status=0
            bash /out/script >>/out/stdout 2>>/out/stderr || status=$?
            echo $status >/out/status",
        )?;
        let mut polls = 0;
        loop {
            let status = fs::read_to_string(logs.join("status")).unwrap_or_default();
            io::copy(&mut output, &mut io::stdout())?;
            io::stdout().flush()?;
            io::copy(&mut errors, &mut io::stderr())?;
            if let Some(status) = status.strip_suffix('\n') {
                c.check()?;
                return Ok(status.parse()?);
            }
            thread::sleep(POLL);
            polls += 1;
            if polls % POLLS_PER_CHECK == 0 {
                c.on(0).sh(":")?;
            }
        }
    }
}

/// Creates a file among the logs, and opens it for reading what the guest appends.
fn follow(logs: &Path, name: &str) -> Result<File> {
    File::create(logs.join(name))?;
    Ok(File::open(logs.join(name))?)
}

/// Undoes what a Windows editor adds, which bash would take for part of the commands.
fn with_unix_line_ends(text: &[u8]) -> Vec<u8> {
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    let lines = text.split(|&byte| byte == b'\n');
    let lines: Vec<_> = lines
        .map(|line| line.strip_suffix(b"\r").unwrap_or(line))
        .collect();
    lines.join(&b'\n')
}
