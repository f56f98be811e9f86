// SPDX-License-Identifier: GPL-2.0

//! `madctl monitor`, and the tracepoints.

use crate::{
    madctl::{is_supported, matching, only, unprivileged, MADCTL},
    rig::*,
};
use serde_json::{json, Value};
use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read, Seek},
    process::{Child, ChildStderr, Command},
};

/// A running `madctl monitor`.
struct Monitor {
    child: Child,
    messages: BufReader<ChildStderr>,
    output: File,
}

impl Monitor {
    fn start(mut command: Command) -> Self {
        use std::os::unix::fs::OpenOptionsExt;
        let mut options = File::options();
        options.read(true).write(true).custom_flags(libc::O_TMPFILE);
        let output = options.open("/tmp").unwrap();
        command.stdout(output.try_clone().unwrap());
        let mut child = command
            .stderr(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        let (mut messages, mut line) =
            (BufReader::new(child.stderr.take().unwrap()), String::new());
        messages.read_line(&mut line).unwrap();
        assert_eq!(line, "madctl: capturing\n");
        Self {
            child,
            messages,
            output,
        }
    }

    /// For a user who has `CAP_NET_RAW` alone.
    fn with(words: &str) -> Self {
        Self::start(unprivileged(",+net_raw", words))
    }

    /// The next line that it says.
    fn message(&mut self) -> String {
        let mut line = String::new();
        self.messages.read_line(&mut line).unwrap();
        line
    }

    fn signal(&self, signal: i32) {
        // SAFETY: The call takes no pointer, and the child has not been waited for.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }

    /// Interrupts it, and gives its output and its last words.
    fn finish(mut self) -> (Vec<u8>, String) {
        self.signal(libc::SIGINT);
        let (mut output, mut summary) = (Vec::new(), String::new());
        self.messages.read_to_string(&mut summary).unwrap();
        assert!(self.child.wait().unwrap().success(), "{summary}");
        self.output.rewind().unwrap();
        self.output.read_to_end(&mut output).unwrap();
        (output, summary)
    }

    fn rows(self) -> Vec<Value> {
        let lines = self.finish().0;
        (lines
            .lines()
            .map(|line| serde_json::from_str(&line.unwrap()).unwrap()))
        .collect()
    }
}

fn filters_and_decodes_both_directions() {
    if !is_supported("monitor") {
        return;
    }
    let rig = Rig::with_ports(0, 2, 0);
    let link = format!("{}/1", rig.device.name());
    let all = Monitor::with("-j monitor");
    let some = Monitor::with(&format!(
        "-j monitor -l {link} -c perf,sm -m get -a PortCounters"
    ));
    let wanted = get(1).with_attr(0x12).with_version(9);
    let other_class = Mad::new(class::SM, method::GET)
        .with_attr(0x12)
        .with_version(9);
    for mad in [&wanted, &get(2), &other_class] {
        rig.answers_to(mad);
    }
    rig.device.port(2).inject(&wanted);
    rig.device.port(2).settle(1);
    let agent = Agent::new(&rig, Registration::client(0));
    let smp = Mad::directed(&[])
        .with_attr(attr::NODE_INFO)
        .with_tid(agent.tid(1));
    assert_answered(&agent, agent.send(&smp, Post::REQUEST));
    // A capture must not hold up the removal of a device.
    rig.remove();

    let (all, some) = (all.rows(), some.rows());
    let request = json!({"link": link, "dir": "rx", "lid": PEER, "class": "perf", "method": "Get",
        "attr": "PortCounters", "tid": "0x1"});
    assert_eq!([only(&all, request)], *some);
    only(
        &all,
        json!({"link": link, "dir": "tx", "lid": PEER, "method": "GetResp", "tid": "0x1"}),
    );
    let local = matching(
        &all,
        &json!({"local": true, "attr": "NodeInfo", "path": "0"}),
    );
    assert_eq!([&local[0]["dir"], &local[1]["dir"]], ["tx", "rx"]);
}

fn masks_keys_unless_told_otherwise() {
    if !is_supported("monitor -w -") {
        return;
    }
    const KEY: &[u8] = b"a secret";
    const KEPT: &[u8] = b"not this";
    let rig = Rig::new();
    let masked = Monitor::with("monitor -w -");
    let shown = Monitor::start(unprivileged(
        ",+net_raw,+net_admin",
        "monitor -w - --show-keys",
    ));
    let send = |class, attr| {
        Mad::new(class, method::SEND)
            .with_attr(attr)
            .with_bytes(248, KEPT)
    };
    let mads = [
        send(class::SM, attr::PORT_INFO)
            .with_bytes(24, KEY)
            .with_bytes(64, KEY),
        send(class::SM, attr::SM_INFO)
            .with_bytes(24, KEY)
            .with_bytes(72, KEY),
        send(class::SA, 0x18)
            .with_bytes(36, KEY)
            .with_bytes(68, KEY),
    ];
    mads.iter().for_each(|mad| _ = rig.answers_to(mad));
    for (monitor, keys) in [(masked, 0), (shown, 6)] {
        let file = monitor.finish().0;
        let count = |text: &[u8]| file.windows(text.len()).filter(|at| *at == text).count();
        assert_eq!((count(KEY), count(KEPT)), (keys, 3));
    }
}

fn a_slow_reader_loses_packets_and_is_told() {
    if !is_supported("monitor -B 4") {
        return;
    }
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, get_server());
    let monitor = Monitor::with("-j monitor -B 4 -c perf");
    let serve = |tid| {
        rig.inject(&get(tid));
        assert_eq!(umad.receive().mad.tid(), tid);
    };
    monitor.signal(libc::SIGSTOP);
    let status = format!("/proc/{}/status", monitor.child.id());
    wait_until("the reader stops", || text(&status).contains("(stopped)"));
    (0..100).for_each(serve);
    monitor.signal(libc::SIGCONT);
    wait_until("the reader catches up", || {
        monitor.output.metadata().unwrap().len() != 0
    });
    serve(100);

    // 4 KiB hold 11 packets.
    let (lines, summary) = monitor.finish();
    assert_eq!(summary, "madctl: 12 MADs captured, 89 lost\n");
    let lines: Vec<_> = lines.lines().map(Result::unwrap).collect();
    assert_eq!(lines[11], r#"{"lost":89}"#);
    assert!(lines[12].contains(r#""tid":"0x64""#), "{lines:?}");
}

fn f40_follows_a_device_that_goes_and_returns() {
    if !is_supported("monitor") {
        return;
    }
    let (rig, bystander) = (Rig::new(), Rig::new());
    let name = rig.device.name().to_owned();
    let mut monitor = Monitor::with(&format!("-j monitor -l {name} -c perf -m get"));
    drop(rig);
    assert!(monitor.message().contains(&format!("{name} has gone")));
    let rig = Rig::new();
    assert_eq!(rig.device.name(), name);
    rig.answers_to(&get(7));
    bystander.answers_to(&get(8));
    assert!(monitor.message().contains(&format!("{name} is back")));
    let row = only(&monitor.rows(), json!({}));
    only(&[row], json!({"link": format!("{name}/1"), "tid": "0x7"}));
}

fn f50_an_earlier_file_becomes_private() {
    use std::os::unix::fs::{chown, MetadataExt, PermissionsExt};
    const FILE: &str = "/tmp/f50.pcapng";
    if !is_supported("monitor") {
        return;
    }
    fs::write(FILE, "old").unwrap();
    fs::set_permissions(FILE, fs::Permissions::from_mode(0o666)).unwrap();
    chown(FILE, Some(1234), None).unwrap();
    Monitor::start(unprivileged(",+all", &format!("monitor -w {FILE}"))).finish();
    let file = fs::metadata(FILE).unwrap();
    assert_eq!((file.uid(), file.mode() & 0o777), (0, 0o600));
    fs::remove_file(FILE).unwrap();
}

/// Runs a capture of 1000 MADs that cannot all be written, and gives its last words.
fn cut_short(script: &str, signal: Option<i32>) -> String {
    let rig = Rig::new();
    let mut shell = Command::new("unshare");
    shell.args(["--mount", "bash", "-c", script, MADCTL]);
    let mut monitor = Monitor::start(shell);
    rig.flood(&get(1).response(), 1000);
    rig.settle(1);
    signal.inspect(|&signal| monitor.signal(signal));
    wait_until("madctl ends", || {
        monitor.child.try_wait().unwrap().is_some()
    });
    assert_eq!(monitor.child.wait().unwrap().code(), Some(1));
    let (totals, cause) = (monitor.message(), monitor.message());
    let numbers: Vec<u32> = totals
        .split(' ')
        .filter_map(|word| word.parse().ok())
        .collect();
    assert!(numbers.len() == 2 && !numbers.contains(&0), "{totals}");
    cause
}

fn f58_a_stalled_reader_or_a_full_disk_ends_it_with_totals() {
    if !is_supported("monitor") {
        return;
    }
    // It holds the reading end of the pipe itself, and never reads.
    let stalled = "mount -t tmpfs none /tmp; mkfifo /tmp/pipe; exec $0 monitor -w - 1<>/tmp/pipe";
    for signal in [libc::SIGINT, libc::SIGTERM] {
        let cause = cut_short(stalled, Some(signal));
        assert_eq!(cause, "madctl: gave up writing to the standard output\n");
    }
    let full = "mount -t tmpfs -o size=64k none /tmp; exec $0 monitor -w /tmp/full";
    let cause = cut_short(full, None);
    assert!(
        cause.contains("cannot write to \"/tmp/full\": No space"),
        "{cause}"
    );
}

fn another_namespace_sees_nothing() {
    if !is_supported("monitor") {
        return;
    }
    let isolated = |words: &str| {
        let mut command = Command::new("unshare");
        command.args(["--net", MADCTL]).args(words.split(' '));
        command
    };
    // The mode can change only once the last namespace has been cleaned up.
    let set_mode = |mode| {
        let mut rdma = Command::new("rdma");
        rdma.args(["system", "set", "netns", mode]);
        wait_until(mode, || rdma.output().unwrap().status.success());
    };
    let rig = Rig::new();
    set_mode("exclusive");
    let (inside, outside) = (
        Monitor::start(isolated("-j monitor")),
        Monitor::with("-j monitor"),
    );
    rig.settle(1);
    let listing = isolated("-j stat show").output().unwrap().stdout;
    let seen = (inside.rows().len(), outside.rows().len());
    set_mode("shared");
    assert_eq!((seen, &listing[..]), ((0, 2), &b"[]\n"[..]));
}

fn tracepoints_fire_under_the_names_of_linux() {
    let rig = Rig::new();
    let write = |file: &str, text| fs::write(format!("/sys/kernel/tracing/{file}"), text).unwrap();
    let enable = |on| ["ib_mad", "ib_umad"].map(|s| write(&format!("events/{s}/enable"), on));
    write("trace", "");
    enable("1");
    let (umad, id) = open_with(&rig, get_server());
    rig.inject(&get(1));
    umad.receive();
    umad.send(id.to(PEER, 1).waiting(20, 0), &get(2));
    umad.receive();
    rig.answers_to(&Mad::directed(&[1]));
    drop(umad);
    enable("0");

    let trace = text("/sys/kernel/tracing/trace");
    let shared =
        "mad_create_agent mad_recv_done_handler mad_recv_done_agent umad_read_recv umad_write \
        mad_ib_send_mad mad_send_done_agent mad_send_done_handler umad_read_send mad_handle_ib_smi \
        mad_unregister_agent";
    for event in shared.split(' ') {
        assert!(
            trace.contains(&format!(" ib_{event}: ")),
            "{event} in {trace}"
        );
    }
    for ours in [" ib_mad_timeout: ", " ib_mad_drop: ", " reason bad_route"] {
        assert_eq!(trace.contains(ours), rust_core(), "{ours} in {trace}");
    }
}

cases![
    filters_and_decodes_both_directions,
    masks_keys_unless_told_otherwise,
    a_slow_reader_loses_packets_and_is_told,
    f40_follows_a_device_that_goes_and_returns,
    f50_an_earlier_file_becomes_private,
    f58_a_stalled_reader_or_a_full_disk_ends_it_with_totals,
    another_namespace_sees_nothing,
    tracepoints_fire_under_the_names_of_linux,
];
