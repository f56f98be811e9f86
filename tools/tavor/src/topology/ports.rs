// SPDX-License-Identifier: GPL-2.0

//! The output of `ibnetdiscover --ports`, which has a line for each port and none for a node.

use super::cursor::{self, excerpt, Cursor};
use super::line::{NodeLine, PortLine, Preamble, RateWords};
use super::notes::Topic;
use super::{build::Builder, rate::PartialRate, Kind, Topology};
use crate::{mad::Block, Error, Result};
use std::collections::{HashMap, HashSet};

/// `CA 10 1 0x02aa000000000011`
#[derive(Clone, Copy)]
struct Side {
    kind: Kind,
    lid: u16,
    port: u8,
    guid: u64,
}

/// `CA 10 1 0x11 4x HDR - SW 1 1 0x100 ( 'host' - 'switch' )`, or `SW 1 4 0x100 4x ??? 'switch'` with no cable.
pub struct Row<'a> {
    own: Side,
    rate: RateWords,
    peer: Option<Side>,
    description: &'a str,
    /// A width or speed that `ibnetdiscover` could not name.
    unknown: Option<&'a str>,
}

fn kind(word: &str) -> Option<Kind> {
    let kinds = [("CA", Kind::Ca), ("SW", Kind::Switch), ("RT", Kind::Router)];
    let known = kinds.iter().find(|kind| kind.0.eq_ignore_ascii_case(word));
    known.map(|kind| kind.1)
}

pub fn starts_like_a_row(text: &str) -> bool {
    let mut cursor = Cursor(text);
    kind(cursor.letters()).is_some() && !cursor.digits().is_empty() && !cursor.digits().is_empty()
}

fn side(cursor: &mut Cursor<'_>) -> cursor::Result<Side> {
    let start = *cursor;
    Ok(Side {
        kind: kind(cursor.letters()).ok_or_else(|| start.expected("CA, SW or RT"))?,
        lid: cursor::lid(cursor.word())?,
        port: cursor.port_number()?,
        guid: cursor.hex("a GUID")?,
    })
}

pub fn row(mut cursor: Cursor<'_>) -> cursor::Result<Row<'_>> {
    let own = side(&mut cursor)?;
    let (mut offered, mut unknown) = (PartialRate::default(), None);
    for word in cursor
        .take_while(|c| c.is_alphanumeric() || c.is_whitespace() || c == '?')
        .split_whitespace()
    {
        match PartialRate::parse(word) {
            Some(part) => offered = offered.or(part),
            None => unknown = Some(word),
        }
    }
    let peer = cursor.eat('-').then(|| side(&mut cursor)).transpose()?;
    let mut names = cursor.0.trim();
    if peer.is_some() {
        let inside = names.strip_prefix('(').and_then(|n| n.strip_suffix(')'));
        names = inside.unwrap_or_default().trim();
    }
    let names = names.strip_prefix('\'').and_then(|n| n.strip_suffix('\''));
    let names = names.ok_or_else(|| cursor.expected("descriptions in single quotes"))?;
    Ok(Row {
        own,
        rate: RateWords {
            active: offered.whole(),
            offered,
        },
        peer,
        description: match peer {
            Some(_) => first_description(names)?,
            None => names,
        },
        unknown: unknown.filter(|_| peer.is_some()),
    })
}

/// The first half of `host' - 'switch`.
fn first_description(names: &str) -> cursor::Result<&str> {
    let mut ends = names.match_indices('\'').map(|(at, _)| at).filter(|at| {
        let mut rest = Cursor(&names[at + 1..]);
        rest.eat('-') && rest.eat('\'')
    });
    match (ends.next(), ends.next()) {
        (Some(end), None) => Ok(&names[..end]),
        _ => Err(format!("expected two descriptions in {}", excerpt(names))),
    }
}

struct Cable {
    line: usize,
    port: u8,
    peer: (Kind, u64, u8),
    rate: RateWords,
}

/// What has one port GUID: a whole switch, or one port of another node.
struct Owner {
    line: usize,
    /// With the highest port number so far.
    side: Side,
    description: String,
    cables: Vec<Cable>,
}

/// The rows so far. They become nodes only at the end, when all the ports of each host are known.
#[derive(Default)]
pub struct Table {
    owners: Vec<Owner>,
    by_guid: HashMap<u64, usize>,
    rows: usize,
}

impl Table {
    pub fn is_empty(&self) -> bool {
        self.rows == 0
    }

    pub fn add(&mut self, line: usize, row: &Row<'_>, out: &mut Builder) -> cursor::Result<()> {
        let Row { own, .. } = *row;
        self.rows += 1;
        // A host has an owner for each of its ports, so the count of nodes is checked in full only later.
        Topology::check_size(self.owners.len() / 4, self.rows)?;
        if row.description.len() > size_of::<Block>() {
            return Err(super::build::LONG_DESCRIPTION.into());
        }
        let index = *self.by_guid.entry(own.guid).or_insert_with(|| {
            self.owners.push(Owner {
                line,
                side: own,
                description: row.description.into(),
                cables: Vec::new(),
            });
            self.owners.len() - 1
        });
        let owner = &mut self.owners[index];
        let same = (owner.side.kind, owner.side.lid) == (own.kind, own.lid)
            && owner.description == row.description
            && (own.kind == Kind::Switch || owner.side.port == own.port);
        if !same {
            let (guid, other) = (own.guid, owner.line);
            return Err(format!("port GUID {guid:#x} is also on line {other}"));
        }
        owner.side.port = owner.side.port.max(own.port);
        owner.cables.extend(row.peer.map(|peer| Cable {
            line,
            port: own.port,
            peer: (peer.kind, peer.guid, peer.port),
            rate: row.rate,
        }));
        out.note_unknown(line, row.unknown);
        Ok(())
    }

    /// Hands the rows to `out` as the usual form would list them: switches first, and each node's ports in order.
    pub fn build(mut self, out: &mut Builder) -> Result<()> {
        out.notes.add(
            Topic::Fabric,
            "this form has no node GUIDs, device IDs or LMCs, and no ports after the last that it lists; \
             a host's node GUID is worked out from its port GUIDs",
        );
        for owner in &mut self.owners {
            owner.cables.sort_by_key(|cable| cable.port);
        }
        let nodes = self.nodes();
        let mut node_guids = HashMap::new();
        for (guid, owners) in &nodes {
            node_guids.extend(owners.iter().map(|owner| (owner.side.guid, *guid)));
        }
        for (guid, owners) in &nodes {
            let (first, last) = (owners[0], owners[owners.len() - 1]);
            let node = NodeLine {
                kind: first.side.kind,
                ports: last.side.port,
                name: &name(first.side.kind, *guid),
                description: Some(&first.description),
                enhanced_port0: false,
                lid: (first.side.lid, 0),
            };
            (out.node(first.line, Preamble::default(), &node))
                .map_err(|message| Error::at_line(first.line, message))?;
            for Owner { side, cables, .. } in owners {
                for cable in cables {
                    let (kind, peer_guid, peer_port) = cable.peer;
                    let port = PortLine {
                        port: cable.port,
                        guid: Some(side.guid),
                        peer: &name(kind, *node_guids.get(&peer_guid).unwrap_or(&peer_guid)),
                        peer_port,
                        peer_guid: Some(peer_guid),
                        lid: (side.lid, 0),
                        rate: cable.rate,
                        unknown: None,
                    };
                    (out.port(cable.line, &port))
                        .map_err(|message| Error::at_line(cable.line, message))?;
                }
            }
        }
        Ok(())
    }

    /// Each node's GUID and owners.
    ///
    /// Up to ConnectX-3, a port's GUID is its node's, which is even, plus the port's number. Later cards show a node
    /// for each port, with that port's GUID.
    fn nodes(&self) -> Vec<(u64, Vec<&Owner>)> {
        let mut nodes: Vec<(u64, Vec<&Owner>)> = Vec::new();
        let mut known = HashMap::new();
        for owner in &self.owners {
            let base = match owner.side.kind {
                Kind::Switch => owner.side.guid,
                _ => owner.side.guid.wrapping_sub(owner.side.port.into()),
            };
            let key = (owner.side.kind as u8, base, &owner.description);
            let index = *known.entry(key).or_insert(nodes.len());
            match nodes.get_mut(index) {
                Some((_, owners)) => owners.push(owner),
                None => nodes.push((base, vec![owner])),
            }
        }
        let mut taken: HashSet<_> = self.by_guid.keys().copied().collect();
        for (guid, owners) in &mut nodes {
            owners.sort_by_key(|owner| owner.side.port);
            let lone = owners.len() == 1 && owners[0].side.port == 1;
            if (lone && *guid % 2 != 0) || !taken.insert(*guid) {
                *guid = owners[0].side.guid;
            }
        }
        nodes.sort_by_key(|(_, owners)| owners[0].side.kind != Kind::Switch);
        nodes
    }
}

fn name(kind: Kind, guid: u64) -> String {
    format!("{}-{guid:016x}", kind.letter())
}
