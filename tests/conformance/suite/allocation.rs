// SPDX-License-Identifier: GPL-2.0

//! Fails each allocation in turn. This needs the debug kernel, where kmemleak then looks for leaks.

use crate::{extended::*, flood::*};
use conformance::umad::{node, open_node};
use std::{ffi::CStr, fs, io, ops::Range, os::unix::fs::FileExt, path::Path};

const CALLER: &str = "/proc/thread-self";
const FAILSLAB: &str = "/sys/kernel/debug/failslab";

/// Where x86-64 puts modules.
const MODULES: Range<u64> = 0xffff_ffff_a000_0000..0xffff_ffff_ff00_0000;

/// The code of one of the kernel's functions.
fn function(name: &str) -> Range<u64> {
    let symbols = text("/proc/kallsyms");
    let (before, after) = symbols.split_once(&format!(" T {name}\n")).unwrap();
    let address = |hex| u64::from_str_radix(hex, 16).unwrap();
    address(&before[before.len() - 16..])..address(&after[..16])
}

/// Limits failures to allocations with `code` among their nearest `depth` callers.
fn choose_callers(code: Range<u64>, depth: u64) {
    for (knob, value) in [
        ("require-start", code.start),
        ("require-end", code.end),
        ("stacktrace-depth", depth),
    ] {
        fs::write(Path::new(FAILSLAB).join(knob), format!("{value:#x}")).unwrap();
    }
}

/// The Rust functions of `ib_core`.
fn rust_core_code() -> Range<u64> {
    let symbols = text("/proc/kallsyms");
    let ours = (symbols.lines().filter(|line| line.ends_with("[ib_core]")))
        .filter_map(|line| line.split_once(" t _R"))
        .map(|(address, _)| u64::from_str_radix(address, 16).unwrap());
    ours.clone().min().unwrap()..ours.max().unwrap()
}

/// Limits failures to `kmalloc` and the core's caches, and keeps them out of the kernel's log.
fn choose_caches() {
    let failslab = Path::new(FAILSLAB);
    for (knob, value) in [
        ("verbose", "0"),
        ("ignore-gfp-wait", "N"),
        ("cache-filter", "Y"),
    ] {
        fs::write(failslab.join(knob), value).unwrap();
    }
    for cache in fs::read_dir("/sys/kernel/slab")
        .unwrap()
        .map(Result::unwrap)
    {
        let name = cache.file_name().into_string().unwrap();
        if name.starts_with("kmalloc-") || name.starts_with("ib_mad") {
            fs::write(cache.path().join("failslab"), "1").unwrap();
        }
    }
}

/// Runs `attempt` with the first allocation of `task` failing, then the second, until none is left.
/// `check` gets each result, with allocations working again. Gives the number of failures.
fn in_turn<T>(task: &str, mut attempt: impl FnMut() -> T, mut check: impl FnMut(T)) -> usize {
    choose_caches();
    let knob = format!("{task}/fail-nth");
    let knob = fs::File::options()
        .read(true)
        .write(true)
        .open(knob)
        .unwrap();
    let fails = |nth: &usize| {
        knob.write_at(nth.to_string().as_bytes(), 0).unwrap();
        let result = attempt();
        let mut left = [0; 16];
        knob.read_at(&mut left, 0).unwrap();
        knob.write_at(b"0", 0).unwrap();
        check(result);
        left.starts_with(b"0\n")
    };
    let failures = (1..).take_while(fails).count();
    println!("{failures} allocations failed in turn");
    failures
}

/// As [`in_turn`], for the kernel's workers, any of which may serve a QP. They have no count in
/// common but one of bytes, so each attempt may allocate a little more before it fails.
fn in_workers<T>(mut attempt: impl FnMut() -> T, mut check: impl FnMut(T)) -> usize {
    const STEP: usize = 64;
    choose_caches();
    let knob = |name| Path::new(FAILSLAB).join(name);
    let set = |name, value: usize| fs::write(knob(name), value.to_string()).unwrap();
    // A new worker inherits the mark from kthreadd.
    let mark_workers = |mark| {
        for task in fs::read_dir("/proc").unwrap().map(|it| it.unwrap().path()) {
            let name = fs::read_to_string(task.join("comm")).unwrap_or_default();
            if name.starts_with("kworker") || name == "kthreadd\n" {
                // It may have exited.
                _ = fs::write(task.join("make-it-fail"), mark);
            }
        }
    };
    mark_workers("1");
    set("task-filter", 1);
    let fails = |bytes: &usize| {
        set("space", *bytes);
        set("times", 1);
        set("probability", 100);
        let result = attempt();
        set("probability", 0);
        check(result);
        text(knob("times")).trim() == "0"
    };
    let failures = (0..).step_by(STEP).take_while(fails).count();
    set("task-filter", 0);
    mark_workers("0");
    println!("{failures} allocations failed in turn");
    failures
}

#[track_caller]
fn assert_out_of_memory<T>(result: io::Result<T>) -> bool {
    let error = errno(result);
    assert!(matches!(error, 0 | ENOMEM), "error {error}");
    error == ENOMEM
}

fn unload(name: &CStr) -> i64 {
    // SAFETY: The name ends with a NUL.
    unsafe { libc::syscall(libc::SYS_delete_module, name.as_ptr(), 0) }
}

/// Loads a module with each allocation failing in turn, and then for good.
fn load_in_turn(name: &CStr) {
    let module = fs::read(format!("/modules/{}.ko", name.to_str().unwrap())).unwrap();
    let (image, len) = (module.as_ptr(), module.len());
    // SAFETY: The image has that length, and the parameters end with a NUL.
    let load = || unsafe { libc::syscall(libc::SYS_init_module, image, len, c"".as_ptr()) };
    assert!(in_turn(CALLER, load, |loaded| assert_eq!(unload(name), loaded)) > 1);
    assert_eq!(load(), 0);
}

/// A load takes seconds here, so only the allocations of Rust code fail.
fn loading_each_module() {
    choose_callers(function("rust_helper_krealloc_node_align"), 8);
    for name in [c"ib_mad_kagent", c"ib_loopback", c"ib_umad", c"ib_core"] {
        assert_eq!(unload(name), 0, "{name:?}");
    }
    load_in_turn(c"ib_core");
    conformance::load_modules();
    let rig = Rig::new();
    load_in_turn(c"ib_umad");
    assert_serves(&rig);
}

fn opening_a_port() {
    choose_callers(rust_core_code(), 32);
    // The loopback's queues come from `vmalloc`, which logs a stack trace when it fails.
    let Range { start, end } = function("__vmalloc_node_range_noprof");
    for (knob, value) in [("reject-start", start), ("reject-end", end)] {
        fs::write(Path::new(FAILSLAB).join(knob), format!("{value:#x}")).unwrap();
    }
    let (network, mut refused) = (Network::new(), 0);
    let add = || network.add(shape::NO_QP0, 1, 0);
    let check = |device: Device| {
        let port = device.port(1);
        match port.qp(1) {
            Ok(_) => drain(&port),
            Err(_) => refused += 1,
        }
        assert_eq!(device.remove().unwrap(), 0, "verbs objects left behind");
    };
    in_turn(CALLER, add, check);
    assert!(refused > 50, "only {refused} failures met the MAD layer");
}

fn opening_files_and_registering() {
    choose_callers(MODULES, 32);
    let rig = Rig::new();
    let (path, issm) = (node(&rig, "umad"), node(&rig, "issm"));
    let listener = Registration {
        flags: LISTEN,
        ..get_server()
    };
    let attempt = || {
        let umad = Umad(open_node(&path, 0)?);
        umad.register(get_server())?;
        umad.register(listener)?;
        open_node(&issm, 0)
    };
    let check = |holder: io::Result<fs::File>| {
        assert_eq!(rig.get(Reg::CapMask) != 0, holder.is_ok(), "F9");
        assert_out_of_memory(holder);
    };
    assert!(in_turn(CALLER, attempt, check) > 10);
}

fn subscribing() {
    choose_callers(MODULES, 32);
    let rig = unrecorded(shape::SA);
    let (umad, wanted) = (Umad::open(&rig), reports(LISTEN).subscribed(&[64, 65]));
    let check = |agent: io::Result<AgentId>| match agent {
        Ok(id) => umad.unregister(id).unwrap(),
        error => _ = assert_out_of_memory(error),
    };
    assert!(in_turn(CALLER, || umad.register_ext(wanted), check) > 5);
    assert_serves(&rig);
}

fn sending() {
    choose_callers(MODULES, 32);
    let rig = unrecorded(shape::OPA);
    let local = Mad::directed(&[]).with_attr(attr::NODE_INFO);
    let transfer = Mad::new(class::SA, method::SET).with_rmpp_data(50 * SEGMENT);
    for (wanted, mad) in [
        (Registration::client(1), get(1).with_base_version(OPA)),
        (Registration::client(1).with_rmpp(), transfer),
        (Registration::client(0), local),
    ] {
        // A new file each time, so that the address handle and the mailbox are allocated too.
        let mut files: Vec<_> = (0..20).map(|_| open_with(&rig, wanted)).collect();
        let attempt = || {
            let (umad, id) = files.pop().unwrap();
            let result = umad.try_send(id.to(PEER, wanted.qp).waiting(1, 0), &mad);
            (umad, result)
        };
        let check = |(umad, result): (Umad, _)| match assert_out_of_memory(result) {
            true => assert!(umad.try_receive().is_none()),
            false => _ = umad.receive(),
        };
        assert!(in_turn(CALLER, attempt, check) > 3);
    }
}

fn receiving() {
    choose_callers(MODULES, 32);
    let rig = unrecorded(shape::NO_QP0);

    let message = Mad::new(class::SA, method::SET).with_rmpp_data(3 * SEGMENT);
    let [first, second, last] = message.segments().try_into().unwrap();
    let lost = || counter(&rig, "drop_no_memory") + counter(&rig, "drop_reply_failed");
    let attempt = || {
        let (umad, _) = open_with(&rig, sa_server());
        umad.agent(get_server().with_flags(LISTEN));
        let before = (lost(), rig.get(Reg::Sent));
        for mad in [&first, &last, &second, &get(1)] {
            rig.inject(mad);
        }
        drain(&rig);
        (umad, before)
    };
    // The ACKs, and the refusal of the Get.
    let replies = (attempt().1 .1).abs_diff(rig.get(Reg::Sent));
    assert!(replies >= 3, "{replies} replies");
    let check = |(umad, (lost_before, sent)): (Umad, (u64, u32))| {
        if lost() == lost_before {
            assert_eq!(umad.receive().mad.data(), message.data());
            assert_eq!(umad.receive().mad, get(1));
            assert_eq!(rig.get(Reg::Sent) - sent, replies);
        }
        assert_serves(&rig);
    };
    assert!(in_workers(attempt, check) > 5);
}

cases![
    opening_a_port,
    opening_files_and_registering,
    sending,
    receiving,
    subscribing,
    loading_each_module,
];
