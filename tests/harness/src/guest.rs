// SPDX-License-Identifier: GPL-2.0

//! A running guest.

use crate::{
    bail, console::Console, ensure, quote, wait_for, Config, Context, Result, Stack, PATIENCE,
};
use std::{
    fs::{self, File},
    io::{BufRead, BufReader, ErrorKind, Write},
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    process::{Child, ExitStatus},
    time::{Duration, Instant},
};

/// The SRP tools register a part of their heap with the HCA. When they release it, the kernel copies
/// whole stale pages back from the bounce buffers. So each of their allocations gets its own pages.
const APART_FROM_THE_HEAP: &str = r#"mkdir -p /usr/local/bin
    for tool in ibsrpdm srp_daemon; do
        printf '#!/bin/sh\nMALLOC_MMAP_THRESHOLD_=0 exec /usr/sbin/%s "$@"\n' $tool >/usr/local/bin/$tool
        chmod +x /usr/local/bin/$tool
    done"#;

/// What a command left behind.
#[derive(Clone, Debug)]
pub struct Output {
    /// Its exit status.
    pub code: i32,
    /// Its output, without NUL bytes.
    pub stdout: String,
    /// Its error output, without NUL bytes.
    pub stderr: String,
}

impl Output {
    /// Whether it exited with 0.
    pub fn success(&self) -> bool {
        self.code == 0
    }
}

/// A background command in a guest.
#[derive(Clone, Debug)]
pub struct Daemon {
    /// Its process id, which is also the id of its process group.
    pub pid: u32,
    log: PathBuf,
}

impl Daemon {
    /// All that it has printed.
    pub fn log(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.log)?).into_owned())
    }

    /// Waits until it has printed `text`.
    pub fn wait_for_log(&self, text: &str) -> Result<()> {
        wait_for(&format!("{text:?} in {}", self.log.display()), || {
            Ok(self.log()?.contains(text).then_some(()))
        })
    }
}

struct Qemu(Child);

impl Drop for Qemu {
    fn drop(&mut self) {
        // These fail only if it has already gone.
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A running guest. Dropping it cuts the power.
pub struct Guest {
    qemu: Qemu,
    agent: BufReader<UnixStream>,
    console: Console,
    transcript: File,
    logs: PathBuf,
    stack: Stack,
    started: Instant,
    marks: u32,
    wrecked: bool,
    has_kmemleak: bool,
    has_bounce_buffers: bool,
}

impl Guest {
    pub(crate) fn boot(config: &Config) -> Result<Self> {
        for (module, ours) in config.modules() {
            let file = config.our_modules.join(module).with_extension("ko");
            ensure!(!ours || file.exists(), "{file:?} is missing: run make");
        }
        let logs = config.logs();
        fresh_folder(&logs)?;
        let console = Console::create(&logs.join("console.log"))?;
        let scratch = tempfile::tempdir()?;
        let socket = scratch.path().join("agent");
        let listener = UnixListener::bind(&socket)?;
        listener.set_nonblocking(true)?;

        let errors = logs.join("qemu.log");
        let mut command = config.qemu(scratch.path(), &socket)?;
        let mut qemu = Qemu(command.stderr(File::create(&errors)?).spawn()?);
        let (agent, _) = wait_for("QEMU to start", || {
            if qemu.0.try_wait()?.is_some() {
                bail!("QEMU did not start: {}", fs::read_to_string(&errors)?);
            }
            Ok(listener.accept().ok())
        })?;
        let mut guest = Self {
            qemu,
            agent: BufReader::new(agent),
            console,
            transcript: File::create(logs.join("commands.log"))?,
            logs,
            stack: config.stack,
            started: Instant::now(),
            marks: 0,
            wrecked: false,
            has_kmemleak: config.kernel_args.iter().any(|word| word == "kmemleak=on"),
            has_bounce_buffers: config.bounce_buffers,
        };
        guest.install(config).context("the guest did not boot")?;
        if config.load_stack {
            guest.load_stack()?;
        }
        Ok(guest)
    }

    /// Puts our modules in the place of the kernel's, so that `modprobe` can find no others.
    fn install(&mut self, config: &Config) -> Result<()> {
        let word = |path: &Path| quote(&path.to_string_lossy());
        let mut script = format!(
            "read -r release </proc/sys/kernel/osrelease
            tree=/usr/lib/modules/$release
            [[ $tree -ef {stock} ]] || {{ mkdir -p $tree; mount --bind {stock} $tree; }}
            ln -s {ours} /modules\n",
            stock = word(&config.kernel_modules),
            ours = word(&config.our_modules),
        );
        for (module, _) in config.modules().iter().filter(|(_, ours)| *ours) {
            script += &format!(
                "ln -sf /modules/{module}.ko $tree/kernel/drivers/infiniband/core/{module}.ko*\n"
            );
        }
        if config.bounce_buffers {
            script += APART_FROM_THE_HEAP;
        }
        self.sh_for(&script, 2 * PATIENCE).map(drop)
    }

    /// Loads `ib_core` and `ib_umad`, and checks that they are the wanted ones.
    pub fn load_stack(&mut self) -> Result<()> {
        self.sh("modprobe -a ib_core ib_umad")?;
        let stack = self.stack;
        for (module, ours) in [
            ("ib_core", stack.rust_core()),
            ("ib_umad", stack.rust_umad()),
        ] {
            let out_of_tree = self.read(&format!("/sys/module/{module}/taint"))?;
            ensure!(
                out_of_tree.contains('O') == ours,
                "the wrong {module} is loaded for STACK={stack}"
            );
        }
        Ok(())
    }

    /// The stack that it runs. Commands see it as `$STACK`.
    pub fn stack(&self) -> Stack {
        self.stack
    }

    /// The folder of logs, which the guest knows as `/out`.
    pub fn logs(&self) -> &Path {
        &self.logs
    }

    /// Runs a bash script under `set -eo pipefail`, and returns its output. Fails unless it exits with 0.
    pub fn sh(&mut self, script: &str) -> Result<String> {
        checked(script, self.run(script)?)
    }

    /// Like [`Guest::sh`], with a time limit.
    pub fn sh_for(&mut self, script: &str, limit: Duration) -> Result<String> {
        checked(script, self.run_for(script, limit)?)
    }

    /// Reads a small text file, without the white space around it.
    pub fn read(&mut self, path: &str) -> Result<String> {
        let script = format!(
            "mapfile lines <{}; printf %s \"${{lines[@]}}\"",
            quote(path)
        );
        Ok(self.sh(&script)?.trim().into())
    }

    /// Like [`Guest::sh`], but any exit status will do.
    pub fn run(&mut self, script: &str) -> Result<Output> {
        self.run_for(script, PATIENCE)
    }

    /// Like [`Guest::run`], with a time limit. A script that overruns it wrecks the guest.
    pub fn run_for(&mut self, script: &str, limit: Duration) -> Result<Output> {
        ensure!(!self.wrecked, "the guest is wrecked");
        let now = self.started.elapsed().as_secs_f32();
        writeln!(self.transcript, "[{now:.2}] $ {script}")?;
        let result = self.exchange(script, limit);
        self.wrecked = result.is_err();
        let output = result.or_else(|error| {
            self.console.check()?;
            Err(error.context(format!("`{script}` (logs: {})", self.logs.display())))
        })?;
        write!(self.transcript, "{}{}", output.stdout, output.stderr)?;
        if !output.success() {
            writeln!(self.transcript, "[exit {}]", output.code)?;
        }
        Ok(output)
    }

    fn exchange(&mut self, script: &str, limit: Duration) -> Result<Output> {
        let request = format!("export STACK={}; {script}", self.stack);
        let socket = self.agent.get_mut();
        socket.set_read_timeout(Some(limit))?;
        socket.set_write_timeout(Some(limit))?;
        socket.write_all(format!("{}\n{request}", request.len()).as_bytes())?;
        let mut field = || {
            let mut bytes = Vec::new();
            match self.agent.read_until(0, &mut bytes) {
                Ok(_) if bytes.pop() == Some(0) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    bail!("no end after {} s", limit.as_secs())
                }
                _ => bail!("the guest stopped"),
            }
        };
        Ok(Output {
            code: field()?.parse()?,
            stdout: field()?,
            stderr: field()?,
        })
    }

    /// Runs a script again and again until it exits with 0, and returns that run's output.
    pub fn wait_until(&mut self, script: &str) -> Result<String> {
        let mut last = String::new();
        wait_for(&format!("`{script}`"), || {
            let output = self.run(script)?;
            last = format!("{}{}", output.stdout, output.stderr);
            Ok(output.success().then_some(output.stdout))
        })
        .with_context(|| format!("its last output was {last:?}"))
    }

    /// Starts a script in the background. Its output goes to `NAME.log`, among the logs.
    pub fn spawn(&mut self, name: &str, script: &str) -> Result<Daemon> {
        let file = format!("{name}.log");
        let log = self.logs.join(&file);
        File::create(&log)?;
        let start = format!("set -m; ({script}\n) &>>/out/{} & echo $!", quote(&file));
        let pid = self.sh(&start)?.trim().parse()?;
        Ok(Daemon { pid, log })
    }

    /// Sends SIGTERM to a daemon's processes, and waits until they have gone.
    pub fn stop(&mut self, daemon: &Daemon) -> Result<()> {
        self.run(&format!("kill -- -{}", daemon.pid))?;
        self.join(daemon)
    }

    /// Waits until a daemon's processes have gone.
    pub fn join(&mut self, daemon: &Daemon) -> Result<()> {
        self.wait_until(&format!("! kill -0 -- -{}", daemon.pid))
            .map(drop)
    }

    /// All that the kernel has printed so far, but for debug messages and the early boot.
    pub fn kernel_log(&mut self) -> Result<String> {
        self.marks += 1;
        let mark = format!("harness: end marker {}.", self.marks);
        self.sh(&format!("echo '<2>{mark}' >/dev/kmsg"))?;
        wait_for("the end marker on the console", || {
            let text = self.console.text()?;
            Ok(text.contains(&mark).then(|| text.to_owned()))
        })
    }

    /// Fails unless the guest still answers, and its kernel has reported no fault since boot.
    pub fn check(&mut self) -> Result<()> {
        self.kernel_log()?;
        self.console.check()
    }

    /// Whether all its streaming DMA goes through bounce buffers.
    pub fn has_bounce_buffers(&self) -> bool {
        self.has_bounce_buffers
    }

    /// In a guest with bounce buffers, fails unless an HCA is using some. Virtio devices use none.
    pub fn check_bouncing(&mut self) -> Result<()> {
        if self.has_bounce_buffers {
            let used = self.read("/sys/kernel/debug/swiotlb/io_tlb_used")?;
            ensure!(used.parse::<u64>()? > 0, "no bounce buffer is in use");
        }
        Ok(())
    }

    /// Has kmemleak look for memory that nothing points to. `None` if the kernel runs without it.
    pub fn find_leaks(&mut self) -> Option<Result<()>> {
        // It reports an object that is 5 s old, and unchanged between two scans.
        let script =
            "cd /sys/kernel/debug; echo scan >kmemleak; sleep 5; echo scan >kmemleak; cat kmemleak";
        self.has_kmemleak.then(|| {
            let leaks = self.sh_for(script, 3 * PATIENCE)?;
            ensure!(leaks.is_empty(), "kmemleak found:\n{leaks}");
            self.check()
        })
    }

    /// Overlooks warnings that contain `text`. This is only for a stock module's own faults, which
    /// show on the C stack too.
    pub fn excuse_warning(&mut self, text: &'static str) {
        self.console.excused.push(text);
    }

    /// Waits, without limit, until the guest powers off.
    pub fn wait_for_power_off(mut self) -> Result<ExitStatus> {
        let status = self.qemu.0.wait()?;
        self.console.check()?;
        Ok(status)
    }
}

fn checked(script: &str, output: Output) -> Result<String> {
    let Output {
        code,
        stdout,
        stderr,
    } = output;
    ensure!(
        code == 0,
        "`{script}` exited with {code}:\n{stdout}{stderr}"
    );
    Ok(stdout)
}

/// Makes an empty folder. The logs of the boot before stay beside it, for a run that boots again after a failure.
fn fresh_folder(folder: &Path) -> Result<()> {
    if folder.exists() {
        let mut previous = folder.as_os_str().to_owned();
        previous.push(".previous");
        if Path::new(&previous).exists() {
            fs::remove_dir_all(&previous)?;
        }
        fs::rename(folder, previous)?;
    }
    Ok(fs::create_dir_all(folder)?)
}
