// SPDX-License-Identifier: GPL-2.0

//! The emulator's command line.

use clap::Parser;
use std::io::{self, Write};
use std::{env, error::Error, path::Path, path::PathBuf, process::ExitCode, thread};
use tavor::{control, Emulator, Hosts, Kind, Topology};

/// Emulates Mellanox HCAs for QEMU, cabled to an InfiniBand fabric.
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
        #[command(flatten)]
        hosts: Hosts,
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
        #[command(flatten)]
        hosts: Hosts,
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

/// Reads a topology file, places the HCAs, and tells the user where the fabric differs from the file.
fn read(file: Option<&Path>, hosts: &Hosts) -> tavor::Result<Topology> {
    let topology = file.map(Topology::read).transpose()?;
    let topology = topology.unwrap_or_default().with_hosts(hosts)?;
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
    for (hca, (guid, description)) in topology.replaced().into_iter().enumerate() {
        writeln!(out, "hca {hca} replaces {guid:#018x} {description:?}")?;
    }
    Ok(())
}

fn run(command: Command) -> Result<(), Box<dyn Error>> {
    let mut out = io::BufWriter::new(io::stdout());
    match command {
        Command::Run {
            dir,
            topology,
            hosts,
        } => {
            let emulator = Emulator::start(&read(topology.as_deref(), &hosts)?, &dir)?;
            for hca in 0..emulator.hcas() {
                writeln!(out, "{}", emulator.qemu_device(hca))?;
            }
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
        Command::Check { file, print, hosts } => match read(Some(&file), &hosts)? {
            topology if print => write!(out, "{topology}")?,
            topology => summarise(&mut out, &topology)?,
        },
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
