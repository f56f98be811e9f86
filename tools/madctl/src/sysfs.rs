// SPDX-License-Identifier: GPL-2.0

//! What `/sys` and `/proc` tell about ports. Whatever vanishes meanwhile is left out.

use crate::names;
use std::{
    fs,
    path::{Path, PathBuf},
};

const MAD_CLASS: &str = "/sys/class/infiniband_mad";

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

/// One of a port's attributes.
pub fn port_attribute(device: &str, port: u32, name: &str) -> Option<String> {
    text(format!(
        "/sys/class/infiniband/{device}/ports/{port}/{name}"
    ))
}

/// A device node of ib_umad.
pub struct Node {
    pub device: String,
    pub port: u32,
    pub path: PathBuf,
}

/// The nodes of one kind, `umad` or `issm`, in order of their ports.
pub fn nodes(kind: &str) -> Vec<Node> {
    let node = |dir: PathBuf| {
        let name = dir.file_name()?.to_str().filter(|n| n.starts_with(kind))?;
        Some(Node {
            device: text(dir.join("ibdev"))?,
            port: names::number(&text(dir.join("port"))?).ok()?,
            path: Path::new("/dev/infiniband").join(name),
        })
    };
    let mut nodes: Vec<_> = entries(MAD_CLASS).filter_map(node).collect();
    nodes.sort_by(|a, b| (&a.device, a.port).cmp(&(&b.device, b.port)));
    nodes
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
    let (nodes, mut found) = (nodes("issm"), Vec::new());
    for process in entries("/proc") {
        let Some(pid) = process.file_name().and_then(|n| n.to_str()?.parse().ok()) else {
            continue;
        };
        let files = entries(process.join("fd")).filter_map(|fd| fs::read_link(fd).ok());
        let held = files.filter_map(|file| nodes.iter().find(|node| node.path == file));
        found.extend(held.map(|node| Manager {
            link: format!("{}/{}", node.device, node.port),
            pid,
            name: text(process.join("comm")).unwrap_or_default(),
        }));
    }
    found.sort();
    found.dedup();
    found
}
