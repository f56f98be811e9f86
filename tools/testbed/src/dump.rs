// SPDX-License-Identifier: GPL-2.0

//! Reads the `Name:......value` output of the diagnostics.

use harness::{Context, Result};

/// The records of a table that `saquery` printed.
pub fn records(table: &str) -> Vec<&str> {
    let mut starts = Vec::new();
    let mut offset = 0;
    for line in table.split_inclusive('\n') {
        if !line.starts_with(char::is_whitespace) && line.contains("Record") {
            starts.push(offset);
        }
        offset += line.len();
    }
    let ends = starts.iter().skip(1).copied().chain([table.len()]);
    starts
        .iter()
        .zip(ends)
        .map(|(&a, b)| &table[a..b])
        .collect()
}

/// The value of the first field with this name.
pub fn field<'a>(text: &'a str, name: &str) -> Result<&'a str> {
    text.lines()
        .filter_map(|line| line.trim_start().strip_prefix(name))
        .find_map(|rest| rest.strip_prefix([':', '.']))
        .map(|rest| rest.trim_start_matches('.').trim())
        .with_context(|| format!("no {name} in:\n{text}"))
}

/// The value of the first field with this name, which starts with a number.
pub fn number(text: &str, name: &str) -> Result<u64> {
    let value = field(text, name)?;
    parse(value.split_whitespace().next().unwrap_or(value))
}

/// A number in decimal or, after `0x`, in hexadecimal.
pub fn parse(word: &str) -> Result<u64> {
    match word.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => word.parse(),
    }
    .with_context(|| format!("{word:?} is not a number"))
}
