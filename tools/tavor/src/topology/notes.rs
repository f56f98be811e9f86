// SPDX-License-Identifier: GPL-2.0

//! Where a fabric differs from the file that it was read from.

use std::fmt::Display;

/// How many notes of one kind are spelled out. The rest are counted.
const SHOWN: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    SkippedLine,
    SkippedWord,
    NoLid,
    Rate,
    /// About the whole file. These are few, and all are shown.
    Fabric,
}

#[derive(Clone, Debug)]
struct Group {
    topic: Topic,
    shown: Vec<String>,
    more: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Notes(Vec<Group>);

/// Two files that give the same fabric give equal topologies, whatever was said about them.
impl PartialEq for Notes {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Notes {}

impl Notes {
    pub fn add(&mut self, topic: Topic, text: impl Display) {
        let known = self.0.iter().position(|group| group.topic == topic);
        let index = known.unwrap_or_else(|| {
            self.0.push(Group {
                topic,
                shown: Vec::new(),
                more: 0,
            });
            self.0.len() - 1
        });
        let group = &mut self.0[index];
        if group.shown.len() < SHOWN || topic == Topic::Fabric {
            group.shown.push(text.to_string());
        } else {
            group.more += 1;
        }
    }

    pub fn at_line(&mut self, line: usize, topic: Topic, text: impl Display) {
        self.add(topic, format_args!("line {line}: {text}"));
    }

    pub fn sentences(&self) -> Vec<String> {
        let mut sentences = Vec::new();
        for Group { topic, shown, more } in &self.0 {
            sentences.extend_from_slice(shown);
            let what = match topic {
                _ if *more == 0 => continue,
                Topic::SkippedLine => "lines were skipped",
                Topic::SkippedWord => "words were skipped",
                Topic::NoLid => "ports have no LID yet",
                Topic::Rate | Topic::Fabric => "links have such a note",
            };
            sentences.push(format!("{more} more {what}"));
        }
        sentences
    }
}
