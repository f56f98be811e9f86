// SPDX-License-Identifier: GPL-2.0

//! Reads a topology file line by line, and decides which lines are the fabric's.
//!
//! Any text may stand above and below the fabric. Inside it, a line that is not understood may be a damaged one, so
//! only `ibnetdiscover`'s own warnings and a pager's marks are passed over.

use super::cursor::{self, excerpt};
use super::line::{self, Line, Preamble};
use super::{build::Builder, notes::Topic, ports, source, Topology};
use crate::{Error, Result};
use std::io::Read;

#[derive(Default)]
struct Parser {
    builder: Builder,
    table: ports::Table,
    preamble: Preamble,
    /// The first setting that no node has taken yet.
    preamble_line: Option<usize>,
    initiator: Option<u64>,
    /// Whether a line of the fabric has come.
    started: bool,
    /// The first foreign line after the start, or else the last before it, with its start.
    foreign: Option<(usize, String)>,
}

pub fn parse(input: impl Read) -> Result<Topology> {
    let mut parser = Parser::default();
    let unterminated = source::for_each_line(input, |number, text| parser.line(number, text))?;
    if !parser.started {
        let message = "no nodes: expected the output of ibnetdiscover";
        return Err(match parser.foreign {
            Some((line, text)) => Error::at_line(line, format!("{message}, found {text:?}")),
            None => Error::new(message),
        });
    }
    if let Some(line) = parser.preamble_line {
        return Err(parser.not_understood().unwrap_or_else(|| {
            Error::at_line(line, "no node follows this setting: is the file cut short?")
        }));
    }
    if !parser.table.is_empty() {
        parser.table.build(&mut parser.builder)?;
    }
    parser.builder.finish(parser.initiator, unterminated)
}

impl Parser {
    fn line(&mut self, number: usize, whole: &str) -> Result<()> {
        let at_line = |message| Error::at_line(number, message);
        let text = source::without_pager_marks(whole);
        let line = line::parse(text, &mut self.preamble).map_err(at_line)?;
        match line {
            Line::Nothing => {}
            Line::Initiator(guid) => self.initiator = Some(guid),
            Line::Foreign => self.skip(number, text),
            _ => {
                // A port with no node above it: what was skipped there was meant to be the node.
                let damaged = self.started || matches!(line, Line::Port(_));
                if let Some(error) = self.not_understood().filter(|_| damaged) {
                    return Err(error);
                }
                (self.started, self.foreign) = (true, None);
                self.take(number, line).map_err(at_line)?;
            }
        }
        Ok(())
    }

    fn skip(&mut self, number: usize, text: &str) {
        let end = text.char_indices().nth(40).map_or(text.len(), |(at, _)| at);
        let (start, notes) = (&text[..end], &mut self.builder.notes);
        notes.at_line(
            number,
            Topic::SkippedLine,
            format_args!("skipped {start:?}"),
        );
        if !source::is_diagnostic(text) && (self.foreign.is_none() || !self.started) {
            self.foreign = Some((number, start.into()));
        }
    }

    fn not_understood(&self) -> Option<Error> {
        let (line, text) = self.foreign.as_ref()?;
        let found = excerpt(text);
        let message = format!("expected a node, a port or a setting, found {found}");
        Some(Error::at_line(*line, message))
    }

    fn take(&mut self, number: usize, line: Line<'_>) -> cursor::Result<()> {
        let in_usual_form = self.builder.has_nodes() || self.preamble_line.is_some();
        match line {
            Line::Row(row) if !in_usual_form => self.table.add(number, &row, &mut self.builder),
            _ if matches!(line, Line::Row(_)) || !self.table.is_empty() => Err(
                "the file mixes the output of ibnetdiscover with that of ibnetdiscover -p".into(),
            ),
            Line::Node(node) => {
                self.preamble_line = None;
                let preamble = std::mem::take(&mut self.preamble);
                self.builder.node(number, preamble, &node)
            }
            Line::Port(port) if self.builder.has_nodes() && self.preamble_line.is_none() => {
                self.builder.port(number, &port)
            }
            Line::Port(_) => Err("a port with no Switch, Ca or Rt line above it".into()),
            _ => {
                self.preamble_line.get_or_insert(number);
                Ok(())
            }
        }
    }
}
