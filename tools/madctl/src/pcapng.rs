// SPDX-License-Identifier: GPL-2.0

//! Captures that Wireshark dissects: pcapng, with each MAD in an ERF record of its link's type.
//!
//! The MAD layer never sees the headers below a MAD, so they are rebuilt from its addresses.

use anyhow::Result;
use mad_proto::{
    ctl::{Address, Packet},
    wire::{MAD_SIZE, OPA_VERSION, PERMISSIVE_LID},
};
use pcap_file::{
    pcapng::{
        blocks::{
            enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption as PacketOption},
            interface_description::{
                InterfaceDescriptionBlock, InterfaceDescriptionOption as PortOption,
            },
        },
        PcapNgWriter,
    },
    DataLink,
};
use std::{
    collections::{hash_map::Entry, HashMap},
    time::{Duration, Instant},
};

const ERF_INFINIBAND: u8 = 21;
/// Omni-Path's 9B packets have InfiniBand's headers, and no variant CRC.
const ERF_OMNI_PATH: u8 = 29;
const ERF_VARIABLE_LENGTH: u8 = 0x04;
const UD_SEND_ONLY: u8 = 0x64;
const GSI_Q_KEY: u32 = 0x8001_0000;
/// How long a port's LID is believed.
const LID_LIFETIME: Duration = Duration::from_millis(200);

struct Interface {
    id: u32,
    lid: Option<(u16, Instant)>,
}

impl Interface {
    fn lid(&mut self, device: &str, port: u32) -> u16 {
        self.lid.take_if(|(_, read)| read.elapsed() > LID_LIFETIME);
        let read = || ib_mad::Port::new(device, port).lid().ok();
        (self
            .lid
            .get_or_insert_with(|| (read().unwrap_or(0), Instant::now())))
        .0
    }
}

/// Makes the bytes of a capture.
pub struct Writer {
    file: PcapNgWriter<Vec<u8>>,
    /// By device and port.
    interfaces: HashMap<(u32, u32), Interface>,
}

impl Writer {
    pub fn new() -> Result<Self> {
        Ok(Self {
            file: PcapNgWriter::new(Vec::new())?,
            interfaces: HashMap::new(),
        })
    }

    pub fn put(&mut self, device: &str, packet: &Packet, mad: &[u8]) -> Result<()> {
        let (id, port) = (self.interfaces.len() as u32, packet.place.port);
        let interface = match self.interfaces.entry((packet.place.device, port)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let name = PortOption::IfName(format!("{device}/{port}").into());
                self.file.write_pcapng_block(InterfaceDescriptionBlock {
                    linktype: DataLink::ERF,
                    snaplen: 0,
                    options: vec![name, PortOption::IfTsResol(9)],
                })?;
                new.insert(Interface { id, lid: None })
            }
        };
        let own_lid = match packet.peer.lid as u16 {
            PERMISSIVE_LID => PERMISSIVE_LID,
            _ => interface.lid(device, port) | u16::from(packet.path_bits),
        };
        let timestamp = Duration::from_nanos(packet.time_ns);
        let record = erf(packet, &frame(packet, own_lid, mad));
        self.file.write_pcapng_block(EnhancedPacketBlock {
            interface_id: interface.id,
            timestamp,
            original_len: record.len() as u32,
            data: record.into(),
            options: options(packet),
        })?;
        Ok(())
    }

    /// What has been made, for the caller to take.
    pub fn bytes(&mut self) -> &mut Vec<u8> {
        self.file.get_mut()
    }
}

fn options(packet: &Packet) -> Vec<PacketOption<'static>> {
    const INBOUND: u32 = 1;
    const OUTBOUND: u32 = 2;
    let mut options = match packet.flags & Packet::SENT {
        0 => vec![PacketOption::Flags(INBOUND)],
        _ => vec![
            PacketOption::Flags(OUTBOUND),
            PacketOption::Comment(format!("agent {}", packet.agent).into()),
        ],
    };
    if packet.lost != 0 {
        options.push(PacketOption::DropCount(packet.lost.into()));
    }
    options
}

fn erf(packet: &Packet, frame: &[u8]) -> Vec<u8> {
    let kind = match packet.flags & Packet::OPA {
        0 => ERF_INFINIBAND,
        _ => ERF_OMNI_PATH,
    };
    let fixed_point = ((u128::from(packet.time_ns) << 32) / 1_000_000_000) as u64;
    let len = frame.len() as u16;
    [
        &fixed_point.to_le_bytes()[..],
        &[kind, ERF_VARIABLE_LENGTH],
        &(16 + len).to_be_bytes(),
        &[0; 2],
        &len.to_be_bytes(),
        frame,
    ]
    .concat()
}

/// The source and the destination.
fn ends<T>(packet: &Packet, own: T, peer: T) -> (T, T) {
    match packet.flags & Packet::SENT {
        0 => (peer, own),
        _ => (own, peer),
    }
}

/// The LRH, any GRH, the BTH, the DETH, the MAD, and zeros for the CRCs.
fn frame(packet: &Packet, own_lid: u16, mad: &[u8]) -> Vec<u8> {
    let (slid, dlid) = ends(packet, own_lid, packet.peer.lid as u16);
    let (sgid, dgid) = ends(packet, packet.local_gid, packet.peer.gid);
    let (source_qp, destination_qp) = ends(packet, packet.place.qp, packet.peer_qp);
    let (lane, q_key) = match packet.place.qp {
        0 => (15, 0),
        _ => (0, GSI_Q_KEY),
    };
    // Wireshark reads any other MAD on an Omni-Path link as an InfiniBand packet.
    let is_opa = packet.flags & Packet::OPA != 0 && mad.first() == Some(&OPA_VERSION);
    let len = if is_opa {
        mad.len()
    } else {
        mad.len().max(MAD_SIZE)
    };
    let padding = len.next_multiple_of(4) - len;
    let mut transport = [
        &[UD_SEND_ONLY, (padding as u8) << 4][..],
        &packet.pkey.to_be_bytes(),
        &destination_qp.to_be_bytes(),
        &[0; 4],
        &q_key.to_be_bytes(),
        &source_qp.to_be_bytes(),
        mad,
    ]
    .concat();
    // The headers, a whole MAD, and the invariant CRC.
    transport.resize(20 + len + padding + 4, 0);

    let length = (transport.len() as u16).to_be_bytes();
    let (next_header, grh) = match packet.peer.flags & Address::HAS_GID {
        0 => (2, Vec::new()),
        _ => (
            3,
            [&[0x60, 0, 0, 0][..], &length, &[0x1b, 0], &sgid, &dgid].concat(),
        ),
    };
    let words = ((8 + grh.len() + transport.len()) / 4) as u16;
    [
        &[lane << 4, (packet.sl << 4) | next_header][..],
        &dlid.to_be_bytes(),
        &words.to_be_bytes(),
        &slid.to_be_bytes(),
        &grh,
        &transport,
        if is_opa { &[] } else { &[0; 2] },
    ]
    .concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::process::Command;

    /// These fields of one received MAD, as tshark reads them.
    fn dissect(flags: u32, mad: &[u8], fields: &[&str]) -> String {
        let mut packet = Packet {
            flags,
            peer_qp: 1,
            pkey: 0xffff,
            ..Packet::default()
        };
        (packet.place.qp, packet.peer.lid) = (1, 0x777);
        let mut writer = Writer::new().unwrap();
        writer.put("hfi1_0", &packet, mad).unwrap();
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, writer.bytes()).unwrap();
        let mut tshark = Command::new("tshark");
        tshark.args(["-n", "-Tfields", "-e_ws.malformed", "-eerf.types.type"]);
        tshark.arg("-Eoccurrence=f");
        tshark.args(fields.iter().map(|field| format!("-e{field}")));
        let output = tshark.arg("-r").arg(file.path()).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    #[test]
    fn f51_tshark_reads_an_omni_path_capture_as_such() {
        // An SA's GetResp of a NodeRecord, whose fields lie elsewhere than on InfiniBand.
        let mut mad = vec![0; 1001];
        mad[..4].copy_from_slice(&[OPA_VERSION, 3, OPA_VERSION, 0x81]);
        (mad[15], mad[17], mad[45], mad[59]) = (9, 0x11, 14, 42);
        let fields = ["opa.9b.slid", "opa.mad.transactionid", "opa.sa.lid"];
        assert_eq!(
            dissect(Packet::OPA, &mad, &fields),
            "\t29\t0x0777\t0x0000000000000009\t0x0000002a\n"
        );
        // The CM uses InfiniBand's MADs on both kinds of link.
        mad.truncate(MAD_SIZE);
        mad[..4].copy_from_slice(&[1, 7, 2, 3]);
        for (flags, kind) in [(Packet::OPA, 29), (0, 21)] {
            assert_eq!(
                dissect(flags, &mad, &["infiniband.mad.transactionid"]),
                format!("\t{kind}\t0x0000000000000009\n")
            );
        }
    }
}
