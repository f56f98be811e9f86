// SPDX-License-Identifier: GPL-2.0

//! The address in a ClassPortInfo that redirects a request (IBA 13.5.2).

use crate::{
    address::Gid,
    class_port_info::ClassPortInfo,
    wire::{class, Mad},
};
use zerocopy::{FromBytes, IntoBytes};

/// Where a request should go instead.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Redirect {
    /// The new LID, unless it stays that of the port that answered.
    pub lid: Option<u16>,
    /// The new GID, if the request needs a GRH.
    pub gid: Option<Gid>,
    /// The service level.
    pub sl: u8,
    /// The GRH's traffic class.
    pub traffic_class: u8,
    /// The GRH's flow label.
    pub flow_label: u32,
    /// The new partition, unless it stays.
    pub pkey: Option<u16>,
    /// The new QP.
    pub qp: u32,
    /// Its Q_Key.
    pub qkey: u32,
}

impl Redirect {
    /// Reads the address from a response with the redirect status. It must be one port's, and not
    /// its QP0.
    pub fn parse(mad: &Mad) -> Option<Self> {
        let offset = class::attribute_offset(mad.header.class);
        let (info, _) = ClassPortInfo::read_from_prefix(mad.as_bytes().get(offset..)?).ok()?;
        let info = info.redirect;
        let (qp, route) = (info.qp.get() & 0xff_ffff, info.class_level_flow.get());
        let [first_of_gid, ..] = info.gid;
        let unicast = info.lid.get() < 0xc000 && first_of_gid != 0xff && qp != 0xff_ffff;
        (unicast && qp != 0).then_some(Self {
            lid: Some(info.lid.get()).filter(|&lid| lid != 0),
            gid: Some(info.gid).filter(|&gid| gid != [0; 16]),
            sl: (route >> 20) as u8 & 0xf,
            traffic_class: (route >> 24) as u8,
            flow_label: route & 0xf_ffff,
            pkey: Some(info.pkey.get()).filter(|&pkey| pkey & 0x7fff != 0),
            qp,
            qkey: info.qkey.get(),
        })
    }
}
