// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: their context (`qpc`), and the commands that make and change them.

use super::capabilities::LOG_QUEUE_SIZE;
use super::command::{op, require, Command, Failure, Outcome};
use super::objects::{queue_buffer, Kind};
use super::work::{SendRing, BLOCK};
use super::{bits::Field, Mlx5};
use crate::bytes::Fields;
use crate::fabric::Fabric;
use crate::hca::qp::{Attributes, Qp, State, Transport};
use crate::hca::{receive::ReceiveRing, work::SEGMENT, Engine};
use crate::Feature;

/// Where commands have the mask of optional fields, and the context.
const OPTIONAL_MASK: usize = 0x10;
pub const CONTEXT: usize = 0x18;
type Bytes = [u8; 0xe8];

pub mod at {
    use super::Field;
    pub const STATE: Field = Field(0x00, 4);
    pub const SERVICE: Field = Field(0x08, 8);
    pub const PD: Field = Field(0x28, 24);
    pub const MTU: Field = Field(0x40, 3);
    pub const LOG_RECEIVES: Field = Field(0x49, 4);
    pub const LOG_RECEIVE_SEGMENTS: Field = Field(0x4d, 3);
    pub const NO_SENDS: Field = Field(0x50, 1);
    pub const LOG_SEND_BLOCKS: Field = Field(0x51, 4);
    pub const UAR: Field = Field(0x68, 24);
    pub const LOG_PAGE_SIZE: Field = Field(0xa3, 5);
    pub const REMOTE_QP: Field = Field(0xa8, 24);
    pub const PKEY_INDEX: Field = Field(0xd0, 16);
    pub const PATH_BITS: Field = Field(0xe9, 7);
    pub const REMOTE_LID: Field = Field(0xf0, 16);
    pub const ACK_TIMEOUT: Field = Field(0x100, 5);
    pub const SL: Field = Field(0x1e4, 4);
    pub const PORT: Field = Field(0x1e8, 8);
    pub const RETRIES: Field = Field(0x38d, 3);
    pub const RNR_RETRIES: Field = Field(0x390, 3);
    pub const SEND_PSN: Field = Field(0x3c8, 24);
    pub const SEND_CQ: Field = Field(0x3e8, 24);
    pub const ALIAS: Field = Field(0x408, 24);
    pub const REMOTE_READ: Field = Field(0x490, 1);
    pub const REMOTE_WRITE: Field = Field(0x491, 1);
    pub const PAGE_OFFSET: Field = Field(0x494, 6);
    pub const RECEIVE_PSN: Field = Field(0x4a8, 24);
    pub const RECEIVE_CQ: Field = Field(0x4e8, 24);
    pub const QKEY: Field = Field(0x540, 32);
    pub const RECEIVE_KIND: Field = Field(0x565, 3);
    /// The address of the doorbell record, as an offset in bytes.
    pub const RECORD: usize = 0xa0;
}

/// Services.
const RC: u32 = 0;
const UD: u32 = 2;
const QP0: u32 = 7;
const QP1: u32 = 8;
/// The QP on which the driver registers the memory of programs.
const KEYS: u32 = 0xc;

/// Kinds of receive queue.
const OWN_RECEIVES: u32 = 0;
const NO_RECEIVES: u32 = 3;

/// The field that each bit of the optional mask changes. The others do nothing here.
const OPTIONAL: [(u8, Field); 5] = [
    (1, at::REMOTE_READ),
    (3, at::REMOTE_WRITE),
    (4, at::PKEY_INDEX),
    (5, at::QKEY),
    (16, at::PORT),
];

pub struct Context {
    bytes: Bytes,
    transport: Transport,
    pub sends: Option<SendRing>,
    /// The receive queue as it is when the QP leaves Reset.
    receives: Option<ReceiveRing>,
}

impl Context {
    fn new(command: &Command) -> Result<Self, Failure> {
        let bytes: Bytes = command.input.array(CONTEXT);
        let get = |field: Field| field.get(&bytes);
        let transport = match get(at::SERVICE) {
            RC | KEYS => Transport::Reliable,
            UD => Transport::Datagram,
            QP0 | QP1 => Transport::Management,
            _ => return Err(Failure::BadParameter),
        };
        require(matches!(get(at::RECEIVE_KIND), OWN_RECEIVES | NO_RECEIVES))?;
        require(get(at::LOG_RECEIVES).max(get(at::LOG_SEND_BLOCKS)) <= LOG_QUEUE_SIZE)?;
        // The send queue follows the receive queue in one buffer.
        let (receiving, sending) = (
            get(at::RECEIVE_KIND) == OWN_RECEIVES,
            get(at::NO_SENDS) == 0,
        );
        let stride = SEGMENT << get(at::LOG_RECEIVE_SEGMENTS);
        let receive_size = (u64::from(receiving) * stride as u64) << get(at::LOG_RECEIVES);
        let blocks = u32::from(sending) << get(at::LOG_SEND_BLOCKS);
        let size = receive_size + u64::from(blocks) * BLOCK as u64;
        let buffer = queue_buffer(command, get(at::LOG_PAGE_SIZE), get(at::PAGE_OFFSET), size)?;
        let record = bytes.be64(at::RECORD);
        Ok(Self {
            bytes,
            transport,
            sends: sending
                .then(|| SendRing::new(buffer.skip(receive_size), blocks, record.wrapping_add(4))),
            receives: receiving
                .then(|| ReceiveRing::new(buffer, get(at::LOG_RECEIVES) as u8, stride, record)),
        })
    }

    /// Whether its requests may change the keys of any protection domain.
    pub fn manages_keys(&self) -> bool {
        at::SERVICE.get(&self.bytes) == KEYS
    }

    fn attributes(&self) -> Attributes {
        let get = |field: Field| field.get(&self.bytes);
        Attributes {
            port: get(at::PORT) as u8,
            pd: get(at::PD),
            send_cq: get(at::SEND_CQ),
            receive_cq: get(at::RECEIVE_CQ),
            pkey_index: get(at::PKEY_INDEX) as u16,
            qkey: get(at::QKEY),
            alias: Some(get(at::ALIAS)).filter(|&alias| alias != 0),
            mtu: get(at::MTU) as u8,
            remote_qp: get(at::REMOTE_QP),
            remote_lid: get(at::REMOTE_LID) as u16,
            path_bits: get(at::PATH_BITS) as u8,
            ack_timeout: get(at::ACK_TIMEOUT) as u8,
            retries: get(at::RETRIES) as u8,
            rnr_retries: get(at::RNR_RETRIES) as u8,
            remote_read: get(at::REMOTE_READ) != 0,
            remote_write: get(at::REMOTE_WRITE) != 0,
        }
    }
}

/// The state that a command needs, the one that it leads to, and the fields that it always sets.
fn transition(opcode: u16) -> Result<(Option<State>, State, &'static [Field]), Failure> {
    use {at::*, State::*};
    Ok(match opcode {
        op::RST2INIT_QP => (
            Some(Reset),
            Init,
            &[PD, PKEY_INDEX, PORT, QKEY, ALIAS, REMOTE_READ, REMOTE_WRITE],
        ),
        op::INIT2INIT_QP => (Some(Init), Init, &[]),
        op::INIT2RTR_QP => (
            Some(Init),
            ReadyToReceive,
            &[MTU, REMOTE_QP, PATH_BITS, REMOTE_LID, SL, RECEIVE_PSN],
        ),
        op::RTR2RTS_QP => (
            Some(ReadyToReceive),
            ReadyToSend,
            &[ACK_TIMEOUT, RETRIES, RNR_RETRIES, SEND_PSN],
        ),
        op::RTS2RTS_QP => (Some(ReadyToSend), ReadyToSend, &[]),
        op::SQERR2RTS_QP => (Some(SendError), ReadyToSend, &[]),
        op::TO_ERR_QP => (None, Error, &[]),
        op::TO_RST_QP => (None, Reset, &[]),
        _ => return Err(Failure::UnknownOpcode),
    })
}

impl Mlx5 {
    pub(super) fn qp_command(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        command: &mut Command,
    ) -> Outcome {
        let (number, resources) = (command.number(), &mut engine.resources);
        match command.opcode() {
            op::CREATE_QP => self.create_qp(engine, command)?,
            op::DESTROY_QP => {
                self.objects.remove(Kind::Qp, number)?;
                self.qps.remove(&number);
                resources.qps.remove(&number);
                resources.special.remove(&number);
                for members in resources.groups.values_mut() {
                    members.retain(|&member| member != number);
                }
            }
            op::QUERY_QP => {
                let mut bytes = self.qps.get(&number).ok_or(Failure::NoSuchResource)?.bytes;
                if let Some(qp) = resources.qps.get(&number) {
                    at::STATE.set(&mut bytes, qp.state as u32);
                    at::SEND_PSN.set(&mut bytes, qp.send_psn);
                    at::RECEIVE_PSN.set(&mut bytes, qp.receive_psn);
                }
                command.output.put(CONTEXT, &bytes);
            }
            _ => self.modify_qp(engine, fabric, command)?,
        }
        Ok(())
    }

    fn create_qp(&mut self, engine: &mut Engine, command: &mut Command) -> Outcome {
        let context = Context::new(command)?;
        let get = |field: Field| field.get(&context.bytes);
        let special = match get(at::SERVICE) {
            // The MAD layer makes a QP0 on a port with no SMI too. Nothing ever arrives there.
            QP0 if self.card.has(Feature::Smi) => Some(0),
            QP1 => Some(1),
            _ => None,
        };
        if special.is_some_and(|qp| engine.special_qps(qp).count() == engine.ports.len()) {
            return Err(Failure::ResourceInUse);
        }
        let needs = [
            (Kind::Pd, get(at::PD)),
            (Kind::Uar, get(at::UAR)),
            (Kind::Cq, get(at::SEND_CQ)),
            (Kind::Cq, get(at::RECEIVE_CQ)),
        ];
        // That QP has no domain until it leaves Reset.
        let needs = &needs[usize::from(context.manages_keys())..];
        let number = self.create(command, Kind::Qp, needs)?;
        if let Some(qp) = special {
            engine.resources.special.insert(number, qp);
        }
        self.qps.insert(number, context);
        Ok(())
    }

    fn modify_qp(
        &mut self,
        engine: &mut Engine,
        fabric: &mut Fabric,
        command: &Command,
    ) -> Outcome {
        let (number, new) = (command.number(), &command.input[CONTEXT..]);
        let (from, to, required) = transition(command.opcode())?;
        let context = self.qps.get_mut(&number).ok_or(Failure::NoSuchResource)?;
        if from.is_some_and(|from| from != engine.qp_state(number)) {
            return Err(Failure::WrongQpState);
        }
        require((at::PKEY_INDEX.get(new) as usize) < self.card.model.pkeys())?;
        require(at::ALIAS.get(new) == 0 || self.card.has(Feature::DethSqpn))?;
        if to == State::Reset {
            engine.resources.qps.remove(&number);
            context.sends.iter_mut().for_each(SendRing::rewind);
            return Ok(());
        }
        let mask = command.input.be32(OPTIONAL_MASK);
        let optional = OPTIONAL.iter().filter(|(bit, _)| (mask >> bit) & 1 != 0);
        for field in required.iter().chain(optional.map(|(_, field)| field)) {
            field.set(&mut context.bytes, field.get(new));
        }
        let qp = engine.resources.qps.entry(number).or_insert_with(|| Qp {
            receive_ring: context.receives.clone(),
            ..Qp::new(context.transport)
        });
        qp.attributes = context.attributes();
        match command.opcode() {
            op::INIT2RTR_QP => qp.receive_psn = at::RECEIVE_PSN.get(new),
            op::RTR2RTS_QP => qp.send_psn = at::SEND_PSN.get(new),
            _ => {}
        }
        engine.move_qp(fabric, number, to);
        Ok(())
    }
}
