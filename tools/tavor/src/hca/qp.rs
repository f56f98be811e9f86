// SPDX-License-Identifier: GPL-2.0

//! Queue pairs and their states.

use super::memory::Pointer;
use super::queue::Completion;
use super::receive::{Receive, ReceiveRing};
use super::{work::Send, Engine};
use crate::fabric::Fabric;
use std::{collections::VecDeque, time::Duration};

/// The value is the one that every model has in a QP's context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Reset = 0,
    Init = 1,
    ReadyToReceive = 2,
    ReadyToSend = 3,
    SendError = 4,
    Drained = 5,
    Error = 6,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    Reliable,
    Datagram,
    /// QP0 and QP1.
    Management,
}

/// What the engine needs of a QP's context.
#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub port: u8,
    pub pd: u32,
    pub send_cq: u32,
    pub receive_cq: u32,
    pub pkey_index: u16,
    pub qkey: u32,
    /// The QP number that its datagrams carry in place of its own.
    pub alias: Option<u32>,
    /// IBA's code: 1 is 256 bytes, and 5 is 4096.
    pub mtu: u8,
    pub remote_qp: u32,
    pub remote_lid: u16,
    pub path_bits: u8,
    pub ack_timeout: u8,
    pub retries: u8,
    pub rnr_retries: u8,
    pub remote_read: bool,
    pub remote_write: bool,
}

pub struct Qp {
    pub transport: Transport,
    pub state: State,
    pub attributes: Attributes,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub sends: VecDeque<Send>,
    /// The completions of sends, each with the time at which the driver may have it.
    pub unreported: VecDeque<(Duration, Completion)>,
    pub receives: VecDeque<Receive>,
    /// Where more receives come from, on a card that has no doorbell for them.
    pub receive_ring: Option<ReceiveRing>,
    /// When the first of `sends` was first tried in vain.
    pub stalled: Option<Duration>,
    /// Whether a request has come in.
    pub established: bool,
}

impl Qp {
    pub fn new(transport: Transport) -> Self {
        Self {
            transport,
            state: State::Reset,
            attributes: Attributes::default(),
            send_psn: 0,
            receive_psn: 0,
            sends: VecDeque::new(),
            unreported: VecDeque::new(),
            receives: VecDeque::new(),
            receive_ring: None,
            stalled: None,
            established: false,
        }
    }

    pub fn can_receive(&self) -> bool {
        !matches!(self.state, State::Reset | State::Init | State::Error)
    }

    pub fn pointer(&self, key: u32, address: u64) -> Pointer {
        Pointer {
            key,
            pd: self.attributes.pd,
            address,
        }
    }
}

impl Engine {
    /// The engine has no entry for a QP in Reset: removing the entry is what resets a QP.
    pub(super) fn qp_state(&self, number: u32) -> State {
        (self.resources.qps.get(&number)).map_or(State::Reset, |qp| qp.state)
    }

    /// The number by which other nodes know a QP.
    pub(super) fn wire_number(&self, number: u32) -> u32 {
        (self.resources.special.get(&number).copied())
            .or_else(|| self.resources.qps.get(&number)?.attributes.alias)
            .unwrap_or(number)
    }

    /// The QPs that receive for QP0 or for QP1, one for each port.
    pub(super) fn special_qps(&self, name: u32) -> impl Iterator<Item = u32> + '_ {
        let special = self.resources.special.iter();
        special.filter_map(move |(&number, &known_as)| (known_as == name).then_some(number))
    }

    /// Makes QP `first` the QP0 or QP1 of port 1, and the next that of port 2. With 0, there is none.
    pub(super) fn set_special_qps(&mut self, name: u32, first: u32) {
        let special = &mut self.resources.special;
        special.retain(|_, known_as| *known_as != name);
        if first != 0 {
            special.extend(
                (first..)
                    .take(self.ports.len())
                    .map(|number| (number, name)),
            );
        }
    }

    /// Changes a QP's state, and runs or flushes what is queued on it.
    pub(super) fn move_qp(&mut self, fabric: &mut Fabric, number: u32, to: State) {
        self.set_state(number, to);
        self.run_sends(fabric, number);
    }

    pub(super) fn fail_qp(&mut self, number: u32) {
        self.set_state(number, State::Error);
        self.flush(number);
    }

    pub(super) fn set_state(&mut self, number: u32, state: State) {
        if let Some(qp) = self.resources.qps.get_mut(&number) {
            qp.state = state;
        }
    }

    /// Fails whatever is queued on a QP whose state does not let it run.
    pub(super) fn flush(&mut self, number: u32) {
        let state = self.qp_state(number);
        if matches!(state, State::SendError | State::Error) {
            self.flush_sends(number);
        }
        if state == State::Error {
            self.flush_receives(number);
        }
    }
}
