// SPDX-License-Identifier: GPL-2.0

//! Devices that go and return while a command runs.

use crate::{
    cli::Link,
    kernel::{Control, Qp},
};
use anyhow::Result;
use std::collections::{BTreeMap, HashSet};

/// The devices that a command is about.
///
/// A device that returns has a new index, so it is known by its name. One that is renamed keeps
/// its index, and is still followed.
pub struct Presence {
    link: Option<Link>,
    present: BTreeMap<u32, String>,
    gone: HashSet<String>,
}

impl Presence {
    /// Fails if there is no such link now.
    pub fn new(control: &Control, link: Option<&Link>) -> Result<Self> {
        Ok(Self {
            link: link.cloned(),
            present: devices(&control.qps(link)?),
            gone: HashSet::new(),
        })
    }

    /// The QPs that there are now, and a sentence for each change since the last call.
    pub fn look(&mut self, control: &Control) -> Result<(Vec<Qp>, Vec<String>)> {
        let mut qps = control.qps(None)?;
        if let Some(link) = &self.link {
            qps.retain(|qp| {
                let place = qp.record.place;
                let is_known = self.present.contains_key(&place.device);
                link.covers(if is_known { &link.device } else { &qp.device }, place.port)
            });
        }
        let now = devices(&qps);
        let before = std::mem::replace(&mut self.present, now);
        let mut news = Vec::new();
        let mut tell = |name: &str, what| news.push(format!("{} {what}", name.escape_default()));
        for (index, name) in &before {
            if !self.present.contains_key(index) {
                tell(name, "has gone; waiting for it to return");
                self.gone.insert(name.clone());
            }
        }
        for (index, name) in &self.present {
            if before.get(index) != Some(name) && self.gone.remove(name) {
                tell(name, "is back");
            } else if !before.contains_key(index) {
                tell(name, "has appeared");
            }
        }
        Ok((qps, news))
    }

    /// Like [`Self::look`], but says the sentences on the standard error.
    pub fn follow(&mut self, control: &Control) -> Result<Vec<Qp>> {
        let (qps, news) = self.look(control)?;
        news.iter().for_each(|line| eprintln!("madctl: {line}"));
        Ok(qps)
    }
}

/// The names of the devices of some QPs, by index.
pub fn devices(qps: &[Qp]) -> BTreeMap<u32, String> {
    let device = |qp: &Qp| (qp.record.place.device, qp.device.clone());
    qps.iter().map(device).collect()
}
