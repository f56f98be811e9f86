// SPDX-License-Identifier: GPL-2.0

//! The syntax of one line of `ibnetdiscover` output, or of a file for `ibsim`.

use super::cursor::{self, excerpt, hex, Cursor, Result};
use super::rate::{PartialRate, Rate, Speed, Width};
use super::{ports, Kind};
use crate::mad::Block;

/// The `name=value` lines ahead of a node.
#[derive(Default)]
pub struct Preamble {
    pub vendor: Option<u32>,
    pub device: Option<u16>,
    pub system_guid: Option<u64>,
    pub guid: Option<u64>,
    pub port_guid: Option<u64>,
}

/// `Switch 36 "S-1234" # "description" enhanced port 0 lid 1 lmc 0`
pub struct NodeLine<'a> {
    pub kind: Kind,
    pub ports: u8,
    pub name: &'a str,
    pub description: Option<&'a str>,
    pub enhanced_port0: bool,
    pub lid: (u16, u8),
}

/// `[1](guid) "S-1234"[7](guid) # lid 2 lmc 0 "peer's description" lid 1 4xNDR`
pub struct PortLine<'a> {
    pub port: u8,
    pub guid: Option<u64>,
    pub peer: &'a str,
    pub peer_port: u8,
    pub peer_guid: Option<u64>,
    pub lid: (u16, u8),
    pub rate: RateWords,
    /// A word that seems to be about the rate, but names none.
    pub unknown: Option<&'a str>,
}

/// What one end says of a link's rate.
#[derive(Clone, Copy, Default)]
pub struct RateWords {
    /// A word such as `4xNDR`.
    pub active: Option<Rate>,
    /// Words such as `4x`, `QDR` and `w=12`, which say what this end can do.
    pub offered: PartialRate,
}

pub enum Line<'a> {
    /// A blank line, a comment or a heading.
    Nothing,
    /// Text that does not even start like a line of a topology.
    Foreign,
    /// `# Initiated from node GUID`
    Initiator(u64),
    /// A setting, which went into the preamble.
    Setting,
    Node(NodeLine<'a>),
    Port(PortLine<'a>),
    /// A line of `ibnetdiscover --ports`.
    Row(ports::Row<'a>),
}

/// Parses a line that has no white space around it.
pub fn parse<'a>(text: &'a str, preamble: &mut Preamble) -> Result<Line<'a>> {
    let mut cursor = Cursor(text);
    if text.is_empty() || cursor.eat('#') {
        let initiator = after(cursor.0, "initiated").and_then(|_| after(cursor.0, "node"));
        return Ok(initiator
            .and_then(hex)
            .map_or(Line::Nothing, Line::Initiator));
    }
    if starts_like_a_port(text) {
        return port_line(cursor).map(Line::Port);
    }
    if ports::starts_like_a_row(text) {
        return ports::row(cursor).map(Line::Row);
    }
    // Only letters, because a lost tab leaves `Switch36`.
    let word = cursor.letters();
    let kind = match word.to_ascii_lowercase().as_str() {
        "switch" => Kind::Switch,
        "ca" | "hca" => Kind::Ca,
        "rt" | "router" => Kind::Router,
        // The headings of `ibnetdiscover --grouping`.
        "chassis" | "hostname" => return Ok(Line::Nothing),
        "non" if cursor.word().eq_ignore_ascii_case("-chassis") => return Ok(Line::Nothing),
        key if cursor.eat('=') => return setting(cursor, key, preamble),
        _ if matches!(word, "include" | "do") && cursor.0.starts_with([' ', '\t', '"']) => {
            return Err(format!("ibsim's directive {word:?} is not supported"))
        }
        _ => return Ok(Line::Foreign),
    };
    let mut ahead = cursor;
    if ahead.digits().is_empty() || ahead.peek().is_some_and(char::is_alphabetic) {
        return Ok(Line::Foreign);
    }
    node_line(cursor, kind).map(Line::Node)
}

/// Tells `[1] "leaf"[2]` from a prompt such as `[root@host ~]#`, and from a shell's `[1]+ Done`.
fn starts_like_a_port(text: &str) -> bool {
    let mut cursor = Cursor(text);
    if !cursor.eat('[') {
        return false;
    }
    let numbered = !cursor.digits().is_empty() && cursor.eat(']');
    (cursor.peek()).is_none_or(|next| numbered && "\"“([".contains(next))
}

/// The word that follows the first `key`.
fn after<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut words = text.split_whitespace();
    words.find(|word| word.eq_ignore_ascii_case(key))?;
    Some(words.next().unwrap_or_default())
}

/// The `lid N lmc N` in part of a comment; zero where it has none.
fn lid_and_lmc(text: &str) -> Result<(u16, u8)> {
    let lmc = |word: &str| {
        (word.parse().ok().filter(|lmc| *lmc <= 7))
            .ok_or_else(|| format!("expected a lmc from 0 to 7, found {}", excerpt(word)))
    };
    Ok((
        after(text, "lid").map_or(Ok(0), cursor::lid)?,
        after(text, "lmc").map_or(Ok(0), lmc)?,
    ))
}

/// The end of a line, cut at the `#` and at the description. That may itself hold quotes, so it runs to the last one.
struct Tail<'a> {
    /// Words such as `w=12` and `4xQDR`, ahead of the `#`.
    options: &'a str,
    before: &'a str,
    description: Option<&'a str>,
    after: &'a str,
}

fn tail(cursor: Cursor<'_>) -> Result<Tail<'_>> {
    let (options, comment) = cursor.0.split_once('#').unwrap_or((cursor.0, ""));
    let is_option = |word: &str| word.contains('=') || PartialRate::parse(word).is_some();
    if !options.split_whitespace().all(is_option) {
        return Err(cursor.expected("'#' or the end of the line"));
    }
    let (before, description, after) = match comment.split_once('"') {
        None => (comment, None, comment),
        Some((before, rest)) => {
            let (description, after) =
                (rest.rsplit_once('"')).ok_or("a description has no closing quote")?;
            (before, Some(description), after)
        }
    };
    Ok(Tail {
        options,
        before,
        description,
        after,
    })
}

fn setting<'a>(mut cursor: Cursor<'a>, key: &str, preamble: &mut Preamble) -> Result<Line<'a>> {
    match key {
        "vendid" => preamble.vendor = Some(cursor.hex("a vendor ID")?),
        "devid" => preamble.device = Some(cursor.hex("a device ID")?),
        "sysimgguid" => preamble.system_guid = Some(cursor.hex("a GUID")?),
        "switchguid" | "switchguids" | "caguid" | "hcaguid" | "hcaguids" | "rtguid" => {
            preamble.guid = Some(cursor.hex("a GUID")?);
            preamble.port_guid = cursor.bracketed_guid()?;
        }
        "width" | "speed" | "extspeed" | "module" => {
            return Err(format!("ibsim's setting {key:?} is not supported"))
        }
        _ => return Ok(Line::Foreign),
    }
    tail(cursor).map(|_| Line::Setting)
}

fn node_line(mut cursor: Cursor<'_>, kind: Kind) -> Result<NodeLine<'_>> {
    let (ports, name, tail) = (cursor.port_number()?, cursor.name()?, tail(cursor)?);
    Ok(NodeLine {
        kind,
        ports,
        name,
        description: (tail.description).or_else(|| bare_description(name, tail.after)),
        enhanced_port0: after(tail.after, "enhanced").is_some(),
        lid: lid_and_lmc(tail.after)?,
    })
}

/// OFED 1.1 printed no quotes around a description. After a name that a person chose, such text is only a comment.
fn bare_description<'a>(name: &str, comment: &'a str) -> Option<&'a str> {
    let printed = name.len() == "S-0123456789abcdef".len() && guid_in_name(name).is_some();
    let ends = [" enhanced port 0", " base port 0", " port 0 lid", " lid "];
    let end = ends.iter().filter_map(|end| comment.find(end)).min();
    let text = comment[..end.unwrap_or(comment.len())].trim();
    (printed && (1..=size_of::<Block>()).contains(&text.len())).then_some(text)
}

/// The GUID in a name such as `S-0002c90200000001`.
pub fn guid_in_name(name: &str) -> Option<u64> {
    let rest = name.strip_prefix(['S', 'H', 'R', 's', 'h', 'r'])?;
    hex(rest.strip_prefix('-')?)
}

/// `[port]`, then a chassis's `[ext port]` and the `(guid)`, if they are there.
fn port(cursor: &mut Cursor<'_>) -> Result<(u8, Option<u64>)> {
    cursor.expect('[')?;
    let port = cursor.port_number()?;
    cursor.expect(']')?;
    if cursor.eat('[') {
        cursor.value("\"ext\"", |word| {
            word.eq_ignore_ascii_case("ext").then_some(())
        })?;
        cursor.word();
        cursor.expect(']')?;
    }
    Ok((port, cursor.bracketed_guid()?))
}

fn port_line(mut cursor: Cursor<'_>) -> Result<PortLine<'_>> {
    let ((number, guid), peer) = (port(&mut cursor)?, cursor.name()?);
    let ((peer_port, peer_guid), tail) = (port(&mut cursor)?, tail(cursor)?);
    let (rate, unknown) = rate_words(&tail);
    Ok(PortLine {
        port: number,
        guid,
        peer,
        peer_port,
        peer_guid,
        lid: lid_and_lmc(tail.before)?,
        rate,
        unknown,
    })
}

fn rate_words<'a>(tail: &Tail<'a>) -> (RateWords, Option<&'a str>) {
    let (options, comment) = (
        tail.options.split_whitespace(),
        tail.after.split_whitespace(),
    );
    let mut rate = RateWords {
        active: comment.clone().chain(options.clone()).find_map(Rate::parse),
        offered: PartialRate::default(),
    };
    if rate.active.is_some() {
        return (rate, None);
    }
    let is_about_rate = |word: &&str| {
        let lanes = word.split_once(['x', 'X']).map(|(lanes, _)| lanes);
        word.contains(['=', '?'])
            || lanes.and_then(Width::of_lanes).is_some()
            || PartialRate::parse(word).is_some()
    };
    // In a person's own words, such as "2x faster", nothing short of a whole rate counts.
    let printed = comment.clone().all(|word| {
        let known = ["lid", "lmc", "slot", "(scp)"];
        is_about_rate(&word)
            || word.parse::<u32>().is_ok()
            || known.iter().any(|known| known.eq_ignore_ascii_case(word))
    });
    let mut unknown = None;
    for word in options.chain(comment.filter(|word| printed && is_about_rate(word))) {
        match offer(word) {
            Some(part) => {
                rate.offered = PartialRate {
                    // `e=` names a faster speed than the `s=` beside it.
                    speed: rate.offered.speed.max(part.speed),
                    ..rate.offered.or(part)
                }
            }
            None => unknown = unknown.or(Some(word)),
        }
    }
    (rate, unknown)
}

/// Parses `4x`, `QDR`, or one of `ibsim`'s options, whose values are PortInfo's masks.
fn offer(word: &str) -> Option<PartialRate> {
    let Some((key, value)) = word.split_once('=') else {
        return PartialRate::parse(word);
    };
    let (mask, mut part) = (value.parse().ok()?, PartialRate::default());
    match key {
        // ibsim's examples give lanes: "w=(1|4|12)". As masks, 1 and 12 mean the same.
        "w" | "W" if mask == 4 => part.width = Width::of_lanes(value),
        "w" | "W" => part.width = Some(Width::best_of(mask)?),
        "s" | "S" => part.speed = Some(Speed::best_of(mask, 0)?),
        "e" | "E" => part.speed = Speed::best_of(0, mask),
        // VLCap, from `ibnetdiscover --full`.
        "v" | "V" => {}
        _ => return None,
    }
    Some(part)
}
