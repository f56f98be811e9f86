// SPDX-License-Identifier: GPL-2.0

//! The conformance suite. It runs as root in a guest, on the stack that `STACK` names.
//!
//! Each test's comment cites the items of `Documentation/maintainers/contract.md` that it checks. A test that
//! asks which stack it is on checks a row of `Documentation/compatibility.md`.

/// Lists a module's tests. The compiler warns of one that is left out.
macro_rules! cases {
    ($($test:ident),* $(,)?) => {
        pub const CASES: crate::Cases = &[$((stringify!($test), $test)),*];
    };
}

mod dice;
mod flood;
mod rig;
mod tenants;

mod allocation;
mod batches;
mod buffers;
mod capture;
mod cgroups;
mod compat;
mod cpus;
mod datagrams;
mod directed;
mod drivers;
mod extended;
mod fairness;
mod field_cases;
mod flow_control;
mod history;
mod isolation;
mod keys;
mod known_faults;
mod library;
mod limits;
mod listeners;
mod load;
mod logging;
mod long_messages;
mod madctl;
mod many_files;
mod matching;
mod module;
mod moving;
mod netlink;
mod nodes;
mod opa;
mod order;
mod parallel;
mod parameters;
mod policies;
mod ports;
mod random;
mod receiving;
mod recovery;
mod registration;
mod rmpp_receiving;
mod rmpp_sending;
mod rmpp_serving;
mod roce;
mod security;
mod storms;
mod strict;
mod subscriptions;
mod switch;
mod timeouts;
mod traps;
mod ulp;
mod umad_io;
mod umad_ioctls;
mod unread;
mod user_memory;

type Cases = &'static [(&'static str, fn())];

const GROUPS: &[(&str, Cases)] = &[
    ("batches", batches::CASES),
    ("buffers", buffers::CASES),
    ("capture", capture::CASES),
    ("compat", compat::CASES),
    ("datagrams", datagrams::CASES),
    ("directed", directed::CASES),
    ("drivers", drivers::CASES),
    ("extended", extended::CASES),
    ("field_cases", field_cases::CASES),
    ("flow_control", flow_control::CASES),
    ("history", history::CASES),
    ("known_faults", known_faults::CASES),
    ("library", library::CASES),
    ("listeners", listeners::CASES),
    ("load", load::CASES),
    ("logging", logging::CASES),
    ("long_messages", long_messages::CASES),
    ("madctl", madctl::CASES),
    ("matching", matching::CASES),
    ("moving", moving::CASES),
    ("nodes", nodes::CASES),
    ("opa", opa::CASES),
    ("order", order::CASES),
    ("parameters", parameters::CASES),
    ("policies", policies::CASES),
    ("ports", ports::CASES),
    ("receiving", receiving::CASES),
    ("recovery", recovery::CASES),
    ("registration", registration::CASES),
    ("rmpp_receiving", rmpp_receiving::CASES),
    ("rmpp_sending", rmpp_sending::CASES),
    ("rmpp_serving", rmpp_serving::CASES),
    ("roce", roce::CASES),
    ("security", security::CASES),
    ("strict", strict::CASES),
    ("subscriptions", subscriptions::CASES),
    ("switch", switch::CASES),
    ("timeouts", timeouts::CASES),
    ("traps", traps::CASES),
    ("ulp", ulp::CASES),
    ("umad_io", umad_io::CASES),
    ("umad_ioctls", umad_ioctls::CASES),
];

/// The groups that need both of our modules.
const OURS: &[(&str, Cases)] = &[
    ("cgroups", cgroups::CASES),
    ("fairness", fairness::CASES),
    ("isolation", isolation::CASES),
    ("keys", keys::CASES),
    ("many_files", many_files::CASES),
    ("random", random::CASES),
    ("unread", unread::CASES),
    ("user_memory", user_memory::CASES),
];

/// The groups that get a guest of their own, by the name of that guest.
const APART: &[(&str, (&str, Cases))] = &[
    ("injection", ("allocation", allocation::CASES)),
    ("limits", ("tenfold", limits::CASES)),
    ("parallel", ("races", parallel::CASES)),
    ("parallel", ("cpus", cpus::CASES)),
    ("tickless", ("cpus", cpus::tickless::CASES)),
    ("storms", ("field_cases", storms::CASES)),
];

/// The groups that this stack runs in one guest, or all groups.
fn groups(guest: Option<&str>) -> impl Iterator<Item = (&'static str, Cases)> + '_ {
    let has_ours = guest.is_none() || (rig::rust_core() && rig::rust_umad());
    let usual = GROUPS.iter().chain(OURS.iter().filter(move |_| has_ours));
    (usual.map(|&group| ("conformance", group)))
        .chain(APART.iter().copied())
        .filter(move |(name, _)| guest.is_none_or(|guest| guest == *name))
        .map(|(_, group)| group)
}

/// The command line is that of Rust's own test programs, as far as the harness needs it.
fn main() -> harness::Result<()> {
    let mut args = pico_args::Arguments::from_env();
    let list = args.contains("--list");
    let wanted: Option<String> = args.opt_value_from_str("--exact")?;
    let guest: Option<String> = args.opt_free_from_str()?;
    harness::ensure!(
        args.finish().is_empty() && list != wanted.is_some(),
        "usage: conformance --list [GUEST] | --exact NAME"
    );

    for (group, cases) in groups(guest.as_deref()) {
        for (name, test) in cases {
            let name = format!("{group}::{name}");
            if list {
                println!("{name}: test");
            } else if wanted.as_ref() == Some(&name) {
                conformance::load_modules();
                test();
                println!("test result: ok. 1 passed; 0 failed");
                return Ok(());
            }
        }
    }
    harness::ensure!(list, "no such test: {}", wanted.unwrap_or_default());
    Ok(())
}
