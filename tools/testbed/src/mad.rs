// SPDX-License-Identifier: GPL-2.0

//! MADs to inject, written without the product's own wire formats.

use crate::Cluster;
use harness::{wait_for, Result};
use std::sync::atomic::{AtomicU64, Ordering};
use tavor::{Injection, Record};

pub const SUBNET: u8 = 0x01;
pub const SA: u8 = 0x03;
pub const PERFORMANCE: u8 = 0x04;
pub const CM: u8 = 0x07;
pub const DIRECTED: u8 = 0x81;

pub const GET: u8 = 0x01;
pub const SET: u8 = 0x02;
pub const SEND: u8 = 0x03;
pub const TRAP: u8 = 0x05;
pub const TRAP_REPRESS: u8 = 0x07;
pub const GET_RESP: u8 = 0x81;

pub const CLASS_PORT_INFO: u16 = 0x01;
pub const NOTICE: u16 = 0x02;
pub const NODE_INFO: u16 = 0x11;

pub const RMPP_DATA: u8 = 1;
pub const RMPP_ACK: u8 = 2;

/// Where an SMP holds its M_Key, and its attribute.
pub const M_KEY: std::ops::Range<usize> = 24..32;
pub const SMP_DATA: usize = 64;

/// A MAD with a TID of its own.
#[derive(Clone)]
pub struct Mad {
    pub tid: u64,
    pub bytes: Vec<u8>,
}

impl Mad {
    pub fn new(class: u8, method: u8, attribute: u16) -> Self {
        static NEXT_TID: AtomicU64 = AtomicU64::new(0x7e57_7e57_0000_0001);
        let tid = NEXT_TID.fetch_add(1, Ordering::Relaxed);
        let mut bytes = vec![0; 256];
        bytes[..4].copy_from_slice(&[1, class, 1, method]);
        Self { tid, bytes }
            .with(8, &tid.to_be_bytes())
            .with(16, &attribute.to_be_bytes())
    }

    pub fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    /// Makes both of a directed SMP's LIDs permissive.
    pub fn permissive(self) -> Self {
        self.with(32, &[0xff; 4])
    }

    /// Puts it in an HCA's receive queue.
    pub fn inject(&self, c: &Cluster, hca: usize, qp: u32, slid: u16) -> Result<()> {
        let bytes = self.bytes.clone();
        Ok(c.emu.inject(hca, Injection { qp, slid, bytes })?)
    }
}

/// The recorded MADs with this TID.
pub fn recorded(c: &Cluster, tid: u64) -> Vec<Record> {
    let mut records = c.emu.recorded();
    records.retain(|record| record.tid() == Some(tid));
    records
}

/// The recorded MADs with this TID and method.
pub fn recorded_as(c: &Cluster, tid: u64, method: u8) -> Vec<Record> {
    let mut records = recorded(c, tid);
    records.retain(|record| record.method() == Some(method));
    records
}

/// Sends a good request to a QP and waits for the answer. A QP keeps order, so by then the core has
/// dealt with all that came before. The wire must be being recorded.
pub fn round_trip(c: &Cluster, hca: usize, qp: u32) -> Result<()> {
    let request = match qp {
        0 => Mad::new(DIRECTED, GET, NODE_INFO)
            .permissive()
            .with(6, &[1, 1])
            .with(129, &[1]),
        _ => Mad::new(PERFORMANCE, GET, CLASS_PORT_INFO),
    };
    let slid = if qp == 0 { 0xffff } else { c.lid(1 - hca) };
    request.inject(c, hca, qp, slid)?;
    wait_for(&format!("the answer to a Get on QP{qp}"), || {
        Ok(recorded_as(c, request.tid, GET_RESP).pop().map(drop))
    })
}
