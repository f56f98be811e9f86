// SPDX-License-Identifier: GPL-2.0

//! The commands that describe the fabric.

use super::names::lid_in_name;
use crate::fabric::Fabric;
use crate::topology::End;
use crate::{Error, Result};
use std::collections::HashSet;

impl Fabric {
    pub(super) fn show(&self, name: Option<&str>) -> Result<String> {
        let wanted = name.map(|name| self.node_named(name)).transpose()?;
        let mut lines = Vec::new();
        for (index, node) in self.present() {
            if wanted.is_some_and(|wanted| wanted != index) {
                continue;
            }
            let (spec, hca) = (&node.spec, node.tavor.map(|hca| format!(" hca{hca}")));
            let (kind, guid, name) = (spec.kind, spec.guid, &spec.description);
            let hca = hca.unwrap_or_default();
            lines.push(format!("{kind:?} {guid:#018x} {name:?}{hca}\n"));
            let ports = node.port_numbers();
            lines.extend(ports.map(|port| self.port_line(End { node: index, port })));
        }
        Ok(lines.concat())
    }

    fn port_line(&self, end: End) -> String {
        let port = self.port(end);
        let mut line = format!("  port {} {:?}", end.port, port.state);
        if self.agent(end) == end {
            let (lid, lmc, guid) = (port.lid(), port.lmc(), self.shown_guids(end).1);
            line += &format!(" lid {lid} lmc {lmc} guid {guid:#018x}");
        }
        if let Some(link) = self.link(end) {
            let rate = link.active.map_or("cable".into(), |rate| rate.to_string());
            line += &format!(" {rate} to {}", self.label(link.other(end)));
        }
        line + "\n"
    }

    pub(super) fn show_route(&self, from: &str, to: &str) -> Result<String> {
        let mut here = self.agent_named(from, None)?;
        let dlid = match lid_in_name(to) {
            Some(lid) => lid,
            None => self.port(self.agent_named(to, None)?).lid(),
        };
        let (mut text, mut seen) = (String::new(), HashSet::new());
        while !self.port(self.agent(here)).has_lid(dlid) {
            let node = &self.nodes[here.node];
            let port = match node.spec.is_switch() {
                true => Some(node.forward(dlid)),
                false => Some(here.port).filter(|_| seen.is_empty()),
            };
            let out = port.and_then(|port| self.port_of(here.node, port).ok());
            let cause = match out.map(|out| (out, self.peer(out))) {
                _ if !seen.insert(here.node) => "it has come in a circle".into(),
                Some((out, Some(next))) => {
                    text += &format!("{} -> {}\n", self.label(out), self.label(next));
                    here = next;
                    continue;
                }
                Some((out, None)) => format!("port {} is down", out.port),
                None => "there is no route".into(),
            };
            let name = &node.spec.description;
            return Err(Error::new(
                format!("the way to LID {dlid} ends at {name:?}, where {cause}\n{text}").trim_end(),
            ));
        }
        Ok(text)
    }
}
