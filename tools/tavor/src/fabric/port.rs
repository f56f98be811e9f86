// SPDX-License-Identifier: GPL-2.0

//! A port: its PortInfo (IBA 14.2.5.6) and its counters.

use super::{congestion::Congestion, counters::Counters};
use crate::bytes::{merge, Fields};
use crate::mad::{Block, Refusal};
use crate::topology::{Address, Rate, Speed, Width};
use crate::Model;
use std::{ops::Range, time::Duration};

const M_KEY: usize = 0;
const GID_PREFIX: usize = 8;
const LID: usize = 16;
const SM_LID: usize = 18;
const CAPABILITIES: usize = 20;
const M_KEY_LEASE: usize = 26;
const LOCAL_PORT: usize = 28;
const WIDTH_ENABLED: usize = 29;
const WIDTH_SUPPORTED: usize = 30;
const WIDTH_ACTIVE: usize = 31;
const SPEED_SUPPORTED_STATE: usize = 32;
const PHYSICAL_STATE: usize = 33;
const PROTECTION_LMC: usize = 34;
const SPEED_ACTIVE_ENABLED: usize = 35;
const MTU_SM_SL: usize = 36;
const VL_CAP: usize = 37;
const VL_ARBITRATION_CAPS: usize = 39;
const MTU_CAP: usize = 41;
const OPERATIONAL_VLS: usize = 43;
const GUID_CAP: usize = 50;
const SUBNET_TIMEOUT: usize = 51;
const RESPONSE_TIME: usize = 52;
const CAPABILITIES_2: usize = 60;
const EXTENDED_SPEED: usize = 62;
const EXTENDED_SPEED_ENABLED: usize = 63;

/// The bits that a Set stores as they come.
const WRITABLE: [(Range<usize>, u8); 9] = [
    (M_KEY..CAPABILITIES, 0xff),
    (M_KEY_LEASE..LOCAL_PORT, 0xff),
    (PROTECTION_LMC..35, 0xc7),
    (MTU_SM_SL..37, 0xff),
    (38..39, 0xff),       // VLHighLimit
    (42..43, 0xff),       // VLStallCount, HOQLife
    (44..GUID_CAP, 0xff), // The violation counters
    (SUBNET_TIMEOUT..52, 0x1f),
    (53..54, 0xff), // Error thresholds
];

/// The bits for which zero in a Set means "no change".
const OPTIONAL: [(usize, u8); 2] = [(PHYSICAL_STATE, 0x0f), (OPERATIONAL_VLS, 0xf0)];

/// Traps, SL mapping, system image GUID, capability mask notices and client reregistration.
const BASE_CAPABILITIES: u32 = (1 << 3) | (1 << 6) | (1 << 11) | (1 << 22) | (1 << 25);
/// Extended speeds, and CapabilityMask2.
const MODERN_CAPABILITIES: u32 = (1 << 14) | (1 << 15);
const HAS_EXTENDED_INFO: u16 = 1 << 1;
/// PortInfoExtended, 2x, HDR and NDR.
const MODERN_CAPABILITIES_2: u16 = HAS_EXTENDED_INFO | (1 << 4) | (1 << 5) | (1 << 10);

/// The value of LinkSpeedExtEnabled that enables none.
const NO_EXTENDED_SPEEDS: u8 = 30;

const POLLING: u8 = 2;
const DISABLED: u8 = 3;
const LINK_UP: u8 = 5;
const MTU_2048: u8 = 4;
const MTU_4096: u8 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    Down = 1,
    Init = 2,
    Armed = 3,
    Active = 4,
}

/// A key that did not match; the value is the offset of its counter.
#[derive(Clone, Copy)]
pub enum Violation {
    Management = 44,
    Partition = 46,
    Queue = 48,
}

pub struct Port {
    info: Block,
    pub guid: u64,
    pub state: State,
    /// False while the SM has disabled the port, or a Tavor has no driver.
    pub enabled: bool,
    pub link: Option<usize>,
    pub counters: Counters,
    pub congestion: Congestion,
    /// When M_Key protection lapses, after a violation that no good key has followed.
    lease_end: Option<Duration>,
}

impl Port {
    pub fn new(address: Address, model: Option<Model>) -> Self {
        let tavor = model == Some(Model::Tavor);
        let mut info = [0; 64];
        info.put64(GID_PREFIX, 0xfe80 << 48);
        info.put16(LID, address.lid);
        info.put32(
            CAPABILITIES,
            BASE_CAPABILITIES | if tavor { 0 } else { MODERN_CAPABILITIES },
        );
        info.put16(
            CAPABILITIES_2,
            if tavor { 0 } else { MODERN_CAPABILITIES_2 },
        );
        info[PHYSICAL_STATE] = POLLING;
        info[PROTECTION_LMC] = address.lmc;
        info[MTU_SM_SL] = MTU_2048 << 4;
        info[VL_CAP] = 4 << 4; // VL0 to VL7
        info.put(VL_ARBITRATION_CAPS, &[8, 8]);
        info[MTU_CAP] = if tavor { MTU_2048 } else { MTU_4096 };
        info[OPERATIONAL_VLS] = info[VL_CAP];
        info[GUID_CAP] = 1;
        info[RESPONSE_TIME] = 16;
        let mut port = Self {
            info,
            guid: address.guid,
            state: State::Down,
            enabled: model.is_none(),
            link: None,
            counters: Counters::default(),
            congestion: Congestion::default(),
            lease_end: None,
        };
        port.set_best_rate(Rate::default());
        port
    }

    /// The largest MTU that the port supports.
    pub fn mtu(&self) -> u8 {
        self.info[MTU_CAP] & 0xf
    }

    /// Sets NeighborMTU. OpenSM bounces a link on which it has to change that.
    pub fn set_neighbor_mtu(&mut self, mtu: u8) {
        merge(&mut self.info[MTU_SM_SL], mtu << 4, 0xf0);
    }

    /// Makes `rate` the best that the port supports, and enables all up to it.
    pub fn set_best_rate(&mut self, rate: Rate) {
        let up_to = |bit: u8| bit | bit.saturating_sub(1);
        let (speeds, extended) = (up_to(rate.speed_bit()), up_to(rate.extended_speed_bit()));
        self.info.put(WIDTH_ENABLED, &[rate.width_mask(); 2]);
        self.info[SPEED_SUPPORTED_STATE] = speeds << 4;
        self.info[SPEED_ACTIVE_ENABLED] = speeds;
        self.info.put(EXTENDED_SPEED, &[extended; 2]);
        self.set_active_rate(rate);
    }

    pub fn set_active_rate(&mut self, rate: Rate) {
        let info = &mut self.info;
        info[WIDTH_ACTIVE] = rate.width_bit();
        merge(&mut info[SPEED_ACTIVE_ENABLED], rate.speed_bit() << 4, 0xf0);
        merge(
            &mut info[EXTENDED_SPEED],
            rate.extended_speed_bit() << 4,
            0xf0,
        );
    }

    /// The best rate that both ports enable.
    pub fn common_rate(&self, other: &Self) -> Option<Rate> {
        let both = |at: usize| self.info[at] & other.info[at];
        Some(Rate {
            width: Width::best_of(both(WIDTH_ENABLED))?,
            speed: Speed::best_of(both(SPEED_ACTIVE_ENABLED), both(EXTENDED_SPEED_ENABLED))?,
        })
    }

    /// PortInfoExtended, if the port has it. Every speed runs without forward error correction.
    pub fn extended_info(&self) -> Option<Block> {
        let mut info = [0; 64];
        info.put32(0, 1); // FEC modes are supported.
                          // The supported and the enabled modes of FDR, EDR, HDR and NDR.
        (6..22).step_by(2).for_each(|at| info.put16(at, 1));
        (self.info.be16(CAPABILITIES_2) & HAS_EXTENDED_INFO != 0).then_some(info)
    }

    /// PortInfo, for a request that came in by `local_port`.
    pub fn info(&self, local_port: u8) -> Block {
        let mut info = self.info;
        info[LOCAL_PORT] = local_port;
        info[SPEED_SUPPORTED_STATE] |= self.state as u8;
        info[PHYSICAL_STATE] |= match self.state {
            State::Down if self.enabled => POLLING << 4,
            State::Down => DISABLED << 4,
            _ => LINK_UP << 4,
        };
        info
    }

    /// Stores a Set(PortInfo), and returns the state that it asks for. Down means that the link trains again.
    pub fn set_info(&mut self, new: &Block) -> Result<Option<State>, Refusal> {
        let state = match (new[SPEED_SUPPORTED_STATE] & 0xf, self.state) {
            (0, _) => None,
            (1, _) => Some(State::Down),
            (3, State::Init | State::Armed) => Some(State::Armed),
            (4, State::Armed | State::Active) => Some(State::Active),
            _ => return Err(Refusal::BadValue),
        };
        let physical = new[PHYSICAL_STATE] >> 4;
        if physical > DISABLED {
            return Err(Refusal::BadValue);
        }
        for (range, mask) in WRITABLE {
            range.for_each(|at| merge(&mut self.info[at], new[at], mask));
        }
        for (at, mask) in OPTIONAL
            .into_iter()
            .filter(|&(at, mask)| new[at] & mask != 0)
        {
            merge(&mut self.info[at], new[at], mask);
        }
        self.set_enabled_rates(new);
        if physical == 0 {
            return Ok(state);
        }
        self.enabled = physical != DISABLED;
        Ok(Some(State::Down))
    }

    fn set_enabled_rates(&mut self, new: &Block) {
        let info = &mut self.info;
        for (at, mask, supported) in [
            (WIDTH_ENABLED, 0xff, info[WIDTH_SUPPORTED]),
            (SPEED_ACTIVE_ENABLED, 0x0f, info[SPEED_SUPPORTED_STATE] >> 4),
            (EXTENDED_SPEED_ENABLED, 0x1f, info[EXTENDED_SPEED] & 0xf),
        ] {
            if new[at] & supported != 0 {
                merge(&mut info[at], new[at] & supported, mask);
            }
        }
        if new[EXTENDED_SPEED_ENABLED] & 0x1f == NO_EXTENDED_SPEEDS {
            info[EXTENDED_SPEED_ENABLED] = 0;
        }
    }

    /// Whether a Set(PortInfo) has ClientReregister set.
    pub fn asks_to_reregister(new: &Block) -> bool {
        new[SUBNET_TIMEOUT] & 0x80 != 0
    }

    pub fn lid(&self) -> u16 {
        self.info.be16(LID)
    }

    pub fn set_lid(&mut self, lid: u16, lmc: Option<u8>) {
        self.info.put16(LID, lid);
        lmc.inspect(|&lmc| merge(&mut self.info[PROTECTION_LMC], lmc, 7));
    }

    pub fn lmc(&self) -> u8 {
        self.info[PROTECTION_LMC] & 7
    }

    /// The part of `lid` that selects among the port's own LIDs.
    pub fn path_bits(&self, lid: u16) -> u8 {
        (lid & ((1 << self.lmc()) - 1)) as u8
    }

    /// The port's LID with these path bits.
    pub fn source_lid(&self, path_bits: u16) -> u16 {
        self.lid() | u16::from(self.path_bits(path_bits))
    }

    pub fn has_lid(&self, lid: u16) -> bool {
        self.lid() != 0 && lid >> self.lmc() == self.lid() >> self.lmc()
    }

    pub fn gid(&self) -> [u8; 16] {
        ((u128::from(self.info.be64(GID_PREFIX)) << 64) | u128::from(self.guid)).to_be_bytes()
    }

    pub fn sm_lid(&self) -> u16 {
        self.info.be16(SM_LID)
    }

    pub fn set_sm_lid(&mut self, lid: u16) {
        self.info.put16(SM_LID, lid);
    }

    pub fn sm_sl(&self) -> u8 {
        self.info[MTU_SM_SL] & 0xf
    }

    pub fn capabilities(&self) -> u32 {
        self.info.be32(CAPABILITIES)
    }

    pub(super) fn set_capabilities(&mut self, mask: u32) {
        self.info.put32(CAPABILITIES, mask);
    }

    pub fn m_key(&self) -> u64 {
        self.info.be64(M_KEY)
    }

    pub fn count_violation(&mut self, violation: Violation) {
        let at = violation as usize;
        let count = self.info.be16(at).saturating_add(1);
        self.info.put16(at, count);
    }

    pub fn clear_violations(&mut self, violation: Violation) {
        self.info.put16(violation as usize, 0);
    }

    /// Checks an SMP's M_Key (IBA 14.2.4), and counts a refusal.
    pub(super) fn check_m_key(&mut self, key: u64, reading: bool, now: Duration) -> Access {
        if self.lease_end.take_if(|end| *end <= now).is_some() {
            self.info[PROTECTION_LMC] &= 0x3f;
        }
        if self.m_key() == 0 || self.m_key() == key {
            self.lease_end = None;
            return Access::Full;
        }
        match self.info[PROTECTION_LMC] >> 6 {
            0 if reading => Access::Full,
            1 if reading => Access::KeyHidden,
            _ => {
                let lease = Duration::from_secs(self.info.be16(M_KEY_LEASE).into());
                self.lease_end = self.lease_end.or((!lease.is_zero()).then_some(now + lease));
                self.count_violation(Violation::Management);
                Access::Refused
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Full,
    KeyHidden,
    Refused,
}
