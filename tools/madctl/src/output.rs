// SPDX-License-Identifier: GPL-2.0

//! Rows of named values, as lines of text or as JSON. Both have the same names.

use anyhow::Result;
use serde::{ser::SerializeMap, Serialize, Serializer};
use std::{
    borrow::Cow,
    fmt::{self, Display},
    io::{stdout, BufWriter, StdoutLock, Write},
};

#[derive(Clone, Serialize)]
#[serde(untagged)]
enum Value {
    Number(u64),
    /// In JSON its name ends in `_ms`.
    Millis(u32),
    /// In JSON its name ends in `_us`.
    Micros(u64),
    Text(String),
    List(Vec<String>),
    /// Text shows the name alone, and only if it is set.
    Flag(bool),
}

#[derive(Clone, Default)]
pub struct Row(Vec<(Cow<'static, str>, Value)>);

impl Row {
    fn with(&mut self, name: impl Into<Cow<'static, str>>, value: Value) -> &mut Self {
        self.0.push((name.into(), value));
        self
    }

    pub fn number(&mut self, name: impl Into<Cow<'static, str>>, n: impl Into<u64>) -> &mut Self {
        self.with(name, Value::Number(n.into()))
    }

    pub fn millis(&mut self, name: &'static str, millis: u32) -> &mut Self {
        self.with(name, Value::Millis(millis))
    }

    pub fn micros(&mut self, name: &'static str, micros: u64) -> &mut Self {
        self.with(name, Value::Micros(micros))
    }

    /// Any text is safe here: it is escaped when it is printed.
    pub fn text(&mut self, name: &'static str, text: impl Display) -> &mut Self {
        self.with(name, Value::Text(text.to_string()))
    }

    pub fn list(&mut self, name: &'static str, items: impl Iterator<Item = String>) -> &mut Self {
        self.with(name, Value::List(items.collect()))
    }

    pub fn flag(&mut self, name: &'static str, is_set: bool) -> &mut Self {
        self.with(name, Value::Flag(is_set))
    }

    /// Writes it as one line of a stream.
    pub fn write_line(&self, is_json: bool, out: &mut impl Write) -> Result<()> {
        match is_json {
            true => serde_json::to_writer(&mut *out, self)?,
            false => write!(out, "{self}")?,
        }
        Ok(writeln!(out)?)
    }
}

/// The text in a field that is padded with zeros.
pub fn padded(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default())
}

impl Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_word = |text: &str| {
            !text.is_empty()
                && (text.bytes()).all(|b| b.is_ascii_graphic() && !b"\"\\".contains(&b))
        };
        match self {
            Self::Number(number) => write!(f, " {number}"),
            Self::Millis(millis @ ..1000) => write!(f, " {millis}ms"),
            Self::Millis(millis) => write!(f, " {:.1}s", f64::from(*millis) / 1000.0),
            Self::Micros(micros @ ..1000) => write!(f, " {micros}us"),
            Self::Micros(micros @ ..1_000_000) => write!(f, " {:.1}ms", *micros as f64 / 1e3),
            Self::Micros(micros) => write!(f, " {:.1}s", *micros as f64 / 1e6),
            Self::Text(text) if is_word(text) => write!(f, " {text}"),
            Self::Text(text) => write!(f, " {text:?}"),
            Self::List(items) => write!(f, " {}", items.join(",")),
            Self::Flag(_) => Ok(()),
        }
    }
}

impl Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut space = "";
        for (name, value) in &self.0 {
            match value {
                Value::Flag(false) => continue,
                Value::List(items) if items.is_empty() => continue,
                _ => write!(f, "{space}{name}{value}")?,
            }
            space = " ";
        }
        Ok(())
    }
}

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(Some(self.0.len()))?;
        for (name, value) in &self.0 {
            match value {
                Value::Millis(_) => map.serialize_entry(&format_args!("{name}_ms"), value)?,
                Value::Micros(_) => map.serialize_entry(&format_args!("{name}_us"), value)?,
                _ => map.serialize_entry(name, value)?,
            }
        }
        map.end()
    }
}

/// Rows as the lines of a table, under their names.
pub fn table(rows: &[Row]) -> Vec<String> {
    let (mut lines, mut done) = (vec![String::new(); rows.len() + 1], Vec::new());
    for (name, _) in rows.iter().flat_map(|row| &row.0) {
        if done.contains(&name) {
            continue;
        }
        done.push(name);
        let cell = |row: &Row| {
            let field = row.0.iter().find(|field| field.0 == *name);
            field.map_or(String::new(), |field| field.1.to_string())
        };
        let cells = Vec::from_iter(
            [format!(" {name}")]
                .into_iter()
                .chain(rows.iter().map(cell)),
        );
        let width = cells
            .iter()
            .map(|cell| cell.chars().count())
            .max()
            .unwrap_or(0);
        (lines.iter_mut().zip(cells)).for_each(|(line, cell)| *line += &format!("{cell:>width$}"));
    }
    lines
}

pub struct Printer {
    out: BufWriter<StdoutLock<'static>>,
    is_json: bool,
}

impl Printer {
    pub fn new(is_json: bool) -> Self {
        let out = BufWriter::with_capacity(1 << 16, stdout().lock());
        Self { out, is_json }
    }

    /// Prints a whole listing.
    pub fn list(mut self, rows: impl IntoIterator<Item = Row>) -> Result<()> {
        if self.is_json {
            serde_json::Serializer::new(&mut self.out).collect_seq(rows)?;
            writeln!(self.out)?;
        } else {
            rows.into_iter().try_for_each(|row| self.line(&row))?;
        }
        self.flush()
    }

    /// Prints one row of a stream.
    pub fn line(&mut self, row: &Row) -> Result<()> {
        row.write_line(self.is_json, &mut self.out)
    }

    pub fn flush(&mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_from_others_cannot_forge_fields_or_reach_the_terminal() {
        let mut row = Row::default();
        row.text("comm", padded(b"a issm\n\x1b[2J\xff\0rest"));
        row.millis("age", 2100).flag("issm", false);
        assert_eq!(
            row.to_string(),
            "comm \"a issm\\n\\u{1b}[2J\u{fffd}\" age 2.1s"
        );
        assert_eq!(
            serde_json::to_string(&row).unwrap(),
            "{\"comm\":\"a issm\\n\\u001b[2J\u{fffd}\",\"age_ms\":2100,\"issm\":false}"
        );
    }
}
