// SPDX-License-Identifier: GPL-2.0

//! The ioctls of `include/uapi/rdma/ib_user_mad_ext.h` that register agents and set up a file.

use crate::umad::{AgentId, Umad};
use crate::{ioctl, Registration};
use std::io;
use zerocopy::{FromZeros, IntoBytes as _};
use zerocopy_derive::{FromBytes, Immutable, IntoBytes};

const QUERY_FEATURES: u32 = 0x1bc0;
const REGISTER_AGENT_EXT: u32 = 0x1bc1;
const SET_FLAGS: u32 = 0x1bc2;

pub const LISTEN: u32 = 1 << 16;
pub const OVERRIDE: u32 = 1 << 17;
pub const REDIRECT: u32 = 1 << 18;
pub const BACKOFF: u32 = 1 << 19;
pub const SEND_ERRORS: u32 = 1;

/// `struct ib_user_mad_reg_ext`.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct RequestExt {
    pub size: u32,
    pub id: u32,
    pub qpn: u32,
    pub flags: u32,
    pub methods: [u64; 2],
    pub oui: u32,
    pub class: u8,
    pub version: u8,
    pub rmpp: u8,
    pub reserved: u8,
    pub num_attrs: u32,
    pub num_traps: u32,
    pub attrs: [u16; 16],
    pub traps: [u16; 16],
    pub lids: [u16; 2],
    pub filter_reserved: u32,
    pub gids: [[u8; 16]; 2],
}

impl Registration {
    pub fn with_flags(self, flags: u32) -> Self {
        Self { flags, ..self }
    }

    /// The request for the extended ioctl, with a filter of these attributes.
    pub fn only(self, attrs: &[u16]) -> RequestExt {
        let mut request = RequestExt {
            size: size_of::<RequestExt>() as u32,
            qpn: self.qp,
            flags: self.flags,
            methods: self.method_words(),
            oui: self.oui,
            class: self.class,
            version: self.version,
            rmpp: self.rmpp,
            num_attrs: attrs.len() as u32,
            ..FromZeros::new_zeroed()
        };
        request.attrs[..attrs.len()].copy_from_slice(attrs);
        request
    }

    /// The request for the extended ioctl, with a subscription to these traps.
    pub fn subscribed(self, traps: &[u16]) -> RequestExt {
        let mut request = self.only(&[]);
        request.num_traps = traps.len() as u32;
        request.traps[..traps.len()].copy_from_slice(traps);
        request
    }
}

impl Umad {
    pub fn features(&self) -> io::Result<u32> {
        let mut args = [8u32, 0];
        ioctl(&self.0, QUERY_FEATURES, &mut args).map(|_| args[1])
    }

    pub fn set_flags(&self, flags: u32) -> io::Result<()> {
        ioctl(&self.0, SET_FLAGS, &mut [8, flags]).map(drop)
    }

    pub fn register_ext(&self, request: RequestExt) -> io::Result<AgentId> {
        self.register_with_tail(request, 0)
    }

    /// Registers with `tail` in the word after the struct, where a later version would have more.
    pub fn register_with_tail(&self, request: RequestExt, tail: u32) -> io::Result<AgentId> {
        let mut words = [0u32; 64];
        words.as_mut_bytes()[..size_of::<RequestExt>()].copy_from_slice(request.as_bytes());
        words[size_of::<RequestExt>() / 4] = tail;
        ioctl(&self.0, REGISTER_AGENT_EXT, &mut words).map(|_| AgentId(words[1]))
    }
}
