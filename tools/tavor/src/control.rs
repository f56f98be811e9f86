// SPDX-License-Identifier: GPL-2.0

//! The control socket: one JSON request on each line, and one line of `{"ok": VALUE}` or `{"error": TEXT}` for each.

use crate::{Emulator, Error, Fault, Injection, PortId, Result, Trap};
use serde::{Deserialize, Serialize};
use serde_json::{json, Value};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::{fd::OwnedFd, unix::fs::FileTypeExt};
use std::path::{Path, PathBuf};
use std::{fs::File, sync::Arc, thread, time::Duration};

const MAX_REQUEST: u64 = 1 << 20;

/// A call of the [`Emulator`] method of the same name. `Do` is [`Emulator::command`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case", deny_unknown_fields)]
pub enum Request {
    Do { words: Vec<String> },
    Pull { port: PortId },
    Plug { port: PortId },
    RaiseTrap { hca: usize, trap: Trap },
    SetSmLid { hca: usize, lid: u16 },
    AddFault { fault: Fault },
    FaultHits { fault: usize },
    ClearFaults,
    Inject { hca: usize, injection: Injection },
    StartRecording,
    Recorded,
    StopRecording,
    Counts { hca: usize },
    TakeRefusals,
    HoldSends { hca: usize, qp: u32, held: bool },
    FailSend { hca: usize, qp: u32 },
    FailQp { hca: usize, qp: u32 },
    DelayCompletions { hca: usize, qp: u32, millis: u32 },
    SlowCommand { hca: usize, class: u8, millis: u32 },
    Snapshot,
    Route { from: PortId, dlid: u16 },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Reply {
    Ok(Value),
    Error(String),
}

pub(crate) fn socket(dir: &Path) -> PathBuf {
    dir.join("control.sock")
}

/// Opens the control socket. In a guest it is a serial port that QEMU has joined to the socket, for one caller at a time.
fn connect(path: &Path) -> io::Result<File> {
    if !path.metadata()?.file_type().is_char_device() {
        return Ok(OwnedFd::from(UnixStream::connect(path)?).into());
    }
    loop {
        match File::options().read(true).write(true).open(path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                thread::sleep(Duration::from_millis(10));
            }
            port => return port,
        }
    }
}

/// Sends a request to the emulator that runs in `dir`, and returns its answer.
pub fn call(dir: &Path, request: &Request) -> Result<Value> {
    let path = socket(dir);
    let exchange = || -> io::Result<Reply> {
        let mut stream = connect(&path)?;
        stream.write_all(format!("{}\n", json!(request)).as_bytes())?;
        let mut line = String::new();
        BufReader::new(stream).read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    };
    match exchange().map_err(|error| Error::at_path(&path, error))? {
        Reply::Ok(value) => Ok(value),
        Reply::Error(message) => Err(Error::new(message)),
    }
}

/// Waits for a client, and serves it on a new thread.
pub(crate) fn accept(listener: &UnixListener, emulator: &Arc<Emulator>) {
    if let Ok((stream, _)) = listener.accept() {
        let emulator = emulator.clone();
        thread::spawn(move || serve(&stream, &emulator));
    }
}

fn serve(mut stream: &UnixStream, emulator: &Emulator) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    loop {
        let mut line = Vec::new();
        let length = reader
            .by_ref()
            .take(MAX_REQUEST)
            .read_until(b'\n', &mut line)?;
        let outcome = match length as u64 {
            0 => return Ok(()),
            MAX_REQUEST if !line.ends_with(b"\n") => {
                reader.skip_until(b'\n')?;
                Err(Error::new("the request is longer than 1 MiB"))
            }
            _ if line.trim_ascii().is_empty() => continue,
            _ => serde_json::from_slice(&line)
                .map_err(Error::new)
                .and_then(|request| execute(emulator, request)),
        };
        let reply = outcome.map_or_else(|error| Reply::Error(error.to_string()), Reply::Ok);
        stream.write_all(format!("{}\n", json!(reply)).as_bytes())?;
    }
}

fn execute(emulator: &Emulator, request: Request) -> Result<Value> {
    Ok(match request {
        Request::Do { words } => json!(emulator.command_words(&words)?),
        Request::Pull { port } => json!(emulator.pull(port)?),
        Request::Plug { port } => json!(emulator.plug(port)?),
        Request::RaiseTrap { hca, trap } => json!(emulator.raise_trap(hca, trap)?),
        Request::SetSmLid { hca, lid } => json!(emulator.set_sm_lid(hca, lid)?),
        Request::AddFault { fault } => json!(emulator.add_fault(fault)?),
        Request::FaultHits { fault } => json!(emulator.fault_hits(fault)?),
        Request::ClearFaults => json!(emulator.clear_faults()),
        Request::Inject { hca, injection } => json!(emulator.inject(hca, injection)?),
        Request::StartRecording => json!(emulator.start_recording()),
        Request::Recorded => json!(emulator.recorded()),
        Request::StopRecording => json!(emulator.stop_recording()),
        Request::Counts { hca } => json!(emulator.counts(hca)?),
        Request::TakeRefusals => json!(emulator.take_refusals()),
        Request::HoldSends { hca, qp, held } => json!(emulator.hold_sends(hca, qp, held)?),
        Request::FailSend { hca, qp } => json!(emulator.fail_send(hca, qp)?),
        Request::FailQp { hca, qp } => json!(emulator.fail_qp(hca, qp)?),
        Request::DelayCompletions { hca, qp, millis } => {
            json!(emulator.delay_completions(hca, qp, millis)?)
        }
        Request::SlowCommand { hca, class, millis } => {
            json!(emulator.slow_command(hca, class, millis)?)
        }
        Request::Snapshot => json!(emulator.snapshot()),
        Request::Route { from, dlid } => json!(emulator.route(from, dlid)),
    })
}
