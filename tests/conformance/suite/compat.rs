// SPDX-License-Identifier: GPL-2.0

//! The items of `rust/compat`, by way of the module in `tests/compat`. On an older kernel these
//! tests run the stand-ins, and on the newest they hold the kernel's own items to the same checks.

use crate::module::TestModule;
use std::{
    fs::{File, OpenOptions},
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

fn task_tgid() {
    let id = std::thread::spawn(|| check("task_tgid")).join().unwrap();
    assert_eq!(id, u64::from(std::process::id()));
}

fn ktime_get_real() {
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let (before, time, after) = (now(), check("ktime_get_real"), now());
    assert!((before..=after).contains(&time));
}

fn output(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).output().unwrap();
    String::from_utf8_lossy(&output.stdout).into_owned()
}

fn assert_logs(name: &str, level: &str, end: &str) {
    check(name);
    let is_ours = |line: &str| line.starts_with(level) && line.ends_with(end);
    assert!(
        output("dmesg", &["--raw"]).lines().any(is_ours),
        "no {end:?}"
    );
}

fn printk() {
    assert_logs("printk", "<6>", "] ib_mad_compat: 100%s of 0x2a");
}

fn device_print() {
    assert_logs("device_print", "<5>", "] misc ib_mad_compat: 100%s of 42");
}

fn miscdevice() {
    let module = TestModule::load("ib_mad_compat");
    let file = File::open(DEVICE).unwrap();
    // SAFETY: The module only tries to read at the address.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), 0x1b7f, 0usize) };
    let error = std::io::Error::last_os_error().raw_os_error();
    assert_eq!((result, error), (-1, Some(libc::EFAULT)));
    drop((file, module));
    assert!(File::open(DEVICE).is_err());
}

fn module_authors() {
    let author = output(
        "modinfo",
        &["-F", "author", "/modules/tests/ib_mad_compat.ko"],
    );
    assert_eq!(author, "The ib-mad-rs contributors\n");
}

fn each_probe_has_a_test() {
    // These choose no stand-in. They say how the kernel wants another one to be declared.
    const SIGNATURES: [&str; 2] = ["pinned_key", "try_lock"];
    let probes = include_str!("../../../rust/compat/probes").lines();
    let names = probes.filter_map(|line| line.split_whitespace().next());
    for name in names.filter(|name| !name.starts_with('#') && !SIGNATURES.contains(name)) {
        assert!(CASES.iter().any(|case| case.0 == name), "{name} has none");
    }
}

checks! {
    arc_as_ptr aref atomic bitmap box_into_pin box_zeroed cdev completion container_of core_cstr
    delta device_from_raw dma_direction errnos file fmt fsleep global_lock irq_work module_metadata
    mutex_guard opaque poll poll_box prelude_basics refcount set_once spinlock_irq task_raw
    transmute user_ptr vec_drain vec_methods vec_zeroed vmalloc zerocopy;
    device_print each_probe_has_a_test ktime_get_real miscdevice module_authors printk task_tgid
}
