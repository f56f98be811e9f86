// SPDX-License-Identifier: GPL-2.0

//! What the tests of storms and limits share.

use crate::rig::*;
use conformance::umad::HEADER_LEN;

/// A port that records nothing, so that it can take any number of packets.
pub fn unrecorded(flags: u32) -> Rig {
    let rig = Rig::shaped(flags);
    rig.set(Reg::Capture, false);
    rig
}

/// Waits until the MAD layer has dealt with all that QP1 has received, and has filled its queue again.
pub fn drain(port: &Port) {
    drain_qp(port, 1);
}

pub fn drain_qp(port: &Port, qp: u32) {
    wait_until("the receive queue is full", || {
        port.qp(qp).unwrap().receives == RECV_DEPTH
    });
    await_idle();
}

/// Floods QP1 with one receive queue's worth at a time. A lane always has room for that many, so
/// none is lost before it reaches its agent, however slow the kernel is.
pub fn flood_in_steps(port: &Port, mad: &Mad, count: u32) {
    for sent in (0..count).step_by(RECV_DEPTH as usize) {
        port.flood(mad, RECV_DEPTH.min(count - sent));
        drain(port);
    }
}

/// One of our core's counters.
pub fn counter(port: &Port, name: &str) -> u64 {
    text(port.sysfs().join("mad").join(name)).parse().unwrap()
}

/// The number that follows `name` in a file.
pub fn figure(path: impl AsRef<std::path::Path>, name: &str) -> u64 {
    let text = text(path);
    let mut words = text.split_whitespace().skip_while(|&word| word != name);
    words.nth(1).unwrap().parse().unwrap()
}

/// The guest's memory, of which several limits are a part.
pub fn memory_mib() -> u64 {
    figure("/proc/meminfo", "MemTotal:") >> 10
}

/// Reads all records of one packet, and gives their number.
pub fn unread(umad: &Umad) -> u64 {
    let mut buffer = [0; HEADER_LEN + OPA_MAD_LEN];
    std::iter::from_fn(|| umad.read(&mut buffer).ok()).count() as u64
}

/// How much the kernel's unreclaimable memory has grown since this was made.
pub struct Growth(i64);

impl Growth {
    pub fn start() -> Self {
        Self(Self::kib())
    }

    pub fn mib(&self) -> i64 {
        (Self::kib() - self.0) >> 10
    }

    #[track_caller]
    pub fn assert_below(&self, limit_mib: i64) {
        let mib = self.mib();
        println!("the kernel has grown by {mib} MiB");
        assert!(mib < limit_mib, "{mib} MiB");
    }

    fn kib() -> i64 {
        (figure("/proc/meminfo", "SUnreclaim:") + figure("/proc/meminfo", "VmallocUsed:")) as i64
    }
}

/// Like [`Mad::with_rmpp_data`], but quick. The pattern's length is prime.
pub fn with_mib(mad: Mad, mib: usize) -> Mad {
    let mut mad = mad.with_rmpp_data(251);
    let len = mad.len() - 251 + (mib << 20);
    let pattern = mad.data().repeat((mib << 20) / 251);
    mad.0.extend_from_slice(&pattern);
    mad.with_len(len)
}

/// An agent that takes the SA's Sets and GetTables whole.
pub fn sa_server() -> Registration {
    Registration::server(class::SA, &[method::SET, method::GET_TABLE]).with_rmpp()
}

/// Reads a record of at most one packet, and gives its status. Cheaper than [`Umad::receive`].
#[track_caller]
pub fn next_status(umad: &Umad, buffer: &mut [u8; HEADER_LEN + OPA_MAD_LEN]) -> i32 {
    while umad.read(buffer).is_err() {
        assert_ne!(umad.poll(libc::POLLIN, PATIENCE), 0, "a record to read");
    }
    i32::from_ne_bytes(*buffer[4..].first_chunk().unwrap())
}

/// Writes `record` once for each of the `tids`, and gives how many writes had each error, or 0.
pub fn write_many(umad: &Umad, record: &mut [u8], tids: std::ops::Range<u32>) -> Vec<(i32, u32)> {
    let mut results: Vec<(i32, u32)> = Vec::new();
    for tid in tids {
        record[HEADER_LEN + 12..][..4].copy_from_slice(&tid.to_be_bytes());
        match (errno(umad.write(record)), results.last_mut()) {
            (error, Some((last, count))) if error == *last => *count += 1,
            (error, _) => results.push((error, 1)),
        }
    }
    results
}

/// Asserts that a new agent on the port is served.
#[track_caller]
pub fn assert_serves(port: &Port) {
    let (umad, _) = open_with(port, Registration::server(class::BOARD, &[method::GET]));
    let request = Mad::new(class::BOARD, method::GET);
    port.inject(&request);
    assert_eq!(umad.receive().mad, request);
}
