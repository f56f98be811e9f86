// SPDX-License-Identifier: GPL-2.0

//! What `madctl` can tell afterwards, and its limits on requests.

use crate::{
    madctl::{assert_refused, is_supported, matching, only, output, show, unprivileged, MADCTL},
    rig::*,
};
use serde_json::{json, Value};
use std::{fs, process::Command};

fn log(rig: &Rig, options: &str) -> Vec<Value> {
    serde_json::from_str(&output(rig, &format!("-j log{options}"))).unwrap()
}

/// Has a request to `lid` time out, and unregisters its agent.
fn time_out(rig: &Rig, lid: u16) {
    let (umad, id) = open_with(rig, Registration::client(1));
    umad.send(id.to(lid, 1).waiting(20, 0), &get(1).with_attr(0x12));
    umad.receive();
}

fn the_log_outlives_agents_and_floods() {
    if !is_supported("log") {
        return;
    }
    let rig = Rig::new();
    fs::write("/proc/self/comm", "gone\n\x1b[2J").unwrap();
    (0..3).for_each(|_| time_out(&rig, 4242));
    let (owner, _) = open_with(&rig, get_server());
    assert!(owner.register(get_server()).is_err());
    rig.set(Reg::SmLid, 9u16);
    rig.set(Reg::Event, 13u32);
    let stray = get(0).response();
    for slid in 1..1000 {
        rig.inject_as(
            Meta {
                slid,
                ..Meta::from_peer(&stray)
            },
            &stray,
        );
    }
    rig.inject(&get(7).with_base_version(9));
    rig.settle(1);

    let mut rows = Vec::new();
    wait_until("the port's event is noted", || {
        rows = log(&rig, " --since 1h");
        !matching(
            &rows,
            &json!({"event": "port", "reason": "sm_change", "sm_lid": 9}),
        )
        .is_empty()
    });
    let timeout = json!({"event": "timeout", "reason": "no_response", "lid": 4242, "class": "perf",
        "method": "Get", "attr": "PortCounters", "count": 3});
    let timeout = only(&rows, timeout);
    only(
        &rows,
        json!({"event": "refused", "reason": "has_owner", "class": "perf"}),
    );
    only(
        &rows,
        json!({"event": "drop", "reason": "bad_version", "lid": PEER}),
    );
    only(
        &rows,
        json!({"event": "drop", "reason": "unmatched", "lid": 999}),
    );
    if rust_umad() {
        only(
            &[timeout],
            json!({"pid": std::process::id(), "comm": "gone\n\x1b[2J"}),
        );
    }
    let text = output(&rig, "log");
    assert!(text.lines().count() == rows.len() && !text.contains('\x1b'));
    assert_eq!(log(&rig, " --since 2999-01-01"), [] as [Value; 0]);
    assert_refused(&mut unprivileged(",+net_raw", "log"), "needs CAP_NET_ADMIN");
}

/// The diagnostics wait as long as the kernel does, so they may exit just before the timeout.
fn a_request_that_its_program_gave_up_on_is_logged_as_a_timeout() {
    if !is_supported("log") {
        return;
    }
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(1));
    umad.send(id.to(4242, 1).waiting(200, 10_000), &get(1));
    umad.send(id.to(4243, 1).waiting(NEVER_MS, 0), &get(2));
    while rig.sent().meta.dlid != 4243 {}
    assert_eq!(rig.sent().meta.dlid, 4242, "a retry");
    drop(umad);
    let line = only(&log(&rig, ""), json!({"event": "timeout"}));
    only(&[line], json!({"reason": "no_response", "lid": 4242}));
    rig.assert_counted("timeouts", 1);
}

fn f40_log_and_top_follow_a_device_that_goes_and_returns() {
    if !is_supported("log --follow") {
        return;
    }
    let rig = Rig::new();
    let (name, mut children) = (rig.device.name().to_owned(), Vec::new());
    time_out(&rig, 4241);
    for command in ["log --follow", "top"] {
        let file = format!("/tmp/f40-{}", &command[..3]);
        let script = format!("exec {MADCTL} {command} -l {name} >{file} 2>&1");
        fs::write(&file, "").unwrap();
        children.push((
            Command::new("sh").args(["-c", &script]).spawn().unwrap(),
            file,
        ));
    }
    let await_all = |words: &str| {
        (children.iter()).for_each(|(_, file)| wait_until(words, || text(file).contains(words)));
    };
    await_all("lid 4241");
    drop(rig);
    await_all(&format!("{name} has gone"));
    let rig = Rig::new();
    time_out(&rig, 4242);
    await_all(&format!("{name} is back"));
    await_all("lid 4242");
    assert_eq!(text(&children[0].1).matches("lid 424").count(), 2);
    for (mut child, file) in children {
        child.kill().and_then(|()| child.wait()).unwrap();
        fs::remove_file(file).unwrap();
    }
}

fn latency_says_whose_time_it_is() {
    if !is_supported("latency show") {
        return;
    }
    let (rig, delay) = (Rig::new(), GLANCE.as_micros() as u64);
    // A slow peer, a slow server, and the driver.
    let (umad, id) = open_with(&rig, get_server());
    umad.send(id.to(PEER, 1).waiting(NEVER_MS, 0), &get(1));
    let request = rig.sent().mad;
    rig.inject(&get(2));
    umad.receive();
    std::thread::sleep(GLANCE);
    rig.inject(&request.response());
    umad.receive();
    umad.send(id.to(PEER, 1), &get(2).response());
    rig.answers_to(&Mad::new(class::SM, method::GET).with_attr(attr::NODE_INFO));
    time_out(&rig, 4242);
    // One query more than flow control lets out.
    let agent = Agent::new(&rig, Registration::server(class::SA, &[]));
    let query = |low| Mad::new(class::SA, method::GET).with_tid(agent.tid(low));
    for low in 0..=RECV_DEPTH / 32 {
        agent.send(&query(low), Post::REQUEST);
    }
    std::thread::sleep(GLANCE);
    rig.answers_to(&query(0).response());

    let rows = show(&rig, "latency");
    let micros = |class, stage, name: &str| {
        only(&rows, json!({"class": class, "stage": stage}))[name]
            .as_u64()
            .unwrap()
    };
    assert!(
        micros("perf", "wire", "p50_us") >= delay && micros("perf", "server", "p50_us") >= delay
    );
    assert!(micros("sa", "queue", "p50_us") == 1 && micros("sa", "queue", "max_us") >= delay);
    assert_eq!(micros("sm", "firmware", "count"), 1);
    only(&rows, json!({"slow": true, "lid": PEER, "class": "perf"}));
    only(&rows, json!({"silent": true, "lid": 4242, "timeouts": 1}));

    let (metrics, device) = (output(&rig, "metrics"), rig.device.name());
    for (name, labels, value) in [
        ("timeouts_total", r#"qp="1""#, 1),
        ("drops_total", r#"qp="0",reason="rmpp_expired""#, 0),
        (
            "latency_seconds_bucket",
            r#"class="perf",stage="wire",le="0.065536""#,
            0,
        ),
        (
            "latency_seconds_bucket",
            r#"class="perf",stage="wire",le="+Inf""#,
            1,
        ),
    ] {
        let line = format!("ib_mad_{name}{{device=\"{device}\",port=\"1\",{labels}}} {value}\n");
        assert!(metrics.contains(&line), "{line} in {metrics}");
    }
}

fn a_limit_drops_one_peers_requests_and_no_response() {
    if !is_supported("limit show") {
        return;
    }
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, get_server());
    output(&rig, "limit add --class perf --rate 1 --burst 5");
    rig.flood(&get(1), 1000);
    rig.inject_as(
        Meta {
            slid: 9,
            ..Meta::from_peer(&get(2))
        },
        &get(2),
    );
    rig.settle(1);
    let senders = std::iter::from_fn(|| Some(umad.try_receive()?.header.lid.get()));
    let (flood, others): (Vec<_>, Vec<_>) = senders.partition(|&lid| lid == PEER);
    let passed = flood.len();
    assert_eq!(others, [9]);
    assert!((5..100).contains(&passed), "{passed}");
    for tid in 0..20 {
        umad.send(id.to(PEER, 1).waiting(NEVER_MS, 0), &get(tid));
        rig.inject(&rig.sent().mad.response());
        assert_eq!(umad.receive().header.status, 0);
    }
    let limit = json!({"class": "perf", "scope": "each-peer", "passed": passed + 1, "dropped": 1000 - passed});
    only(&show(&rig, "limit"), limit);
    only(
        &log(&rig, ""),
        json!({"reason": "rate_limit", "lid": PEER, "count": 1000 - passed}),
    );

    let delete = format!("limit del -l {} --class perf", rig.device.name());
    assert_refused(
        &mut unprivileged(",+net_raw", &delete),
        "needs CAP_NET_ADMIN",
    );
    output(&rig, "limit del --class perf");
    assert_refused(
        &mut unprivileged(",+net_admin", &delete),
        "there is no limit",
    );
    rig.flood(&get(3), 100);
    (0..100).for_each(|_| assert_eq!(umad.receive().mad.tid(), 3));
}

fn a_report_has_the_log_and_no_key() {
    if !is_supported("report") {
        return;
    }
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(0));
    let smp = Mad::new(class::SM, method::GET).with_bytes(24, b"a secret");
    umad.send(id.to(4242, 0).waiting(20, 0), &smp);
    umad.send(id.to(4243, 0).waiting(NEVER_MS, 0), &smp.with_tid(1));
    umad.receive();
    output(&rig, "report -w /tmp/report.tar");
    let files = Command::new("tar")
        .args(["-xOf", "/tmp/report.tar"])
        .output()
        .unwrap();
    let files = String::from_utf8(files.stdout).unwrap();
    for words in [
        "no_response lid 4242",
        "\"lid\":4243",
        "Linux version",
        "recv_queue_size",
        "ib_mad_rx_total",
    ] {
        assert!(files.contains(words), "{words} in {files}");
    }
    assert!(!files.contains("a secret"));
    fs::remove_file("/tmp/report.tar").unwrap();
}

cases![
    the_log_outlives_agents_and_floods,
    a_request_that_its_program_gave_up_on_is_logged_as_a_timeout,
    f40_log_and_top_follow_a_device_that_goes_and_returns,
    latency_says_whose_time_it_is,
    a_limit_drops_one_peers_requests_and_no_response,
    a_report_has_the_log_and_no_key,
];
