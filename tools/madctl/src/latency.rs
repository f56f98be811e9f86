// SPDX-License-Identifier: GPL-2.0

//! `madctl latency show`.

use crate::{
    cli::At,
    kernel::{Control, Qp},
    log::Reader,
    names,
    output::{padded, Row},
};
use anyhow::Result;
use mad_proto::{
    ctl::{Latency, Slow, Subject},
    latency::bucket_end,
};
use std::{cmp::Reverse, collections::BTreeMap};

/// How many slow peers, and how many silent ones, are listed for each port.
const PEERS: usize = 5;

/// The histograms of ports, by device, port, class and stage.
pub type Histograms = BTreeMap<(String, u32, u32, u32), Latency>;

/// Reads the histograms, and adds those of each port's QPs.
pub fn read(control: &Control, qps: &[Qp]) -> Result<Histograms> {
    let mut all = Histograms::new();
    for qp in qps {
        for one in control.list::<Latency>(qp.record.place)? {
            let key = (
                qp.device.clone(),
                qp.record.place.port,
                one.class,
                one.stage,
            );
            let sum = all.entry(key).or_default();
            (sum.class, sum.stage, sum.sum_us) = (one.class, one.stage, sum.sum_us + one.sum_us);
            (sum.buckets.iter_mut().zip(one.buckets)).for_each(|(sum, count)| *sum += count);
        }
    }
    Ok(all)
}

/// The names of a histogram's class and stage.
pub fn labels(histogram: &Latency) -> [&'static str; 2] {
    let class = Latency::CLASSES.get(histogram.class as usize);
    [class, Latency::STAGES.get(histogram.stage as usize)].map(|name| *name.unwrap_or(&"unknown"))
}

/// A time in microseconds that at least this share of the durations stayed below.
fn percentile(histogram: &Latency, share: f64) -> u64 {
    let mut rank = (histogram.buckets.iter().sum::<u64>() as f64 * share).ceil() as u64;
    let holds_it = |&count: &u64| {
        rank = rank.saturating_sub(count);
        rank == 0
    };
    bucket_end(histogram.buckets.iter().position(holds_it).unwrap_or(0))
}

/// A row for each histogram that is not empty.
pub fn percentiles(histograms: &Histograms) -> Vec<Row> {
    let mut rows = Vec::new();
    for ((device, port, ..), histogram) in histograms {
        let (count, [class, stage]) = (histogram.buckets.iter().sum::<u64>(), labels(histogram));
        if count != 0 {
            let mut row = Row::default();
            row.text("link", format_args!("{device}/{port}"))
                .text("class", class);
            row.text("stage", stage)
                .number("count", count)
                .micros("mean", histogram.sum_us / count);
            for (name, share) in [("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("max", 1.0)] {
                row.micros(name, percentile(histogram, share));
            }
            rows.push(row);
        }
    }
    rows
}

fn slowest(control: &Control, port: &[Qp]) -> Result<Vec<Row>> {
    let mut all = Vec::new();
    for qp in port {
        all.extend(control.list::<Slow>(qp.record.place)?);
    }
    all.sort_by_key(|slow| Reverse(slow.micros));
    let row = |slow: &Slow| {
        let mut row = port[0].row();
        row.flag("slow", true).subject(&slow.subject);
        row.micros("took", slow.micros.into())
            .date("time", slow.time_ns);
        row
    };
    Ok(all.iter().take(PEERS).map(row).collect())
}

/// The peers that the port's journals have the most timeouts for.
fn silent(control: &Control, port: &[Qp]) -> Result<Vec<Row>> {
    let mut peers = BTreeMap::<_, (Subject, u64, u64)>::new();
    for (_, entry) in Reader::default().read(control, port)? {
        if padded(&entry.event) == "timeout" && padded(&entry.reason) != "never_sent" {
            let subject = entry.subject;
            let key = (
                subject.peer.lid,
                subject.peer.gid,
                subject.path,
                subject.mgmt_class,
            );
            let peer = peers.entry(key).or_default();
            *peer = (subject, peer.1 + entry.count, entry.last_ns);
        }
    }
    let mut peers = Vec::from_iter(peers.into_values());
    peers.sort_by_key(|&(_, count, time)| Reverse((count, time)));
    let row = |&(subject, count, time): &(Subject, u64, u64)| {
        let mut row = port[0].row();
        row.flag("silent", true)
            .peer(&subject)
            .text("class", names::class(subject.mgmt_class));
        row.number("timeouts", count).date("time", time);
        row
    };
    Ok(peers.iter().take(PEERS).map(row).collect())
}

pub fn show(at: &At) -> Result<Vec<Row>> {
    let (control, mut rows) = (Control::open("CAP_NET_ADMIN")?, Vec::new());
    for port in control
        .qps(at.link.as_ref())?
        .chunk_by(|a, b| a.link() == b.link())
    {
        rows.extend(percentiles(&read(&control, port)?));
        rows.extend(slowest(&control, port)?);
        rows.extend(silent(&control, port)?);
    }
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use super::*;
    use mad_proto::latency::bucket;

    #[test]
    fn a_percentile_is_at_most_a_quarter_too_high() {
        let mut histogram = Latency::default();
        (1..=10_000).for_each(|micros| histogram.buckets[bucket(micros)] += 1);
        for (share, exact) in [(0.5, 5000), (0.99, 9900), (1.0, 10_000)] {
            assert!((exact..=exact * 5 / 4).contains(&percentile(&histogram, share)));
        }
    }
}
