// SPDX-License-Identifier: GPL-2.0

//! Where a packet came from, where a send went, and whether the two belong together.

/// A global identifier.
pub type Gid = [u8; 16];

/// The route of a packet with a GRH.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Global {
    /// The peer's GID.
    pub gid: Gid,
    /// The index of this port's GID.
    pub source_index: u8,
    /// How many routers it may cross.
    pub hop_limit: u8,
    /// The traffic class.
    pub traffic_class: u8,
    /// The flow label.
    pub flow_label: u32,
}

/// The address of a port.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub struct Address {
    /// Its LID.
    pub lid: u16,
    /// The service level.
    pub sl: u8,
    /// The low bits of the LID to send from.
    pub path_bits: u8,
    /// The GRH, if packets need one.
    pub global: Option<Global>,
}

/// The GIDs of a GRH, seen from this port.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Gids {
    /// This port's.
    pub local: Gid,
    /// The peer's.
    pub remote: Gid,
}

/// How a packet arrived.
#[derive(Clone, Copy, Debug, Default)]
pub struct Source {
    /// The sender's LID.
    pub lid: u32,
    /// The sender's QP.
    pub qp: u32,
    /// The low bits of the LID that it was sent to.
    pub path_bits: u8,
    /// Its partition.
    pub pkey_index: u16,
    /// Its GRH.
    pub gids: Option<Gids>,
}

impl Source {
    /// Who sent the packet.
    #[inline]
    pub fn peer(&self) -> Peer {
        match self.gids {
            Some(gids) => Peer::Global(gids.remote),
            None => Peer::Local(self.lid),
        }
    }
}

/// Another port.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Peer {
    /// Known by LID.
    Local(u32),
    /// Known by GID. On RoCE every LID is 0.
    Global(Gid),
}

impl Peer {
    /// The address in one word, for hashing.
    #[inline]
    pub fn digest(&self) -> u64 {
        match *self {
            Self::Local(lid) => lid.into(),
            Self::Global(gid) => {
                let gid = u128::from_ne_bytes(gid);
                gid as u64 ^ (gid >> 64) as u64
            }
        }
    }
}

/// Where a send went.
#[derive(Clone, Copy, Debug, Default)]
pub enum Destination {
    /// The driver cannot say, so any source may answer.
    #[default]
    Unknown,
    /// Without a GRH.
    Local {
        /// The peer's LID.
        lid: u32,
        /// The low bits of the LID that it was sent from.
        path_bits: u8,
    },
    /// With a GRH.
    Global(Gids),
}

impl Destination {
    /// Whether a response from `source` came back to the address that the request left from.
    ///
    /// Who answers is not checked: a manager may answer from another of its addresses.
    #[inline]
    pub fn is_answered_by(&self, source: &Source, lmc: impl FnOnce() -> u8) -> bool {
        match (self, &source.gids) {
            (Self::Unknown, _) => true,
            (Self::Local { path_bits, .. }, None) => {
                let difference = path_bits ^ source.path_bits;
                difference == 0 || difference.trailing_zeros() >= lmc().into()
            }
            (Self::Global(sent), Some(got)) => sent.local == got.local,
            _ => false,
        }
    }

    /// The port that the send went to, if known.
    #[inline]
    pub fn peer(&self) -> Option<Peer> {
        match *self {
            Self::Unknown => None,
            Self::Local { lid, .. } => Some(Peer::Local(lid)),
            Self::Global(gids) => Some(Peer::Global(gids.remote)),
        }
    }

    /// The [`Peer::digest`] of that port, or 0.
    #[inline]
    pub fn digest(&self) -> u64 {
        self.peer().map_or(0, |peer| peer.digest())
    }

    /// Whether the send may have gone to `peer`.
    #[inline]
    pub fn reaches(&self, peer: Peer) -> bool {
        self.peer().is_none_or(|own| own == peer)
    }
}
