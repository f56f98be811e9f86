// SPDX-License-Identifier: GPL-2.0

//! What `/sys` and `/proc` tell about ports. Whatever vanishes meanwhile is left out.

use ib_mad::Port;
use std::{
    fs,
    path::{Path, PathBuf},
};

/// What a folder holds.
pub fn entries(dir: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

/// A file, without the end of its last line.
pub fn text(path: impl AsRef<Path>) -> Option<String> {
    let bytes = fs::read(path).ok()?;
    Some(String::from_utf8_lossy(bytes.strip_suffix(b"\n")?).into())
}

/// A process that has an `issm` node open.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
pub struct Manager {
    pub link: String,
    pub pid: u32,
    pub name: String,
}

/// Who holds IsSM. Unlike a record of who opened the node, this stays right after a fork.
pub fn managers() -> Vec<Manager> {
    let (nodes, mut found) = (Port::nodes("issm"), Vec::new());
    for process in entries("/proc") {
        let Some(pid) = process.file_name().and_then(|n| n.to_str()?.parse().ok()) else {
            continue;
        };
        let files = entries(process.join("fd")).filter_map(|fd| fs::read_link(fd).ok());
        let held = files.filter_map(|file| nodes.iter().find(|node| node.1 == file));
        found.extend(held.map(|(port, _)| Manager {
            link: format!("{}/{}", port.device, port.number),
            pid,
            name: text(process.join("comm")).unwrap_or_default(),
        }));
    }
    found.sort();
    found.dedup();
    found
}
