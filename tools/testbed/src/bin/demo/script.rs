// SPDX-License-Identifier: GPL-2.0

//! `make run`: a user's script, in a guest with the subnet up.

use crate::variable;
use harness::{bail, ensure, Config, Context, Fixture, Result, Stack, PATIENCE};
use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    process::{self, Command},
    thread,
    time::{Duration, Instant},
};
use tavor::Topology;
use testbed::{checks::Capture, Cluster};

/// How often the script's output is passed on.
const POLL: Duration = Duration::from_millis(100);
/// After how many polls the guest must show that it is alive.
const POLLS_PER_CHECK: usize = 50;

fn switch(name: &str, default: bool) -> Result<bool> {
    match variable(name).as_deref().map(str::trim) {
        None => Ok(default),
        Some("0") => Ok(false),
        Some("1") => Ok(true),
        Some(other) => bail!("{name} is 0 or 1, not {other:?}"),
    }
}

/// A bash script, and what it is to find around it.
pub struct Script {
    text: Vec<u8>,
    /// The folder that it starts in, and can write to.
    share: Option<String>,
    /// A folder of Debian packages to install first.
    packages: Option<String>,
    /// Where the logs go at the end.
    out: Option<PathBuf>,
    limit: Option<Duration>,
    wants_sm: bool,
    wants_capture: bool,
}

impl Script {
    /// Reads the variables of `make run`, and the file that `SCRIPT` names.
    pub fn from_env() -> Result<Self> {
        let file = variable("SCRIPT").context("name a bash script: make run SCRIPT=FILE")?;
        let seconds = |text: String| {
            let seconds = text.trim().parse().ok().filter(|&seconds| seconds > 0);
            seconds.with_context(|| format!("TIMEOUT is a number of seconds, not {text:?}"))
        };
        let script = Self {
            text: with_unix_line_ends(&fs::read(file).context("cannot read SCRIPT")?),
            share: variable("SHARE"),
            packages: variable("DEBS"),
            out: variable("OUT").map(Into::into),
            limit: (variable("TIMEOUT").map(seconds).transpose()?).map(Duration::from_secs),
            wants_sm: switch("SM", true)?,
            wants_capture: switch("CAPTURE", false)?,
        };
        let can_capture = Stack::from_env()?.rust_core();
        ensure!(
            can_capture || !script.wants_capture,
            "CAPTURE needs our ib_core, which this STACK lacks"
        );
        Ok(script)
    }

    /// Runs it, passes its output on as it comes, and returns its exit status.
    pub fn run(&self, topology: &Topology) -> Result<u8> {
        // Each run has a folder of its own, so that two can run at once.
        let mut config = Config::new(&format!("run-{}", process::id()))?.with_user_verbs();
        if let Some(share) = &self.share {
            let options = "mount_tag=share,security_model=none,multidevs=remap";
            (config.qemu_args).extend(["-virtfs".into(), format!("local,path={share},{options}")]);
        }
        let logs = config.logs();
        let status = (Cluster::boot(vec![config], topology)).and_then(|mut c| self.run_in(&mut c));
        let kept = self.keep(&logs, matches!(status, Ok(0)));
        status.and_then(|status| kept.map(|()| status))
    }

    fn run_in(&self, c: &mut Cluster) -> Result<u8> {
        if let Some(folder) = &self.packages {
            // The guest has no init system, so no service is started.
            let install = format!(
                "printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d
                PATH=$PATH:/sbin DEBIAN_FRONTEND=noninteractive dpkg --no-triggers -i {folder}/*.deb
                ldconfig"
            );
            (c.on(0).sh_for(&install, 10 * PATIENCE)).context("cannot install PACKAGES")?;
        }
        let mut start = c.welcome_user()?.to_owned();
        if self.share.is_some() {
            c.on(0).sh(
                "mkdir /share; mount -t 9p -o trans=virtio,msize=512000,cache=mmap share /share",
            )?;
            start += "; cd /share";
        }
        let capture = self.wants_capture.then(|| Capture::start(c)).transpose()?;
        if self.wants_sm {
            c.bring_up("")?;
        }
        let status = self.execute(c, &start);
        let captured = capture.map(|capture| capture.finish(c)).transpose();
        let status = status?;
        captured?;
        c.check()?;
        Ok(status)
    }

    fn execute(&self, c: &mut Cluster, start: &str) -> Result<u8> {
        let logs = c.on(0).logs().to_owned();
        fs::write(logs.join("script"), &self.text)?;
        let (mut output, mut errors) = (follow(&logs, "stdout")?, follow(&logs, "stderr")?);
        let command = format!(
            "{start}; status=0
            bash /out/script >>/out/stdout 2>>/out/stderr || status=$?
            echo $status >/out/status"
        );
        c.on(0).spawn("script", &command)?;
        let (began, mut polls) = (Instant::now(), 0);
        loop {
            let status = fs::read_to_string(logs.join("status")).unwrap_or_default();
            io::copy(&mut output, &mut io::stdout())?;
            io::stdout().flush()?;
            io::copy(&mut errors, &mut io::stderr())?;
            if let Some(status) = status.strip_suffix('\n') {
                return Ok(status.parse()?);
            }
            if let Some(limit) = self.limit.filter(|&limit| began.elapsed() > limit) {
                bail!("the script did not end within TIMEOUT={}", limit.as_secs());
            }
            thread::sleep(POLL);
            polls += 1;
            if polls % POLLS_PER_CHECK == 0 {
                c.on(0).sh(":")?;
            }
        }
    }

    /// Moves the logs to `OUT`. Without it they stay, unless all went well and there is no capture.
    fn keep(&self, logs: &Path, went_well: bool) -> Result<()> {
        if let Some(out) = &self.out {
            let copied = Command::new("cp").arg("-RT").args([logs, out]).status()?;
            ensure!(copied.success(), "cannot copy the logs to OUT");
        } else if !went_well || self.wants_capture {
            eprintln!(
                "ib-mad-rs: the logs are in {}",
                logs.strip_prefix("/src")?.display()
            );
            return Ok(());
        }
        Ok(fs::remove_dir_all(logs)?)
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
