// SPDX-License-Identifier: GPL-2.0

//! `madctl metrics`. No label names a peer or a program, so the series of a port are fixed.

use crate::{
    cli::{At, Metrics},
    kernel::{Control, Qp},
    latency, notice,
    output::padded,
};
use anyhow::{ensure, Context, Result};
use mad_proto::{
    ctl::{Agent, Counter, Latency, Subscription},
    latency::bucket_end,
};
use prometheus::{
    proto::{self, Bucket, LabelPair, Metric, MetricFamily, MetricType},
    TextEncoder,
};
use std::{
    collections::BTreeMap,
    fs::Permissions,
    io::{stdout, Write},
    os::unix::fs::PermissionsExt,
    path::Path,
};

type Labels<'a> = [(&'a str, &'a str)];

#[derive(Default)]
struct Families(BTreeMap<String, MetricFamily>);

impl Families {
    fn add(
        &mut self,
        (name, help): (&str, &str),
        kind: MetricType,
        labels: &Labels<'_>,
        mut metric: Metric,
    ) {
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(value.into());
            pair
        };
        metric.set_label(labels.iter().map(pair).collect());
        let family = self.0.entry(name.into()).or_default();
        family.set_name(format!("ib_mad_{name}"));
        family.set_help(help.into());
        family.set_field_type(kind);
        family.mut_metric().push(metric);
    }

    fn counter(&mut self, about: (&str, &str), labels: &Labels<'_>, value: u64) {
        let (mut metric, mut counter) = (Metric::default(), proto::Counter::default());
        counter.set_value(value as f64);
        metric.set_counter(counter);
        self.add(about, MetricType::COUNTER, labels, metric);
    }

    fn gauge(&mut self, about: (&str, &str), labels: &Labels<'_>, value: impl Into<f64>) {
        let (mut metric, mut gauge) = (Metric::default(), proto::Gauge::default());
        gauge.set_value(value.into());
        metric.set_gauge(gauge);
        self.add(about, MetricType::GAUGE, labels, metric);
    }

    /// A histogram with a bucket for each power of four, from 16 microseconds to 17 seconds.
    fn histogram(&mut self, about: (&str, &str), labels: &Labels<'_>, ours: &Latency) {
        let (mut metric, mut histogram) = (Metric::default(), proto::Histogram::default());
        let (mut count, mut buckets) = (0, Vec::new());
        for (index, more) in ours.buckets.iter().enumerate() {
            count += more;
            let end = bucket_end(index);
            if end.is_power_of_two() && (4..=24).step_by(2).any(|power| power == end.ilog2()) {
                let mut bucket = Bucket::default();
                bucket.set_upper_bound(end as f64 / 1e6);
                bucket.set_cumulative_count(count);
                buckets.push(bucket);
            }
        }
        histogram.set_bucket(buckets);
        histogram.set_sample_count(count);
        histogram.set_sample_sum(ours.sum_us as f64 / 1e6);
        metric.set_histogram(histogram);
        self.add(about, MetricType::HISTOGRAM, labels, metric);
    }

    fn qp(&mut self, control: &Control, qp: &Qp) -> Result<()> {
        let place = qp.record.place;
        let (port, number) = (place.port.to_string(), place.qp.to_string());
        let labels = [("device", &*qp.device), ("port", &port), ("qp", &number)];
        for counter in control
            .list::<Counter>(place)?
            .iter()
            .filter(|counter| counter.agent == 0)
        {
            let name = padded(&counter.name);
            match name.strip_prefix("drop_") {
                Some(reason) => {
                    let labels = [&labels[..], &[("reason", reason)]].concat();
                    self.counter(
                        ("drops_total", "Packets that reached nobody."),
                        &labels,
                        counter.value,
                    );
                }
                None => {
                    let help = format!("The counter {name} of madctl stat show.");
                    self.counter((&format!("{name}_total"), &help), &labels, counter.value);
                }
            }
        }
        let agents = control.list::<Agent>(place)?;
        let most = |of: fn(&Agent) -> u32| f64::from(agents.iter().map(of).max().unwrap_or(0));
        let gauges = [
            ("agents", "Registered agents.", agents.len() as f64),
            (
                "outstanding_sends",
                "Sends that have not completed.",
                qp.record.outstanding.into(),
            ),
            (
                "send_queue_packets",
                "Packets that the device has yet to send.",
                qp.record.in_flight.into(),
            ),
            (
                "unread_mads",
                "The most MADs that one umad file has unread.",
                most(|agent| agent.unread),
            ),
            (
                "oldest_unread_seconds",
                "The age of the oldest unread MAD.",
                most(|agent| agent.oldest_ms) / 1e3,
            ),
        ];
        for (name, help, value) in gauges {
            self.gauge((name, help), &labels, value);
        }
        Ok(())
    }
}

/// The metrics, in Prometheus's text format.
pub fn text(at: &At) -> Result<String> {
    let (control, mut families) = (Control::open("CAP_NET_ADMIN")?, Families::default());
    let (qps, subscriptions) = (
        control.qps(at.link.as_ref())?,
        notice::subscriptions(&control)?,
    );
    for qp in &qps {
        families.qp(&control, qp)?;
    }
    for qp in qps.iter().filter(|qp| qp.record.place.qp == 1) {
        let (link, port) = (qp.link(), qp.record.place.port.to_string());
        for state in Subscription::STATES {
            let its = (subscriptions.iter())
                .filter(|(own, one)| *own == link && notice::state(one) == state);
            let labels = [("device", &*qp.device), ("port", &port), ("state", state)];
            families.gauge(
                ("subscriptions", "Traps that the port subscribes to."),
                &labels,
                its.count() as u32,
            );
        }
    }
    for ((device, port, ..), histogram) in latency::read(&control, &qps)? {
        let (port, [class, stage]) = (port.to_string(), latency::labels(&histogram));
        let labels = [
            ("device", &*device),
            ("port", &port),
            ("class", class),
            ("stage", stage),
        ];
        let about = ("latency_seconds", "How long requests spent in one stage.");
        families.histogram(about, &labels, &histogram);
    }
    Ok(TextEncoder::new().encode_to_string(&Vec::from_iter(families.0.into_values()))?)
}

/// Replaces a file in one step, so that a collector never reads half of it.
fn replace(path: &Path, text: &str) -> Result<()> {
    let is_special = path.metadata().is_ok_and(|file| !file.is_file());
    ensure!(!is_special, "it is not a regular file");
    let folder = path
        .parent()
        .filter(|folder| !folder.as_os_str().is_empty());
    let mut file = tempfile::NamedTempFile::new_in(folder.unwrap_or(Path::new(".")))?;
    file.write_all(text.as_bytes())?;
    // The collector runs as another user.
    file.as_file()
        .set_permissions(Permissions::from_mode(0o644))?;
    file.persist(path)?;
    Ok(())
}

pub fn run(options: &Metrics) -> Result<()> {
    let text = text(&options.at)?;
    match options
        .write
        .as_deref()
        .filter(|path| !crate::private::is_stdout(path))
    {
        Some(path) => replace(path, &text).with_context(|| format!("cannot write to {path:?}")),
        None => Ok(stdout().write_all(text.as_bytes())?),
    }
}
