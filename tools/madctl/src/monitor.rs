// SPDX-License-Identifier: GPL-2.0

//! `madctl monitor`.

use crate::{
    cli::Monitor,
    decode,
    kernel::Control,
    output::Row,
    pcapng,
    presence::{self, Presence},
    private,
    stop::{Stop, Woken},
};
use anyhow::{ensure, Context, Result};
use mad_proto::ctl::{ByteSet, Capture, Packet};
use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, ErrorKind, IsTerminal, Read, Seek, Write},
    sync::{
        atomic::{AtomicU64, Ordering::Relaxed},
        Arc,
    },
    time::{Duration, Instant},
};
use zerocopy::FromBytes;

/// How often to look for devices that have come or gone.
const LOOK: Duration = Duration::from_millis(500);

/// Turns packets into bytes.
enum Format {
    Lines { is_json: bool, bytes: Vec<u8> },
    Pcapng(pcapng::Writer),
}

impl Format {
    fn put(&mut self, device: &str, packet: &Packet, mad: &[u8]) -> Result<()> {
        let (is_json, out) = match self {
            Self::Pcapng(writer) => return writer.put(device, packet, mad),
            Self::Lines { is_json, bytes } => (*is_json, bytes),
        };
        if packet.lost != 0 {
            (Row::default().number("lost", packet.lost)).write_line(is_json, out)?;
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
        row.write_line(is_json, out)
    }

    fn bytes(&mut self) -> &mut Vec<u8> {
        match self {
            Self::Lines { bytes, .. } => bytes,
            Self::Pcapng(writer) => writer.bytes(),
        }
    }
}

/// Where the bytes go.
struct Output {
    file: File,
    name: String,
    is_regular: bool,
    /// How many MADs have been written whole.
    written: Arc<AtomicU64>,
    /// Counts the starts and the ends of writes, so it is odd during one.
    steps: Arc<AtomicU64>,
}

impl Output {
    fn open(options: &Monitor) -> Result<Self> {
        let path = options.write.as_deref();
        let name = match path.filter(|path| !private::is_stdout(path)) {
            Some(path) => format!("{path:?}"),
            None => "the standard output".into(),
        };
        let file = path.map_or_else(private::raw_stdout, private::create);
        let file = file.with_context(|| format!("cannot write to {name}"))?;
        ensure!(
            path.is_none() || !file.is_terminal(),
            "cannot write to {name}: it is a terminal, and a capture is not text"
        );
        Ok(Self {
            is_regular: file.metadata()?.is_file(),
            file,
            name,
            written: Arc::default(),
            steps: Arc::default(),
        })
    }

    /// Writes and empties `bytes`, in which MADs end at `ends`. After an error, a file ends with
    /// its last whole MAD.
    fn write(&mut self, bytes: &mut Vec<u8>, ends: &[usize]) -> Result<()> {
        // A pipe takes a small piece as soon as it has room, so progress shows.
        let piece = if self.is_regular {
            bytes.len()
        } else {
            libc::PIPE_BUF
        };
        let (before, mut done, mut whole) = (self.written.load(Relaxed), 0, 0);
        while done < bytes.len() {
            self.steps.fetch_add(1, Relaxed);
            let result = self.file.write(&bytes[done..bytes.len().min(done + piece)]);
            self.steps.fetch_add(1, Relaxed);
            let error = match result {
                Ok(0) => io::Error::from(ErrorKind::WriteZero),
                Ok(len) => {
                    done += len;
                    whole = ends.partition_point(|&end| end <= done);
                    self.written.store(before + whole as u64, Relaxed);
                    continue;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => error,
            };
            let torn = (done - ends[..whole].last().unwrap_or(&0)) as u64;
            if let (true, Ok(end)) = (self.is_regular, self.file.stream_position()) {
                _ = self.file.set_len(end.saturating_sub(torn));
            }
            return Err(error).with_context(|| format!("cannot write to {}", self.name));
        }
        bytes.clear();
        Ok(())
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
        capture.flags |= Capture::MATCH_DEVICE | Capture::MATCH_NAME;
        capture.flags |= link.port.map_or(0, |_| Capture::MATCH_PORT);
        let qp = control.qps(Some(link))?[0].record;
        (capture.device, capture.device_name) = (qp.place.device, qp.device_name);
        capture.port = link.port.unwrap_or(0);
    }
    Ok(capture)
}

/// Takes the first packet from what a read gave.
fn split<'a>(bytes: &mut &'a [u8]) -> Option<(Packet, &'a [u8])> {
    let (packet, _) = Packet::read_from_prefix(bytes).ok()?;
    let after_header = bytes.get(packet.header_size.into()..)?;
    let (mad, rest) = after_header.split_at_checked(packet.length.into())?;
    *bytes = rest;
    Some((packet, mad))
}

fn print_totals(captured: u64, lost: u64) {
    eprintln!("madctl: {captured} MADs captured, {lost} lost");
}

/// The totals of a capture that cannot be written to its end. What is left counts as lost.
fn print_short_totals(control: &Control, written: &AtomicU64) {
    let (totals, written) = (control.totals().unwrap_or_default(), written.load(Relaxed));
    print_totals(
        written,
        (totals.captured + totals.lost).saturating_sub(written),
    );
}

/// Catches signals, so that what the kernel holds is still written while the output takes it.
fn stop(control: &Arc<Control>, output: &Output) -> Result<Stop> {
    let (steps, is_regular, mut before) = (output.steps.clone(), output.is_regular, 0);
    let is_stuck = move || {
        let now = steps.load(Relaxed);
        std::mem::replace(&mut before, now) == now && now % 2 == 1 && !is_regular
    };
    let (control, written, name) = (control.clone(), output.written.clone(), output.name.clone());
    Ok(Stop::new(is_stuck, move || {
        print_short_totals(&control, &written);
        eprintln!("madctl: gave up writing to {name}");
    })?)
}

struct Session {
    control: Arc<Control>,
    presence: Presence,
    /// The names of devices, also of those that have gone.
    names: BTreeMap<u32, String>,
    format: Format,
    output: Output,
}

impl Session {
    fn look(&mut self) -> Result<()> {
        let qps = self.presence.follow(&self.control)?;
        self.names.extend(presence::devices(&qps));
        Ok(())
    }

    /// Copies packets until `limit` or a signal, and gives how many were lost.
    fn copy(&mut self, stop: &Stop, mut limit: u64) -> Result<u64> {
        let (mut buffer, mut taken, mut lost) = (vec![0; 1 << 18], 0, 0);
        let (mut at_signal, mut looked) = (None, Instant::now());
        while taken < limit {
            if at_signal.is_none() {
                if looked.elapsed() >= LOOK {
                    self.look()?;
                    looked = Instant::now();
                }
                match stop.wait_for(&self.control.file, LOOK)? {
                    Woken::Input => {}
                    Woken::Timeout => continue,
                    Woken::Signal => {
                        limit = limit.min(at_signal.insert(self.control.totals()?).captured);
                        continue;
                    }
                }
            }
            let len = (&self.control.file).read(&mut buffer)?;
            let (mut bytes, mut ends) = (&buffer[..len], Vec::new());
            while let Some((packet, mad)) = split(&mut bytes).filter(|_| taken < limit) {
                let index = packet.place.device;
                if !self.names.contains_key(&index) {
                    self.look()?;
                }
                let name = self
                    .names
                    .entry(index)
                    .or_insert_with(|| format!("#{index}"));
                self.format.put(name, &packet, mad)?;
                ends.push(self.format.bytes().len());
                (taken, lost) = (taken + 1, lost + u64::from(packet.lost));
            }
            self.output.write(self.format.bytes(), &ends)?;
        }
        Ok(at_signal.map_or(lost, |totals| totals.lost))
    }
}

pub fn run(options: &Monitor, is_json: bool) -> Result<()> {
    let control = Arc::new(Control::open(match options.show_keys {
        true => "CAP_NET_RAW and CAP_NET_ADMIN",
        false => "CAP_NET_RAW",
    })?);
    // The capture starts first, so that a refusal leaves an earlier file as it was.
    control.start_capture(filter(options, &control)?)?;
    let mut session = Session {
        presence: Presence::new(&control, options.at.link.as_ref())?,
        names: presence::devices(&control.qps(None)?),
        format: match options.write {
            Some(_) => Format::Pcapng(pcapng::Writer::new()?),
            None => Format::Lines {
                is_json,
                bytes: Vec::new(),
            },
        },
        output: Output::open(options)?,
        control,
    };
    session.output.write(session.format.bytes(), &[])?;
    let stop = stop(&session.control, &session.output)?;
    eprintln!("madctl: capturing");

    let result = session.copy(&stop, options.count.unwrap_or(u64::MAX));
    let written = &session.output.written;
    match result {
        Ok(lost) => print_totals(written.load(Relaxed), lost),
        Err(_) => print_short_totals(&session.control, written),
    }
    result.map(drop)
}
