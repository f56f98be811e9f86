// SPDX-License-Identifier: GPL-2.0

//! The containers, against models made of the standard library's.

use fastrand::Rng;
use mad_proto::store::{Arena, Handle, List, ListKind, NoMemory, Timed, Timer, Wheel};
use mad_sim::TestHeap;
use std::collections::{BTreeMap, VecDeque};

fn insert<T, const N: usize>(table: &mut Arena<T, TestHeap, N>, value: T) -> u32 {
    table.reserve(&TestHeap::default()).unwrap();
    table.insert(value).ok().unwrap()
}

/// Grows a table of keys past a group of pages, with entries coming and going.
fn exercise_table<const N: usize>() {
    let mut random = Rng::with_seed(N as u64);
    let mut table = Arena::<u32, TestHeap, N>::new();
    let keys = Vec::from_iter((0..2000).map(|_| random.u32(..)));
    let (mut live, mut by_key) = (Vec::<Handle>::new(), BTreeMap::<u32, Vec<u32>>::new());
    for _ in 0..40_000 {
        if live.is_empty() || random.u8(0..3) != 0 {
            let key = keys[random.usize(..keys.len())];
            let index = insert(&mut table, key);
            table.set_key(index, key);
            by_key.entry(key).or_default().push(index);
            live.push(table.handle(index));
        } else {
            let handle = live.swap_remove(random.usize(..live.len()));
            let index = table.index(u64::from(handle).into()).unwrap();
            let key = table.remove(index).unwrap();
            by_key
                .get_mut(&key)
                .unwrap()
                .retain(|&other| other != index);
            assert_eq!((table.index(handle), table.remove(index)), (None, None));
        }
        let key = keys[random.usize(..keys.len())];
        let found = table.candidates(key).filter(|(_, &other)| other == key);
        assert!(found
            .map(|(index, _)| index)
            .eq(by_key.entry(key).or_default().iter().copied()));
        assert_eq!(table.len() as usize, live.len());
    }
    assert!(table.capacity() as usize > 256 * N);
    assert!(keys.iter().all(|&key| table.candidates(key).count() < 100));
}

#[test]
fn a_table_finds_its_entries_oldest_first_while_it_grows() {
    exercise_table::<1>();
    exercise_table::<8>();
    exercise_table::<23>();
}

#[test]
fn a_handle_stays_dead_when_the_pages_are_replaced() {
    let mut table = Arena::<u8, TestHeap, 4>::new();
    let index = insert(&mut table, 1);
    let handle = table.handle(index);
    assert!(table.take_pages().is_none());
    table.remove(index);
    assert!(table.take_pages().is_some());
    assert_eq!((table.capacity(), table.insert(2)), (0, Err(2)));
    assert_eq!(insert(&mut table, 3), index);
    assert_eq!(
        (table.index(handle), table.index(Handle::default())),
        (None, None)
    );
}

#[test]
fn a_table_at_its_largest_refuses_to_grow() {
    let mut table = Arena::<u8, TestHeap, 1>::new();
    (0..32_768).for_each(|_| _ = insert(&mut table, 0));
    assert_eq!(table.reserve(&TestHeap::default()), Err(NoMemory));
    assert_eq!(table.get(32_767), Some(&0));
}

#[test]
fn lists_keep_the_order_of_a_deque() {
    let mut random = Rng::with_seed(2);
    let mut table = Arena::<(), TestHeap, 5>::new();
    (0..12).for_each(|_| _ = insert(&mut table, ()));
    let mut lanes =
        [ListKind::Queue, ListKind::Timer].map(|lane| (lane, List::EMPTY, VecDeque::new()));
    for _ in 0..20_000 {
        let ((lane, list, model), index) = (&mut lanes[random.usize(..2)], random.u32(..12));
        match (random.u8(..4), model.contains(&index)) {
            (0, false) => {
                table.push_back(list, *lane, index);
                model.push_back(index);
            }
            (1, false) => {
                table.push_front(list, *lane, index);
                model.push_front(index);
            }
            (2, _) => assert_eq!(table.pop_front(list, *lane), model.pop_front()),
            _ => {
                table.unlink(list, *lane, index);
                model.retain(|&other| other != index);
            }
        }
        assert!(table
            .entries(*list, *lane)
            .map(|(index, _)| index)
            .eq(model.iter().copied()));
    }
}

#[derive(Default)]
struct Alarm(Timer);

impl Timed for Alarm {
    fn timer(&mut self) -> &mut Timer {
        &mut self.0
    }
}

#[test]
fn timers_expire_in_order_and_never_early_or_late() {
    for seed in 0..64 {
        let mut random = Rng::with_seed(seed);
        let mut table = Arena::<Alarm, TestHeap, 7>::new();
        let mut wheel = Wheel::new(&TestHeap::default()).unwrap();
        (0..50).for_each(|_| _ = insert(&mut table, Alarm::default()));
        let (mut model, mut now) = (BTreeMap::new(), random.u64(..1 << 40));
        for _ in 0..3000 {
            let (index, bits) = (random.u32(..50), random.u64(..=seed % 32));
            let span = random.u64(..=1 << bits);
            match random.u8(..8) {
                0..=3 => {
                    wheel.set(&mut table, index, now + span);
                    model.insert(index, now + span);
                }
                4 => {
                    assert_eq!(table.get(index).unwrap().0.deadline(), model.remove(&index));
                    wheel.cancel(&mut table, index);
                }
                _ => now += span / 4,
            }
            // The work is often broken off, as it is between batches.
            for _ in 0..random.u8(..8) {
                if wheel.earliest().is_some_and(|at| at <= now) {
                    let first = model.values().min().copied();
                    if let Some(index) = wheel.step(&mut table, now) {
                        assert_eq!(model.remove(&index), first);
                        assert!(first.unwrap() <= now);
                    }
                }
            }
            assert!(model.values().all(|&at| wheel.earliest().unwrap() <= at));
        }
        for _ in 0..50 * 8 {
            wheel
                .step(&mut table, 1 << 41)
                .map(|index| model.remove(&index).unwrap());
        }
        assert_eq!((model.len(), wheel.earliest()), (0, None));
    }
}
