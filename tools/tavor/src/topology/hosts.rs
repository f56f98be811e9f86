// SPDX-License-Identifier: GPL-2.0

//! Chooses the CAs that the emulated HCAs replace, and puts the HCAs there.

use super::{cables, find_node, hops, named_guid, notes::Notes, subnet, MELLANOX};
use super::{Cable, End, Kind, LinkSpec, NodeSpec, Rate, Topology};
use crate::{Card, Error, Result};
use std::cmp::Reverse;

/// The most ports that a card has.
pub const CARD_PORTS: u8 = 2;
/// How many HCAs a fabric gets unless the user says otherwise.
const USUAL_HCAS: usize = 2;

/// The HCAs that a user asks for.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct Hosts {
    /// tavor (the default), mlx4 or mlx5, with any options after commas. Give one for all HCAs, or one for each
    #[arg(long = "hca", value_name = "MODEL")]
    pub cards: Vec<Card>,
    /// The CA that the next HCA replaces, by its description, a word of that, or its GUID
    #[arg(long = "replace", value_name = "NODE")]
    pub names: Vec<String>,
    /// How many HCAs, up to 8. The default is one for each --hca if there are several, else for each --replace, else 2
    #[arg(long = "hcas", value_name = "NUMBER")]
    pub count: Option<usize>,
}

impl Hosts {
    /// How many HCAs these are, unless that is left to the fabric.
    fn count(&self) -> Result<Option<usize>> {
        let (cards, names) = (self.cards.len(), self.names.len());
        let implied = (cards > 1)
            .then_some(cards)
            .or((names > 0).then_some(names));
        let Some(count) = self.count.or(implied) else {
            return Ok(None);
        };
        let most = Topology::MAX_HCAS;
        Err(Error::new(if !(1..=most).contains(&count) {
            format!("a fabric can have 1 to {most} emulated HCAs, not {count}")
        } else if names > count {
            format!("there are more CAs to replace ({names}) than HCAs ({count})")
        } else if cards > 1 && cards != count {
            format!("{cards} models are given for {count} HCAs: give one for all, or one for each")
        } else {
            return Ok(Some(count));
        }))
    }
}

/// Where an HCA goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The CA, and the port of it that becomes the card's first.
    pub end: End,
    card: Card,
}

impl Place {
    /// The number that a port of the CA has on the card. The same turns it back.
    fn renumber(&self, port: u8) -> u8 {
        match port {
            1 => self.end.port,
            _ if port == self.end.port => 1,
            _ => port,
        }
    }

    /// Whether the guest's driver gets this port of the fabric.
    fn drives(&self, end: End) -> bool {
        end.node == self.end.node && self.renumber(end.port) <= CARD_PORTS
    }
}

/// A fabric in which CAs are being chosen.
struct Choice<'a> {
    nodes: &'a [NodeSpec],
    cables: Vec<Vec<Cable>>,
}

impl<'a> Choice<'a> {
    fn new(topology: &'a Topology) -> Self {
        Self {
            nodes: &topology.nodes,
            cables: cables(topology.nodes.len(), &topology.links),
        }
    }

    fn cas(&self) -> impl Iterator<Item = usize> + '_ {
        (0..self.nodes.len())
            .filter(|&node| self.nodes[node].kind == Kind::Ca && !self.cables[node].is_empty())
    }

    /// A card is a poor stand-in for an aggregation node inside a switch, and changes least in a CA with one cable.
    fn misfit(&self, node: usize) -> (bool, bool) {
        let inside = |cable: &Cable| {
            let peer = &self.nodes[cable.peer.node];
            peer.is_switch() && peer.system_guid == self.nodes[node].system_guid
        };
        let cables = &self.cables[node];
        (cables.iter().any(inside), cables.len() > 1)
    }

    fn named(&self, names: &[String]) -> Result<Vec<usize>> {
        let cas: Vec<_> = self.cas().map(|node| (node, &self.nodes[node])).collect();
        let mut chosen = Vec::new();
        for name in names {
            let guid = named_guid(name);
            let has_port = |node: usize| {
                let address = |cable: &Cable| self.nodes[node].addresses[usize::from(cable.port)];
                (self.cables[node].iter()).any(|cable| Some(address(cable).guid) == guid)
            };
            let node = find_node(name, &cas, has_port)?.ok_or_else(|| {
                let example = &cas[0].1.description;
                Error::new(format!(
                    "there is no CA {name:?} to replace: name one such as {example:?}, or give its GUID"
                ))
            })?;
            if chosen.contains(&node) {
                let description = &self.nodes[node].description;
                return Err(Error::new(format!("{description:?} is named twice")));
            }
            chosen.push(node);
        }
        Ok(chosen)
    }

    /// Adds CAs until there are `count`, each the farthest from those before it, and on the first one's subnet if any
    /// is. Returns the first port of each, and how many links are not on that subnet.
    fn spread(&self, mut chosen: Vec<usize>, count: usize) -> (Vec<End>, usize) {
        let reached = subnet(self.nodes, &self.cables, self.cables[chosen[0]][0]);
        let on_subnet = |node: usize| self.cables[node].iter().find(|cable| reached[cable.link]);
        let mut distance = vec![Some(usize::MAX); self.nodes.len()];
        for index in 1..count {
            for (nearest, hops) in distance
                .iter_mut()
                .zip(hops(&self.cables, chosen[index - 1]))
            {
                *nearest = hops.min(*nearest);
            }
            if index == chosen.len() {
                let free = self.cas().filter(|node| !chosen.contains(node));
                let best = free.min_by_key(|&node| {
                    (
                        on_subnet(node).is_none(),
                        self.misfit(node),
                        Reverse(distance[node]),
                    )
                });
                chosen.extend(best);
            }
        }
        let first_port = |node: usize| End {
            node,
            port: on_subnet(node).unwrap_or(&self.cables[node][0]).port,
        };
        let out_of_reach = reached.iter().filter(|reached| !**reached).count();
        (chosen.into_iter().map(first_port).collect(), out_of_reach)
    }
}

impl Topology {
    /// A fabric whose first HCA replaces the CA `initiator`, or else the first.
    pub(super) fn new(
        nodes: Vec<NodeSpec>,
        links: Vec<LinkSpec>,
        initiator: Option<usize>,
        notes: Notes,
    ) -> Result<Self> {
        let topology = Self {
            nodes,
            links,
            hcas: Vec::new(),
            links_out_of_reach: 0,
            notes,
        };
        topology.place(&Hosts::default(), initiator)
    }

    /// The same fabric with these HCAs. If no CA is named, the first HCA stays where it is.
    pub fn with_hosts(self, hosts: &Hosts) -> Result<Self> {
        let first = self.hcas[0].end.node;
        self.place(hosts, Some(first))
    }

    fn place(mut self, hosts: &Hosts, initiator: Option<usize>) -> Result<Self> {
        let choice = Choice::new(&self);
        let first = (choice.cas())
            .min_by_key(|&node| (choice.misfit(node), Some(node) != initiator))
            .ok_or_else(|| Error::new("the fabric has no cabled CA for an HCA to replace"))?;
        let cas = choice.cas().count();
        let count = hosts.count()?.unwrap_or(USUAL_HCAS.min(cas));
        let mut chosen = choice.named(&hosts.names)?;
        if count > cas {
            return Err(Error::new(format!(
                "{count} HCAs need as many cabled CAs to replace, and the fabric has {cas}"
            )));
        } else if chosen.is_empty() {
            chosen.push(first);
        }
        let (ends, out_of_reach) = choice.spread(chosen, count);
        let cards = hosts
            .cards
            .iter()
            .copied()
            .cycle()
            .chain(std::iter::repeat(Card::default()));
        self.hcas = (ends
            .into_iter()
            .zip(cards)
            .map(|(end, card)| Place { end, card }))
        .collect();
        self.links_out_of_reach = out_of_reach;
        Ok(self)
    }

    /// The same fabric with these cards as its first HCAs.
    #[must_use]
    pub fn with_cards(mut self, cards: impl IntoIterator<Item = Card>) -> Self {
        for (hca, card) in self.hcas.iter_mut().zip(cards) {
            hca.card = card;
        }
        self
    }

    /// The card of each HCA.
    pub fn cards(&self) -> Vec<Card> {
        self.hcas.iter().map(|hca| hca.card).collect()
    }

    /// The rate of a link that ends at a card. Between two cards, it is the slower one's.
    fn card_rate(&self, link: &LinkSpec) -> Option<Rate> {
        let is_on_it = |hca: &&Place| link.ends.into_iter().any(|end| hca.drives(end));
        let cards = self.hcas.iter().filter(is_on_it);
        cards.map(|hca| hca.card.model.rate()).reduce(Rate::lower)
    }

    /// The fabric as it runs, with each card's identity, port numbers and rate in place of the CA's.
    pub(crate) fn built(&self) -> Self {
        let mut built = self.clone();
        for link in &mut built.links {
            link.rate = self.card_rate(link).unwrap_or(link.rate);
        }
        for hca in &mut built.hcas {
            let (spec, model) = (&mut built.nodes[hca.end.node], hca.card.model);
            (spec.vendor, spec.device, spec.model) = (MELLANOX, model.device(), Some(model));
            spec.addresses.swap(1, hca.end.port.into());
            let ends = built.links.iter_mut().flat_map(|link| &mut link.ends);
            for end in ends.filter(|end| end.node == hca.end.node) {
                end.port = hca.renumber(end.port);
            }
            hca.end.port = 1;
        }
        built
    }

    /// What the HCAs change in the fabric, and what they cannot reach.
    pub(super) fn notes_on_hcas(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if !self.is_one_subnet() {
            notes.push(format!(
                "the file holds separate subnets, which only hosts join: \
                 {} of the {} links are out of reach of an SM on port 1 of hca 0",
                self.links_out_of_reach,
                self.links.len()
            ));
        }
        for (index, hca) in self.hcas.iter().enumerate() {
            let name = &self.nodes[hca.end.node].description;
            let mut note = |text: String| notes.push(format!("hca {index} {name:?}: {text}"));
            if hca.end.port != 1 {
                note(format!("ports 1 and {} change places", hca.end.port));
            }
            let mut has_more_ports = false;
            for link in &self.links {
                for end in link.ends.into_iter().filter(|end| end.node == hca.end.node) {
                    let (port, old) = (hca.renumber(end.port), link.rate);
                    has_more_ports |= !hca.drives(end);
                    let new = self.card_rate(link).filter(|_| hca.drives(end));
                    if let Some(new) = new.filter(|&new| new != old && old != Rate::default()) {
                        note(format!(
                            "port {port} runs at the card's {new}, in place of the file's {old}"
                        ));
                    }
                }
            }
            if has_more_ports {
                note(
                    "the guest drives ports 1 and 2, and the emulator answers on the others".into(),
                );
            }
        }
        notes
    }
}
