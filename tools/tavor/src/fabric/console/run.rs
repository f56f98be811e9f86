// SPDX-License-Identifier: GPL-2.0

//! The commands that change the fabric.

use super::{Counter, Fault, Link, Mads, Node, Outcome};
use crate::fabric::faults::{Effect, Flap, Target};
use crate::fabric::{counters, Fabric, PortChange};
use crate::mad::Block;
use crate::topology::{End, LinkSpec, NodeSpec, PartialRate, Rate};
use crate::{Error, Kind, Result, Topology};
use std::{collections::HashSet, time::Duration};

/// Added nodes are numbered from here, unless they are given a GUID.
const ADDED_GUIDS: u64 = 0x0200_0001_0000_0000;

fn millis(millis: u32) -> Duration {
    Duration::from_millis(millis.into())
}

impl Fabric {
    pub(super) fn link_command(&mut self, command: Link) -> Result<Outcome> {
        match command {
            Link::Down(ref at) | Link::Up(ref at) => {
                for end in self.cabled_ports(at)? {
                    self.set_plugged(self.id(end), matches!(command, Link::Up(_)))?;
                }
            }
            Link::Remove(at) => {
                (self.cabled_ports(&at)?.into_iter()).for_each(|end| self.unlay(end))
            }
            Link::Add {
                at,
                other_node,
                other_port,
                rate,
            } => {
                let other = self.port_of(self.node_named(&other_node)?, other_port)?;
                self.add_link([self.port_named(&at)?, other], rate.unwrap_or_default())?;
            }
            Link::Slow { at, rate } => {
                let end = self.cabled(self.port_named(&at)?)?;
                let full = self.link(end).map(|link| link.rate).unwrap_or_default();
                let rate = rate.unwrap_or(full);
                if rate.lower(full) != rate || rate == full {
                    let message = format!("{rate} is not below the link's own rate, {full}");
                    return Err(Error::new(message));
                }
                return Ok(Outcome::Fault(Effect::Slow(end, rate.shown())));
            }
            Link::Flap {
                at,
                down_ms,
                up_ms,
                times,
            } => {
                let flap = Flap {
                    down: millis(down_ms),
                    up: millis(up_ms),
                    times,
                    is_down: false,
                    due: self.now,
                };
                let end = self.cabled(self.port_named(&at)?)?;
                return Ok(Outcome::Fault(Effect::Flap(end, flap)));
            }
            Link::Lose { at, share } => {
                let end = self.cabled(self.port_named(&at)?)?;
                return Ok(Outcome::Fault(Effect::Loss(end, share)));
            }
        }
        Ok(Outcome::Done)
    }

    fn add_link(&mut self, ends: [End; 2], rate: PartialRate) -> Result<()> {
        for end in ends {
            let obstacle = match self.port(end).link {
                _ if end.port == 0 => "is inside the switch",
                _ if ends[0] == ends[1] => "cannot be cabled to itself",
                Some(_) => "already has a cable",
                None => continue,
            };
            return Err(Error::new(format!("{} {obstacle}", self.label(end))));
        }
        let cards = ends.into_iter().filter(|&end| self.hca_at(end).is_some());
        let rates = cards.filter_map(|end| Some(self.nodes[end.node].spec.model?.rate()));
        let best = rates.reduce(Rate::lower);
        let rate = rate.unwrap_or(best.unwrap_or_default());
        if let Some(best) = best.filter(|&best| rate.lower(best) != rate) {
            let message = format!("{rate} is above the emulated HCA's rate, {best}");
            return Err(Error::new(message));
        }
        self.lay(&LinkSpec { ends, rate });
        Ok(())
    }

    fn add_node(
        &mut self,
        kind: Kind,
        description: String,
        ports: u8,
        guid: Option<u64>,
    ) -> Result<u64> {
        let index = self.nodes.len();
        let all_ports: usize = self.nodes.iter().map(|node| node.ports.len() - 1).sum();
        Topology::check_size(index + 1, all_ports + usize::from(ports)).map_err(Error::new)?;
        if description.len() > size_of::<Block>() {
            return Err(Error::new("a description holds at most 64 bytes"));
        }
        let guid = guid.unwrap_or(ADDED_GUIDS + ((index as u64) << 8));
        if self.by_guid.contains_key(&guid) {
            return Err(Error::new(format!(
                "node GUID {guid:#018x} is in use: \"tavor node guid\" makes a duplicate"
            )));
        }
        let spec = NodeSpec::new(kind, guid, ports, description);
        self.nodes.push(crate::fabric::Node::new(&spec));
        self.by_guid.insert(guid, index);
        Ok(guid)
    }

    /// Refuses to do `what` to an emulated HCA, whose driver would not know of it.
    fn not_an_hca(&self, node: usize, what: &str) -> Result<usize> {
        let node_name = &self.nodes[node].spec.description;
        match self.nodes[node].tavor {
            Some(hca) => Err(Error::new(format!(
                "cannot {what} {node_name:?}, because a guest drives it as hca{hca}"
            ))),
            None => Ok(node),
        }
    }

    pub(super) fn node_command(&mut self, command: Node) -> Result<Outcome> {
        match command {
            Node::Add {
                kind,
                description,
                ports,
                guid,
            } => {
                let guid = self.add_node(kind, description, ports, guid)?;
                return Ok(Outcome::Text(format!("{guid:#018x}\n")));
            }
            Node::Remove { node } => {
                let node = self.not_an_hca(self.node_named(&node)?, "remove")?;
                (self.cabled_ends(node).into_iter()).for_each(|end| self.unlay(end));
                self.restart(node);
                self.end_faults_of_node(node);
                self.by_guid.remove(&self.nodes[node].spec.guid);
            }
            Node::Reset(at) => {
                let node = self.not_an_hca(self.node_named(&at.node)?, "reset")?;
                match at.port.map(|port| self.port_of(node, port)).transpose()? {
                    Some(end) if end.port != 0 => self.reset(end),
                    _ => self.restart(node),
                }
            }
            Node::Mute { node, mads } => {
                return Ok(Outcome::Fault(Effect::Mute(self.target(&node, &mads)?)))
            }
            Node::Delay {
                node,
                milliseconds,
                mads,
            } => {
                let target = self.target(&node, &mads)?;
                return Ok(Outcome::Fault(Effect::Delay(target, millis(milliseconds))));
            }
            Node::Guid { node, guid, port } => {
                let end = self.agent_named(&node, port)?;
                self.not_an_hca(end.node, "change a GUID of")?;
                return Ok(Outcome::Fault(match port {
                    Some(_) => Effect::PortGuid(end, guid),
                    None => Effect::NodeGuid(end.node, guid),
                }));
            }
            Node::Lid {
                node,
                lid,
                port,
                lmc,
            } => {
                let end = self.agent_named(&node, port)?;
                self.port_mut(end).set_lid(lid, lmc);
                self.tell_host(end, PortChange::Lid);
            }
        }
        Ok(Outcome::Done)
    }

    fn target(&self, node: &str, mads: &Mads) -> Result<Target> {
        let node = self.node_named(node)?;
        mads.port.map(|port| self.port_of(node, port)).transpose()?;
        Ok(Target {
            node,
            // Every request to a switch is for its port 0.
            port: mads.port.filter(|&port| port != 0),
            class: mads.class.or(mads.attribute.and_then(|named| named.0)),
            attribute: mads.attribute.map(|named| named.1),
            share: mads.share,
        })
    }

    pub(super) fn counter_command(&mut self, command: Counter) -> Result<Outcome> {
        Ok(match command {
            Counter::Set { at, counter, value } => {
                let end = self.port_named(&at)?;
                self.port_mut(end).counters.set_at(counter, value);
                Outcome::Done
            }
            Counter::Rise {
                at,
                counter,
                per_second,
            } => {
                let effect = Effect::Rise {
                    end: self.port_named(&at)?,
                    slot: counter,
                    per_second,
                    since: self.now,
                    added: 0,
                };
                Outcome::Fault(effect)
            }
            Counter::List => {
                let mut seen = HashSet::new();
                let lines = counters::names().map(|(name, _)| name + "\n");
                Outcome::Text(lines.filter(|line| seen.insert(line.clone())).collect())
            }
        })
    }

    pub(super) fn fault_command(&mut self, command: Fault) -> Result<Outcome> {
        match command {
            Fault::List => {
                let line = |(number, text, hits)| format!("{number}: {text} (hits {hits})\n");
                return Ok(Outcome::Text(self.faults.list().map(line).collect()));
            }
            Fault::Clear { number } => {
                number.map(|number| self.faults.hits(number)).transpose()?;
                self.end_faults(number);
            }
            Fault::Seed { seed } => self.faults.seed(seed),
        }
        Ok(Outcome::Done)
    }
}
