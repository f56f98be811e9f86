// SPDX-License-Identifier: GPL-2.0

//! The words, numbers and marks that the lines of a topology file are made of.

use super::MAX_NODE_PORTS;
use crate::mad::{FIRST_MULTICAST_LID, PERMISSIVE_LID};

/// The error is a sentence, to which the caller adds the line's number.
pub type Result<T> = std::result::Result<T, String>;

/// The longest name of a node, in bytes.
const MAX_NAME: usize = 1024;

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

/// A unicast LID, or the permissive one, which a port shows until an SM has given it its own.
pub fn lid(word: &str) -> Result<u16> {
    let valid = |lid: &u16| *lid < FIRST_MULTICAST_LID || *lid == PERMISSIVE_LID;
    word.parse().ok().filter(valid).ok_or_else(|| {
        let last = FIRST_MULTICAST_LID - 1;
        format!("expected a lid from 0 to {last}, found {}", excerpt(word))
    })
}

/// What is left of a line. Every step skips white space first.
#[derive(Clone, Copy)]
pub struct Cursor<'a>(pub &'a str);

impl<'a> Cursor<'a> {
    pub fn expected(&self, what: &str) -> String {
        format!("expected {what}, found {}", excerpt(self.0))
    }

    pub fn peek(&self) -> Option<char> {
        self.0.trim_start().chars().next()
    }

    pub fn eat(&mut self, mark: char) -> bool {
        let rest = self.0.trim_start().strip_prefix(mark);
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    pub fn expect(&mut self, mark: char) -> Result<()> {
        self.eat(mark)
            .then_some(())
            .ok_or_else(|| self.expected(&format!("'{mark}'")))
    }

    pub fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let text = self.0.trim_start();
        let (taken, rest) = text.split_at(text.find(|c| !wanted(c)).unwrap_or(text.len()));
        self.0 = rest;
        taken
    }

    pub fn letters(&mut self) -> &'a str {
        self.take_while(|c| c.is_ascii_alphabetic())
    }

    pub fn digits(&mut self) -> &'a str {
        self.take_while(|c| c.is_ascii_digit())
    }

    pub fn word(&mut self) -> &'a str {
        self.take_while(|c| c.is_ascii_alphanumeric() || c == '-')
    }

    pub fn value<T>(&mut self, what: &str, convert: impl Fn(&str) -> Option<T>) -> Result<T> {
        let start = *self;
        convert(self.word()).ok_or_else(|| start.expected(what))
    }

    pub fn hex<T: TryFrom<u64>>(&mut self, what: &str) -> Result<T> {
        self.value(what, |word| hex(word)?.try_into().ok())
    }

    pub fn port_number(&mut self) -> Result<u8> {
        let valid = |port: &u8| (1..=MAX_NODE_PORTS).contains(port);
        self.value("a number from 1 to 254", |word| {
            word.parse().ok().filter(valid)
        })
    }

    /// A node's name, in double quotes.
    pub fn name(&mut self) -> Result<&'a str> {
        self.expect('"')?;
        let (name, rest) = (self.0.split_once('"')).ok_or("a node's name has no closing quote")?;
        if name.len() > MAX_NAME {
            return Err(format!("the name is past the limit of {MAX_NAME} bytes"));
        }
        self.0 = rest;
        Ok(name.trim())
    }

    pub fn bracketed_guid(&mut self) -> Result<Option<u64>> {
        if !self.eat('(') {
            return Ok(None);
        }
        let guid = self.hex("a GUID")?;
        self.expect(')').map(|()| Some(guid))
    }
}
