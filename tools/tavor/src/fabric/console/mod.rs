// SPDX-License-Identifier: GPL-2.0

//! Commands in plain words, such as `link down leaf-1 7`, that change a running fabric or describe it.

mod names;
mod report;
mod run;

use super::{counters::Slot, faults::Effect, Fabric};
use crate::topology::PartialRate;
use crate::{Error, Kind, Result};
use clap::{value_parser, Args, Parser, Subcommand};

#[derive(Parser)]
#[command(name = "tavor", bin_name = "tavor", no_binary_name = true)]
struct Words {
    #[command(subcommand)]
    command: Command,
}

// The commands for a running fabric. A doc comment here would become the help text of the whole program.
#[derive(Subcommand)]
pub enum Command {
    /// Pull, add, slow down or disturb a link of the running fabric
    #[command(subcommand)]
    Link(Link),
    /// Add, remove, reset or disturb a node of the running fabric
    #[command(subcommand)]
    Node(Node),
    /// Set a port's counter, or make it rise
    #[command(subcommand)]
    Counter(Counter),
    /// List, end or seed the faults
    #[command(subcommand)]
    Fault(Fault),
    /// Print the running fabric, or one node of it
    Show { node: Option<String> },
    /// Print the way by which the forwarding tables lead from one node to another
    Route { from: String, to: String },
}

#[derive(Args)]
pub struct OnePort {
    /// A description or a word of it, a GUID, lid:N, or hca0 and so on
    node: String,
    port: u8,
}

#[derive(Args)]
pub struct AnyPorts {
    /// A description or a word of it, a GUID, lid:N, or hca0 and so on
    node: String,
    /// Without it, the whole node
    port: Option<u8>,
}

#[derive(Subcommand)]
pub enum Link {
    /// Pull a cable
    Down(AnyPorts),
    /// Put a pulled cable back
    Up(AnyPorts),
    /// Cable two free ports
    Add {
        #[command(flatten)]
        at: OnePort,
        other_node: String,
        other_port: u8,
        /// For example 4xHDR. The default is 4xSDR, or an emulated HCA's own rate
        #[arg(long, value_parser = names::rate)]
        rate: Option<PartialRate>,
    },
    /// Take a cable away, which frees its ports
    Remove(AnyPorts),
    /// Train a link again at a lower width or speed
    Slow {
        #[command(flatten)]
        at: OnePort,
        /// For example 1x, QDR or 2xEDR
        #[arg(value_parser = names::rate)]
        rate: PartialRate,
    },
    /// Take a link down and up, over and over
    Flap {
        #[command(flatten)]
        at: OnePort,
        #[arg(long, default_value_t = 1000)]
        down_ms: u32,
        #[arg(long, default_value_t = 5000)]
        up_ms: u32,
        /// Stop after going down this often
        #[arg(long, value_parser = value_parser!(u32).range(1..))]
        times: Option<u32>,
    },
    /// Lose a share of the datagrams on a link, and count them as receive errors
    Lose {
        #[command(flatten)]
        at: OnePort,
        #[arg(value_name = "PERCENT", value_parser = names::share)]
        share: f64,
    },
}

// Which of a node's MADs a fault acts on.
#[derive(Args)]
pub struct Mads {
    /// Only requests that come in by this port
    #[arg(long)]
    port: Option<u8>,
    /// Only this class: sm, sa, perf, cc or a number
    #[arg(long, value_parser = names::class)]
    class: Option<u8>,
    /// Only this attribute: a name such as PortInfo or PortCounters, or a number
    #[arg(long, value_parser = names::attribute)]
    attribute: Option<(Option<u8>, u16)>,
    /// Only this share of them
    #[arg(long, value_name = "PERCENT", default_value = "100", value_parser = names::share)]
    share: f64,
}

#[derive(Subcommand)]
pub enum Node {
    /// Add a node with no cables, and print its GUID
    Add {
        kind: Kind,
        description: String,
        #[arg(value_parser = value_parser!(u8).range(1..=254))]
        ports: u8,
        #[arg(long, value_parser = names::guid)]
        guid: Option<u64>,
    },
    /// Take a node and its cables away
    Remove { node: String },
    /// Restart a node or a port, which forgets its counters and all that an SM has set
    Reset(AnyPorts),
    /// Leave requests to a node unanswered. A switch still forwards
    Mute {
        /// A description or a word of it, a GUID, lid:N, or hca0 and so on
        node: String,
        #[command(flatten)]
        mads: Mads,
    },
    /// Hold a node's answers back
    Delay {
        /// A description or a word of it, a GUID, lid:N, or hca0 and so on
        node: String,
        milliseconds: u32,
        #[command(flatten)]
        mads: Mads,
    },
    /// Make a node show another GUID, even one that is in use
    Guid {
        /// A description or a word of it, a GUID, lid:N, or hca0 and so on
        node: String,
        #[arg(value_parser = names::guid)]
        guid: u64,
        /// Change this port's GUID, and not the node's
        #[arg(long)]
        port: Option<u8>,
    },
    /// Change a node's LID without telling the SM, even to one that is in use
    Lid {
        /// A description or a word of it, a GUID, lid:N, or hca0 and so on
        node: String,
        #[arg(value_parser = names::lid)]
        lid: u16,
        /// The default is the first that has a cable
        #[arg(long)]
        port: Option<u8>,
        #[arg(long, value_parser = value_parser!(u8).range(..=7))]
        lmc: Option<u8>,
    },
}

#[derive(Subcommand)]
pub enum Counter {
    /// Set a counter
    Set {
        #[command(flatten)]
        at: OnePort,
        /// The name that perfquery prints
        #[arg(value_parser = names::counter)]
        counter: Slot,
        #[arg(value_parser = names::number::<u64>)]
        value: u64,
    },
    /// Make a counter rise steadily
    Rise {
        #[command(flatten)]
        at: OnePort,
        /// The name that perfquery prints
        #[arg(value_parser = names::counter)]
        counter: Slot,
        #[arg(value_parser = names::per_second)]
        per_second: f64,
    },
    /// Print the names of all counters
    List,
}

#[derive(Subcommand)]
pub enum Fault {
    /// Print the faults that have not ended, and how often each has acted
    List,
    /// End one fault, or all
    Clear { number: Option<usize> },
    /// Seed the faults that are added from now on. The first seed is 0
    Seed { seed: u64 },
}

enum Outcome {
    Done,
    Text(String),
    /// A fault to start. The command prints its number.
    Fault(Effect),
}

impl Fabric {
    /// Carries out a command, and returns what it prints. A command that is refused changes nothing.
    pub fn command(&mut self, words: &[String]) -> Result<String> {
        let command = match Words::try_parse_from(words) {
            Ok(words) => words.command,
            Err(help) if !help.use_stderr() => return Ok(help.to_string()),
            Err(error) => {
                let text = error.to_string();
                return Err(Error::new(text.trim_start_matches("error: ").trim_end()));
            }
        };
        let outcome = match command {
            Command::Link(command) => self.link_command(command)?,
            Command::Node(command) => self.node_command(command)?,
            Command::Counter(command) => self.counter_command(command)?,
            Command::Fault(command) => self.fault_command(command)?,
            Command::Show { node } => Outcome::Text(self.show(node.as_deref())?),
            Command::Route { from, to } => Outcome::Text(self.show_route(&from, &to)?),
        };
        Ok(match outcome {
            Outcome::Done => String::new(),
            Outcome::Text(text) => text,
            Outcome::Fault(effect) => {
                let text = words.join(" ").escape_debug().to_string();
                format!("{}\n", self.add_fault(text, effect))
            }
        })
    }
}
