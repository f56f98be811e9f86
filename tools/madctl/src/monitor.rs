// SPDX-License-Identifier: GPL-2.0

//! `madctl monitor`.

use crate::{
    cli::Monitor,
    decode,
    kernel::Control,
    output::{Printer, Row},
    pcapng,
    stop::Stop,
};
use anyhow::{ensure, Context, Result};
use mad_proto::ctl::{ByteSet, Capture, Packet};
use std::{collections::HashMap, io::Read, time::Duration};
use zerocopy::FromBytes;

/// Where packets go.
enum Sink {
    Lines(Printer),
    File(pcapng::Writer),
}

impl Sink {
    fn put(&mut self, device: &str, packet: &Packet, mad: &[u8]) -> Result<()> {
        let out = match self {
            Self::File(file) => return file.put(device, packet, mad),
            Self::Lines(out) => out,
        };
        if packet.lost != 0 {
            out.line(Row::default().number("lost", packet.lost))?;
        }
        let is_sent = packet.flags & Packet::SENT != 0;
        let mut row = Row::default();
        row.time(Duration::from_nanos(packet.time_ns))
            .text("link", format_args!("{device}/{}", packet.place.port))
            .text("dir", if is_sent { "tx" } else { "rx" })
            .flag("local", packet.flags & Packet::LOCAL != 0);
        if is_sent {
            row.number("agent", packet.agent);
        }
        row.address(&packet.peer).mad(&decode::to_mad(mad));
        if mad.len() != mad_proto::wire::MAD_SIZE {
            row.number("length", packet.length);
        }
        out.line(&row)
    }

    fn flush(&mut self) -> Result<()> {
        match self {
            Self::Lines(out) => out.flush(),
            Self::File(file) => file.flush(),
        }
    }
}

fn filter(options: &Monitor, control: &Control) -> Result<Capture> {
    let allows = |list: &[u8], value| list.is_empty() || list.contains(&value);
    let with_attribute = options.attribute.as_ref().map_or(&[][..], |a| a.classes);
    let mut capture = Capture {
        flags: u32::from(options.show_keys) * Capture::SHOW_KEYS,
        buffer_size: options.buffer << 10,
        classes: ByteSet::of(|class| {
            allows(&options.class, class) && allows(with_attribute, class)
        }),
        methods: ByteSet::of(|method| allows(&options.method, method)),
        ..Capture::default()
    };
    ensure!(
        capture.classes.bits != [0; 32],
        "none of those classes has that attribute"
    );
    if let Some(attribute) = &options.attribute {
        capture.flags |= Capture::MATCH_ATTR;
        capture.attr_id = attribute.id.into();
    }
    if let Some(link) = &options.at.link {
        capture.flags |= Capture::MATCH_DEVICE | link.port.map_or(0, |_| Capture::MATCH_PORT);
        capture.device = control.qps(Some(link))?[0].record.place.device;
        capture.port = link.port.unwrap_or(0);
    }
    Ok(capture)
}

/// The names of devices, also of those that come during a capture.
#[derive(Default)]
struct Devices(HashMap<u32, String>);

impl Devices {
    fn refresh(&mut self, control: &Control) -> Result<()> {
        let qps = control.qps(None)?.into_iter();
        self.0
            .extend(qps.map(|qp| (qp.record.place.device, qp.device)));
        Ok(())
    }

    fn name(&mut self, control: &Control, index: u32) -> Result<&str> {
        if !self.0.contains_key(&index) {
            self.refresh(control)?;
        }
        Ok(self.0.entry(index).or_insert_with(|| format!("#{index}")))
    }
}

/// Takes the first packet from what a read gave.
fn split<'a>(bytes: &mut &'a [u8]) -> Option<(Packet, &'a [u8])> {
    let (packet, _) = Packet::read_from_prefix(bytes).ok()?;
    let after_header = bytes.get(packet.header_size.into()..)?;
    let (mad, rest) = after_header.split_at_checked(packet.length.into())?;
    *bytes = rest;
    Some((packet, mad))
}

pub fn run(options: &Monitor, out: Printer) -> Result<()> {
    let control = Control::open(match options.show_keys {
        true => "CAP_NET_RAW and CAP_NET_ADMIN",
        false => "CAP_NET_RAW",
    })?;
    // The capture starts first, so that a refusal leaves an earlier file as it was.
    control.start_capture(filter(options, &control)?)?;
    let mut sink = match &options.write {
        Some(path) => Sink::File(
            pcapng::Writer::create(path).with_context(|| format!("cannot write to {path:?}"))?,
        ),
        None => Sink::Lines(out),
    };
    let mut devices = Devices::default();
    devices.refresh(&control)?;
    let stop = Stop::new()?;
    eprintln!("madctl: capturing");

    let (mut buffer, mut taken, mut lost) = (vec![0; 1 << 18], 0, 0);
    let (mut limit, mut at_signal) = (options.count.unwrap_or(u64::MAX), None);
    while taken < limit {
        if at_signal.is_none() && !stop.wait_for(&control.file)? {
            // What the kernel holds by now is still written out.
            limit = limit.min(at_signal.insert(control.totals()?).captured);
            continue;
        }
        let len = (&control.file).read(&mut buffer)?;
        let mut bytes = &buffer[..len];
        while let Some((packet, mad)) = split(&mut bytes).filter(|_| taken < limit) {
            sink.put(devices.name(&control, packet.place.device)?, &packet, mad)?;
            (taken, lost) = (taken + 1, lost + u64::from(packet.lost));
        }
        sink.flush()?;
    }
    let lost = at_signal.map_or(lost, |totals| totals.lost);
    eprintln!("madctl: {taken} MADs captured, {lost} lost");
    Ok(())
}
