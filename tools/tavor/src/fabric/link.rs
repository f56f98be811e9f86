// SPDX-License-Identifier: GPL-2.0

//! Cables, and the port states that follow from them.

use super::{counters::Counter, port::State, trap::Notice, Event, Fabric, PortChange, PortId};
use crate::topology::{End, LinkSpec, Rate};
use crate::{Error, Result};

pub struct Link {
    pub ends: [End; 2],
    /// The best rate that both ends support.
    pub rate: Rate,
    plugged: bool,
    /// The rate at which it has trained, while it is up.
    pub active: Option<Rate>,
}

impl Link {
    pub fn other(&self, end: End) -> End {
        self.ends[usize::from(self.ends[0] == end)]
    }
}

impl Fabric {
    pub(super) fn lay(&mut self, spec: &LinkSpec) {
        for end in spec.ends {
            self.port_mut(end).link = Some(self.links.len());
        }
        self.links.push(Link {
            ends: spec.ends,
            rate: spec.rate,
            plugged: true,
            active: None,
        });
        spec.ends.into_iter().for_each(|end| self.attach(end));
        self.train(spec.ends[0]);
    }

    /// Takes away the cable at a port, and the faults on it.
    pub(super) fn unlay(&mut self, end: End) {
        self.set_link(end, None);
        let Some(index) = self.port(end).link else {
            return;
        };
        let ends = self.links.swap_remove(index).ends;
        for moved in self
            .links
            .get(index)
            .map(|link| link.ends)
            .into_iter()
            .flatten()
        {
            self.port_mut(moved).link = Some(index);
        }
        for end in ends {
            self.port_mut(end).link = None;
        }
        self.end_faults_of_link(ends);
    }

    /// Gives a port that is new, or newly cabled, the rates and the MTU of its link.
    fn attach(&mut self, end: End) {
        if let Some(link) = self.link(end) {
            let (rate, mtu) = (link.rate, self.port(link.other(end)).mtu());
            let port = self.port_mut(end);
            port.set_best_rate(rate);
            port.set_neighbor_mtu(mtu.min(port.mtu()));
        }
    }

    pub(super) fn link(&self, end: End) -> Option<&Link> {
        Some(&self.links[self.port(end).link?])
    }

    /// A node's ports that have a cable.
    pub(super) fn cabled_ends(&self, node: usize) -> Vec<End> {
        let ends = self.nodes[node]
            .port_numbers()
            .map(|port| End { node, port });
        ends.filter(|&end| self.link(end).is_some()).collect()
    }

    /// The far end of a link that is up.
    pub(super) fn peer(&self, end: End) -> Option<End> {
        let link = self.link(end)?;
        link.active.map(|_| link.other(end))
    }

    pub fn set_plugged(&mut self, id: PortId, plugged: bool) -> Result<()> {
        let end = self.find(id)?;
        let link = self
            .port(end)
            .link
            .ok_or_else(|| Error::new(format!("{id} has no cable")))?;
        self.links[link].plugged = plugged;
        self.train(end);
        Ok(())
    }

    /// Starts or stops a Tavor's port.
    pub fn set_enabled(&mut self, end: End, enabled: bool) {
        self.port_mut(end).enabled = enabled;
        self.train(end);
    }

    /// Resets a port: its link drops, and it forgets its configuration and its traps. An HCA's stays disabled.
    pub fn reset(&mut self, end: End) {
        self.set_link(end, None);
        self.nodes[end.node].reset_port(end.port);
        self.traps.forget(end);
        self.attach(end);
        self.train(end);
    }

    /// Switches a node off and on.
    pub(super) fn restart(&mut self, node: usize) {
        let ends = self.cabled_ends(node);
        ends.iter().for_each(|&end| self.set_link(end, None));
        self.nodes[node].power_on();
        for port in self.nodes[node].port_numbers() {
            self.traps.forget(End { node, port });
        }
        ends.iter().for_each(|&end| self.attach(end));
        ends.iter().for_each(|&end| self.train(end));
    }

    /// Moves a port to the state that the SM asked for.
    pub(super) fn request_state(&mut self, end: End, state: State) {
        if state == State::Down {
            self.retrain(end);
        } else {
            self.set_state(end, state);
        }
    }

    pub(super) fn retrain(&mut self, end: End) {
        self.set_link(end, None);
        self.train(end);
    }

    /// Brings the link at `end` up if it can be, and down otherwise. One that stays up keeps its rate.
    pub(super) fn train(&mut self, end: End) {
        if let Some(link) = self.link(end) {
            let [a, b] = link.ends.map(|end| self.port(end));
            let rate = link.active.or(a.common_rate(b));
            let rate = rate.filter(|_| link.plugged && a.enabled && b.enabled);
            self.set_link(
                end,
                rate.and_then(|rate| self.faults.limit(link.ends, rate)),
            );
        }
    }

    fn set_link(&mut self, end: End, rate: Option<Rate>) {
        let changes = |&link: &usize| self.links[link].active.is_some() != rate.is_some();
        let Some(link) = self.port(end).link.filter(changes) else {
            return;
        };
        let up = rate.is_some();
        self.links[link].active = rate;
        for end in self.links[link].ends {
            rate.inspect(|&rate| self.port_mut(end).set_active_rate(rate));
            self.set_state(end, if up { State::Init } else { State::Down });
            self.port_mut(end)
                .counters
                .add(Counter::LinkDownedCounter, u64::from(!up));
            if self.nodes[end.node].spec.is_switch() {
                self.nodes[end.node].note_state_change();
                self.report(self.agent(end), Notice::LinkChange);
            }
        }
    }

    fn set_state(&mut self, end: End, state: State) {
        let old = std::mem::replace(&mut self.port_mut(end).state, state);
        let change = match state {
            State::Down => PortChange::Down,
            State::Init => PortChange::Init,
            State::Armed => return,
            State::Active => PortChange::Active,
        };
        if old != state {
            self.tell_host(end, change);
        }
    }

    /// Reports a change, if the port is an HCA's and is enabled.
    pub(super) fn tell_host(&mut self, end: End, change: PortChange) {
        if let Some(hca) = self.hca_at(end).filter(|_| self.port(end).enabled) {
            self.events.push_back((hca, end, Event::PortChange(change)));
        }
    }
}
