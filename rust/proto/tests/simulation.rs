// SPDX-License-Identifier: GPL-2.0

//! Seeded runs of the simulation that the fuzzer also drives.

use mad_proto::engine::Outcome;
use mad_sim::chaos;

#[test]
fn the_invariants_hold_under_loss_reordering_cancel_and_unregister() {
    let (mut outcomes, mut long_messages) = (Vec::new(), 0);
    for seed in 0..400 {
        let mut script = vec![0; 10_000];
        fastrand::Rng::with_seed(seed).fill(&mut script);
        let tally = std::panic::catch_unwind(|| chaos::run(&script));
        let tally = tally.unwrap_or_else(|_| panic!("seed {seed}"));
        outcomes.extend(tally.outcomes);
        long_messages += tally.long_messages;
    }

    // The scripts must reach what they are meant to test.
    println!("{} posts, {long_messages} long messages", outcomes.len());
    assert!(long_messages > 1000);
    for outcome in [
        Outcome::Success,
        Outcome::TimedOut,
        Outcome::Cancelled,
        Outcome::Refused,
        Outcome::Aborted(123),
        Outcome::Failed {
            status: 2,
            vendor: 0,
        },
    ] {
        assert!(outcomes.contains(&outcome), "never {outcome:?}");
    }
}

#[test]
fn a_post_that_only_a_pause_holds_back_completes() {
    // Node 0 pauses, and posts a MAD that starts no timer. Then the script ends.
    let tally = chaos::run(&[29, 0, 0, 0, 0, 0]);
    assert_eq!(tally.outcomes, [Outcome::Success; 2]);
}
