// SPDX-License-Identifier: GPL-2.0

//! `madctl top`.

use crate::{
    cli::Top,
    kernel::{Control, Qp},
    latency::{self, Histograms},
    log, names,
    output::{padded, table, Row},
    presence::Presence,
};
use anyhow::Result;
use mad_proto::ctl::{self, Agent, Counter, Entry};
use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    io::{stdout, Write},
    thread,
    time::{Duration, Instant, UNIX_EPOCH},
};
use terminal_size::{terminal_size_of, Height, Width};
use zerocopy::IntoBytes;

/// The most rows of a part, when the output is no terminal.
const ROWS: usize = 10;
/// The counters that are shown, and the names of their rates.
const RATES: [(&str, &str); 5] = [
    ("rx", "rx_per_s"),
    ("tx", "tx_per_s"),
    ("retries", "retries_per_s"),
    ("timeouts", "timeouts_per_s"),
    ("drops", "drops_per_s"),
];

/// Turns counts into rates.
struct Meter {
    before: HashMap<Vec<u8>, u64>,
    now: HashMap<Vec<u8>, u64>,
    seconds: f64,
}

impl Meter {
    /// How fast the count with this key has grown. One that is new, or has fallen, started at 0.
    fn rate(&mut self, key: &[&[u8]], count: u64) -> u64 {
        let key = key.concat();
        let before = self.before.get(&key).filter(|&&before| before <= count);
        let growth = count - before.unwrap_or(&0);
        self.now.insert(key, count);
        (growth as f64 / self.seconds).ceil() as u64
    }

    /// Adds the rates of a QP or an agent to its row, and gives their sum.
    fn rates(&mut self, qp: &Qp, counters: &[Counter], row: &mut Row) -> u64 {
        let mut sum = 0;
        for (name, column) in RATES {
            let is_part = |counter: &&Counter| match padded(&counter.name) {
                own if name == "drops" => own.starts_with("drop_"),
                own => own == name,
            };
            let count = counters
                .iter()
                .filter(is_part)
                .map(|counter| counter.value)
                .sum();
            let key = [
                qp.record.place.as_bytes(),
                counters[0].agent.as_bytes(),
                name.as_bytes(),
            ];
            let rate = self.rate(&key, count);
            row.number(column, rate);
            sum += rate;
        }
        sum
    }
}

/// What is kept from one frame to the next.
struct View {
    control: Control,
    presence: Presence,
    counts: HashMap<Vec<u8>, u64>,
    histograms: Histograms,
    taken: Instant,
    /// The devices that have come and gone.
    news: Vec<Row>,
}

type Frame = [(&'static str, Vec<Row>); 6];

/// The rows that have a weight, heaviest first.
fn busiest(mut rows: Vec<(u64, Row)>) -> Vec<Row> {
    rows.sort_by_key(|row| Reverse(row.0));
    rows.into_iter()
        .filter(|row| row.0 != 0)
        .map(|row| row.1)
        .collect()
}

impl View {
    /// The histograms of what has happened since the last call.
    fn latencies(&mut self, qps: &[Qp]) -> Result<Vec<Row>> {
        let mut recent = latency::read(&self.control, qps)?;
        let before = std::mem::replace(&mut self.histograms, recent.clone());
        for (key, now) in &mut recent {
            // A device that has returned starts again.
            let has_grown = |old: &&ctl::Latency| {
                old.buckets
                    .iter()
                    .zip(now.buckets)
                    .all(|(old, new)| *old <= new)
            };
            let old = before
                .get(key)
                .filter(has_grown)
                .copied()
                .unwrap_or_default();
            now.sum_us = now.sum_us.saturating_sub(old.sum_us);
            (now.buckets.iter_mut().zip(old.buckets)).for_each(|(new, old)| *new -= old);
        }
        Ok(latency::percentiles(&recent))
    }

    fn frame(&mut self) -> Result<Frame> {
        let (qps, news) = self.presence.look(&self.control)?;
        for sentence in news {
            let mut row = Row::default();
            row.date("time", UNIX_EPOCH.elapsed()?.as_nanos() as u64)
                .text("change", sentence);
            self.news.insert(0, row);
            self.news.truncate(ROWS);
        }
        let mut meter = Meter {
            before: std::mem::take(&mut self.counts),
            now: HashMap::new(),
            seconds: std::mem::replace(&mut self.taken, Instant::now())
                .elapsed()
                .as_secs_f64(),
        };
        let (mut links, mut peers, mut programs) = (Vec::new(), Vec::new(), Vec::new());
        for qp in &qps {
            let place = qp.record.place;
            let agents = self.control.list::<Agent>(place)?.into_iter();
            let agents: HashMap<_, _> = agents.map(|agent| (agent.id, agent)).collect();
            for counters in self
                .control
                .list::<Counter>(place)?
                .chunk_by(|a, b| a.agent == b.agent)
            {
                let mut row = qp.row();
                if counters[0].agent == 0 {
                    meter.rates(qp, counters, row.number("qp", place.qp));
                    row.number("outstanding", qp.record.outstanding);
                    links.push(row);
                } else if let Some(agent) = agents.get(&counters[0].agent) {
                    row.number("pid", agent.pid)
                        .text("name", padded(&agent.name));
                    let weight = meter.rates(qp, counters, &mut row) + u64::from(agent.unread);
                    row.number("unread", agent.unread);
                    programs.push((weight, row));
                }
            }
            for peer in self.control.list::<ctl::Peer>(place)? {
                let key = [
                    place.as_bytes(),
                    peer.peer.as_bytes(),
                    peer.mgmt_class.as_bytes(),
                ];
                let (mut row, rate) = (qp.row(), meter.rate(&key, peer.packets));
                row.address(&peer.peer)
                    .text("class", names::class(peer.mgmt_class as u8));
                row.number("rx_per_s", rate);
                peers.push((rate, row));
            }
        }
        self.counts = meter.now;
        let entries = log::Reader::default().read(&self.control, &qps)?;
        let row = |(link, entry): &(String, Entry)| log::row(link, entry);
        Ok([
            ("devices", self.news.clone()),
            ("links", links),
            ("latency", self.latencies(&qps)?),
            ("peers", busiest(peers)),
            ("programs", busiest(programs)),
            ("log", entries.iter().rev().take(ROWS).map(row).collect()),
        ])
    }
}

/// The lines of a frame, of which there may be `height`.
fn lines(frame: &Frame, height: usize) -> Vec<String> {
    let draw = |rows_each: usize| {
        let mut lines = Vec::new();
        for (title, rows) in frame.iter().filter(|part| !part.1.is_empty()) {
            let rows = &rows[..rows.len().min(rows_each)];
            lines.push(format!("== {title}"));
            match *title {
                "log" | "devices" => lines.extend(rows.iter().map(Row::to_string)),
                _ => lines.extend(table(rows)),
            }
        }
        lines
    };
    let fits = (1..=height.min(64))
        .rev()
        .map(draw)
        .find(|lines| lines.len() <= height);
    fits.unwrap_or_else(|| draw(1).into_iter().take(height).collect())
}

pub fn run(options: &Top, is_json: bool) -> Result<()> {
    let control = Control::open("CAP_NET_ADMIN")?;
    let mut view = View {
        presence: Presence::new(&control, options.at.link.as_ref())?,
        control,
        counts: HashMap::new(),
        histograms: Histograms::new(),
        taken: Instant::now(),
        news: Vec::new(),
    };
    view.frame()?;
    for _ in 0..options.count.unwrap_or(u64::MAX) {
        thread::sleep(Duration::from_secs(options.interval));
        let frame = view.frame()?;
        let text = match terminal_size_of(stdout()) {
            _ if is_json => serde_json::to_string(&BTreeMap::from(frame))? + "\n",
            // Each line is drawn over the old one, which does not flicker.
            Some((Width(width), Height(height))) => {
                let cut = |line: &String| {
                    line.chars()
                        .take(usize::from(width) - 1)
                        .collect::<String>()
                };
                let lines = lines(&frame, usize::from(height) - 1);
                let lines: Vec<_> = lines.iter().map(|line| cut(line) + "\x1b[K\n").collect();
                format!("\x1b[H{}\x1b[J", lines.concat())
            }
            None => lines(&frame, frame.len() * (ROWS + 2)).join("\n") + "\n\n",
        };
        stdout().write_all(text.as_bytes())?;
        stdout().flush()?;
    }
    Ok(())
}
