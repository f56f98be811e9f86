// SPDX-License-Identifier: GPL-2.0

//! The faults that last until they are ended. Each has a number, and counts how often it has acted.

use super::counters::Slot;
use super::{Fabric, Fault, Record};
use crate::mad::{class, RESPONSE};
use crate::topology::{End, Rate};
use crate::{Error, Result};
use std::time::Duration;

/// The requests to a node, or its answers, that a fault acts on.
#[derive(Clone, Copy)]
pub struct Target {
    pub node: usize,
    /// The port by which the request came in.
    pub port: Option<u8>,
    /// [`class::SM`] also stands for the directed class.
    pub class: Option<u8>,
    pub attribute: Option<u16>,
    /// From 0 to 1.
    pub share: f64,
}

impl Target {
    fn matches(&self, end: End, record: &Record) -> bool {
        let class = (record.class()).map(|class| {
            if class::is_sm(class) {
                class::SM
            } else {
                class
            }
        });
        end.node == self.node
            && self.port.is_none_or(|port| port == end.port)
            && (self.class.is_none() || self.class == class)
            && (self.attribute.is_none() || self.attribute == record.attribute())
    }
}

pub struct Flap {
    pub down: Duration,
    pub up: Duration,
    /// How often the link goes down; `None` is for ever.
    pub times: Option<u32>,
    pub is_down: bool,
    pub due: Duration,
}

pub enum Effect {
    /// Acts on every Nth MAD that matches, and has seen this many.
    Rule(Fault, u64),
    Mute(Target),
    Delay(Target, Duration),
    /// The link at this port loses a share of its datagrams.
    Loss(End, f64),
    /// The link at this port trains at no more than this rate.
    Slow(End, Rate),
    Flap(End, Flap),
    Rise {
        end: End,
        slot: Slot,
        per_second: f64,
        since: Duration,
        added: u64,
    },
    /// A node shows this GUID as its own.
    NodeGuid(usize, u64),
    /// A port shows this GUID as its own.
    PortGuid(End, u64),
}

impl Effect {
    /// A port of the link that the fault belongs to.
    fn link(&self) -> Option<End> {
        match self {
            Self::Loss(end, _) | Self::Slow(end, _) | Self::Flap(end, _) => Some(*end),
            _ => None,
        }
    }

    fn node(&self) -> Option<usize> {
        match self {
            Self::Mute(target) | Self::Delay(target, _) => Some(target.node),
            Self::Rise { end, .. } | Self::PortGuid(end, _) => Some(end.node),
            Self::NodeGuid(node, _) => Some(*node),
            _ => self.link().map(|end| end.node),
        }
    }
}

struct Active {
    number: usize,
    text: String,
    effect: Effect,
    /// Each fault draws its own numbers, so that traffic elsewhere does not change what it does.
    random: fastrand::Rng,
}

/// What the faults do to one MAD.
#[derive(Default)]
pub struct Verdict {
    pub rule: Option<Fault>,
    pub muted: bool,
    pub delay: Duration,
}

pub struct Faults {
    active: Vec<Active>,
    /// By number, also for faults that have ended.
    hits: Vec<u32>,
    seeds: fastrand::Rng,
}

impl Default for Faults {
    fn default() -> Self {
        Self {
            active: Vec::new(),
            hits: Vec::new(),
            seeds: fastrand::Rng::with_seed(0),
        }
    }
}

fn hit(hits: &mut u32, happened: bool) -> bool {
    *hits = hits.saturating_add(happened.into());
    happened
}

impl Faults {
    /// Seeds the faults that are added from now on.
    pub fn seed(&mut self, seed: u64) {
        self.seeds.seed(seed);
    }

    pub fn hits(&self, number: usize) -> Result<u32> {
        (self.hits.get(number).copied())
            .ok_or_else(|| Error::new(format!("there is no fault {number}")))
    }

    /// The number, description and hits of each fault that has not ended.
    pub fn list(&self) -> impl Iterator<Item = (usize, &str, u32)> {
        (self.active.iter()).map(|fault| (fault.number, &*fault.text, self.hits[fault.number]))
    }

    /// Judges a MAD that has come from one port to another.
    pub(super) fn judge(&mut self, from: End, to: End, record: &Record) -> Verdict {
        let response = record.method().is_some_and(|method| method & RESPONSE != 0);
        let mut verdict = Verdict::default();
        for fault in &mut self.active {
            let hits = &mut self.hits[fault.number];
            match &mut fault.effect {
                Effect::Rule(rule, matched) if rule.filter.matches(record) => {
                    *matched += 1;
                    let spent = *hits >= rule.limit.unwrap_or(u32::MAX);
                    let due = !spent && *matched % u64::from(rule.every) == 0;
                    if hit(hits, due && verdict.rule.is_none()) {
                        verdict.rule = Some(*rule);
                    }
                }
                Effect::Mute(target) if !response && target.matches(to, record) => {
                    verdict.muted |= hit(hits, fault.random.f64() < target.share);
                }
                Effect::Delay(target, time) if response && target.matches(from, record) => {
                    if hit(hits, fault.random.f64() < target.share) {
                        verdict.delay += *time;
                    }
                }
                _ => {}
            }
        }
        verdict
    }

    /// Whether the link between these ports loses the datagram that is on it.
    pub(super) fn loses(&mut self, ends: [End; 2]) -> bool {
        self.active.iter_mut().any(|fault| match fault.effect {
            Effect::Loss(end, share) if ends.contains(&end) => {
                hit(&mut self.hits[fault.number], fault.random.f64() < share)
            }
            _ => false,
        })
    }

    /// The rate at which a link can train, if it can.
    pub(super) fn limit(&self, ends: [End; 2], rate: Rate) -> Option<Rate> {
        (self.active.iter()).try_fold(rate, |rate, fault| match &fault.effect {
            Effect::Slow(end, limit) if ends.contains(end) => Some(rate.lower(*limit)),
            Effect::Flap(end, flap) if ends.contains(end) && flap.is_down => None,
            _ => Some(rate),
        })
    }

    /// The node GUID and the port GUID that faults give to an agent's port.
    pub(super) fn guids(&self, agent: End) -> (Option<u64>, Option<u64>) {
        (self.active.iter()).fold((None, None), |guids, fault| match fault.effect {
            Effect::NodeGuid(node, guid) if node == agent.node => (Some(guid), guids.1),
            Effect::PortGuid(end, guid) if end == agent => (guids.0, Some(guid)),
            _ => guids,
        })
    }
}

impl Fabric {
    /// Starts to disturb MADs by a rule, and returns the fault's number.
    pub fn add_rule(&mut self, fault: Fault) -> Result<usize> {
        if fault.every == 0 {
            return Err(Error::new("a fault's \"every\" must be 1 or more"));
        }
        let text = serde_json::json!(fault).to_string();
        Ok(self.add_fault(text, Effect::Rule(fault, 0)))
    }

    pub(super) fn add_fault(&mut self, text: String, effect: Effect) -> usize {
        let number = self.faults.hits.len();
        let slowed = effect.link().filter(|_| matches!(effect, Effect::Slow(..)));
        self.faults.hits.push(slowed.is_some().into());
        self.faults.active.push(Active {
            number,
            text,
            effect,
            random: self.faults.seeds.fork(),
        });
        slowed.inspect(|&end| self.retrain(end));
        number
    }

    /// Ends the fault with this number, or all.
    pub fn end_faults(&mut self, number: Option<usize>) {
        self.end_faults_if(|fault| number.is_none_or(|number| number == fault.number));
    }

    pub(super) fn end_faults_of_link(&mut self, ends: [End; 2]) {
        self.end_faults_if(|fault| fault.effect.link().is_some_and(|end| ends.contains(&end)));
    }

    pub(super) fn end_faults_of_node(&mut self, node: usize) {
        self.end_faults_if(|fault| fault.effect.node() == Some(node));
    }

    fn end_faults_if(&mut self, ends: impl Fn(&Active) -> bool) {
        let (ended, kept): (Vec<_>, _) = self.faults.active.drain(..).partition(ends);
        self.faults.active = kept;
        for fault in ended {
            match fault.effect {
                Effect::Slow(end, _) => self.retrain(end),
                Effect::Flap(end, _) => self.train(end),
                _ => {}
            }
        }
    }

    /// Moves the faults that follow the clock.
    pub(super) fn run_faults(&mut self) {
        let (now, mut flapped) = (self.now, Vec::new());
        self.faults.active.retain_mut(|fault| {
            let hits = &mut self.faults.hits[fault.number];
            match &mut fault.effect {
                Effect::Rise {
                    end,
                    slot,
                    per_second,
                    since,
                    added,
                } => {
                    let total = (*per_second * now.saturating_sub(*since).as_secs_f64()) as u64;
                    let port = &mut self.nodes[end.node].ports[usize::from(end.port)];
                    port.counters.add_at(*slot, total.saturating_sub(*added));
                    *added = total.max(*added);
                    *hits = total.try_into().unwrap_or(u32::MAX);
                    true
                }
                Effect::Flap(end, flap) if flap.due <= now => {
                    flap.is_down = hit(hits, !flap.is_down);
                    flap.due = now + if flap.is_down { flap.down } else { flap.up };
                    flapped.push(*end);
                    flap.is_down || flap.times != Some(*hits)
                }
                _ => true,
            }
        });
        flapped.into_iter().for_each(|end| self.train(end));
    }
}
