// SPDX-License-Identifier: GPL-2.0

//! Cuts a file into lines, in bounded memory, and removes what a terminal or a pager has added to them.

use crate::{Error, Result};
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::borrow::Cow;
use std::io::{BufRead, BufReader, Read};

/// The longest line, in bytes. A comment may be longer.
pub const MAX_LINE: usize = 1 << 16;
/// The most lines. The largest fabric has 1.5 million.
pub const MAX_LINES: usize = 1 << 23;

/// Calls `take` with each line that is not empty, and its number. Returns the number of the last line, if no line end follows it.
pub fn for_each_line(
    input: impl Read,
    mut take: impl FnMut(usize, &str) -> Result<()>,
) -> Result<Option<usize>> {
    let mut input = BufReader::new(
        DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build(input),
    );
    let (mut line, mut number, mut after_return) = (Vec::new(), 1, false);
    loop {
        let chunk = input.fill_buf().map_err(Error::new)?;
        if chunk.is_empty() && line.is_empty() {
            return Ok(None);
        }
        if std::mem::take(&mut after_return) && chunk.starts_with(b"\n") {
            input.consume(1);
            continue;
        }
        if number > MAX_LINES {
            let message = format!("the file is past the limit of {MAX_LINES} lines");
            return Err(Error::at_line(number, message));
        }
        let end = memchr::memchr2(b'\n', b'\r', chunk);
        line.extend_from_slice(&chunk[..end.unwrap_or(chunk.len())]);
        if line.len() > MAX_LINE {
            if !line.trim_ascii_start().starts_with(b"#") {
                let message = format!("the line is past the limit of {MAX_LINE} bytes");
                return Err(Error::at_line(number, message));
            }
            line.truncate(MAX_LINE);
        }
        let (used, at_end) = (end.map_or(chunk.len(), |end| end + 1), chunk.is_empty());
        if end.is_some() || at_end {
            if !line.is_empty() {
                // ibnetdiscover prints only ASCII, so a no-break space is one that a mail or a web page has put there.
                let text = String::from_utf8_lossy(&line).replace('\u{a0}', " ");
                take(number, &without_escapes(&text))?;
            }
            if at_end {
                return Ok(Some(number));
            }
            after_return = chunk[used - 1] == b'\r';
            number += 1;
            line.clear();
        }
        input.consume(used);
    }
}

/// Removes a terminal's escape sequences, unless they are all inside a description.
fn without_escapes(line: &str) -> Cow<'_, str> {
    let escaped = |part: Option<&str>| part.is_some_and(|part| part.contains('\x1b'));
    if escaped(line.split('"').next()) || escaped(line.rsplit('"').next()) {
        return anstream::adapter::strip_str(line).to_string().into();
    }
    line.into()
}

/// Removes the marks that `more` and `less` leave at the start of a line, and the white space around the rest.
pub fn without_pager_marks(line: &str) -> &str {
    let blank = |c: char| c.is_whitespace() || c.is_control() || c == '\u{feff}';
    let mut line = line.trim_matches(blank);
    loop {
        let rest = (["--More--", "-- More --", "(END)", ":", "~"].iter())
            .find_map(|mark| line.strip_prefix(mark))
            .or_else(|| after_position(line));
        match rest {
            Some(rest) => line = rest.trim_start_matches(blank),
            None => return line,
        }
    }
}

/// What follows a pager's position, such as `(45%)` or `lines 1-23/80 45%`.
fn after_position(line: &str) -> Option<&str> {
    let rest = line.strip_prefix('(').or(line.strip_prefix("lines "))?;
    (rest.starts_with(|c: char| c.is_ascii_digit()))
        .then(|| rest.trim_start_matches(|c: char| c.is_ascii_digit() || "-/ %)".contains(c)))
}

/// Whether this is a warning or a progress line, which `ibnetdiscover` may print anywhere among its output.
pub fn is_diagnostic(line: &str) -> bool {
    const STARTS: [&str; 4] = ["ibwarn:", "ibdebug:", "ibpanic:", "DR path "];
    let first = line.split_whitespace().next().unwrap_or_default();
    // libibnetdisc starts with its own file and line: `src/query_smp.c:197; umad ...`.
    let from_library = first.contains(".c:") && first.ends_with(';');
    from_library || STARTS.iter().any(|start| line.starts_with(start))
}
