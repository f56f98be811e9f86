// SPDX-License-Identifier: GPL-2.0

//! Finds the node that a user means by a name.

use super::{hex, line::guid_in_name, NodeSpec};
use crate::{Error, Result};

/// A number that is written in hexadecimal, after `0x`.
pub fn guid_with_prefix(word: &str) -> Option<u64> {
    hex(word).filter(|_| word.starts_with("0x") || word.starts_with("0X"))
}

/// The GUID that a name such as `0x2c9` or `H-00000000000002c9` stands for.
pub fn named_guid(name: &str) -> Option<u64> {
    guid_with_prefix(name).or(guid_in_name(name))
}

/// The index of the one node with this name, if there is any. A closer kind of match hides the looser ones.
///
/// `has_address` says whether the name is an address of a node, such as the GUID of one of its ports.
pub fn find_node(
    name: &str,
    nodes: &[(usize, &NodeSpec)],
    has_address: impl Fn(usize) -> bool,
) -> Result<Option<usize>> {
    let guid = named_guid(name);
    let has_word = |node: &NodeSpec| {
        let apart = |c: char| !c.is_alphanumeric() && !"-_".contains(c);
        let mut words = node.description.split(apart);
        !name.is_empty() && words.any(|word| word.eq_ignore_ascii_case(name))
    };
    for closeness in 0..5 {
        let fits = |&&(index, node): &&(usize, &NodeSpec)| match closeness {
            0 => node.description == name,
            1 => Some(node.guid) == guid,
            2 => has_address(index),
            3 => node.description.eq_ignore_ascii_case(name),
            _ => has_word(node),
        };
        let found: Vec<_> = nodes.iter().filter(fits).collect();
        match found[..] {
            [] => {}
            [&(index, _)] => return Ok(Some(index)),
            _ => {
                let some: Vec<_> = (found.iter().take(4))
                    .map(|(_, node)| format!("{:#018x} {:?}", node.guid, node.description))
                    .collect();
                let (count, some) = (found.len(), some.join(", "));
                return Err(Error::new(format!(
                    "{name:?} names {count} nodes, such as {some}: give the GUID"
                )));
            }
        }
    }
    Ok(None)
}
