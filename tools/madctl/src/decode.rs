// SPDX-License-Identifier: GPL-2.0

//! The fields of a MAD that are worth a place on one line.

use crate::{
    names,
    output::{padded, Row},
};
use mad_proto::{
    ctl::Address,
    notice::Notice,
    rmpp::{self, flag},
    wire::{attribute, class, method, status, Header, Mad, OPA_VERSION},
};
use std::{net::Ipv6Addr, time::Duration};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

const NODE_DESCRIPTION: u16 = 0x10;

/// A packet of any length, cut or padded to a MAD.
pub fn to_mad(bytes: &[u8]) -> Mad {
    let (mut mad, len) = (Mad::new_zeroed(), bytes.len().min(size_of::<Mad>()));
    mad.as_mut_bytes()[..len].copy_from_slice(&bytes[..len]);
    mad
}

/// The attribute that a MAD carries.
fn data(mad: &Mad) -> &[u8] {
    &mad.as_bytes()[match (mad.header.class, mad.header.class_version) {
        (class::SM, OPA_VERSION) => 32,
        (class::SM_DIRECTED, OPA_VERSION) => 176,
        (class @ (class::SA | 0x30..=0x4f), _) => class::data_offset(class),
        _ => 64,
    }..]
}

/// The Notice attribute of a Trap or a Report of any class.
pub fn notice_in(mad: &Mad) -> Notice {
    Notice::read_from_prefix(data(mad)).map_or_else(|_| Notice::new_zeroed(), |read| read.0)
}

impl Row {
    /// Seconds since 1970.
    pub fn time(&mut self, time: Duration) -> &mut Self {
        let (seconds, micros) = (time.as_secs(), time.subsec_micros());
        self.text("time", format_args!("{seconds}.{micros:06}"))
    }

    pub fn address(&mut self, address: &Address) -> &mut Self {
        if address.flags & Address::HAS_LID != 0 {
            self.number("lid", address.lid);
        }
        if address.flags & Address::HAS_GID != 0 {
            self.text("gid", Ipv6Addr::from(address.gid));
        }
        self
    }

    pub fn header(&mut self, header: &Header) -> &mut Self {
        self.text("class", names::class(header.class))
            .text("method", names::method(header.method))
            .text(
                "attr",
                names::attribute(header.class, header.attribute.get()),
            )
            .text("mod", format_args!("{:#x}", header.modifier.get()))
            .text("tid", format_args!("{:#x}", header.tid.get()))
    }

    /// The route of a directed SMP, as the diagnostics write it.
    pub fn path(&mut self, header: &Header, path: &[u8]) -> &mut Self {
        if header.class != class::SM_DIRECTED {
            return self;
        }
        let hops = path[1..64].iter().take(header.class_specific[1].into());
        let hops: Vec<_> = [0].iter().chain(hops).map(u8::to_string).collect();
        self.text("path", hops.join(","))
    }

    pub fn mad(&mut self, mad: &Mad) -> &mut Self {
        let (header, is_opa) = (&mad.header, mad.header.class_version == OPA_VERSION);
        self.header(header);
        self.path(header, &mad.as_bytes()[if is_opa { 40 } else { 128 }..]);
        let status = match header.class {
            class::SM_DIRECTED => header.status.get() & !status::RETURNING,
            _ => header.status.get(),
        };
        if status != 0 {
            self.text("status", format_args!("{status:#06x}"));
        }
        match (header.attribute.get(), header.method) {
            _ if mad.is_rmpp() => self.rmpp(mad),
            (attribute::NOTICE, method::TRAP | method::REPORT) => self.notice(&notice_in(mad)),
            (NODE_DESCRIPTION, method::GET_RESPONSE) if class::is_smp(header.class) => {
                self.text("description", padded(&data(mad)[..64]))
            }
            _ => self,
        }
    }

    fn rmpp(&mut self, mad: &Mad) -> &mut Self {
        match mad.rmpp.parse() {
            rmpp::RmppPacket::Data => self
                .text("rmpp", "data")
                .number("segment", mad.rmpp.segment.get())
                .flag("last", mad.rmpp.flags & flag::LAST != 0),
            rmpp::RmppPacket::Ack { segment, window } => self
                .text("rmpp", "ack")
                .number("segment", segment)
                .number("window", window),
            rmpp::RmppPacket::End(code) => {
                let is_stop = mad.rmpp.kind == rmpp::kind::STOP;
                self.text("rmpp", if is_stop { "stop" } else { "abort" })
                    .number("rmpp_status", code)
            }
            rmpp::RmppPacket::BadData(_) | rmpp::RmppPacket::BadControl(_) => {
                self.text("rmpp", "invalid")
            }
        }
    }

    /// A generic trap's number, and its name if it has one.
    pub fn trap(&mut self, trap: u16) -> &mut Self {
        self.number("trap", trap);
        match names::trap(trap) {
            Some(name) => self.text("event", name),
            None => self,
        }
    }

    /// A notice, and the port or group that it is about.
    pub fn notice(&mut self, notice: &Notice) -> &mut Self {
        let Some(trap) = notice.trap() else {
            return self.number("vendor_device", notice.number.get());
        };
        self.trap(trap);
        self.number("issuer_lid", notice.issuer_lid.get());
        match (notice.lid(), notice.gid()) {
            (Some(lid), _) => self.number("about_lid", lid),
            (_, Some(gid)) => self.text("about_gid", Ipv6Addr::from(gid)),
            _ => self,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_header_over_any_content_gives_one_clean_line() {
        for class in 0..=u8::MAX {
            for (method, attribute) in [(5, 2), (6, 2), (0x81, 0x10)] {
                for fill in [0, 0x1b, OPA_VERSION, 0xff] {
                    let mut mad = to_mad(&[fill; 300]);
                    (mad.header.class, mad.header.method) = (class, method);
                    mad.header.attribute.set(attribute);
                    let line = Row::default().mad(&mad).to_string();
                    assert!(line.starts_with("class ") && !line.contains(char::is_control));
                }
            }
        }
    }
}
