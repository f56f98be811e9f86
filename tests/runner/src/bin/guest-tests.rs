// SPDX-License-Identifier: GPL-2.0

//! `guest-tests [--skip WORD]... [GROUP]...` runs groups of guest tests, two at a time, on the stack
//! that `STACK` names. The default is the groups of `make test`. `TESTS` selects among their tests.
//!
//! A group such as `fabric` runs on each model of HCA, or on the one that `HCA` names, and is then
//! called `mlx4-fabric`, say. That name can be given too.

use harness::{ensure, run_guest_binary, Config, Result, Runner, Stack, LOAD_TEST_MODULES};
use std::{
    process::ExitCode,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};
use system::{cases, cases::Case};
use tavor::{Card, Feature, Model, Topology};
use testbed::{Cards, Cluster};

/// The longest come first, so that both lanes end at about the same time.
const DEFAULT: [&str; 13] = [
    "conformance",
    "events",
    "notices",
    "pair",
    "unmanaged",
    "fabric",
    "tools",
    "functions",
    "large",
    "models",
    "drivers",
    "tickless",
    "parallel",
];

const OTHERS: [&str; 6] = [
    "mixed",
    "storms",
    "connections",
    "limits",
    "injection",
    "huge",
];
/// The groups that run on each model.
const PER_MODEL: [&str; 6] = ["fabric", "events", "pair", "unmanaged", "large", "mixed"];
/// Of those, the ones in which a model's two variants change places.
const SWAPPED: [&str; 2] = ["events", "pair"];
const CONFORMANCE: &str = "/src/build/cargo/debug/conformance";

/// Tests that share a boot.
struct Group {
    /// What its tests and logs are called.
    name: String,
    /// That name without the model.
    kind: String,
    cards: Cards,
}

/// The groups that a word of the command line stands for.
fn expand(word: &str) -> Result<Vec<Group>> {
    let kind = word.rsplit('-').next().unwrap_or(word);
    let group = |name, cards| Group {
        name,
        kind: kind.into(),
        cards,
    };
    let chosen = Cards::from_env()?;
    if !PER_MODEL.contains(&kind) {
        let known = DEFAULT.contains(&word) || OTHERS.contains(&word);
        ensure!(
            known,
            "there is no group {word:?}, only {DEFAULT:?} and {OTHERS:?}"
        );
        let cards = match kind {
            "models" => chosen.is_none().then(Cards::default),
            "functions" => {
                let plain = Card::from(Model::Mlx5);
                let is_wanted = chosen.is_none_or(|cards| cards.0.contains(&plain));
                is_wanted.then_some(Cards([plain, plain.without(Feature::Smi)]))
            }
            _ => Some(chosen.unwrap_or_default()),
        };
        return Ok(Vec::from_iter(cards.map(|cards| group(word.into(), cards))));
    }
    let all = chosen.map_or(Cards::each_model(), |cards| vec![cards]);
    // The mlx5_ib of Linux 7.2 cannot probe a card that lacks `ib_virt`.
    let is_7_2 = Config::new(word)?.release()?.starts_with("7.2.");
    let groups = all.into_iter().map(|cards| {
        let varied = match cards.0[0].model {
            Model::Mlx5 if is_7_2 => cards,
            _ => cards.varied(usize::from(!SWAPPED.contains(&kind))),
        };
        group(format!("{}-{kind}", cards.name()), varied)
    });
    Ok(groups
        .filter(|group| word == kind || word == group.name)
        .collect())
}

/// The tests of those lists whose condition holds.
fn applicable(lists: &[(&[Case], bool)]) -> Vec<Case> {
    let lists = lists.iter().filter(|(_, applies)| *applies);
    lists.flat_map(|(list, _)| *list).copied().collect()
}

fn run_group(runner: &mut Runner, Group { name, kind, cards }: &Group, stack: Stack) {
    let (group, cards) = (name.as_str(), *cards);
    let guest = || Config::new(group)?.boot();
    let steady = || Config::new(group)?.with_steady_clock().boot();
    let default = Topology::default();
    let single = || Cluster::single(group, cards, &default);
    let unmanaged = || Cluster::unmanaged(vec![Config::new(group)?], cards, &default);
    match kind.as_str() {
        "conformance" => run_guest_binary(runner, group, CONFORMANCE, guest),
        "limits" | "injection" | "parallel" if stack != Stack::Rust => {}
        "parallel" => run_guest_binary(runner, group, CONFORMANCE, || {
            let mut config = Config::new(group)?;
            // Without KASAN, poison and red zones show what a race does to the heap.
            config.kernel_args.push("slab_debug=FZP".into());
            config.boot_parallel(LOAD_TEST_MODULES)
        }),
        "tickless" => run_guest_binary(runner, group, CONFORMANCE, || {
            let mut config = Config::new(group)?;
            config.cpus = 2;
            config.kernel_args.push("nohz_full=1".into());
            config.boot()
        }),
        "storms" | "limits" | "injection" => run_guest_binary(runner, group, CONFORMANCE, steady),
        "connections" => runner.group(group, steady, cases::CONNECTIONS),
        "drivers" => runner.group(group, guest, cases::DRIVERS),
        "fabric" => {
            let (host_traps, ours) = (cards.driver(1).host_sends_traps, stack.rust_core());
            let lists = [
                (cases::SINGLE, true),
                (cases::HOST_TRAPS, host_traps),
                (cases::HOST_TRAPS_ON_RUST_CORE, host_traps && ours),
                (cases::RUST_CORE, ours),
            ];
            runner.group(group, single, &applicable(&lists));
        }
        "events" => {
            let (movable, ours) = (cards.0[1].model != Model::Tavor, stack.rust_core());
            let lists = [
                (cases::SLOW_CARDS, true),
                (cases::BROKEN_CARDS, ours),
                (cases::NAMESPACES, ours && movable),
                (cases::EVENTS, true),
            ];
            runner.group(group, single, &applicable(&lists));
        }
        "functions" => {
            let boot = || {
                let config = Config::new(group)?.with_user_verbs();
                Cluster::unmanaged(vec![config], cards, &default)?.managed()
            };
            runner.group(group, boot, cases::FUNCTIONS);
        }
        "notices" if stack != Stack::Rust => {}
        "notices" => runner.group(
            group,
            || cases::with_partition_file(unmanaged()?),
            cases::NOTICES,
        ),
        "models" => runner.group(
            group,
            || Cluster::boot(vec![Config::new(group)?], &cases::four_hcas()?)?.managed(),
            cases::MODELS,
        ),
        "pair" => runner.group(
            group,
            || Cluster::pair(group, cards, [stack; 2]),
            cases::PAIR,
        ),
        "mixed" => runner.group(
            group,
            || Cluster::pair(group, cards, [stack, Stack::C]),
            &[cases::MIXED, cases::PAIR].concat(),
        ),
        "unmanaged" => runner.group(group, unmanaged, cases::UNMANAGED),
        "large" => runner.group(
            group,
            || Cluster::single(group, cards, &cases::large_fabric()?),
            cases::LARGE,
        ),
        "tools" => runner.group(
            group,
            || Cluster::single(group, cards, &cases::test_bed()?),
            cases::TOOLS,
        ),
        "huge" => runner.group(
            group,
            || Cluster::single(group, cards, &Topology::fat_tree(60, 16, 49)?),
            cases::HUGE,
        ),
        _ => unreachable!("{kind} is listed, but has no tests"),
    }
}

fn main() -> Result<ExitCode> {
    let stack = Stack::from_env()?;
    let mut args = pico_args::Arguments::from_env();
    let skipped: Vec<String> = args.values_from_str("--skip")?;
    let mut words = Vec::new();
    while let Some(group) = args.opt_free_from_str::<String>()? {
        words.push(group);
    }
    if words.is_empty() {
        words.extend(DEFAULT.iter().map(ToString::to_string));
    }
    let mut groups = Vec::new();
    for word in words {
        groups.extend(expand(&word)?);
    }

    // A guest whose CPUs run at once needs both lanes' share of the host.
    let (alone, groups): (Vec<_>, Vec<_>) =
        groups.into_iter().partition(|it| it.kind == "parallel");
    let next = AtomicUsize::new(0);
    let lane = || {
        let mut runner = Runner::from_env().skipping(&skipped);
        while let Some(group) = groups.get(next.fetch_add(1, Ordering::Relaxed)) {
            run_group(&mut runner, group, stack);
        }
        runner
    };
    thread::scope(|scope| {
        let second = scope.spawn(lane);
        let mut runner = lane();
        runner.merge(second.join().expect("a runner catches its tests' panics"));
        for group in &alone {
            run_group(&mut runner, group, stack);
        }
        Ok(runner.finish())
    })
}
