// SPDX-License-Identifier: GPL-2.0

//! The table of multicast groups, a hash table whose chains the driver keeps.

use crate::bytes::Fields;
use std::collections::HashMap;

pub type Group = [u8; 256];
pub type Gid = [u8; 16];

const GID: usize = 16;
const MEMBERS: usize = 32;
const MEMBER_VALID: u8 = 0x80;

#[derive(Default)]
pub struct Groups {
    pub buckets: u16,
    entries: HashMap<u32, Group>,
}

impl Groups {
    pub fn hash(&self, gid: &Gid) -> u32 {
        let sum = gid.iter().fold(0u32, |sum, &byte| {
            sum.wrapping_mul(31).wrapping_add(byte.into())
        });
        sum.checked_rem(self.buckets.into()).unwrap_or(0)
    }

    pub fn get(&self, index: u32) -> Group {
        self.entries.get(&index).copied().unwrap_or([0; 256])
    }

    pub fn set(&mut self, index: u32, group: Group) {
        self.entries.insert(index, group);
    }

    /// The QPs that are attached to `gid`.
    pub fn members(&self, gid: &Gid) -> Vec<u32> {
        let next = |group: &Group| {
            Some(group.be32(0) >> 6)
                .filter(|&index| index != 0)
                .map(|index| self.get(index))
        };
        let chain = std::iter::successors(Some(self.get(self.hash(gid))), next);
        let group = chain
            .take(self.entries.len())
            .find(|group| group.array(GID) == *gid);
        let members = group.iter().flat_map(|group| group[MEMBERS..].chunks(4));
        members
            .filter(|member| member[0] & MEMBER_VALID != 0)
            .map(|member| member.be24(0))
            .collect()
    }
}
