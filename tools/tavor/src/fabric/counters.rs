// SPDX-License-Identifier: GPL-2.0

//! A port's counters, and where each stands in the attributes of the performance class (IBA 16.1.3, 16.1.4, A10).

use Counter::*;

/// The names are those that `perfquery` prints. Some stand for a row of counters, one for each SL, VL or lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(clippy::enum_variant_names)]
pub enum Counter {
    SymbolErrorCounter,
    LinkErrorRecoveryCounter,
    LinkDownedCounter,
    PortRcvErrors,
    PortRcvRemotePhysicalErrors,
    PortRcvSwitchRelayErrors,
    PortXmitDiscards,
    PortXmitConstraintErrors,
    PortRcvConstraintErrors,
    LocalLinkIntegrityErrors,
    ExcessiveBufferOverrunErrors,
    QP1Dropped,
    VL15Dropped,
    PortXmitData,
    PortRcvData,
    PortXmitPkts,
    PortRcvPkts,
    PortXmitWait,
    PortUnicastXmitPkts,
    PortUnicastRcvPkts,
    PortMulticastXmitPkts,
    PortMulticastRcvPkts,
    PortLocalPhysicalErrors,
    PortMalformedPktErrors,
    PortBufferOverrunErrors,
    PortDLIDMappingErrors,
    PortVLMappingErrors,
    PortLoopingErrors,
    PortInactiveDiscards,
    PortNeighborMTUDiscards,
    PortSwLifetimeLimitDiscards,
    PortSwHOQLifetimeLimitDiscards,
    PortOpRcvPkts,
    PortOpRcvData,
    PortXmitFlowPkts,
    PortRcvFlowPkts,
    PortVLOpPackets,
    PortVLOpData,
    PortVLXmitFlowCtlUpdateErrors,
    PortVLXmitWait,
    SyncHeaderErrorCounter,
    UnknownBlockCounter,
    ErrorDetectionCounterLane,
    FECCorrectableBlockCtrLane,
    FECUncorrectableBlockCtrLane,
    SWPortVLCongestion,
    PortPktRcvFECN,
    PortPktRcvBECN,
    PortSLRcvFECN,
    PortSLRcvBECN,
    PortXmitTimeCong,
    PortVLXmitTimeCong,
    XmtDataSL,
    RcvDataSL,
}

/// One counter: its name, and its place in the row.
pub type Slot = (Counter, u8);

/// A row of counters in an attribute: how many there are, and the bits in each.
type Row = (Counter, u8, usize);

/// Counters that follow each other with no gap, and so do their select bits.
pub struct Run {
    /// The byte of the attribute at which the first counter starts.
    pub at: usize,
    /// The last byte of the mask with which a Set selects counters, and the first counter's bit in that mask.
    pub select: (usize, usize),
    pub rows: &'static [Row],
}

const fn run(at: usize, select: (usize, usize), rows: &'static [Row]) -> Run {
    Run { at, select, rows }
}

/// The usual layout: CounterSelect in bytes 2 and 3, and then the counters.
const fn plain(rows: &'static [Row]) -> Run {
    run(4, (3, 0), rows)
}

pub const PORT_COUNTERS: u16 = 0x12;
pub const PORT_COUNTERS_EXTENDED: u16 = 0x1d;

#[rustfmt::skip]
pub const ATTRIBUTES: &[(u16, &[Run])] = &[
    (PORT_COUNTERS, &[
        plain(&[
            (SymbolErrorCounter, 1, 16), (LinkErrorRecoveryCounter, 1, 8), (LinkDownedCounter, 1, 8),
            (PortRcvErrors, 1, 16), (PortRcvRemotePhysicalErrors, 1, 16), (PortRcvSwitchRelayErrors, 1, 16),
            (PortXmitDiscards, 1, 16), (PortXmitConstraintErrors, 1, 8), (PortRcvConstraintErrors, 1, 8),
        ]),
        run(19, (3, 9), &[(LocalLinkIntegrityErrors, 1, 4), (ExcessiveBufferOverrunErrors, 1, 4)]),
        run(20, (18, 1), &[(QP1Dropped, 1, 16)]),
        run(22, (3, 11), &[
            (VL15Dropped, 1, 16),
            (PortXmitData, 1, 32), (PortRcvData, 1, 32), (PortXmitPkts, 1, 32), (PortRcvPkts, 1, 32),
        ]),
        run(40, (18, 0), &[(PortXmitWait, 1, 32)]),
    ]),
    (PORT_COUNTERS_EXTENDED, &[run(8, (3, 0), &[
        (PortXmitData, 1, 64), (PortRcvData, 1, 64), (PortXmitPkts, 1, 64), (PortRcvPkts, 1, 64),
        (PortUnicastXmitPkts, 1, 64), (PortUnicastRcvPkts, 1, 64),
        (PortMulticastXmitPkts, 1, 64), (PortMulticastRcvPkts, 1, 64),
    ])]),
    (0x15, &[plain(&[
        (PortLocalPhysicalErrors, 1, 16), (PortMalformedPktErrors, 1, 16), (PortBufferOverrunErrors, 1, 16),
        (PortDLIDMappingErrors, 1, 16), (PortVLMappingErrors, 1, 16), (PortLoopingErrors, 1, 16),
    ])]),
    (0x16, &[plain(&[
        (PortInactiveDiscards, 1, 16), (PortNeighborMTUDiscards, 1, 16),
        (PortSwLifetimeLimitDiscards, 1, 16), (PortSwHOQLifetimeLimitDiscards, 1, 16),
    ])]),
    (0x17, &[plain(&[(PortOpRcvPkts, 1, 32), (PortOpRcvData, 1, 32)])]),
    (0x18, &[plain(&[(PortXmitFlowPkts, 1, 32), (PortRcvFlowPkts, 1, 32)])]),
    (0x19, &[plain(&[(PortVLOpPackets, 16, 16)])]),
    (0x1a, &[plain(&[(PortVLOpData, 16, 32)])]),
    (0x1b, &[plain(&[(PortVLXmitFlowCtlUpdateErrors, 16, 2)])]),
    (0x1c, &[plain(&[(PortVLXmitWait, 16, 16)])]),
    (0x1f, &[run(16, (15, 0), &[
        (SyncHeaderErrorCounter, 1, 16), (UnknownBlockCounter, 1, 16), (ErrorDetectionCounterLane, 12, 16),
        (FECCorrectableBlockCtrLane, 12, 32), (FECUncorrectableBlockCtrLane, 12, 32),
    ])]),
    (0x30, &[plain(&[(SWPortVLCongestion, 16, 16)])]),
    (0x31, &[plain(&[(PortPktRcvFECN, 1, 32), (PortPktRcvBECN, 1, 32)])]),
    (0x32, &[plain(&[(PortSLRcvFECN, 16, 32)])]),
    (0x33, &[plain(&[(PortSLRcvBECN, 16, 32)])]),
    (0x34, &[plain(&[(PortXmitTimeCong, 1, 32)])]),
    (0x35, &[plain(&[(PortVLXmitTimeCong, 15, 32)])]),
    (0x36, &[plain(&[(XmtDataSL, 16, 32)])]),
    (0x37, &[plain(&[(RcvDataSL, 16, 32)])]),
];

/// Every counter with its name. One that stands in two attributes comes twice.
pub fn names() -> impl Iterator<Item = (String, Slot)> {
    let runs = ATTRIBUTES.iter().flat_map(|attribute| attribute.1);
    runs.flat_map(|run| run.rows)
        .flat_map(|&(counter, count, _)| {
            (0..count).map(move |index| match count {
                1 => (format!("{counter:?}"), (counter, 0)),
                _ => (format!("{counter:?}{index}"), (counter, index)),
            })
        })
}

/// The counters that have moved. Most ports of a large fabric have only a few.
#[derive(Default)]
pub struct Counters(Vec<(Slot, u64)>);

impl Counters {
    pub fn add(&mut self, counter: Counter, amount: u64) {
        self.add_at((counter, 0), amount);
    }

    pub fn add_at(&mut self, slot: Slot, amount: u64) {
        match self.0.iter_mut().find(|known| known.0 == slot) {
            Some((_, value)) => *value = value.saturating_add(amount),
            None if amount > 0 => self.0.push((slot, amount)),
            None => {}
        }
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.get_at((counter, 0))
    }

    pub fn get_at(&self, slot: Slot) -> u64 {
        let known = self.0.iter().find(|known| known.0 == slot);
        known.map_or(0, |known| known.1)
    }

    pub fn set_at(&mut self, slot: Slot, value: u64) {
        self.0.retain(|known| known.0 != slot);
        self.add_at(slot, value);
    }
}
