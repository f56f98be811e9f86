// SPDX-License-Identifier: GPL-2.0

//! The journal, the histograms, and limits on the rate of requests.

use mad_proto::{
    address::Peer,
    ctl::{Entry, Limit, Subject, BUCKETS},
    journal::{Fact, Journal, CAPACITY},
    latency::{bucket, bucket_end, Latencies, SLOWEST},
    limit::{BadLimit, RateLimits, MAX_LIMITS},
    store::{Heap, NoMemory},
    wire::{class, method},
};
use mad_sim::{mad, TestHeap};
use std::cell::Cell;

const SECOND: u64 = 1_000_000_000;

fn about(event: &'static str, lid: u32) -> Fact {
    let subject = Subject::of(&mad(class::SA, method::GET, 0), Some(Peer::Local(lid)));
    Fact {
        subject,
        ..Fact::new(event, "")
    }
}

fn entries(journal: &Journal<TestHeap>) -> Vec<Entry> {
    (0..CAPACITY).filter_map(|at| journal.get(at)).collect()
}

#[test]
fn repeats_are_folded_until_a_minute_passes_without_one() {
    let mut journal = Journal::new(&TestHeap::default(), 1).unwrap();
    for second in [1, 50, 100, 161] {
        journal.note(&about("timeout", 7), second * SECOND);
        journal.note(&about("timeout", 8), second * SECOND);
    }
    let of_7 = entries(&journal)
        .into_iter()
        .filter(|entry| entry.subject.peer.lid == 7);
    let spans: Vec<_> = of_7
        .map(|e| (e.first_ns / SECOND, e.last_ns / SECOND, e.count))
        .collect();
    assert_eq!(spans, [(1, 100, 3), (161, 161, 1)]);
}

#[test]
fn a_flood_from_every_lid_pushes_out_only_itself() {
    for seed in 0..10 {
        let mut journal = Journal::new(&TestHeap::default(), seed).unwrap();
        journal.note(&about("timeout", 4242), 0);
        (0..1000).for_each(|lid| journal.note(&about("drop", lid), 1));
        journal.note(&about("abort", 4243), 2);
        (1000..2000).for_each(|lid| journal.note(&about("drop", lid), 3));
        let lids: Vec<_> = entries(&journal)
            .iter()
            .map(|entry| entry.subject.peer.lid)
            .collect();
        assert_eq!(lids.len(), CAPACITY);
        assert!(
            [4242, 4243, 1999].iter().all(|lid| lids.contains(lid)),
            "seed {seed}"
        );
    }
}

#[test]
fn a_port_keeps_its_history_and_histograms_in_256_kib() {
    /// Adds up allocations, each rounded up as kmalloc rounds it.
    #[derive(Default)]
    struct Scales(Cell<usize>);

    impl Heap for Scales {
        type Box<T> = <TestHeap as Heap>::Box<T>;

        fn value<T: Default>(&self) -> Result<Self::Box<T>, NoMemory> {
            self.0
                .set(self.0.get() + size_of::<T>().next_power_of_two());
            TestHeap::default().value()
        }

        fn array<T: Default, const N: usize>(&self) -> Result<Self::Box<[T; N]>, NoMemory> {
            self.0
                .set(self.0.get() + size_of::<[T; N]>().next_power_of_two());
            TestHeap::default().array()
        }
    }
    let heap = Scales::default();
    let _qps = [(); 2].map(|()| {
        (
            Journal::new(&heap, 0).unwrap(),
            Latencies::new(&heap).unwrap(),
        )
    });
    println!("{} KiB", heap.0.get() >> 10);
    assert!(heap.0.get() <= 256 << 10);
}

#[test]
fn each_duration_lies_in_its_bucket() {
    for index in 0..BUCKETS - 1 {
        let end = bucket_end(index) as u32;
        assert_eq!((bucket(end - 1), bucket(end)), (index, index + 1));
    }
    assert_eq!(bucket(u32::MAX), BUCKETS - 1);
}

#[test]
fn the_slowest_peers_are_kept_for_a_quarter_of_an_hour() {
    let mut latencies = Latencies::new(&TestHeap::default()).unwrap();
    let mut answer = |lid, micros, now| {
        if latencies.is_slow(micros, now) {
            let slow = mad_proto::ctl::Slow {
                subject: about("", lid).subject,
                micros,
                ..Default::default()
            };
            latencies.note_slow(&slow, now);
        }
        let slow = (0..SLOWEST).filter_map(|at| latencies.slow(at, now));
        Vec::from_iter(
            slow.map(|slow| slow.subject.peer.lid)
                .collect::<std::collections::BTreeSet<_>>(),
        )
    };
    for lid in (1..=100).chain(1..=100) {
        answer(lid, lid * 10, 0);
    }
    assert_eq!(answer(1, 10, 899_999), Vec::from_iter(85..=100));
    assert_eq!(answer(1, 10, 900_000), [1]);
}

fn limit(flags: u32, lid: Option<u32>, rate: u32) -> Limit {
    let peer = lid.map(|lid| Peer::Local(lid).into()).unwrap_or_default();
    Limit {
        flags,
        peer,
        rate,
        burst: 10,
        ..Limit::default()
    }
}

/// How many requests pass in 10 s from each LID, which sends so many in every 10 ms.
fn passed(limits: &mut RateLimits<TestHeap>, loads: &[u32]) -> Vec<usize> {
    let (header, mut passed) = (mad(class::SA, method::GET, 0).header, vec![0; loads.len()]);
    for now in (0..10_000).step_by(10) {
        for (lid, &load) in (0..).zip(loads) {
            passed[lid as usize] += (0..load)
                .filter(|_| limits.admit(&header, Peer::Local(lid), now))
                .count();
        }
    }
    passed
}

#[test]
fn a_flooder_gets_its_rate_and_leaves_the_total_to_the_others() {
    let mut limits = RateLimits::new(&TestHeap::default(), 1).unwrap();
    let total = Limit {
        burst: 100,
        ..limit(0, None, 1000)
    };
    for one in [
        total,
        limit(Limit::EACH_PEER, None, 200),
        limit(0, Some(2), 500),
    ] {
        limits.set(&one).unwrap();
    }
    assert_eq!(passed(&mut limits, &[100, 1, 100]), [2008, 1000, 5005]);
    let each = limits.get(1).unwrap();
    assert_eq!((each.passed, each.dropped), (3008, 100_000 - 2008));
}

#[test]
fn a_flooder_cannot_hide_among_more_peers_than_are_tracked() {
    let mut limits = RateLimits::new(&TestHeap::default(), 1).unwrap();
    limits.set(&limit(Limit::EACH_PEER, None, 200)).unwrap();
    let mut loads = vec![1; 2000];
    loads[0] = 100;
    let passed = passed(&mut limits, &loads);
    assert!(passed[0] <= 2010 && passed[1..].iter().all(|&count| count == 1000));
}

#[test]
fn reports_and_the_cms_answers_are_never_limited() {
    let mut limits = RateLimits::new(&TestHeap::default(), 1).unwrap();
    limits.set(&limit(0, None, 1)).unwrap();
    for (class, method, attribute, passes) in [
        (class::SA, method::REPORT, 2, 100),
        (class::CM, method::SEND, 0x13, 100),
        (class::CM, method::SEND, 0x10, 10),
    ] {
        let mut header = mad(class, method, 0).header;
        header.attribute.set(attribute);
        assert_eq!(
            (0..100)
                .filter(|_| limits.admit(&header, Peer::Local(1), 0))
                .count(),
            passes
        );
    }
}

#[test]
fn unfit_limits_are_refused() {
    let mut limits = RateLimits::new(&TestHeap::default(), 1).unwrap();
    for bad in [
        limit(0, None, 0),
        limit(4, None, 1),
        limit(Limit::EACH_PEER, Some(1), 1),
    ] {
        assert_eq!(limits.set(&bad), Err(BadLimit::Invalid));
    }
    (0..MAX_LIMITS as u32).for_each(|lid| limits.set(&limit(0, Some(lid), 1)).unwrap());
    assert_eq!(limits.set(&limit(0, Some(99), 1)), Err(BadLimit::Full));
    assert_eq!(limits.set(&limit(0, Some(3), 2)), Ok(()));
    assert!(limits.remove(&limit(0, Some(3), 0)) && !limits.remove(&limit(0, Some(3), 0)));
}
