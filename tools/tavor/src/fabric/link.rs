// SPDX-License-Identifier: GPL-2.0

//! Cables, and the port states that follow from them.

use super::{pma::Counter, port::State, trap::Notice, Event, Fabric, PortChange, PortId};
use crate::topology::{End, LinkSpec};
use crate::{Error, Result};

pub struct Link {
    pub ends: [End; 2],
    plugged: bool,
    pub up: bool,
}

impl Fabric {
    pub(super) fn lay(&mut self, spec: &LinkSpec) {
        let index = self.links.len();
        self.links.push(Link {
            ends: spec.ends,
            plugged: true,
            up: false,
        });
        let mtu = self
            .port(spec.ends[0])
            .mtu()
            .min(self.port(spec.ends[1]).mtu());
        for end in spec.ends {
            let port = self.port_mut(end);
            port.link = Some(index);
            port.set_rate(spec.rate);
            port.set_neighbor_mtu(mtu);
        }
        self.train(spec.ends[0]);
    }

    /// The far end of a link that is up.
    pub(super) fn peer(&self, end: End) -> Option<End> {
        let link = &self.links[self.port(end).link?];
        link.up
            .then_some(link.ends[usize::from(link.ends[0] == end)])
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

    /// Resets a Tavor's port: its link drops, and it forgets its configuration and its traps.
    pub fn reset(&mut self, end: End) {
        self.set_enabled(end, false);
        self.nodes[end.node].reset_port(end.port);
        self.traps.forget(end);
    }

    /// Moves a port to the state that the SM asked for.
    pub(super) fn request_state(&mut self, end: End, state: State) {
        if state == State::Down {
            self.set_link(end, false);
            self.train(end);
        } else {
            self.set_state(end, state);
        }
    }

    /// Brings the link at `end` up if it can be, and down otherwise.
    fn train(&mut self, end: End) {
        if let Some(link) = self.port(end).link.map(|index| &self.links[index]) {
            self.set_link(
                end,
                link.plugged && link.ends.iter().all(|&end| self.port(end).enabled),
            );
        }
    }

    fn set_link(&mut self, end: End, up: bool) {
        let Some(link) = self
            .port(end)
            .link
            .filter(|&link| self.links[link].up != up)
        else {
            return;
        };
        self.links[link].up = up;
        for end in self.links[link].ends {
            self.set_state(end, if up { State::Init } else { State::Down });
            self.port_mut(end)
                .counters
                .add(Counter::LinkDowned, u64::from(!up));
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
            self.events.push_back((hca, Event::PortChange(change)));
        }
    }
}
