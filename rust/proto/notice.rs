// SPDX-License-Identifier: GPL-2.0

//! Notices (IBA 13.4.8.2), and which of them a subscriber hears.

use crate::{
    address::Gid,
    registration::{Claim, Role},
    sa,
    wire::{attribute, class, method, Header, Mad, BASE_VERSION},
};
use core::ops::RangeInclusive;
use zerocopy::{byteorder::big_endian::U16, FromBytes, FromZeros, IntoBytes};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

/// The most traps of one subscriber.
pub const MAX_TRAPS: usize = 16;

/// Generic trap numbers.
pub mod trap {
    /// A GID has come into service.
    pub const GID_IN_SERVICE: u16 = 64;
    /// A GID has gone out of service.
    pub const GID_OUT_OF_SERVICE: u16 = 65;
    /// A multicast group has been created.
    pub const GROUP_CREATED: u16 = 66;
    /// A multicast group has been deleted.
    pub const GROUP_DELETED: u16 = 67;
    /// A link of a switch has changed its state.
    pub const LINK_STATE: u16 = 128;
    /// A port's capabilities or description have changed.
    pub const LOCAL_CHANGE: u16 = 144;
    /// Made by the MAD layer: the subscription stands, and earlier notices may have been missed.
    pub const GAP: u16 = 0xffff;
}

/// The content of a Report.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Notice {
    /// Whether it is generic, in the top bit, and its severity.
    pub kind: u8,
    /// The type of node that raised it, or a vendor's OUI.
    pub producer: [u8; 3],
    /// The trap number, or a vendor's device id.
    pub number: U16,
    /// The LID of the port that raised it.
    pub issuer_lid: U16,
    /// The toggle and the count of a notice queue.
    pub count: U16,
    /// What its trap defines.
    pub details: [u8; 54],
    /// The GID of the port that raised it.
    pub issuer_gid: Gid,
}

impl Notice {
    const GENERIC: u8 = 0x80;
    const INFORMATIONAL: u8 = 4;
    const OFFSET: usize = class::data_offset(class::SA);

    /// The notice in an SA Report.
    pub fn of(report: &Mad) -> Option<Self> {
        let header = &report.header;
        let is_notice = (header.class, header.method, header.attribute.get())
            == (class::SA, method::REPORT, attribute::NOTICE);
        let (notice, _) = Self::read_from_prefix(report.as_bytes().get(Self::OFFSET..)?).ok()?;
        is_notice.then_some(notice)
    }

    /// The Report of [`trap::GAP`].
    pub fn gap_report() -> Mad {
        let notice = Self {
            kind: Self::GENERIC | Self::INFORMATIONAL,
            number: trap::GAP.into(),
            ..Self::new_zeroed()
        };
        let mut report = Mad::new_zeroed();
        report.header = Header {
            base_version: BASE_VERSION,
            class: class::SA,
            class_version: sa::VERSION,
            method: method::REPORT,
            attribute: attribute::NOTICE.into(),
            ..Header::default()
        };
        let data = report.as_mut_bytes().iter_mut().skip(Self::OFFSET);
        (data.zip(notice.as_bytes())).for_each(|(to, from)| *to = *from);
        report
    }

    /// The trap number, unless the notice is a vendor's.
    pub fn trap(&self) -> Option<u16> {
        (self.kind & Self::GENERIC != 0).then_some(self.number.get())
    }

    /// The LID that it is about, if it is about one.
    pub fn lid(&self) -> Option<u16> {
        let [a, b, c, d, ..] = self.details;
        match self.trap()? {
            trap::LINK_STATE => Some(u16::from_be_bytes([a, b])),
            129..=131 | trap::LOCAL_CHANGE | 145 => Some(u16::from_be_bytes([c, d])),
            _ => None,
        }
    }

    /// The GID that it is about, if it is about one.
    pub fn gid(&self) -> Option<Gid> {
        let [_, _, _, _, _, _, rest @ ..] = &self.details;
        let has_gid = matches!(self.trap()?, trap::GID_IN_SERVICE..=trap::GROUP_DELETED);
        rest.first_chunk().copied().filter(|_| has_gid)
    }
}

/// Why a subscription cannot be made.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum BadInterest {
    /// It names more than [`MAX_TRAPS`].
    TooMany,
    /// The SA reports one of its traps only to holders of the SM_Key.
    NeedsKey,
    /// A range is backwards or has no traps to limit, a trap is [`trap::GAP`], or the agent is not
    /// a listener for SA Reports alone.
    Invalid,
}

/// The notices that one subscriber hears.
#[derive(Clone, Debug)]
pub struct Interest {
    traps: [u16; MAX_TRAPS],
    len: usize,
    lids: RangeInclusive<u16>,
    gids: RangeInclusive<Gid>,
}

impl Interest {
    /// Checks what an agent with `claim` asks for. A range of zeros stands for all. Without traps
    /// the agent is no subscriber.
    pub fn new(
        claim: Option<&Claim>,
        traps: &[u16],
        lids: (u16, u16),
        gids: (Gid, Gid),
    ) -> Result<Option<Self>, BadInterest> {
        let (all_lids, all_gids) = (lids == (0, 0), gids == Default::default());
        if traps.is_empty() && all_lids && all_gids {
            return Ok(None);
        }
        let mut this = Self {
            traps: [0; MAX_TRAPS],
            len: traps.len(),
            lids: lids.0..=if all_lids { u16::MAX } else { lids.1 },
            gids: gids.0..=if all_gids { [0xff; 16] } else { gids.1 },
        };
        (this
            .traps
            .get_mut(..traps.len())
            .ok_or(BadInterest::TooMany)?)
        .copy_from_slice(traps);
        let hears_notices = claim.is_some_and(|claim| {
            claim.role == Role::Listener
                && claim.methods == 1 << method::REPORT
                && claim.takes(&Notice::gap_report())
        });
        if !hears_notices
            || traps.is_empty()
            || traps.contains(&trap::GAP)
            || this.lids.is_empty()
            || this.gids.is_empty()
        {
            Err(BadInterest::Invalid)
        } else if traps.iter().any(|trap| matches!(trap, 256..=259)) {
            Err(BadInterest::NeedsKey)
        } else {
            Ok(Some(this))
        }
    }

    /// The trap numbers.
    pub fn traps(&self) -> &[u16] {
        self.traps.get(..self.len).unwrap_or(&[])
    }

    /// Whether the subscriber hears this Report from the fabric.
    pub fn wants(&self, report: &Mad) -> bool {
        Notice::of(report).is_some_and(|notice| {
            (notice.trap()).is_some_and(|trap| self.traps().contains(&trap))
                && notice.lid().is_none_or(|lid| self.lids.contains(&lid))
                && notice.gid().is_none_or(|gid| self.gids.contains(&gid))
        })
    }
}
