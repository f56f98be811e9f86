// SPDX-License-Identifier: GPL-2.0

//! Captures that Wireshark dissects: pcapng, with each MAD in an ERF record of type InfiniBand.
//!
//! The MAD layer never sees the headers below a MAD, so they are rebuilt from its addresses.

use crate::{names, sysfs};
use anyhow::{ensure, Result};
use mad_proto::{
    ctl::{Address, Packet},
    wire::{MAD_SIZE, PERMISSIVE_LID},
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
    fs::File,
    io::{stdout, BufWriter, IsTerminal, Write},
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::Path,
    time::{Duration, Instant},
};

const ERF_INFINIBAND: u8 = 21;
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
        let read = || names::number(&sysfs::port_attribute(device, port, "lid")?).ok();
        (self
            .lid
            .get_or_insert_with(|| (read().unwrap_or(0), Instant::now())))
        .0
    }
}

pub struct Writer {
    file: PcapNgWriter<BufWriter<File>>,
    /// By device and port.
    interfaces: HashMap<(u32, u32), Interface>,
}

impl Writer {
    /// Starts a file that only its owner can read, or with `-` the standard output.
    pub fn create(path: &Path) -> Result<Self> {
        let file = match path.to_str() {
            Some("-") => stdout().as_fd().try_clone_to_owned()?.into(),
            _ => (File::options().write(true).create(true).truncate(true))
                .mode(0o600)
                .open(path)?,
        };
        ensure!(
            !file.is_terminal(),
            "it is a terminal, and a capture is not text"
        );
        let mut this = Self {
            file: PcapNgWriter::new(BufWriter::with_capacity(1 << 18, file))?,
            interfaces: HashMap::new(),
        };
        this.flush().map(|()| this)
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
        let record = erf(timestamp, &frame(packet, own_lid, mad));
        self.file.write_pcapng_block(EnhancedPacketBlock {
            interface_id: interface.id,
            timestamp,
            original_len: record.len() as u32,
            data: record.into(),
            options: options(packet),
        })?;
        Ok(())
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.file.get_mut().flush()?)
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

fn erf(time: Duration, frame: &[u8]) -> Vec<u8> {
    let fixed_point = ((time.as_nanos() << 32) / 1_000_000_000) as u64;
    let len = frame.len() as u16;
    [
        &fixed_point.to_le_bytes()[..],
        &[ERF_INFINIBAND, ERF_VARIABLE_LENGTH],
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

/// The LRH, any GRH, the BTH, the DETH, the MAD, and zeros for both CRCs.
fn frame(packet: &Packet, own_lid: u16, mad: &[u8]) -> Vec<u8> {
    let (slid, dlid) = ends(packet, own_lid, packet.peer.lid as u16);
    let (sgid, dgid) = ends(packet, packet.local_gid, packet.peer.gid);
    let (source_qp, destination_qp) = ends(packet, packet.place.qp, packet.peer_qp);
    let (lane, q_key) = match packet.place.qp {
        0 => (15, 0),
        _ => (0, GSI_Q_KEY),
    };
    let mut transport = [
        &[UD_SEND_ONLY, 0][..],
        &packet.pkey.to_be_bytes(),
        &destination_qp.to_be_bytes(),
        &[0; 4],
        &q_key.to_be_bytes(),
        &source_qp.to_be_bytes(),
        mad,
    ]
    .concat();
    // The headers, a whole MAD, and the invariant CRC.
    transport.resize(20 + mad.len().max(MAD_SIZE).next_multiple_of(4) + 4, 0);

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
        &[0; 2],
    ]
    .concat()
}
