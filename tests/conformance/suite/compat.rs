// SPDX-License-Identifier: GPL-2.0

//! The items of `rust/compat`, by way of the module in `tests/compat`. On an older kernel these
//! tests run the stand-ins, and on the newest they hold the kernel's own items to the same checks.

use crate::module::TestModule;
use std::{
    fs::OpenOptions,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    process::Command,
};

const DEVICE: &str = "/dev/ib_mad_compat";

/// Runs the module's check of this name. Gives the number that it wrote over the name.
fn check(name: &str) -> u64 {
    let _module = TestModule::load("ib_mad_compat");
    let mut options = OpenOptions::new();
    let file = options
        .read(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(DEVICE)
        .unwrap();
    let mut buffer = [0u8; 32];
    buffer[..name.len()].copy_from_slice(name.as_bytes());
    // SAFETY: The module reads and writes at most 32 bytes.
    let line = unsafe { libc::ioctl(file.as_raw_fd(), 0x1b7f, buffer.as_mut_ptr()) };
    assert!(line >= 0, "{}", std::io::Error::last_os_error());
    assert!(
        line == 0,
        "{name} fails at line {line} of tests/compat/checks.rs"
    );
    u64::from_ne_bytes(buffer[8..16].try_into().unwrap())
}

macro_rules! checks {
    ($($name:ident)*; $($other:ident)*) => {
        $(fn $name() {
            check(stringify!($name));
        })*
        cases![$($name,)* $($other),*];
    };
}

/// Also covers `miscdevice` and `UserPtr`, which carry the answer.
fn task() {
    let id = std::thread::spawn(|| check("task")).join().unwrap();
    assert_eq!(id, u64::from(std::process::id()));
}

fn real_time() {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let (before, time, after) = (now(), check("real_time"), now());
    assert!((before..=after).contains(&time));
}

fn printing() {
    check("printing");
    let log = Command::new("dmesg").arg("--raw").output().unwrap().stdout;
    let log = String::from_utf8_lossy(&log);
    for (level, end) in [
        ("<6>", "] ib_mad_compat: 100%s of 0x2a"),
        ("<5>", "] misc ib_mad_compat: 100%s of 42"),
    ] {
        let is_ours = |line: &str| line.starts_with(level) && line.ends_with(end);
        assert!(log.lines().any(is_ours), "no {end:?}");
    }
}

checks! {
    arc atomics bitmap boxes completion constants container_of delta file global_lock module opaque
    poll refcount set_once spinlock_irq strings vec_drain vec_edits vec_zeroed vmalloc;
    printing real_time task
}
