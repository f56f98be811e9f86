// SPDX-License-Identifier: GPL-2.0

//! Files that belong to other processes and cgroups.

use crate::extended::*;
use std::os::{fd::AsRawFd, unix::ffi::OsStringExt};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{ffi::CString, fs, path::PathBuf, process::Command};

const ROOT: &str = "/sys/fs/cgroup";

/// A memory cgroup with no process in it.
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let root = PathBuf::from(ROOT);
        if !root.join("cgroup.procs").exists() {
            let mount = Command::new("mount")
                .args(["-t", "cgroup2", "none", ROOT])
                .status();
            assert!(mount.unwrap().success());
        }
        fs::write(root.join("cgroup.subtree_control"), "+memory").unwrap();
        let number = MADE.fetch_add(1, Ordering::Relaxed);
        let own = root.join(format!("{}-{number}", std::process::id()));
        fs::create_dir(&own).unwrap();
        Self(own)
    }

    /// Runs `action` with this process inside.
    pub fn within<T>(&self, action: impl FnOnce() -> T) -> T {
        fs::write(self.0.join("cgroup.procs"), "0").unwrap();
        let result = action();
        fs::write(format!("{ROOT}/cgroup.procs"), "0").unwrap();
        result
    }

    pub fn limit(&self, kib: u64) {
        fs::write(self.0.join("memory.max"), format!("{kib}K")).unwrap();
    }

    /// Beyond this, its processes are made to sleep when they allocate.
    pub fn throttle_at(&self, kib: u64) {
        fs::write(self.0.join("memory.high"), format!("{kib}K")).unwrap();
    }

    pub fn kib(&self) -> u64 {
        text(self.0.join("memory.current")).parse::<u64>().unwrap() >> 10
    }

    pub fn figure(&self, file: &str, name: &str) -> u64 {
        crate::flood::figure(self.0.join(file), name)
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            fs::remove_dir(&self.0).unwrap();
        }
    }
}

/// Has a new process open a port so many times. It shares our descriptors, so the files outlast it.
pub fn open_as_another(port: &Port, count: usize) -> Vec<Umad> {
    let path = CString::new(umad::node(port, "umad").into_os_string().into_vec()).unwrap();
    let limit = libc::rlimit {
        rlim_cur: 4096,
        rlim_max: 4096,
    };
    // SAFETY: The call only reads `limit`.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
    let placeholder = |_| Umad(fs::File::open("/dev/null").unwrap());
    let (files, mut status): (Vec<_>, _) = ((0..count).map(placeholder).collect(), -1);
    // SAFETY: The child only makes system calls, which replace descriptors that `files` owns.
    unsafe {
        let child = libc::syscall(
            libc::SYS_clone,
            libc::CLONE_FILES | libc::SIGCHLD,
            0,
            0,
            0,
            0,
        );
        if child == 0 {
            for file in &files {
                let opened = libc::open(path.as_ptr(), libc::O_RDWR | libc::O_NONBLOCK);
                if libc::dup2(opened, file.0.as_raw_fd()) < 0 || libc::close(opened) < 0 {
                    libc::_exit(1);
                }
            }
            libc::_exit(0);
        }
        libc::waitpid(child as i32, &mut status, 0);
    }
    assert_eq!(status, 0);
    files
}

/// Registers agents in `files` until a limit refuses one, and gives how many it took.
pub fn fill_with(files: &[Umad], wanted: impl Fn(usize) -> RequestExt) -> usize {
    let results = (0..).map(|count| errno(files[count / 32].register_ext(wanted(count))));
    let (taken, error) = results.enumerate().find(|&(_, error)| error != 0).unwrap();
    assert_eq!(error, ENOSPC);
    taken
}
