// SPDX-License-Identifier: GPL-2.0

//! What a guest is made of, and the QEMU command for it.

use crate::{ensure, kernel::Kernel, Arch, Guest, Result, Stack};
use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

const ONE_THREAD: &str = "tcg,thread=single";
const NO_ACPI_HOTPLUG: &str = "ICH9-LPC.acpi-pci-hotplug-with-bridge-support=off";

/// A guest to boot. Change the fields, then call [`Config::boot`].
#[derive(Clone, Debug)]
pub struct Config {
    /// Names the folder of logs, `build/logs/STACK/NAME`.
    pub name: String,
    /// The modules to run.
    pub stack: Stack,
    /// Whether to load `ib_core` and `ib_umad` at boot.
    pub load_stack: bool,
    /// The architecture, which is that of the kernel and of our modules.
    pub arch: Arch,
    /// Whether all streaming DMA goes through bounce buffers, so that a missing sync loses data.
    pub bounce_buffers: bool,
    /// The number of virtual CPUs.
    pub cpus: u32,
    /// Memory, in MiB.
    pub memory: u32,
    /// QEMU's `-accel`. Multi-threaded TCG can run stale code while the kernel patches itself, and
    /// the guest then dies with `Oops: int3`. So by default all virtual CPUs share one thread.
    pub accel: String,
    /// The tree that becomes the guest's root. It must hold `/src/tests/harness/guest/agent`.
    pub root: PathBuf,
    /// The kernel image.
    pub kernel: PathBuf,
    /// An initramfs to boot in place of the harness's own. It must mount the 9p share `root`.
    pub initramfs: Option<PathBuf>,
    /// That kernel's own modules: the folder that holds `modules.dep`.
    pub kernel_modules: PathBuf,
    /// The folder of our modules, built for that kernel. The guest knows it as `/modules`.
    pub our_modules: PathBuf,
    /// More words for the kernel's command line. `modprobe` takes `MODULE.PARAMETER=VALUE` from there.
    pub kernel_args: Vec<String>,
    /// More arguments for QEMU.
    pub qemu_args: Vec<String>,
    /// The vfio-user sockets of emulated HCAs, already listening.
    pub tavors: Vec<PathBuf>,
}

impl Config {
    /// The stock kernel that `KERNEL`, `ARCH` and `FLAVOUR` name, on one CPU, with the stack that
    /// `STACK` names. With `KERNEL=debug`, the debug kernel on two. An arm64 guest has bounce buffers.
    pub fn new(name: &str) -> Result<Self> {
        let (kernel, is_debug) = (Kernel::from_env()?, Kernel::is_debug());
        let accel = env::var("ACCEL").ok().filter(|accel| !accel.is_empty());
        let stock = Self {
            name: name.into(),
            stack: Stack::from_env()?,
            load_stack: true,
            arch: kernel.arch,
            bounce_buffers: kernel.arch == Arch::Arm64,
            cpus: 1,
            memory: 1024,
            accel: accel.unwrap_or(ONE_THREAD.into()),
            root: "/".into(),
            kernel: kernel.folder.join("vmlinuz"),
            initramfs: None,
            kernel_modules: kernel.folder.join("modules"),
            our_modules: kernel.built.join("modules"),
            kernel_args: Vec::new(),
            qemu_args: Vec::new(),
            tavors: Vec::new(),
        };
        Ok(match is_debug {
            true => stock.on_debug_kernel().with_steady_clock(),
            false => stock,
        })
    }

    fn on_debug_kernel(self) -> Self {
        Self {
            name: format!("debug-{}", self.name),
            cpus: 2,
            // Tables for hotplug slots take the kernel many seconds to read.
            qemu_args: vec!["-global".into(), NO_ACPI_HOTPLUG.into()],
            kernel_args: vec!["kmemleak=on".into()],
            ..self
        }
    }

    /// Makes the guest's clock move by a nanosecond for each instruction, and in real time only
    /// while it idles. Then no load on the host can make a timer expire in the middle of some work.
    pub fn with_steady_clock(mut self) -> Self {
        if self.accel == ONE_THREAD && !self.qemu_args.contains(&"-icount".into()) {
            self.qemu_args.extend(["-icount".into(), "shift=0".into()]);
        }
        self
    }

    /// Lets programs use an HCA's verbs. Nothing syncs their memory, so it must not be bounced.
    pub fn with_user_verbs(mut self) -> Self {
        self.bounce_buffers = false;
        self
    }

    /// Boots the guest and loads its stack. No driver is loaded.
    pub fn boot(&self) -> Result<Guest> {
        Guest::boot(self)
    }

    /// Boots it with two CPUs that really run at once, each on a thread of the host. So that the
    /// kernel does not patch itself under a running CPU, the second starts only after `prepare`,
    /// a script that loads every module that will be needed.
    pub fn boot_parallel(mut self, prepare: &str) -> Result<Guest> {
        self.cpus = 2;
        if self.accel == ONE_THREAD {
            self.accel = "tcg,thread=multi".into();
        }
        if let Some(at) = self.qemu_args.iter().position(|word| word == "-icount") {
            self.qemu_args.drain(at..at + 2);
        }
        self.kernel_args.push("maxcpus=1".into());
        let mut guest = self.boot()?;
        guest.sh(&format!(
            "{prepare}\necho 1 >/sys/devices/system/cpu/cpu1/online"
        ))?;
        Ok(guest)
    }

    /// The kernel's release, as `uname -r` gives it.
    pub fn release(&self) -> Result<String> {
        let folder = self.kernel_modules.canonicalize()?;
        Ok(folder
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into())
    }

    /// The folder of logs. The guest can write to it, as `/out`.
    pub fn logs(&self) -> PathBuf {
        Path::new("/src/build/logs")
            .join(self.stack.name())
            .join(&self.name)
    }

    /// The two modules, and whether each is ours.
    pub(crate) fn modules(&self) -> [(&'static str, bool); 2] {
        [
            ("ib_core", self.stack.rust_core()),
            ("ib_umad", self.stack.rust_umad()),
        ]
    }

    /// Makes the initramfs in `scratch`, and returns the command that boots it.
    pub(crate) fn qemu(&self, scratch: &Path, agent: &Path) -> Result<Command> {
        let (machine, initramfs) = (self.arch.machine(), scratch.join("initramfs"));
        if let Some(given) = &self.initramfs {
            fs::copy(given, &initramfs)?;
        } else {
            let packed = Command::new("/src/tests/harness/guest/make-initramfs")
                .arg(machine.busybox)
                .args([&self.kernel_modules, &initramfs])
                .status()?;
            ensure!(packed.success(), "cannot make the initramfs");
        }

        let (logs, memory) = (self.logs().display().to_string(), self.memory);
        let root = self.root.display();
        let share = "security_model=none,multidevs=remap";
        let mut words = self.kernel_args.clone();
        // 128 MiB of them. Left to itself, arm64 gives a small machine only 1 MiB.
        words.extend(self.bounce_buffers.then(|| "swiotlb=65536,force".into()));
        // As on Debian's kernels. Without it ib_mthca leaves a user's memory region uninitialised.
        words.extend((!self.tavors.is_empty()).then(|| "init_on_alloc=1".into()));
        let append = format!(
            "console={} loglevel=5 panic=-1 oops=panic no_timer_check printk.devkmsg=on \
             sysrq_always_enabled {}",
            machine.console,
            words.join(" ")
        );
        // The parent-death signal keeps a killed test from leaving its guest behind.
        // It comes when the thread that booted the guest ends.
        let mut qemu = Command::new("setpriv");
        qemu.args(["--pdeathsig", "KILL"])
            .args(machine.qemu.split(' '))
            .args("-nodefaults -no-reboot -display none -nic none".split(' '))
            .args(["-M", "memory-backend=ram"])
            .args(["-accel", &self.accel, "-smp", &self.cpus.to_string()])
            .args(["-m", &memory.to_string(), "-object"])
            .arg(format!(
                "memory-backend-memfd,id=ram,size={memory}M,share=on"
            ))
            .args(["-append", &append, "-kernel"])
            .arg(&self.kernel)
            .arg("-initrd")
            .arg(initramfs)
            .args(["-serial", &format!("file:{logs}/console.log"), "-virtfs"])
            .arg(format!(
                "local,path={root},mount_tag=root,readonly=on,{share}"
            ))
            .arg("-virtfs")
            .arg(format!("local,path={logs},mount_tag=out,{share}"))
            // UEFI firmware reads the first eight ports, and would swallow the first command.
            .args(["-device", "virtio-serial-pci,max_ports=9", "-chardev"])
            .arg(format!("socket,id=agent,path={}", agent.display()))
            .args(["-device", "virtserialport,chardev=agent,name=agent,nr=8"]);
        for socket in &self.tavors {
            qemu.arg("-device").arg(format!(
                r#"{{"driver":"vfio-user-pci","socket":{{"type":"unix","path":"{}"}}}}"#,
                socket.display()
            ));
        }
        qemu.args(&self.qemu_args);
        Ok(qemu)
    }
}
