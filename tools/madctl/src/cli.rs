// SPDX-License-Identifier: GPL-2.0

//! The command line. Its comments are the text of `--help` and of the manual page.

use crate::{log, names};
use clap::{value_parser, Args, Parser, Subcommand};
use mad_proto::limit::MAX_RATE;
use std::{fmt, net::Ipv6Addr, path::PathBuf, str::FromStr, time::Duration};

/// Show what the InfiniBand MAD layer is doing, and capture its packets
///
/// madctl needs the ib_core module of ib-mad-rs. Listings and limits need CAP_NET_ADMIN, and capture needs
/// CAP_NET_RAW. It sees only the devices of its own network namespace. Numbers may be decimal, or
/// hexadecimal after 0x.
#[derive(Parser)]
#[command(name = "madctl", version, disable_help_subcommand = true)]
pub struct Cli {
    /// Print JSON: an array for a listing, and one object per line for a stream
    #[arg(short, long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// What has gone wrong: timeouts, drops, refusals, resets and changes of the port
    Log(Log),
    /// How long requests take here, on the wire and in this node's servers, and who is slow or silent
    #[command(subcommand)]
    Latency(Show<At>),
    /// Watch rates, latency, the busiest peers and programs, and the log
    Top(Top),
    /// Print counters and histograms for Prometheus
    Metrics(Metrics),
    /// Write an archive of versions, parameters, listings and the log, for a bug report
    Report(Report),
    /// Limits on the rate of requests that reach this node's servers
    #[command(subcommand)]
    Limit(Limit),
    /// Who is registered for what, and who holds IsSM
    #[command(subcommand)]
    Agent(Show<At>),
    /// Counters of each QP and agent, with queue depths and drops by reason
    #[command(subcommand)]
    Stat(Show<At>),
    /// Sends that have not completed, oldest first, and what each waits for
    #[command(subcommand)]
    Request(Show<At>),
    /// RMPP transfers in progress, and what each waits for
    #[command(subcommand)]
    Rmpp(Show<At>),
    /// Who sends the most, and which agents have MADs unread
    #[command(subcommand)]
    Peer(Show<Peers>),
    /// Print each MAD, or write a capture for Wireshark
    Monitor(Monitor),
    /// Notices from the subnet administrator
    #[command(subcommand)]
    Notice(Notice),
    /// Print the completion script for a shell
    Completion {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Print the manual page
    Man,
}

#[derive(Subcommand)]
pub enum Show<T: Args> {
    /// List them
    Show(T),
}

#[derive(Subcommand)]
pub enum Notice {
    /// List each port's subscriptions, and whether they are in force, waiting for an SA or refused
    Show(At),
    /// Subscribe to traps, and print each notice until interrupted
    Watch(Watch),
}

#[derive(Subcommand)]
pub enum Limit {
    /// Set a limit for each peer, for one peer, or for all together. Responses are never limited
    Add(AddLimit),
    /// Remove the limit that was added with these options
    Del(Requests),
    /// List the limits, with how many requests each has passed and dropped
    Show(At),
}

#[derive(Args)]
pub struct Requests {
    /// The device or port, such as mlx5_0 or mlx5_0/1
    #[arg(short, long, value_name = "DEV[/PORT]")]
    pub link: Link,
    /// Only this class. The default is all but sm and sm-dr
    #[arg(short, long, value_parser = names::parse_class)]
    pub class: Option<u8>,
    /// Only the peer with this LID, in place of a limit for each peer
    #[arg(long, group = "peer", value_parser = names::number::<u32>)]
    pub lid: Option<u32>,
    /// The same, for a peer whose packets have a GRH
    #[arg(long, group = "peer")]
    pub gid: Option<Ipv6Addr>,
    /// All peers together, instead of each by itself
    #[arg(long, group = "peer")]
    pub total: bool,
}

#[derive(Args)]
pub struct AddLimit {
    #[command(flatten)]
    pub requests: Requests,
    /// Requests a second
    #[arg(short, long, value_parser = rate)]
    pub rate: u32,
    /// How many may come at once. The default is the rate
    #[arg(short, long, value_parser = rate)]
    pub burst: Option<u32>,
}

#[derive(Args)]
pub struct Log {
    #[command(flatten)]
    pub at: At,
    /// Go on printing entries as they come or grow
    #[arg(short, long)]
    pub follow: bool,
    /// Only entries since then: an age such as 10m, or a time in UTC such as "2026-12-29 14:30"
    #[arg(short, long, value_name = "WHEN", allow_hyphen_values = true, value_parser = log::parse_since)]
    pub since: Option<Duration>,
}

#[derive(Args)]
pub struct Top {
    #[command(flatten)]
    pub at: At,
    /// The time between two frames
    #[arg(short, long, value_name = "SECONDS", default_value_t = 1, value_parser = value_parser!(u64).range(1..=3600))]
    pub interval: u64,
    /// Stop after this many frames
    #[arg(short = 'n', long)]
    pub count: Option<u64>,
}

#[derive(Args)]
pub struct Metrics {
    #[command(flatten)]
    pub at: At,
    /// Replace this file in one step, as node_exporter's textfile collector needs
    #[arg(short, long, value_name = "FILE")]
    pub write: Option<PathBuf>,
}

#[derive(Args)]
pub struct Report {
    #[command(flatten)]
    pub at: At,
    /// The archive, or "-" for the standard output
    #[arg(short, long, value_name = "FILE", default_value = "madctl-report.tar")]
    pub write: PathBuf,
}

#[derive(Args, Clone)]
pub struct At {
    /// Only this device or port, such as mlx5_0 or mlx5_0/1
    #[arg(short, long, value_name = "DEV[/PORT]")]
    pub link: Option<Link>,
}

#[derive(Args)]
pub struct Peers {
    #[command(flatten)]
    pub at: At,
    /// Measure rates over this many seconds
    #[arg(short, long, value_name = "SECONDS", default_value_t = 1, value_parser = value_parser!(u64).range(1..=3600))]
    pub interval: u64,
    /// List at most this many senders
    #[arg(short = 'n', long, default_value_t = 20)]
    pub count: usize,
}

#[derive(Args)]
pub struct Monitor {
    #[command(flatten)]
    pub at: At,
    /// Only these classes: sm, sm-dr, sa, perf, cm and so on, or numbers
    #[arg(short, long, value_delimiter = ',', value_parser = names::parse_class)]
    pub class: Vec<u8>,
    /// Only these methods: get, getresp, trap and so on, or numbers
    #[arg(short, long, value_delimiter = ',', value_parser = names::parse_method)]
    pub method: Vec<u8>,
    /// Only this attribute: a name such as PortInfo, in the classes that have it, or a number
    #[arg(short, long, value_parser = names::parse_attribute)]
    pub attribute: Option<names::Attribute>,
    /// Write pcapng to this file, which only you can read, or with "-" to standard output, instead of printing
    #[arg(short, long, value_name = "FILE")]
    pub write: Option<PathBuf>,
    /// Stop after this many MADs
    #[arg(short = 'n', long)]
    pub count: Option<u64>,
    /// The size of the kernel's buffer. MADs that do not fit are lost, and counted
    #[arg(short = 'B', long, value_name = "KIB", default_value_t = 16384, value_parser = value_parser!(u32).range(4..=262144))]
    pub buffer: u32,
    /// Do not mask M_Key, SM_Key and other management keys. Also needs CAP_NET_ADMIN
    #[arg(long)]
    pub show_keys: bool,
}

#[derive(Args)]
pub struct Watch {
    /// The port to subscribe from. The default is the first active InfiniBand port
    #[arg(short, long, value_name = "DEV[/PORT]")]
    pub link: Option<Link>,
    /// The trap numbers, at most 16
    #[arg(short, long, value_delimiter = ',', value_parser = names::number::<u16>, default_value = "64,65,66,67,128,144")]
    pub trap: Vec<u16>,
    /// Of the notices about a LID, only those in this range
    #[arg(long, value_name = "FIRST[-LAST]", value_parser = lids)]
    pub lid: Option<[u16; 2]>,
    /// Of the notices about a GID, only those in this range
    #[arg(long, value_name = "FIRST[-LAST]", value_parser = gids)]
    pub gid: Option<[Ipv6Addr; 2]>,
    /// Stop after this many notices
    #[arg(short = 'n', long)]
    pub count: Option<u64>,
}

fn range<T: Ord>(text: &str, parse: fn(&str) -> Result<T, String>) -> Result<[T; 2], String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ends = [parse(first)?, parse(last)?];
    (ends.is_sorted().then_some(ends)).ok_or_else(|| "the range ends before it starts".into())
}

fn rate(text: &str) -> Result<u32, String> {
    let rate = names::number(text)
        .ok()
        .filter(|rate| (1..=MAX_RATE).contains(rate));
    rate.ok_or_else(|| format!("expected a number from 1 to {MAX_RATE}"))
}

fn lids(text: &str) -> Result<[u16; 2], String> {
    range(text, names::number)
}

fn gids(text: &str) -> Result<[Ipv6Addr; 2], String> {
    range(text, |gid| {
        (gid.trim().parse()).map_err(|_| "expected a GID, such as fe80::2:c902:0:11".into())
    })
}

/// A device, or one of its ports.
#[derive(Clone)]
pub struct Link {
    pub device: String,
    pub port: Option<u32>,
}

impl Link {
    pub fn covers(&self, device: &str, port: u32) -> bool {
        self.device == device && self.port.is_none_or(|own| own == port)
    }
}

impl FromStr for Link {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (device, port) = match text.split_once('/') {
            Some((device, port)) => (device, Some(names::number(port)?)),
            None => (text, None),
        };
        let device = device.trim().into();
        Ok(Self { device, port })
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.device.escape_default())?;
        self.port.map_or(Ok(()), |port| write!(f, "/{port}"))
    }
}
