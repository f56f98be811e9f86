// SPDX-License-Identifier: GPL-2.0

//! The steps of `make demo` and `make shell`.

use harness::{ensure, Config, Fixture, Result};
use std::{
    collections::BTreeSet,
    io::{stdout, Write},
    sync::mpsc::{channel, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};
use tavor::{Record, Topology};
use testbed::{
    checks::{self, Capture, MADCTL},
    Cluster, Driver,
};

/// Runs every step, and stops at the first that fails.
pub fn run(topology: &Topology) -> Result<()> {
    let config = Config::new("demo")?;
    let logs = config.logs();
    let c = &mut boot(config, topology)?;
    let has_madctl = c.on(0).stack().rust_core();
    let capture = has_madctl.then(|| Capture::start(c)).transpose()?;
    manage(c)?;
    let devices = format!("{} and {}", c.device(0), c.device(1));
    step(&format!("ibstat shows the ports of {devices}"), || ports(c))?;
    step("ibnetdiscover walks the fabric", || discover(c))?;
    step("saquery fetches the node table from the other HCA", || {
        nodes(c)
    })?;
    step("saquery fetches the port and link tables", || {
        ports_and_links(c)
    })?;
    step("perfquery reads the other HCA's counters", || counters(c))?;
    let title = if c.driver(1).host_sends_traps {
        "raises a trap with source LID 0"
    } else {
        "sends the SM a trap"
    };
    step(&format!("{} {title}", c.device(1)), || trap(c))?;
    use_srp(c)?;
    if let Some(capture) = capture {
        step("madctl shows who is registered, and what was sent", || {
            inspect(c)
        })?;
        step("madctl has captured all this for Wireshark", || {
            keep(c, capture)
        })?;
    }
    step("Two programs share the notice that a node has left", || {
        notices(c)
    })?;
    if has_madctl {
        step("A query fails, and madctl log says why", || {
            let lines = checks::explain_a_timeout(c)?;
            let text = format!("$ smpquery nodeinfo 4242\n$ madctl log\n{lines}");
            checked(text, "the log names the peer that did not answer".into())
        })?;
    }
    c.check()?;
    let logs = logs.strip_prefix("/src")?.display();
    println!("The demo passed, with no kernel warning. Its logs are in {logs}.");
    Ok(())
}

/// Brings the subnet up, and joins the terminal to a shell in the guest until that exits.
pub fn shell(topology: &Topology) -> Result<()> {
    let mut config = Config::new("shell")?.with_user_verbs();
    let terminal = "-chardev stdio,id=terminal,signal=off -device virtconsole,chardev=terminal";
    config.qemu_args.extend(terminal.split(' ').map(Into::into));
    let mut c = boot(config, topology)?;
    manage(&mut c)?;
    println!("OpenSM runs on {}. Try ibstat, iblinkinfo, madctl, tavor or \"saquery -C {}\". /out is kept; \"exit\" ends.", c.device(0), c.device(c.emu.hcas() - 1));
    let term = harness::quote(&std::env::var("TERM").unwrap_or("vt100".into()));
    let environment = c.welcome_user()?;
    let script = format!(
        "{environment}
        PS1='guest:\\w# ' TERM={term} setsid -wc bash --norc -i <>/dev/hvc0 >&0 2>&0 || true
        echo o >/proc/sysrq-trigger"
    );
    let mut guest = c.guests.remove(0);
    guest.spawn("shell", &script)?;
    guest.wait_for_power_off().map(drop)
}

fn boot(config: Config, topology: &Topology) -> Result<Cluster> {
    let stack = config.stack;
    let drivers: Vec<_> = topology.cards().into_iter().map(Driver::of).collect();
    let cards: Vec<_> = drivers.iter().map(|driver| driver.card).collect();
    let title = format!("emulated HCAs: {}", cards.join(", "));
    step(&format!("Linux boots with {title}"), || {
        let mut c = Cluster::boot(vec![config], topology)?;
        let release = c.on(0).read("/proc/sys/kernel/osrelease")?;
        let whose = |ours| if ours { "Rust" } else { "stock" };
        let (core, umad) = (whose(stack.rust_core()), whose(stack.rust_umad()));
        let modules: BTreeSet<_> = drivers
            .iter()
            .flat_map(|driver| driver.modules)
            .copied()
            .collect();
        let drivers = Vec::from_iter(modules).join(", ");
        let text = format!("Linux {release}: {core} ib_core, {umad} ib_umad, stock {drivers}");
        Ok(Shown(text, c))
    })
}

fn manage(c: &mut Cluster) -> Result<()> {
    step("OpenSM brings the subnet up", || {
        c.bring_up("")?;
        let log = c.sm(0)?.log()?;
        let lines = matching(&log, &["Entering", "SUBNET UP"]);
        let nodes = c.emu.snapshot().subnet(c.emu.tavor(0)).nodes.len();
        checked(
            lines,
            format!("all {nodes} nodes have a LID, and every cabled port is active"),
        )
    })
}

/// What a step prints, and what it hands on.
struct Shown<T = ()>(String, T);

fn checked(output: String, fact: String) -> Result<Shown> {
    Ok(Shown(
        format!("{}\nChecked: {fact}.", output.trim_end()),
        (),
    ))
}

/// Runs a step under its title, with a dot for every few seconds that it takes.
fn step<T>(title: &str, run: impl FnOnce() -> Result<Shown<T>>) -> Result<T> {
    print!("\n== {title} ");
    let start = Instant::now();
    let (running, stopped) = channel::<()>();
    let dots = thread::spawn(move || {
        while stdout().flush().is_ok()
            && stopped.recv_timeout(Duration::from_secs(3)) == Err(RecvTimeoutError::Timeout)
        {
            print!(".");
        }
    });
    let result = run();
    drop(running);
    let _ = dots.join(); // It can fail only if the output is closed.
    let Shown(text, value) = result.inspect_err(|_| println!(" FAILED"))?;
    println!(" {} s", start.elapsed().as_secs());
    for line in text.lines() {
        let line = line.replace('\t', "  ");
        println!("   {}", line.replace(char::is_control, "?"));
    }
    Ok(value)
}

/// The lines that contain one of these words.
fn matching(text: &str, words: &[&str]) -> String {
    let wanted = |line: &&str| words.iter().any(|word| line.contains(word));
    text.split_inclusive('\n').filter(wanted).collect()
}

/// The first lines of a long output.
fn head(text: &str, lines: usize) -> String {
    let shown: String = text.split_inclusive('\n').take(lines).collect();
    match text.lines().count().saturating_sub(lines) {
        0 => shown,
        more => format!("{shown}... and {more} more lines"),
    }
}

fn ports(c: &mut Cluster) -> Result<Shown> {
    let text = checks::ports(c, 0)? + &checks::ports(c, 1)?;
    let lines = matching(&text, &["CA ", "State", "lid", "Port GUID"]);
    checked(lines, "the states, LIDs and GUIDs are the HCAs' own".into())
}

fn discover(c: &mut Cluster) -> Result<Shown> {
    let (text, links) = checks::discover(c, 0)?;
    let fabric = c.emu.snapshot();
    let switches = checks::switches(&fabric).count();
    let cas = fabric.nodes.len() - switches;
    let fact = format!("{switches} switches, {cas} CAs and {links} links, each as it is cabled");
    checked(head(&matching(&text, &[" - "]), 6), fact)
}

fn summary(table: &checks::Table, what: &str) -> String {
    format!(
        "{} {what} in {} RMPP segments",
        table.entries, table.segments
    )
}

fn nodes(c: &mut Cluster) -> Result<Shown> {
    let table = checks::node_records(c, 1)?;
    ensure!(table.segments > 1, "the table came in one segment");
    let lines = matching(&table.text, &["\tlid.", "node_guid", "NodeDescription"]);
    let fact = format!("{}, each equal to its node", summary(&table, "NodeRecords"));
    checked(head(&lines, 6), fact)
}

fn ports_and_links(c: &mut Cluster) -> Result<Shown> {
    let ports = summary(&checks::port_records(c, 1)?, "PortInfoRecords");
    let links = summary(&checks::link_records(c, 1)?, "LinkRecords");
    checked(
        format!("{ports}\n{links}"),
        "they list every port and link of the fabric".into(),
    )
}

fn counters(c: &mut Cluster) -> Result<Shown> {
    let lines = matching(&checks::perfquery(c, 0)?, &["# Port", "Pkts", "Data"]);
    checked(lines, "the packet counts are those of the wire".into())
}

fn trap(c: &mut Cluster) -> Result<Shown> {
    let trap = checks::forwarded_trap(c, 1, 0, 0)?;
    let line = |name: &str, mad: &Record| {
        let tid = mad.tid().unwrap_or_default();
        format!(
            "LID {} -> LID {}  {name:<11}  TID {tid:#018x}\n",
            mad.slid, mad.dlid
        )
    };
    let mut lines: String = trap.copies.iter().map(|copy| line("Trap", copy)).collect();
    lines += &line("TrapRepress", &trap.repress);
    let who = match trap.seen_by_driver {
        _ if !c.driver(1).host_sends_traps => {
            lines +=
                "Left out: a trap with source LID 0. This card has none, as it sends its own.\n";
            "the card"
        }
        0 => "the core, not the driver,",
        _ => "the driver",
    };
    let fact =
        format!("{who} sent the SM one copy for each one raised, and the TrapRepress stopped it");
    checked(lines, fact)
}

fn notices(c: &mut Cluster) -> Result<Shown> {
    if !checks::has_extensions(c) {
        return Ok(Shown(
            "Skipped: this needs the Rust ib_core and ib_umad.".into(),
            (),
        ));
    }
    let Some(node) = checks::bystander(c, 0) else {
        return Ok(Shown(
            "Skipped: this fabric has no other CA that could leave.".into(),
            (),
        ));
    };
    let first = checks::Printer::start(c, "first", "64 65")?;
    let second = checks::Printer::start(c, "second", "64 65")?;
    checks::leave_and_return(c, node, &[&first, &second])?;
    let mut lines = String::new();
    for (name, printer) in [("first", first), ("second", second)] {
        for line in printer
            .0
            .log()?
            .lines()
            .filter(|line| line.starts_with("trap"))
        {
            lines += &format!("{name:<7} {line}\n");
        }
        c.on(checks::SUBSCRIBER).stop(&printer.0)?;
    }
    checked(
        lines,
        "each heard once that the node left (65), and then that it was back (64)".into(),
    )
}

fn use_srp(c: &mut Cluster) -> Result<()> {
    const TITLE: &str = "ibsrpdm finds an SRP target on the other HCA";
    // ib_srpt listens on the first device's GUID as its service ID.
    if c.emu.tavor(0).node >> 56 == 0x02 {
        let why = "Skipped: ib_srpt cannot start on a node whose GUID begins with 0x02.";
        return step(TITLE, || Ok(Shown(why.into(), ())));
    }
    let srp = step(TITLE, || srp_target(c))?;
    step("ib_srp logs in and uses the disk", || srp_disk(c, srp))
}

fn srp_target(c: &mut Cluster) -> Result<Shown<checks::Srp>> {
    let srp = checks::Srp::serve(c, 1)?;
    let fact = "the SA found ib_srpt's port by its capability mask, and its agent answered";
    let Shown(text, ()) = checked(srp.discover(c)?, fact.into())?;
    Ok(Shown(text, srp))
}

fn srp_disk(c: &mut Cluster, srp: checks::Srp) -> Result<Shown> {
    let disk = srp.log_in(c)?;
    let (text, kept) = match srp.why_no_data(c) {
        Some(reason) => (reason.into(), ""),
        None => (srp.write_and_read(c, &disk)?, " kept its data,"),
    };
    srp.finish(c, &disk)?;
    let fact = format!("{disk} appeared after a CM login,{kept} and went at logout");
    checked(text, fact)
}

fn inspect(c: &mut Cluster) -> Result<Shown> {
    let device = c.device(0);
    let mut show = |object| {
        c.on(0)
            .sh(&format!("{MADCTL} {object} show --link {device}"))
    };
    let agents = matching(&show("agent")?, &["class sa ", "class sm-dr "]);
    let counters = matching(&show("stat")?, &["send_queue"]);
    let is_sa = |line: &str| line.contains("class sa ") && line.contains("GetTable");
    ensure!(
        agents.lines().any(is_sa),
        "nobody serves the SA class:\n{agents}"
    );
    let text = format!("$ madctl agent show\n{agents}$ madctl stat show\n{counters}");
    checked(text, "an agent owns the SA's queries".into())
}

fn keep(c: &mut Cluster, capture: Capture) -> Result<Shown> {
    const KEPT: &str = "build/demo.pcapng";
    let (file, captured, lost) = capture.finish(c)?;
    std::fs::copy(file, KEPT)?;
    let packets = checks::dissect(KEPT.as_ref(), ["_ws.col.info"])?;
    ensure!(
        packets.len() == captured,
        "tshark read {} of {captured} MADs",
        packets.len()
    );
    let mut seen = std::collections::HashSet::new();
    let summaries = packets.iter().filter_map(|[info]| info.rsplit(' ').next());
    let kinds: String = (summaries.filter(|kind| seen.insert(*kind)))
        .flat_map(|kind| [kind, "\n"])
        .collect();
    let fact = format!("tshark dissects all {captured} MADs in {KEPT}; {lost} were lost");
    checked(head(&kinds, 6), fact)
}
