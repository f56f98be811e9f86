// SPDX-License-Identifier: GPL-2.0

//! Which requests an agent asks for, and when two such claims collide.

use crate::{
    notice::Notice,
    wire::{class, method, Header, Mad, Qp},
};

/// The most attributes in one filter.
pub const MAX_ATTRIBUTES: usize = 16;

/// What an agent does with the requests that it claims.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub enum Role {
    /// Answers them. Each request has at most one owner.
    #[default]
    Owner,
    /// Owns the filter's attributes even beside an owner of the whole method.
    Override,
    /// Gets copies.
    Listener,
}

/// A set of attribute ids. The empty filter passes them all.
#[derive(Clone, Copy, Debug, Default)]
pub struct Filter {
    ids: [u16; MAX_ATTRIBUTES],
    len: u8,
}

impl Filter {
    /// Makes a filter of at most [`MAX_ATTRIBUTES`] ids.
    pub fn new(ids: &[u16]) -> Option<Self> {
        let mut filter = Self::default();
        filter.ids.get_mut(..ids.len())?.copy_from_slice(ids);
        filter.len = ids.len() as u8;
        Some(filter)
    }

    /// The ids.
    #[inline]
    pub fn ids(&self) -> &[u16] {
        self.ids.get(..self.len.into()).unwrap_or(&[])
    }

    /// Whether every attribute passes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }
}

/// The requests that an agent receives.
#[derive(Clone, Copy, Debug, Default)]
pub struct Claim {
    /// Their class.
    pub class: u8,
    /// Their class version.
    pub version: u8,
    /// Their OUI. It counts only in the classes that have one.
    pub oui: u32,
    /// Bit `n` stands for method `n`.
    pub methods: u128,
    /// Their attributes.
    pub attributes: Filter,
    /// What the agent does with them.
    pub role: Role,
}

impl Claim {
    /// Whether an agent on `qp`, with an RMPP version or without, may make this claim.
    pub fn is_valid(&self, qp: Qp, rmpp: bool) -> bool {
        matches!(self.class, 0x01..=0x4f | class::SM_DIRECTED)
            && self.version < 0x83
            && Qp::of(self.class) == qp
            && (self.oui != 0 || !class::has_oui(self.class))
            && (!rmpp || class::has_rmpp(self.class))
            && (self.role != Role::Override || !self.attributes.is_empty())
    }

    /// Whether the claim reaches traffic that is meant for others, and tells how the subnet is run.
    pub fn is_privileged(&self) -> bool {
        match self.role {
            Role::Owner => false,
            Role::Override => true,
            Role::Listener => match self.class {
                class::SM | class::SM_DIRECTED | class::CM => true,
                class::SA => self.methods & !(1 << method::REPORT) != 0,
                _ => false,
            },
        }
    }

    /// Whether it listens to the SA's notices, and so is told by a gap notice when it loses one.
    pub fn hears_notices(&self) -> bool {
        self.role == Role::Listener && self.takes(&Notice::gap_report())
    }

    /// Class, version and OUI in one word.
    #[inline]
    pub(crate) fn key(&self) -> u64 {
        let oui = class::has_oui(self.class).then_some(self.oui);
        key(self.class, self.version, oui.unwrap_or(0))
    }

    /// The [`Self::key`] of the claims that may take `mad`.
    #[inline]
    pub(crate) fn key_of(mad: &Mad) -> u64 {
        key(mad.header.class, mad.header.class_version, mad.oui())
    }

    /// Whether the claim covers the request `mad`.
    #[inline]
    pub fn takes(&self, mad: &Mad) -> bool {
        self.key() == Self::key_of(mad) && self.covers(&mad.header)
    }

    /// Whether it covers the method and the attribute of a request that has its key.
    #[inline]
    pub(crate) fn covers(&self, header: &Header) -> bool {
        let methods = self.methods.checked_shr(header.method.into());
        methods.is_some_and(|methods| methods & 1 != 0)
            && (self.attributes.is_empty()
                || self.attributes.ids().contains(&header.attribute.get()))
    }

    /// Whether some request would have both claims as its owner.
    pub fn collides(&self, other: &Self) -> bool {
        if self.key() != other.key()
            || self.methods & other.methods == 0
            || self.role == Role::Listener
            || other.role == Role::Listener
        {
            return false;
        }
        match (self.attributes.ids(), other.attributes.ids()) {
            ([], []) => true,
            ([], _) => other.role != Role::Override,
            (_, []) => self.role != Role::Override,
            (ours, theirs) => ours.iter().any(|id| theirs.contains(id)),
        }
    }
}

#[inline]
fn key(class: u8, version: u8, oui: u32) -> u64 {
    (u64::from(oui) << 16) | (u64::from(version) << 8) | u64::from(class)
}

/// Joins a method mask that C holds as an array of `unsigned long`s of `bits` bits each.
///
/// Working on values, not on bytes, keeps a 32-bit program's mask right on a big-endian kernel.
pub fn methods_from_words(words: impl DoubleEndedIterator<Item = u64>, bits: u32) -> u128 {
    words
        .rev()
        .fold(0, |mask, word| mask.wrapping_shl(bits) | u128::from(word))
}
