// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: their context and their states.

use super::memory::Pointer;
use super::work::{Receive, Send};
use super::{command::Failure, Hca};
use crate::bytes::{merge, Fields, LOW_24};
use std::{collections::VecDeque, ops::Range, time::Duration};

/// The mailbox of a QP command: a mask of optional fields, then the context.
pub type Parameters = [u8; 0x200];

/// Offsets in [`Parameters`].
pub mod at {
    pub const STATE: usize = 8;
    pub const TRANSPORT: usize = 9;
    pub const MTU: usize = 16;
    pub const REMOTE_QP: usize = 28;
    pub const PORT: usize = 40;
    pub const PKEY_INDEX: usize = 43;
    pub const RNR_RETRIES: usize = 44;
    pub const PATH_BITS: usize = 45;
    pub const REMOTE_LID: usize = 46;
    pub const ACK_TIMEOUT: usize = 48;
    pub const ALTERNATE_PATH: usize = 72;
    pub const PD: usize = 108;
    pub const QUEUE_KEY: usize = 116;
    pub const RETRIES: usize = 121;
    pub const SEND_FLAGS: usize = 123;
    pub const SEND_PSN: usize = 128;
    pub const SEND_CQ: usize = 132;
    pub const READ_DEPTH: usize = 153;
    pub const REMOTE_RIGHTS: usize = 154;
    pub const RECEIVE_PSN: usize = 156;
    pub const RECEIVE_CQ: usize = 164;
    pub const QKEY: usize = 176;
}

const fn span(at: usize, size: usize) -> Range<usize> {
    at..at + size
}

/// For a bit of the optional mask, the bytes that it covers and the bits in them.
const OPTIONAL: [(u8, Range<usize>, u8); 14] = [
    (0, span(at::ALTERNATE_PATH, 32), 0xff),
    (1, span(at::REMOTE_RIGHTS, 1), 0x80),
    (3, span(at::REMOTE_RIGHTS, 1), 0x40),
    (4, span(at::PKEY_INDEX, 1), 0xff),
    (5, span(at::QKEY, 4), 0xff),
    (6, span(at::RECEIVE_PSN, 1), 0xff),
    (7, at::PATH_BITS..at::ACK_TIMEOUT, 0xff),
    (7, at::ACK_TIMEOUT + 1..at::ALTERNATE_PATH, 0xff),
    (8, span(at::RETRIES, 1), 0xe0),
    (9, span(at::READ_DEPTH, 1), 0xe0),
    (11, span(at::PORT, 1), 0xff),
    (12, span(at::RETRIES, 1), 0x07),
    (14, span(at::ACK_TIMEOUT, 1), 0xff),
    (15, span(at::RNR_RETRIES, 1), 0xff),
];

#[derive(Clone, Copy, PartialEq, Eq)]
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
    /// QP0 and QP1, whose sends are whole packets.
    Raw,
}

pub struct Qp {
    pub context: Parameters,
    pub transport: Transport,
    pub state: State,
    pub sends: VecDeque<Send>,
    pub receives: VecDeque<Receive>,
    /// When the first of `sends` was first tried in vain.
    pub stalled: Option<Duration>,
    /// Whether a request has come in.
    pub established: bool,
}

impl Qp {
    fn new(context: &Parameters) -> Result<Self, Failure> {
        let transport = match context[at::TRANSPORT] & 7 {
            0 => Transport::Reliable,
            3 => Transport::Datagram,
            7 => Transport::Raw,
            _ => return Err(Failure::BadParameter),
        };
        Ok(Self {
            context: *context,
            transport,
            state: State::Reset,
            sends: VecDeque::new(),
            receives: VecDeque::new(),
            stalled: None,
            established: false,
        })
    }

    pub fn parameters(&self) -> Parameters {
        let mut parameters = self.context;
        merge(&mut parameters[at::STATE], (self.state as u8) << 4, 0xf0);
        parameters
    }

    pub fn can_receive(&self) -> bool {
        !matches!(self.state, State::Reset | State::Init | State::Error)
    }

    pub fn pointer(&self, key: u32, address: u64) -> Pointer {
        Pointer {
            key,
            pd: self.context.be24(at::PD),
            address,
        }
    }

    pub fn pkey_index(&self) -> u16 {
        (self.context[at::PKEY_INDEX] & 0x7f).into()
    }

    /// Adds to the PSN at `at`.
    pub fn advance_psn(&mut self, at: usize, packets: u32) {
        let word = self.context.be32(at);
        self.context
            .put32(at, word & !LOW_24 | word.wrapping_add(packets) & LOW_24);
    }

    fn update(&mut self, to: State, new: &Parameters) {
        let required: &[_] = match (self.state, to) {
            (State::Init, State::ReadyToReceive) => {
                &[(at::MTU, 1), (at::REMOTE_QP, 4), (at::RECEIVE_PSN, 4)]
            }
            (State::ReadyToReceive, State::ReadyToSend) => &[(at::SEND_PSN, 4)],
            _ => &[],
        };
        for &(at, size) in required {
            self.context.put(at, &new[span(at, size)]);
        }
        for (_, bytes, mask) in OPTIONAL
            .into_iter()
            .filter(|(bit, ..)| (new.be32(0) >> bit) & 1 != 0)
        {
            bytes.for_each(|at| merge(&mut self.context[at], new[at], mask));
        }
        self.state = to;
    }
}

impl Hca {
    /// Moves a QP to `to`, if it is in the state `from`. A QP in Reset has no context here.
    pub(super) fn modify_qp(
        &mut self,
        number: u32,
        from: Option<State>,
        to: State,
        new: &Parameters,
    ) -> Result<(), Failure> {
        let old = self
            .context
            .qps
            .get(&number)
            .map_or(State::Reset, |qp| qp.state);
        if from.is_some_and(|from| from != old) {
            return Err(Failure::WrongQpState);
        }
        let mut qp = self
            .context
            .qps
            .remove(&number)
            .map_or_else(|| Qp::new(new), Ok)?;
        qp.update(to, new);
        self.context.qps.insert(number, qp);
        self.flush(number);
        Ok(())
    }
}
