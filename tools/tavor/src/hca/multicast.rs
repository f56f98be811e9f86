// SPDX-License-Identifier: GPL-2.0

//! The table of multicast groups of the Tavor and the ConnectX-3, a hash table whose chains the driver keeps.

use crate::bytes::Fields;
use std::collections::HashMap;

pub type Gid = [u8; 16];

const GID: usize = 16;
const MEMBERS: usize = 32;

#[derive(Default)]
pub struct Groups {
    pub buckets: u32,
    entries: HashMap<u32, Vec<u8>>,
}

impl Groups {
    pub fn hash(&self, gid: &Gid) -> u32 {
        let sum = gid.iter().fold(0u32, |sum, &byte| {
            sum.wrapping_mul(31).wrapping_add(byte.into())
        });
        sum.checked_rem(self.buckets).unwrap_or(0)
    }

    /// An entry, which has `size` bytes on this card.
    pub fn get(&self, index: u32, size: usize) -> Vec<u8> {
        self.entries.get(&index).cloned().unwrap_or(vec![0; size])
    }

    /// Stores an entry, which has at least its 32 bytes of header.
    pub fn set(&mut self, index: u32, group: &[u8]) {
        self.entries.insert(index, group.to_vec());
    }

    /// The QPs of each group that its chain leads to. `in_use` is given an entry, and the index and word of a slot.
    pub fn members(
        &self,
        in_use: impl Fn(&[u8], (usize, &[u8])) -> bool,
    ) -> HashMap<Gid, Vec<u32>> {
        let gids = self.entries.values().map(|group| group.array(GID));
        gids.filter_map(|gid| {
            let group = self.find(&gid)?;
            let slots = group[MEMBERS..].chunks_exact(4).enumerate();
            let used = slots.filter(|&slot| in_use(group, slot));
            Some((gid, used.map(|(_, member)| member.be24(0)).collect()))
        })
        .collect()
    }

    fn find(&self, gid: &Gid) -> Option<&Vec<u8>> {
        let next = |group: &&Vec<u8>| {
            let index = Some(group.be32(0) >> 6).filter(|&index| index != 0)?;
            self.entries.get(&index)
        };
        std::iter::successors(self.entries.get(&self.hash(gid)), next)
            .take(self.entries.len())
            .find(|group| group.array(GID) == *gid)
    }
}
