// SPDX-License-Identifier: GPL-2.0

//! Watches the guest's console for signs of a kernel fault.

use crate::{bail, Result};
use std::{fs::File, io::Read, path::Path};

const FAULTS: [&str; 19] = [
    "turning off the locking correctness validator",
    "Kernel memory leak detector disabled",
    "WARNING:",
    "BUG:",
    "kernel BUG",
    "Oops",
    "Kernel panic",
    "general protection fault",
    "Call Trace:",
    "Call trace:",
    "swiotlb buffer is full",
    "cut here",
    "KASAN:",
    "UBSAN:",
    "rust_kernel: panicked",
    "blocked for more than",
    "detected stall",
    "INFO: trying to register non-static key",
    "new suspected memory leaks",
];

/// How much of a report goes into an error.
const REPORT_LINES: usize = 60;

pub(crate) struct Console {
    file: File,
    text: String,
    /// Text that marks a warning as known.
    pub(crate) excused: Vec<&'static str>,
}

impl Console {
    /// Starts an empty log, for QEMU to fill.
    pub(crate) fn create(path: &Path) -> Result<Self> {
        File::create(path)?;
        Ok(Self {
            file: File::open(path)?,
            text: String::new(),
            excused: Vec::new(),
        })
    }

    /// All that the kernel has printed.
    pub(crate) fn text(&mut self) -> Result<&str> {
        let mut bytes = Vec::new();
        self.file.read_to_end(&mut bytes)?;
        self.text.push_str(&String::from_utf8_lossy(&bytes));
        Ok(&self.text)
    }

    /// Fails if the kernel has reported a fault.
    pub(crate) fn check(&mut self) -> Result<()> {
        self.text()?;
        match first_fault(&without_warnings(&self.text, &self.excused)) {
            Some(report) => bail!("the kernel reported a fault:\n{report}"),
            None => Ok(()),
        }
    }
}

/// Removes each whole warning that contains one of `signs`, and nothing else.
fn without_warnings(text: &str, signs: &[&str]) -> String {
    let mut pieces = text.split("[ cut here ]");
    let mut kept = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        match piece.split_once("[ end trace") {
            Some((warning, rest)) if signs.iter().any(|sign| warning.contains(sign)) => {
                kept += rest
            }
            _ => kept.extend(["[ cut here ]", piece]),
        }
    }
    kept
}

fn first_fault(text: &str) -> Option<String> {
    let at = FAULTS.iter().filter_map(|sign| text.find(sign)).min()?;
    let start = text[..at].rfind('\n').map_or(0, |end| end + 1);
    let lines: Vec<_> = text[start..].lines().take(REPORT_LINES).collect();
    Some(lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use super::{first_fault, without_warnings};

    #[test]
    fn only_the_excused_warning_is_overlooked() {
        let warning = |cause| format!("[ cut here ]\nWARNING: {cause}\n[ end trace 0 ]\n");
        let fault = |text: String| first_fault(&without_warnings(&text, &["known"]));
        assert_eq!(fault(warning("known")), None);
        assert!(fault(warning("known") + &warning("new")).is_some());
        assert!(fault(warning("known") + "BUG: new").is_some());
    }

    #[test]
    fn a_report_starts_at_the_line_of_the_first_fault() {
        let text = "[1] fine\r\n[2] BUG: KASAN: use-after-free\r\n[3] WARNING: later\r\n";
        let report = "[2] BUG: KASAN: use-after-free\n[3] WARNING: later";
        assert_eq!(first_fault(text).as_deref(), Some(report));
    }

    #[test]
    fn loading_our_modules_is_no_fault() {
        let text = "[1] ib_core: loading out-of-tree module taints kernel.\n";
        assert_eq!(first_fault(text), None);
    }
}
