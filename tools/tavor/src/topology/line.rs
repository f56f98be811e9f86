// SPDX-License-Identifier: GPL-2.0

//! The syntax of one line of `ibnetdiscover` output.

use super::{Kind, Rate, MAX_NODE_PORTS};
use crate::mad::FIRST_MULTICAST_LID;

type Result<T> = std::result::Result<T, String>;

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
    pub rate: Option<Rate>,
}

pub enum Line<'a> {
    /// A blank line, a comment or a heading.
    Nothing,
    /// `# Initiated from node GUID`
    Initiator(u64),
    /// A setting, which went into the preamble.
    Setting,
    Node(NodeLine<'a>),
    Port(PortLine<'a>),
}

pub fn parse<'a>(text: &'a str, preamble: &mut Preamble) -> Result<Line<'a>> {
    let mut cursor = Cursor(text.trim());
    if cursor.0.is_empty() || cursor.eat('#') {
        let initiator = after(cursor.0, "node").filter(|_| after(cursor.0, "initiated").is_some());
        return Ok(initiator
            .and_then(hex)
            .map_or(Line::Nothing, Line::Initiator));
    }
    if cursor.0.starts_with('[') {
        return cursor.port_line().map(Line::Port);
    }
    let word = cursor.word().to_ascii_lowercase();
    let kind = match word.as_str() {
        "switch" => Kind::Switch,
        "ca" | "hca" => Kind::Ca,
        "rt" | "router" => Kind::Router,
        // The headings of `ibnetdiscover --grouping`.
        "chassis" | "non-chassis" | "hostname" => return Ok(Line::Nothing),
        _ if cursor.eat('=') => return cursor.setting(&word, preamble).map(|()| Line::Setting),
        _ => {
            return Err(format!(
                "expected a node, a port or a setting, found {}",
                excerpt(text)
            ))
        }
    };
    cursor.node_line(kind).map(Line::Node)
}

/// Quotes the start of some input for a message.
pub fn excerpt(text: &str) -> String {
    match text.trim() {
        "" => "the end of the line".into(),
        text => format!("{:?}", text.chars().take(40).collect::<String>()),
    }
}

pub fn hex(word: &str) -> Option<u64> {
    let digits = word.strip_prefix("0x").or(word.strip_prefix("0X"));
    u64::from_str_radix(digits.unwrap_or(word), 16).ok()
}

/// The word that follows the first `key`.
fn after<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut words = text.split_whitespace();
    words.find(|word| word.eq_ignore_ascii_case(key))?;
    Some(words.next().unwrap_or_default())
}

/// The `lid N lmc N` in part of a comment; zero where it has none.
fn lid_and_lmc(text: &str) -> Result<(u16, u8)> {
    let number = |key, max| match after(text, key) {
        None => Ok(0),
        Some(word) => (word.parse().ok().filter(|value| *value <= max))
            .ok_or_else(|| format!("expected a {key} from 0 to {max}, found {}", excerpt(word))),
    };
    Ok((
        number("lid", FIRST_MULTICAST_LID - 1)?,
        number("lmc", 7)? as u8,
    ))
}

/// A comment, cut at its description. That may itself hold quotes, so it runs to the last one.
struct Comment<'a> {
    before: &'a str,
    description: Option<&'a str>,
    after: &'a str,
}

/// What is left of a line. Every step skips white space first.
struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn expected(&self, what: &str) -> String {
        format!("expected {what}, found {}", excerpt(self.0))
    }

    fn eat(&mut self, mark: char) -> bool {
        let rest = self.0.trim_start().strip_prefix(mark);
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    fn expect(&mut self, mark: char) -> Result<()> {
        self.eat(mark)
            .then_some(())
            .ok_or_else(|| self.expected(&format!("'{mark}'")))
    }

    fn word(&mut self) -> &'a str {
        let text = self.0.trim_start();
        let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '-');
        let (word, rest) = text.split_at(end.unwrap_or(text.len()));
        self.0 = rest;
        word
    }

    fn value<T>(&mut self, what: &str, convert: impl Fn(&str) -> Option<T>) -> Result<T> {
        let start = Cursor(self.0);
        convert(self.word()).ok_or_else(|| start.expected(what))
    }

    fn hex<T: TryFrom<u64>>(&mut self, what: &str) -> Result<T> {
        self.value(what, |word| hex(word)?.try_into().ok())
    }

    fn port_number(&mut self) -> Result<u8> {
        let valid = |port: &u8| (1..=MAX_NODE_PORTS).contains(port);
        self.value("a number from 1 to 254", |word| {
            word.parse().ok().filter(valid)
        })
    }

    fn name(&mut self) -> Result<&'a str> {
        self.expect('"')?;
        let (name, rest) = self
            .0
            .split_once('"')
            .ok_or("a node's name has no closing quote")?;
        self.0 = rest;
        Ok(name.trim())
    }

    fn bracketed_guid(&mut self) -> Result<Option<u64>> {
        if !self.eat('(') {
            return Ok(None);
        }
        let guid = self.hex("a GUID")?;
        self.expect(')').map(|()| Some(guid))
    }

    /// `[port]`, then a chassis's `[ext port]` and the `(guid)`, if they are there.
    fn port(&mut self) -> Result<(u8, Option<u64>)> {
        self.expect('[')?;
        let port = self.port_number()?;
        self.expect(']')?;
        if self.eat('[') {
            self.value("\"ext\"", |word| {
                word.eq_ignore_ascii_case("ext").then_some(())
            })?;
            self.word();
            self.expect(']')?;
        }
        Ok((port, self.bracketed_guid()?))
    }

    /// The end of a line: suffixes such as `w=2`, which are skipped, then the comment.
    fn comment(&mut self) -> Result<Comment<'a>> {
        let (suffixes, text) = self.0.split_once('#').unwrap_or((self.0, ""));
        if !suffixes.split_whitespace().all(|word| word.contains('=')) {
            return Err(self.expected("'#' or the end of the line"));
        }
        let Some((before, rest)) = text.split_once('"') else {
            return Ok(Comment {
                before: text,
                description: None,
                after: text,
            });
        };
        let (description, after) = rest
            .rsplit_once('"')
            .ok_or("a description has no closing quote")?;
        Ok(Comment {
            before,
            description: Some(description),
            after,
        })
    }

    fn setting(&mut self, key: &str, preamble: &mut Preamble) -> Result<()> {
        match key {
            "vendid" => preamble.vendor = Some(self.hex("a vendor ID")?),
            "devid" => preamble.device = Some(self.hex("a device ID")?),
            "sysimgguid" => preamble.system_guid = Some(self.hex("a GUID")?),
            "switchguid" | "caguid" | "hcaguid" | "rtguid" => {
                preamble.guid = Some(self.hex("a GUID")?);
                preamble.port_guid = self.bracketed_guid()?;
            }
            _ => return Err(format!("unknown setting {}", excerpt(key))),
        }
        self.comment().map(drop)
    }

    fn node_line(&mut self, kind: Kind) -> Result<NodeLine<'a>> {
        let (ports, name, comment) = (self.port_number()?, self.name()?, self.comment()?);
        Ok(NodeLine {
            kind,
            ports,
            name,
            description: comment.description,
            enhanced_port0: after(comment.after, "enhanced").is_some(),
            lid: lid_and_lmc(comment.after)?,
        })
    }

    fn port_line(&mut self) -> Result<PortLine<'a>> {
        let ((port, guid), peer) = (self.port()?, self.name()?);
        let ((peer_port, peer_guid), comment) = (self.port()?, self.comment()?);
        Ok(PortLine {
            port,
            guid,
            peer,
            peer_port,
            peer_guid,
            lid: lid_and_lmc(comment.before)?,
            rate: comment.after.split_whitespace().find_map(Rate::parse),
        })
    }
}
