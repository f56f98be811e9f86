// SPDX-License-Identifier: GPL-2.0

//! The emulator's command line.

use clap::Parser;
use std::io::{self, Write};
use std::{env, error::Error, path::Path, path::PathBuf, process::ExitCode, thread};
use tavor::{control, Card, Emulator, Kind, Topology, HCAS};

/// Emulates two Mellanox HCAs for QEMU, cabled to an InfiniBand fabric.
#[derive(Parser)]
#[command(name = "tavor", version)]
enum Command {
    /// Run until killed, and print QEMU's -device value for each HCA
    Run {
        /// The folder for the sockets
        dir: PathBuf,
        /// Build the fabric from this ibnetdiscover output
        #[arg(long, value_name = "FILE")]
        topology: Option<PathBuf>,
        /// tavor, mlx4 or mlx5, with any options after commas. Give it twice for HCAs that differ
        #[arg(long, value_name = "MODEL", default_value = "tavor")]
        hca: Vec<Card>,
    },
    /// Send a request to a running emulator, and print the answer
    Control {
        /// The folder with the emulator's sockets
        dir: PathBuf,
        /// For example: {"command": "counts", "hca": 0}
        json: String,
    },
    /// Check a file of ibnetdiscover output, and say what it holds
    Check {
        file: PathBuf,
        /// Print the whole fabric as the emulator would build it
        #[arg(long)]
        print: bool,
    },
    /// Print a two-level fat tree as ibnetdiscover would
    FatTree {
        leaves: usize,
        spines: usize,
        hosts_per_leaf: usize,
    },
    #[command(flatten)]
    Fabric(tavor::Command),
}

/// Reads a topology file, and tells the user where the fabric differs from it.
fn read(file: &Path) -> tavor::Result<Topology> {
    let topology = Topology::read(file)?;
    for note in topology.notes() {
        eprintln!("tavor: note: {note}");
    }
    Ok(topology)
}

fn summarise(out: &mut impl Write, topology: &Topology) -> io::Result<()> {
    let [switches, cas, routers] =
        [Kind::Switch, Kind::Ca, Kind::Router].map(|kind| topology.count(kind));
    writeln!(
        out,
        "switches {switches} cas {cas} routers {routers} links {}",
        topology.link_count()
    )?;
    for (hca, (guid, description)) in topology.tavors().into_iter().enumerate() {
        writeln!(out, "hca {hca} replaces {guid:#018x} {description:?}")?;
    }
    Ok(())
}

fn run(command: Command) -> Result<(), Box<dyn Error>> {
    let mut out = io::BufWriter::new(io::stdout());
    match command {
        Command::Run { dir, topology, hca } => {
            let cards = match hca[..] {
                [both] => [both; HCAS],
                [first, second] => [first, second],
                _ => return Err("there are two HCAs, so give --hca once or twice".into()),
            };
            let topology = topology
                .as_deref()
                .map(read)
                .transpose()?
                .unwrap_or_default();
            let emulator = Emulator::start(&topology.with_cards(cards), &dir)?;
            (0..HCAS).try_for_each(|hca| writeln!(out, "{}", emulator.qemu_device(hca)))?;
            out.flush()?;
            loop {
                thread::park();
            }
        }
        Command::Control { dir, json } => writeln!(
            out,
            "{}",
            control::call(&dir, &serde_json::from_str(&json)?)?
        )?,
        Command::Fabric(_) => {
            let dir = env::var_os("TAVOR_DIR")
                .ok_or("set TAVOR_DIR to the folder with the running emulator's sockets")?;
            let words = env::args().skip(1).collect();
            let text = control::call(dir.as_ref(), &control::Request::Do { words })?;
            write!(out, "{}", text.as_str().unwrap_or_default())?;
        }
        Command::Check { file, print: true } => write!(out, "{}", read(&file)?)?,
        Command::Check { file, print: false } => summarise(&mut out, &read(&file)?)?,
        Command::FatTree {
            leaves,
            spines,
            hosts_per_leaf,
        } => {
            write!(
                out,
                "{}",
                Topology::fat_tree(leaves, spines, hosts_per_leaf)?
            )?;
        }
    }
    Ok(out.flush()?)
}

fn main() -> ExitCode {
    match run(Command::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("tavor: {error}");
            ExitCode::FAILURE
        }
    }
}
