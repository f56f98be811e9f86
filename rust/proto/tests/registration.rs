// SPDX-License-Identifier: GPL-2.0

//! Claims and agent ids.

use mad_proto::{
    engine::{Profile, Refusal, MAX_AGENTS, MAX_LISTENERS},
    ids::{Ids, MAX_ID},
    registration::{methods_from_words, Claim, Filter, Role},
    wire::{class, method, Qp},
};
use mad_sim::{claim, Agent, Node, TestHeap};

/// A claim on SA Gets.
pub fn gets(role: Role, attributes: &[u16]) -> Claim {
    Claim {
        role,
        attributes: Filter::new(attributes).unwrap(),
        ..claim(class::SA, &[method::GET])
    }
}

fn register(node: &mut Node, claim: Option<Claim>) -> Result<Agent, Refusal> {
    node.register(Profile {
        claim,
        ..Profile::default()
    })
}

#[test]
fn k19_a_claim_must_suit_its_qp_and_rmpp() {
    let valid = |qp, rmpp, oui| {
        Vec::from_iter((0..=255).filter(|&class| {
            Claim {
                oui,
                ..claim(class, &[])
            }
            .is_valid(qp, rmpp)
        }))
    };
    assert_eq!(valid(Qp::Smi, false, 0), [0x01, 0x81]);
    assert_eq!(valid(Qp::Smi, true, 0), []);
    assert_eq!(valid(Qp::Gsi, false, 0), Vec::from_iter(0x02..0x30));
    assert_eq!(valid(Qp::Gsi, false, 1), Vec::from_iter(0x02..0x50));
    assert_eq!(valid(Qp::Gsi, true, 0), [0x03, 0x06, 0x10, 0x12]);
    let version = |version| {
        Claim {
            version,
            ..claim(3, &[])
        }
        .is_valid(Qp::Gsi, false)
    };
    assert!(version(0x82) && !version(0x83));
    assert!(!gets(Role::Override, &[]).is_valid(Qp::Gsi, false));
    assert!(Filter::new(&[0; 16]).is_some() && Filter::new(&[0; 17]).is_none());
}

#[test]
fn k20_claims_collide_only_if_a_request_would_have_two_owners() {
    let whole = gets(Role::Owner, &[]);
    let vendor = |oui| Claim {
        oui,
        ..claim(0x30, &[1])
    };
    for (a, b, collide) in [
        (whole, claim(3, &[1, 2]), true),
        (whole, claim(3, &[2]), false),
        (claim(3, &[]), claim(3, &[]), false),
        (whole, claim(4, &[1]), false),
        (
            whole,
            Claim {
                version: 2,
                ..whole
            },
            false,
        ),
        (whole, Claim { oui: 5, ..whole }, true),
        (vendor(5), vendor(5), true),
        (vendor(5), vendor(6), false),
        (whole, gets(Role::Listener, &[]), false),
        (whole, gets(Role::Owner, &[1]), true),
        (whole, gets(Role::Override, &[1]), false),
        (gets(Role::Owner, &[1, 2]), gets(Role::Owner, &[3]), false),
        (gets(Role::Owner, &[1, 2]), gets(Role::Override, &[2]), true),
    ] {
        for (first, second) in [(a, b), (b, a)] {
            let mut node = Node::new(1);
            let agent = node.agent(Some(first));
            let refusal = register(&mut node, Some(second)).err();
            assert_eq!(
                refusal,
                collide.then_some(Refusal::Collision),
                "{first:?} {second:?}"
            );
            node.unregister(agent);
            assert!(!collide || register(&mut node, Some(second)).is_ok());
        }
    }
}

#[test]
fn claims_on_traffic_that_may_hold_keys_are_privileged() {
    let listener = |class, method| Claim {
        role: Role::Listener,
        ..claim(class, &[method])
    };
    let guarded = [
        listener(1, 5),
        listener(0x81, 1),
        listener(7, 3),
        listener(3, 1),
    ];
    assert!(guarded.iter().all(Claim::is_privileged) && gets(Role::Override, &[1]).is_privileged());
    let open = [
        listener(3, method::REPORT),
        listener(4, 1),
        gets(Role::Owner, &[1]),
    ];
    assert!(!open.iter().any(Claim::is_privileged));
}

#[test]
fn agents_and_listeners_are_refused_past_their_limits() {
    for (claim, limit) in [
        (None, MAX_AGENTS),
        (Some(gets(Role::Listener, &[])), MAX_LISTENERS),
    ] {
        let mut node = Node::new(1);
        let last = (0..limit)
            .map(|_| register(&mut node, claim).unwrap())
            .max_by_key(|a| a.id);
        assert_eq!(register(&mut node, claim).err(), Some(Refusal::Limit));
        node.unregister(last.unwrap());
        assert!(register(&mut node, claim).is_ok());
    }
}

#[test]
fn f22_a_big_endian_mask_means_the_same_in_32_and_64_bit_words() {
    let expected = claim(3, &[1, 31, 32, 63, 64, 127]).methods;
    let narrow = [
        [0x80, 0, 0, 2],
        [0x80, 0, 0, 1],
        [0, 0, 0, 1],
        [0x80, 0, 0, 0],
    ];
    let narrow = narrow
        .into_iter()
        .map(|word| u32::from_be_bytes(word).into());
    assert_eq!(methods_from_words(narrow, 32), expected);
    let wide = [[0x80, 0, 0, 1, 0x80, 0, 0, 2], [0x80, 0, 0, 0, 0, 0, 0, 1]];
    assert_eq!(
        methods_from_words(wide.into_iter().map(u64::from_be_bytes), 64),
        expected
    );
}

#[test]
fn f19_ids_wrap_around_one_that_stays_in_use() {
    let (heap, mut ids) = (TestHeap::default(), Ids::after(MAX_ID - 1));
    assert_eq!([(); 2].map(|()| ids.take(&heap)), [Ok(0x00ff_ffff), Ok(1)]);
    for expected in (2..MAX_ID).chain([2]) {
        assert_eq!(ids.take(&heap), Ok(expected));
        ids.release(expected);
    }
}
