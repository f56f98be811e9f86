// SPDX-License-Identifier: GPL-2.0

//! The emulator's sockets, as another process uses them.

use serde_json::{json, Value};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use tavor::control::{call, Request};
use tavor::{Emulator, Snapshot, Topology};

#[test]
fn requests_act_on_the_fabric() {
    let dir = tempfile::tempdir().unwrap();
    let emulator = Emulator::start(&Topology::default(), dir.path()).unwrap();
    let link = *emulator.snapshot().links.last().unwrap();
    assert!(link.up);
    call(dir.path(), &Request::Pull { port: link.ends[0] }).unwrap();
    let snapshot: Snapshot =
        serde_json::from_value(call(dir.path(), &Request::Snapshot).unwrap()).unwrap();
    assert_eq!(snapshot, emulator.snapshot());
    assert!(!snapshot.links.last().unwrap().up);
}

#[test]
fn a_bad_request_gets_an_error_and_the_next_one_an_answer() {
    let dir = tempfile::tempdir().unwrap();
    let _emulator = Emulator::start(&Topology::default(), dir.path()).unwrap();
    let mut stream = BufReader::new(UnixStream::connect(dir.path().join("control.sock")).unwrap());
    let mut ask = |request: &str| {
        write!(stream.get_mut(), "\n{request}\r\n").unwrap();
        let mut line = String::new();
        stream.read_line(&mut line).unwrap();
        serde_json::from_str::<Value>(&line).unwrap()
    };
    for (request, expected) in [
        ("pull", "expected value"),
        (r#"{"command":"explode"}"#, "unknown variant `explode`"),
        (r#"{"command":"counts","hca":2}"#, "there is no HCA 2"),
        (
            r#"{"command":"pull","port":{"node":"0x1","port":1}}"#,
            "the fabric has no port 1",
        ),
        (
            r#"{"command":"add-fault","fault":{"action":"drop","every":0}}"#,
            "must be 1 or more",
        ),
        (
            r#"{"command":"inject","hca":0,"injection":{"qp":0,"slid":1,"bytes":[]}}"#,
            "no driver",
        ),
        (&"x".repeat(3 << 20), "longer than 1 MiB"),
    ] {
        let reply = ask(request);
        assert!(
            reply["error"].as_str().unwrap().contains(expected),
            "{reply}"
        );
    }
    assert_eq!(ask(r#"{"command":"clear-faults"}"#), json!({ "ok": null }));
}

#[test]
fn a_folder_holds_one_emulator_at_a_time() {
    let dir = tempfile::tempdir().unwrap();
    let start = || Emulator::start(&Topology::default(), dir.path());
    drop(UnixListener::bind(dir.path().join("hca0.sock")).unwrap());
    let first = start().expect("a dead socket is replaced");
    assert!(start().is_err());
    call(dir.path(), &Request::Counts { hca: 0 }).unwrap();
    drop(first);
    assert_eq!(dir.path().read_dir().unwrap().count(), 0);
}

#[test]
fn the_program_takes_plain_words() {
    let dir = tempfile::tempdir().unwrap();
    let emulator = Emulator::start(&Topology::default(), dir.path()).unwrap();
    let tavor = |line: &str| {
        let mut program = std::process::Command::new(env!("CARGO_BIN_EXE_tavor"));
        let program = program.env("TAVOR_DIR", dir.path()).args(line.split(' '));
        let output = program.output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.success(), text)
    };
    assert_eq!(tavor("link down switch-a 8"), (true, String::new()));
    assert!(!emulator.snapshot().links.last().unwrap().up);
    assert_eq!(tavor("node mute node-1"), (true, "0\n".into()));
    let refusal = "tavor: \"switch-a\" port 5 has no cable\n";
    assert_eq!(tavor("link up switch-a 5"), (false, refusal.into()));
}
