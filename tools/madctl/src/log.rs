// SPDX-License-Identifier: GPL-2.0

//! `madctl log`.

use crate::{
    cli::Log,
    kernel::{Control, Qp},
    names,
    output::{padded, Printer, Row},
    presence::Presence,
};
use anyhow::Result;
use mad_proto::ctl::{Entry, Subject};
use std::{
    collections::HashMap,
    thread,
    time::{Duration, UNIX_EPOCH},
};

/// How often `--follow` looks for new entries.
const LOOK: Duration = Duration::from_millis(500);

impl Row {
    /// A time in nanoseconds since 1970, as a date in UTC.
    pub fn date(&mut self, name: &'static str, time_ns: u64) -> &mut Self {
        let time = UNIX_EPOCH + Duration::from_nanos(time_ns);
        self.text(name, humantime::format_rfc3339_millis(time))
    }

    /// A peer, by its route if it was sent a directed SMP.
    pub fn peer(&mut self, subject: &Subject) -> &mut Self {
        if subject.flags & Subject::HAS_PATH == 0 {
            return self.address(&subject.peer);
        }
        let hops = subject.path.iter().take(usize::from(subject.hops) + 1);
        self.text(
            "path",
            hops.map(u8::to_string).collect::<Vec<_>>().join(","),
        )
    }

    /// A peer, and the kind of MAD.
    pub fn subject(&mut self, subject: &Subject) -> &mut Self {
        self.peer(subject);
        if subject.flags & Subject::HAS_CLASS != 0 {
            self.text("class", names::class(subject.mgmt_class));
        }
        if subject.flags & Subject::HAS_MAD != 0 {
            self.text("method", names::method(subject.method)).text(
                "attr",
                names::attribute(subject.mgmt_class, subject.attr_id),
            );
        }
        self
    }

    /// A process, or with a `pid` of 0 a module.
    pub fn program(&mut self, pid: u32, name: &[u8; 16]) -> &mut Self {
        match pid {
            0 => self.text("module", padded(name)),
            pid => self.number("pid", pid).text("comm", padded(name)),
        }
    }
}

pub fn row(link: &str, entry: &Entry) -> Row {
    let (mut row, event, reason) = (Row::default(), padded(&entry.event), padded(&entry.reason));
    row.date("time", entry.last_ns)
        .text("link", link)
        .text("event", &event);
    if !reason.is_empty() {
        row.text("reason", &reason);
    }
    row.subject(&entry.subject);
    let [first, second] = entry.values;
    match (&*event, &*reason) {
        ("port", _) => row.number("port_lid", first).number("sm_lid", second),
        ("abort", "rmpp") => row.number("rmpp_status", first),
        ("send-error", "failed") => row.number("status", first).number("vendor_error", second),
        ("subscription", "refused") | ("trap", _) => row.number("trap", first),
        ("reset" | "stall", _) => row.number("qp", first),
        _ => &mut row,
    };
    if entry.pid != 0 || entry.name[0] != 0 {
        row.program(entry.pid, &entry.name);
    }
    row.number("count", entry.count);
    if entry.count > 1 {
        row.date("first", entry.first_ns);
    }
    row
}

/// Reads journals, and gives each change once.
#[derive(Default)]
pub struct Reader {
    /// For each QP, the sequence numbers that its entries had. A listing is no
    /// snapshot, so the highest number alone would hide an entry that changed during it.
    seen: HashMap<(u32, u32, u32), Vec<u64>>,
}

impl Reader {
    /// The entries that are new or have grown since the last call, oldest first, with their links.
    pub fn read(&mut self, control: &Control, qps: &[Qp]) -> Result<Vec<(String, Entry)>> {
        let (before, mut changed) = (std::mem::take(&mut self.seen), Vec::new());
        for qp in qps {
            let place = qp.record.place;
            let (key, entries) = (
                (place.device, place.port, place.qp),
                control.list::<Entry>(place)?,
            );
            let is_new = |entry: &&Entry| {
                before
                    .get(&key)
                    .is_none_or(|seen| !seen.contains(&entry.sequence))
            };
            changed.extend(
                entries
                    .iter()
                    .filter(is_new)
                    .map(|entry| (qp.link(), *entry)),
            );
            self.seen
                .insert(key, entries.iter().map(|entry| entry.sequence).collect());
        }
        changed.sort_by_key(|(_, entry)| (entry.last_ns, entry.sequence));
        Ok(changed)
    }
}

/// The entries that were last repeated at `since` or later.
fn rows(entries: &[(String, Entry)], since: Duration) -> Vec<Row> {
    let recent = (entries.iter()).filter(|(_, entry)| Duration::from_nanos(entry.last_ns) >= since);
    recent.map(|(link, entry)| row(link, entry)).collect()
}

/// Every entry.
pub fn all(control: &Control, qps: &[Qp]) -> Result<Vec<Row>> {
    Ok(rows(&Reader::default().read(control, qps)?, Duration::ZERO))
}

pub fn run(options: &Log, mut out: Printer) -> Result<()> {
    let (control, link) = (Control::open("CAP_NET_ADMIN")?, options.at.link.as_ref());
    let (mut reader, since) = (Reader::default(), options.since.unwrap_or_default());
    if !options.follow {
        return out.list(rows(&reader.read(&control, &control.qps(link)?)?, since));
    }
    let mut presence = Presence::new(&control, link)?;
    loop {
        let entries = reader.read(&control, &presence.follow(&control)?)?;
        (rows(&entries, since).iter()).try_for_each(|row| out.line(row))?;
        out.flush()?;
        thread::sleep(LOOK);
    }
}

/// Parses an age or a date, and gives the time since 1970.
pub fn parse_since(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    let age = text.to_lowercase();
    let age = age.trim_end_matches("ago").trim_start_matches('-');
    if let Ok(age) = humantime::parse_duration(age) {
        return Ok(now.saturating_sub(age));
    }
    let date = text.to_uppercase();
    // The time of day, or its seconds, may be left out.
    let whole = ["", ":00", " 00:00:00"]
        .map(|rest| humantime::parse_rfc3339_weak(&format!("{date}{rest}")));
    (whole
        .into_iter()
        .find_map(|time| time.ok()?.duration_since(UNIX_EPOCH).ok()))
    .ok_or_else(|| {
        "expected an age such as 10m, or a time in UTC such as \"2026-12-29 14:30\"".into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_type_them() {
        for text in [
            "1970-01-02",
            "1970-01-02 00:00",
            " 1970-01-02t00:00:00.000z ",
        ] {
            assert_eq!(parse_since(text), Ok(Duration::from_secs(86_400)), "{text}");
        }
        for text in ["10m", "10 min ago", "-600s", "10M"] {
            let since = parse_since(text).unwrap();
            let age = UNIX_EPOCH.elapsed().unwrap() - since;
            assert!((600..900).contains(&age.as_secs()), "{text}");
        }
        assert!(parse_since("yesterday").unwrap_err().contains("10m"));
    }
}
