// SPDX-License-Identifier: GPL-2.0

//! `soak MINUTES` keeps a subnet busy while it pulls cables, kills clients and reloads the driver.
//! The steps check their answers against the emulator, and any kernel warning ends the run.

use harness::{ensure, wait_for, Context, Daemon, Fixture, Result};
use std::{
    collections::BTreeMap,
    env,
    time::{Duration, Instant},
};
use system::cases;
use tavor::{Action, Fault, Filter, Topology};
use testbed::{checks, Cards, Cluster};

/// How much the kernel may grow between the end of the first round and that of the last.
const MAX_GROWTH_KIB: i64 = 8 << 10;
const SA_CLASS: u8 = 3;
const RMPP_DATA: u8 = 1;
/// What runs, over and over, beside the steps of a round.
const CLIENTS: [&str; 2] = ["saquery PIR", "ibnetdiscover"];

struct Soak {
    c: Cluster,
    clients: Vec<Daemon>,
    operations: BTreeMap<&'static str, u64>,
    faults: BTreeMap<&'static str, u64>,
}

type Step = (&'static str, fn(&mut Soak) -> Result<()>);

/// One round. The last step leaves a new subnet, so memory is comparable from round to round.
const ROUND: [Step; 8] = [
    ("starting clients", Soak::start_clients),
    ("a sweep", Soak::sweep),
    ("SA queries", Soak::query),
    ("SRP", Soak::use_disk),
    ("a faulty wire", Soak::lose_packets),
    ("a pulled cable", Soak::pull_cable),
    ("killing clients", Soak::kill_clients),
    ("a reload", Soak::reload),
];

impl Soak {
    fn did(&mut self, what: &'static str, times: u64) {
        *self.operations.entry(what).or_default() += times;
    }

    fn injected(&mut self, what: &'static str, times: u64) {
        *self.faults.entry(what).or_default() += times;
    }

    fn start_clients(&mut self) -> Result<()> {
        for (number, tool) in CLIENTS.into_iter().enumerate() {
            let command = self.c.diag_command(1, tool).replace("60000", "2000");
            let script = format!("while :; do {command} &>/dev/null && echo done; sleep 0.5; done");
            let client = self.c.on(1).spawn(&format!("client{number}"), &script)?;
            self.clients.push(client);
        }
        Ok(())
    }

    fn sweep(&mut self) -> Result<()> {
        let sm = self.c.sm(0)?.clone();
        let sweeps = || Result::<_>::Ok(sm.log()?.matches("SUBNET UP").count());
        let before = sweeps()?;
        self.c.on(0).sh(&format!("kill -HUP {}", sm.pid))?;
        wait_for("a sweep", || Ok((sweeps()? > before).then_some(())))?;
        self.did("sweeps on request", 1);
        Ok(())
    }

    fn query(&mut self) -> Result<()> {
        checks::node_records(&mut self.c, 1)?;
        checks::link_records(&mut self.c, 1)?;
        checks::forwarding_records(&mut self.c, 1)?;
        self.did("SA tables compared with the fabric", 3);
        Ok(())
    }

    fn use_disk(&mut self) -> Result<()> {
        cases::use_disk(&mut self.c, 1)?;
        self.did("SRP logins through the CM, with a write and a read", 1);
        Ok(())
    }

    fn lose_packets(&mut self) -> Result<()> {
        let add = |action, every| {
            self.c.emu.add_fault(Fault {
                action,
                every,
                limit: None,
                filter: Filter {
                    class: Some(SA_CLASS),
                    rmpp_type: Some(RMPP_DATA),
                    ..Filter::default()
                },
            })
        };
        let (lost, doubled) = (add(Action::Drop, 7)?, add(Action::Double, 5)?);
        self.query()?;
        self.injected("packets lost", self.c.emu.fault_hits(lost)?.into());
        self.injected("packets doubled", self.c.emu.fault_hits(doubled)?.into());
        Ok(())
    }

    fn pull_cable(&mut self) -> Result<()> {
        cases::a_pulled_cable_is_routed_around(&mut self.c)?;
        self.injected("cables pulled", 1);
        // The next round counts link failures from zero again.
        let clear = self.c.diag_command(1, "ibqueryerrors --clear-errors");
        self.c.on(1).run(&clear).map(drop)
    }

    fn kill_clients(&mut self) -> Result<()> {
        for client in std::mem::take(&mut self.clients) {
            client.wait_for_log("done")?;
            self.c.on(1).sh(&format!("kill -KILL -- -{}", client.pid))?;
            self.c.on(1).join(&client)?;
            let runs = client.log()?.matches("done").count();
            self.did("runs of saquery and ibnetdiscover meanwhile", runs as u64);
            self.injected("clients killed", 1);
        }
        self.query()
    }

    fn reload(&mut self) -> Result<()> {
        cases::the_driver_and_the_stack_reload(&mut self.c)?;
        self.did("bring-ups of the subnet", 1);
        self.injected("driver removals under a running SM", 1);
        self.injected("reloads of ib_core and ib_umad", 1);
        Ok(())
    }

    /// Unreclaimable slabs and vmalloc, without the files that the harness leaves for each command.
    fn kernel_kib(&mut self) -> Result<i64> {
        let script = r#"find /run -maxdepth 1 -name 'command.*' ! -path "$_file.*" -delete
            echo 3 >/proc/sys/vm/drop_caches
            awk '/^(SUnreclaim|VmallocUsed):/ { sum += $2 } END { print sum }' /proc/meminfo"#;
        Ok(self.c.on(0).sh(script)?.trim().parse()?)
    }
}

fn main() -> Result<()> {
    let minutes = env::args().nth(1).and_then(|word| word.parse::<u64>().ok());
    let length = Duration::from_secs(60 * minutes.context("usage: soak MINUTES")?);
    let mut soak = Soak {
        c: Cluster::single(
            "soak",
            Cards::from_env()?.unwrap_or_default(),
            &Topology::default(),
        )?,
        clients: Vec::new(),
        operations: BTreeMap::new(),
        faults: BTreeMap::new(),
    };
    let (start, mut memory) = (Instant::now(), vec![soak.kernel_kib()?]);
    while memory.len() == 1 || start.elapsed() < length {
        let round = memory.len();
        for (name, step) in ROUND {
            let result = step(&mut soak).and_then(|()| soak.c.check());
            result.with_context(|| format!("round {round}, {name}"))?;
        }
        memory.push(soak.kernel_kib()?);
        let seconds = start.elapsed().as_secs();
        println!("round {round}: {seconds} s, {} KiB", memory[round]);
    }

    for hca in 0..2 {
        soak.did("MADs sent", soak.c.emu.counts(hca)?.mads_sent);
    }
    for (title, counts) in [("Operations", soak.operations), ("Faults", soak.faults)] {
        println!("{title}:");
        (counts.iter()).for_each(|(what, count)| println!("{count:9} {what}"));
    }
    let (start, warm, end) = (memory[0], memory[1], memory[memory.len() - 1]);
    println!("Kernel memory: {start} KiB at the start, {warm} after one round, {end} at the end");
    ensure!(
        end - warm <= MAX_GROWTH_KIB,
        "the kernel's memory keeps growing"
    );
    Ok(())
}
