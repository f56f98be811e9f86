// SPDX-License-Identifier: GPL-2.0

//! The problems of `Documentation/troubleshooting.md`, each provoked and then named by `madctl`.

use crate::rig::*;
use serde_json::{json, Value};
use std::process::Command;

pub const MADCTL: &str = "/src/build/cargo/debug/madctl";

/// `madctl` with these words, for a user who has only the capabilities listed, such as `+net_raw`.
pub fn unprivileged(capabilities: &str, words: &str) -> Command {
    let mut command = Command::new("setpriv");
    command.arg(format!("--bounding-set=-all{capabilities}"));
    command.arg(MADCTL).args(words.split(' '));
    command
}

/// Asserts that a command fails with one line, which contains `cause`.
#[track_caller]
pub fn assert_refused(command: &mut Command, cause: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(message.contains(cause), "{message}");
    assert_eq!(
        (output.status.code(), message.lines().count()),
        (Some(1), 1)
    );
    assert!(output.stdout.is_empty());
}

/// Tells whether our core is loaded. If not, asserts that the command says so.
pub fn is_supported(words: &str) -> bool {
    if !rust_core() {
        assert_refused(
            Command::new(MADCTL).args(words.split(' ')),
            "needs the ib_core of",
        );
    }
    rust_core()
}

/// What a command prints for this device.
pub fn output(rig: &Rig, words: &str) -> String {
    let mut command = Command::new(MADCTL);
    command
        .args(words.split(' '))
        .args(["--link", rig.device.name()]);
    let output = command.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

pub fn show(rig: &Rig, object: &str) -> Vec<Value> {
    serde_json::from_str(&output(rig, &format!("-j {object} show"))).unwrap()
}

/// Asserts that the log has an entry with these fields.
#[track_caller]
pub fn assert_logged(rig: &Rig, fields: Value) {
    let rows: Vec<_> = serde_json::from_str(&output(rig, "-j log")).unwrap();
    assert!(
        !matching(&rows, &fields).is_empty(),
        "{fields} in {}",
        json!(rows)
    );
}

/// The rows that have all these fields.
pub fn matching(rows: &[Value], fields: &Value) -> Vec<Value> {
    let fields = fields.as_object().unwrap();
    let matches = |row: &&Value| fields.iter().all(|(name, value)| row[name] == *value);
    rows.iter().filter(matches).cloned().collect()
}

/// The only such row.
#[track_caller]
pub fn only(rows: &[Value], fields: Value) -> Value {
    let mut found = matching(rows, &fields);
    assert_eq!(found.len(), 1, "{fields} in {}", json!(rows));
    found.remove(0)
}

fn id(agent: &Agent) -> u64 {
    agent.tid(0) >> 32
}

fn names_the_owner_of_a_class_and_the_holder_of_issm() {
    if !is_supported("agent show") {
        return;
    }
    let (rig, pid) = (Rig::new(), std::process::id());
    std::fs::write("/proc/self/comm", "sm\n\x1b[2J issm").unwrap();
    let _issm = umad::open_node(&umad::node(&rig, "issm"), 0).unwrap();
    only(&show(&rig, "agent"), json!({"pid": pid, "issm": true}));

    let wanted = Registration::server(class::SA, &[method::GET, method::GET_TABLE]).with_rmpp();
    let (umad, _) = open_with(&rig, wanted);
    assert!(umad.register(wanted).is_err());
    let kernel = Agent::new(&rig, get_server());
    let rows = show(&rig, "agent");
    let owner = only(
        &rows,
        json!({"class": "sa", "methods": ["Get", "GetTable"], "rmpp": true}),
    );
    match rust_umad() {
        true => only(
            &[owner],
            json!({"pid": pid, "comm": "sm\n\x1b[2J issm", "issm": true}),
        ),
        false => only(&[owner], json!({"module": "ib_umad"})),
    };
    let module = only(
        &rows,
        json!({"agent": id(&kernel), "class": "perf", "role": "owner"}),
    );
    assert!(
        module["module"].as_str().unwrap().contains("kagent"),
        "{module}"
    );
    let text = output(&rig, "agent show");
    assert!(text.contains(r#"comm "sm\n\u{1b}[2J issm""#), "{text}");
    assert_eq!(text.lines().count(), rows.len());
}

fn tells_lost_from_late_and_dropped() {
    if !is_supported("stat show") {
        return;
    }
    let rig = Rig::new();
    let [lost, late] = [2, 0].map(|retries| {
        let agent = Agent::new(&rig, Registration::client(1));
        let request = agent.send(&get(agent.tid(1)), Post::waiting(20, retries));
        assert_completes(&agent, request, status::RESP_TIMEOUT_ERR);
        agent
    });
    rig.inject(&get(late.tid(1)).response());
    rig.inject(&get(7).with_base_version(9));
    rig.settle(1);

    let rows = show(&rig, "stat");
    only(
        &rows,
        json!({"agent": id(&lost), "tx": 3, "retries": 2, "timeouts": 1, "drops": 0}),
    );
    only(
        &rows,
        json!({"agent": id(&late), "tx": 1, "timeouts": 1, "drop_unmatched": 1}),
    );
    // The request with no agent is that of `settle`.
    let drops = json!({"qp": 1, "agent": null, "rx": 3, "timeouts": 2, "drops": 3,
        "drop_unmatched": 1, "drop_bad_version": 1, "drop_no_agent": 1});
    only(&rows, drops);
}

fn shows_where_requests_are_stuck() {
    if !is_supported("request show") {
        return;
    }
    // More than one page of the listing.
    const REQUESTS: u32 = 600;
    let (rig, limit) = (Rig::new(), RECV_DEPTH / 32);
    let agent = Agent::new(&rig, Registration::server(class::SA, &[]));
    for low in 0..REQUESTS {
        let query = Mad::new(class::SA, method::GET).with_attr(0x35);
        agent.send(&query.with_tid(agent.tid(low)), Post::REQUEST);
    }
    let smi = Agent::new(&rig, Registration::client(0));
    smi.send(
        &Mad::directed(&[1, 33]).with_tid(smi.tid(1)),
        Post::waiting(600_000, 3),
    );
    [0, 1].into_iter().for_each(|qp| rig.await_completions(qp));

    let rows = show(&rig, "request");
    let smp = json!({"agent": id(&smi), "attr": "SMInfo", "path": "0,1,33", "state": "waiting",
        "retries": 3});
    only(&rows, smp);
    let mut queries = matching(&rows, &json!({"attr": "PathRecord", "lid": PEER}));
    queries.sort_by_cached_key(|row| row["tid"].to_string());
    assert_eq!(queries.len() as u32, REQUESTS);
    for (low, row) in (0..).zip(queries) {
        let state = if low < limit { "waiting" } else { "backlog" };
        only(
            &[row],
            json!({"tid": format!("{:#x}", agent.tid(low)), "state": state}),
        );
    }
}

fn names_the_flooder_and_the_reader_that_lags() {
    if !is_supported("peer show") {
        return;
    }
    const FLOOD: u32 = 300;
    let rig = Rig::new();
    let (umad, _) = open_with(&rig, get_server());
    // The flood comes amid more senders than the table holds.
    let stray = get(0).response();
    for round in 0..FLOOD {
        rig.inject(&get(round.into()));
        for slid in [1 + 2 * round, 2 + 2 * round] {
            rig.inject_as(
                Meta {
                    slid,
                    ..Meta::from_peer(&stray)
                },
                &stray,
            );
        }
    }
    rig.settle(1);
    umad.receive();

    let rows: Vec<Value> = serde_json::from_str(&output(&rig, "-j peer show -n 1000")).unwrap();
    let flooder = only(
        &rows[..1],
        json!({"lid": PEER, "class": "perf", "rx_per_s": 0}),
    );
    assert!(
        flooder["rx"].as_u64().unwrap() > u64::from(FLOOD) * 9 / 10,
        "{flooder}"
    );
    assert!((200..=257).contains(&rows.len()), "{} rows", rows.len());
    if rust_umad() {
        let reader = only(
            &rows,
            json!({"pid": std::process::id(), "unread": FLOOD - 1}),
        );
        assert!(reader["oldest_ms"].as_u64().unwrap() >= 900, "{reader}");
    }
}

fn says_why_a_table_has_stalled() {
    if !is_supported("rmpp show") {
        return;
    }
    let rig = Rig::new();
    let agent = Agent::new(
        &rig,
        Registration::server(class::SA, &[method::GET_MULTI]).with_rmpp(),
    );
    let table = |tid| {
        Mad::new(class::SA, method::GET_MULTI)
            .with_tid(tid)
            .with_rmpp_data(10 * SEGMENT)
    };
    for (low, window) in [(1, 6), (2, 1)] {
        let message = table(agent.tid(low));
        agent.send(&message, Post::waiting(0, 1000));
        wait_until("the first segment", || {
            rig.sent().mad.tid() == message.tid()
        });
        rig.inject(&message.ack(1, window));
    }
    let segments = table(9).segments();
    [0, 1, 3].iter().for_each(|&at| rig.inject(&segments[at]));
    rig.settle(1);

    let mut rows = Vec::new();
    wait_until("neither transfer is being sent again", || {
        rows = show(&rig, "rmpp");
        matching(&rows, &json!({"state": "sending"})).is_empty()
    });
    only(
        &rows,
        json!({"dir": "tx", "state": "no-ack", "acked": 1, "segments": 10, "window": 6}),
    );
    only(
        &rows,
        json!({"dir": "tx", "state": "window-closed", "acked": 1, "window": 1}),
    );
    let gap = json!({"dir": "rx", "state": "gap", "received": 2, "early": 1, "segments": 10,
        "lid": PEER, "agent": id(&agent)});
    only(&rows, gap);
}

fn says_what_it_lacks() {
    if !is_supported("notice watch") {
        return;
    }
    let _rig = Rig::new();
    assert_refused(
        &mut unprivileged(",+net_raw", "request show"),
        "needs CAP_NET_ADMIN",
    );
    assert_refused(
        &mut unprivileged(",+net_admin", "monitor"),
        "needs CAP_NET_RAW",
    );
    assert_refused(
        &mut unprivileged(",+net_raw", "monitor --show-keys"),
        "CAP_NET_ADMIN",
    );
    assert_refused(
        &mut unprivileged(",+net_admin", "stat show -l nil/1"),
        "no link nil/1",
    );
}

cases![
    names_the_owner_of_a_class_and_the_holder_of_issm,
    tells_lost_from_late_and_dropped,
    shows_where_requests_are_stuck,
    names_the_flooder_and_the_reader_that_lags,
    says_why_a_table_has_stalled,
    says_what_it_lacks,
];
