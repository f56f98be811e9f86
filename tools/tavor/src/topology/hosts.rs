// SPDX-License-Identifier: GPL-2.0

//! Chooses the CAs that the emulated HCAs replace.

use super::notes::{Notes, Topic};
use super::MELLANOX;
use super::{cables, hops, subnet, Cable, End, Kind, LinkSpec, NodeSpec, Rate, Topology};
use crate::{Card, Error, Result, HCAS};
use std::cmp::Reverse;

impl Topology {
    /// Makes Tavors of the CA `initiator`, or else the first, and of the CA farthest from it on its subnet.
    pub(super) fn with_tavors(
        nodes: Vec<NodeSpec>,
        links: Vec<LinkSpec>,
        initiator: Option<usize>,
        mut notes: Notes,
    ) -> Result<Self> {
        let cables = cables(nodes.len(), &links);
        // A guest drives only one port, and a card is a poor stand-in for an aggregation node inside a switch.
        let misfit = |node: usize| {
            let inside = |cable: &Cable| {
                let peer = &nodes[cable.peer.node];
                peer.is_switch() && peer.system_guid == nodes[node].system_guid
            };
            (cables[node].iter().any(inside), cables[node].len() > 1)
        };
        let cas = || {
            (0..nodes.len())
                .filter(|&node| nodes[node].kind == Kind::Ca && !cables[node].is_empty())
        };
        let too_few = || Error::new("the fabric needs two cabled CAs for the Tavors to replace");

        let first = cas()
            .min_by_key(|&node| (misfit(node), Some(node) != initiator))
            .ok_or_else(too_few)?;
        let reached = subnet(&nodes, &cables, cables[first][0]);
        let on_subnet = |node: usize| cables[node].iter().find(|cable| reached[cable.link]);
        let hops = hops(&cables, first);
        let second = cas()
            .filter(|&node| node != first)
            .min_by_key(|&node| (on_subnet(node).is_none(), misfit(node), Reverse(hops[node])))
            .ok_or_else(too_few)?;

        let others = reached.iter().filter(|reached| !**reached).count();
        if others > 0 {
            let note = format!(
                "the file holds separate subnets, which only hosts join: \
                 {others} of the {} links are out of reach of an SM on hca 0",
                links.len()
            );
            notes.add(Topic::Fabric, note);
        }
        let mut topology = Self {
            nodes,
            links,
            tavors: [first, second],
            cards: Default::default(),
            one_subnet: others == 0,
            notes,
        };
        for (hca, node) in topology.tavors.into_iter().enumerate() {
            let cable = on_subnet(node).unwrap_or(&cables[node][0]);
            topology.note_replacement(hca, cable, cables[node].len());
            topology.make_tavor(End {
                node,
                port: cable.port,
            });
        }
        Ok(topology.with_cards(Default::default()))
    }

    /// The same fabric with these cards as its HCAs. Each one's link runs at that card's rate.
    #[must_use]
    pub fn with_cards(mut self, cards: [Card; HCAS]) -> Self {
        self.cards = cards;
        let models = cards.map(|card| card.model);
        let mut hcas: Vec<_> = self.tavors.into_iter().zip(models).collect();
        // If a cable joins the two, the older card has the last word.
        hcas.sort_by_key(|&(_, model)| Reverse(model as u8));
        for (node, model) in hcas {
            let spec = &mut self.nodes[node];
            (spec.vendor, spec.device, spec.model) = (MELLANOX, model.device(), Some(model));
            for link in &mut self.links {
                if link.ends.contains(&End { node, port: 1 }) {
                    link.rate = model.rate();
                }
            }
        }
        self
    }

    fn note_replacement(&mut self, hca: usize, cable: &Cable, cables: usize) {
        let name = &self.nodes[self.tavors[hca]].description;
        let mut note = |text: String| {
            self.notes
                .add(Topic::Fabric, format_args!("hca {hca} {name:?}: {text}"))
        };
        if cable.port != 1 {
            note(format!("ports 1 and {} change places", cable.port));
        }
        if cable.rate != Rate::default() {
            note(format!(
                "its link runs at the card's own rate, in place of the file's {}",
                cable.rate
            ));
        }
        if cables > 1 {
            note("the guest drives port 1, and the emulator answers on the other ports".into());
        }
    }

    /// Gives a CA's port `card` to the guest, as port 1.
    pub(super) fn make_tavor(&mut self, card: End) {
        self.nodes[card.node].addresses.swap(1, card.port.into());
        for link in &mut self.links {
            for end in link.ends.iter_mut().filter(|end| end.node == card.node) {
                if *end == card {
                    end.port = 1;
                } else if end.port == 1 {
                    end.port = card.port;
                }
            }
        }
    }
}
