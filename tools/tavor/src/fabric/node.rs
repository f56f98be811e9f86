// SPDX-License-Identifier: GPL-2.0

//! A switch or an end node, and the tables that the SM fills.

use super::port::{Port, State};
use crate::bytes::{merge, Fields};
use crate::mad::{Block, FIRST_MULTICAST_LID};
use crate::topology::{NodeSpec, CARD_PORTS};
use crate::Model;
use std::{collections::HashMap, ops::RangeInclusive};

pub const NO_ROUTE: u8 = 255;
pub const MULTICAST_LIDS: u16 = 1024;

/// Offsets in SwitchInfo.
const MULTICAST_CAP: usize = 4;
const LINEAR_TOP: usize = 6;
const LIFETIME_STATE_CHANGE: usize = 11;
const FLAGS: usize = 16;
const MULTICAST_TOP: usize = 18;
const STATE_CHANGE: u8 = 0x04;
const ENHANCED_PORT_0: u8 = 0x08;

/// A 64-byte block of one of a node's tables.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Table {
    Linear {
        block: u16,
    },
    /// 32 LIDs by 16 ports.
    Multicast {
        block: u16,
        position: u8,
    },
    PKeys {
        port: u8,
        block: u16,
    },
    SlToVl {
        input: u8,
        output: u8,
    },
    VlArbitration {
        port: u8,
        block: u8,
    },
    VendorPortInfo {
        port: u8,
    },
    CounterGroups {
        port: u8,
    },
}

impl Table {
    /// The port that the block belongs to, unless it is the whole switch's.
    fn port(self) -> Option<u8> {
        match self {
            Self::Linear { .. } | Self::Multicast { .. } => None,
            Self::PKeys { port, .. }
            | Self::SlToVl { output: port, .. }
            | Self::VlArbitration { port, .. }
            | Self::VendorPortInfo { port }
            | Self::CounterGroups { port } => Some(port),
        }
    }
}

pub struct Node {
    pub spec: NodeSpec,
    pub tavor: Option<usize>,
    /// By port number. Only a switch uses the first.
    pub ports: Vec<Port>,
    pub switch_info: Block,
    /// The blocks that have been set.
    tables: HashMap<Table, Block>,
    /// The words that have been written through Mellanox's vendor class.
    pub config_space: HashMap<u32, u32>,
}

impl Node {
    pub fn new(spec: &NodeSpec) -> Self {
        let mut node = Self {
            spec: spec.clone(),
            tavor: None,
            ports: Vec::new(),
            switch_info: [0; 64],
            tables: HashMap::new(),
            config_space: HashMap::new(),
        };
        node.power_on();
        node
    }

    /// Forgets all that an SM has set. The cables stay.
    pub fn power_on(&mut self) {
        self.ports = (0..=self.spec.ports())
            .map(|number| self.new_port(number))
            .collect();
        self.tables.clear();
        self.config_space.clear();
        self.switch_info = [0; 64];
        self.switch_info.put16(0, FIRST_MULTICAST_LID);
        self.switch_info.put16(MULTICAST_CAP, MULTICAST_LIDS);
        if self.spec.enhanced_port0 {
            self.switch_info[FLAGS] = ENHANCED_PORT_0;
        }
        self.ports[0].state = if self.spec.enhanced_port0 {
            State::Init
        } else {
            State::Active
        };
    }

    /// Forgets all that an SM has set on one port.
    pub fn reset_port(&mut self, number: u8) {
        self.ports[usize::from(number)] = self.new_port(number);
        self.tables.retain(|table, _| table.port() != Some(number));
    }

    fn new_port(&self, number: u8) -> Port {
        let (index, card) = (
            usize::from(number),
            self.spec
                .model
                .filter(|_| (1..=CARD_PORTS).contains(&number)),
        );
        let mut port = Port::new(self.spec.addresses[index], card);
        port.link = self.ports.get(index).and_then(|old| old.link);
        port
    }

    pub fn port_numbers(&self) -> RangeInclusive<u8> {
        u8::from(!self.spec.is_switch())..=self.spec.ports()
    }

    /// The ports that have an address, with their numbers: port 0 on a switch, and all on other nodes.
    pub fn agents(&self) -> impl Iterator<Item = (u8, &Port)> {
        let count = if self.spec.is_switch() { 1 } else { usize::MAX };
        (self.port_numbers().take(count)).map(|number| (number, &self.ports[usize::from(number)]))
    }

    pub fn pkey_capacity(&self) -> usize {
        self.spec.model.map_or(32, Model::pkeys)
    }

    /// Whether the node answers for itself, and does not leave that to a guest's driver.
    pub fn has_own_agents(&self) -> bool {
        self.spec.model.is_none_or(Model::own_agents)
    }

    pub fn table(&self, table: Table) -> Block {
        self.tables
            .get(&table)
            .copied()
            .unwrap_or_else(|| match table {
                Table::Linear { .. } => [NO_ROUTE; 64],
                Table::PKeys { block: 0, .. } => {
                    std::array::from_fn(|at| if at < 2 { 0xff } else { 0 })
                }
                _ => [0; 64],
            })
    }

    pub fn set_table(&mut self, table: Table, mut block: Block) {
        if let Table::PKeys { .. } = table {
            block[2 * self.pkey_capacity().min(32)..].fill(0);
        }
        self.tables.insert(table, block);
    }

    pub fn set_switch_info(&mut self, new: &Block) {
        let info = &mut self.switch_info;
        info.put(LINEAR_TOP, &new[LINEAR_TOP..LIFETIME_STATE_CHANGE]);
        info.put16(MULTICAST_TOP, new.be16(MULTICAST_TOP));
        merge(
            &mut info[LIFETIME_STATE_CHANGE],
            new[LIFETIME_STATE_CHANGE],
            0xf8,
        );
        // Writing a one clears PortStateChange.
        info[LIFETIME_STATE_CHANGE] &= !(new[LIFETIME_STATE_CHANGE] & STATE_CHANGE);
    }

    pub fn note_state_change(&mut self) {
        self.switch_info[LIFETIME_STATE_CHANGE] |= STATE_CHANGE;
    }

    pub fn linear_top(&self) -> u16 {
        self.switch_info.be16(LINEAR_TOP)
    }

    /// The port by which a switch forwards to `lid`, or [`NO_ROUTE`].
    pub fn forward(&self, lid: u16) -> u8 {
        let block = self.tables.get(&Table::Linear { block: lid / 64 });
        block
            .filter(|_| lid <= self.linear_top())
            .map_or(NO_ROUTE, |block| block[usize::from(lid % 64)])
    }

    /// The ports to which a switch copies packets for the multicast `lid`.
    pub fn multicast_ports(&self, lid: u16) -> Vec<u8> {
        let index = lid - FIRST_MULTICAST_LID;
        let member = |port: &u8| {
            let block = self.tables.get(&Table::Multicast {
                block: index / 32,
                position: port / 16,
            });
            block.is_some_and(|block| {
                (block.be16(usize::from(index % 32) * 2) >> (port % 16)) & 1 != 0
            })
        };
        self.port_numbers().filter(member).collect()
    }

    /// The multicast LIDs in the blocks that have been set, in order.
    pub fn multicast_lids(&self) -> impl Iterator<Item = u16> {
        let blocks = self.tables.keys().filter_map(|table| match table {
            Table::Multicast { block, .. } => Some(FIRST_MULTICAST_LID + block * 32),
            _ => None,
        });
        let blocks: std::collections::BTreeSet<_> = blocks.collect();
        blocks.into_iter().flat_map(|first| first..first + 32)
    }
}
