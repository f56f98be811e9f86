// SPDX-License-Identifier: GPL-2.0

//! Directed routing, against the rules as the contract words them (S1 to S4, S6, F18).

use mad_proto::{
    smi::{inbound, outbound, BadRoute, Inbound, Node, Outbound},
    wire::Mad,
};
use mad_sim::mad;
use zerocopy::IntoBytes;

/// The port that the SMP passes, a port that exists, and one that does not.
const PORT: u8 = 3;
const OTHER_PORT: u8 = 8;
const NO_PORT: u8 = 9;
const LID: u16 = 0x1234;

#[derive(Clone, Copy, Debug)]
struct Case {
    pointer: u8,
    count: u8,
    returning: bool,
    permissive_slid: bool,
    permissive_dlid: bool,
    node: Node,
    /// The entry of the path that is being followed at the next hop. No other names a port.
    next_port: u8,
}

impl Case {
    /// Where the initial path starts.
    fn paths(&self) -> usize {
        if self.node.is_opa {
            40
        } else {
            128
        }
    }

    /// Whether the ends that the SMP comes from and goes to are permissive.
    fn ends(&self) -> (bool, bool) {
        match self.returning {
            true => (self.permissive_dlid, self.permissive_slid),
            false => (self.permissive_slid, self.permissive_dlid),
        }
    }

    fn smp(&self) -> Mad {
        let mut smp = mad(0x81, 1, 7);
        let bytes = smp.as_mut_bytes();
        bytes[2] = if self.node.is_opa { 0x80 } else { 1 };
        bytes[4] = u8::from(self.returning) << 7;
        (bytes[6], bytes[7]) = (self.pointer, self.count);
        let width = if self.node.is_opa { 4 } else { 2 };
        let lids = [self.permissive_slid, self.permissive_dlid];
        for (field, permissive) in bytes[32..].chunks_mut(width).zip(lids) {
            let lid = if permissive { u32::MAX } else { LID.into() };
            field.copy_from_slice(&lid.to_be_bytes()[4 - width..]);
        }
        let paths = &mut bytes[self.paths()..][..128];
        paths.fill(0xee);
        let (path, hop) = match self.returning {
            true => (64, self.pointer.wrapping_sub(1)),
            false => (0, self.pointer.wrapping_add(1)),
        };
        if hop < 64 {
            paths[path + usize::from(hop)] = self.next_port;
        }
        smp
    }

    /// S1 and S4: the new pointer, and where the SMP goes.
    fn sent(&self) -> Option<(u8, Outbound)> {
        let (p, n) = (self.pointer, self.count);
        let ((from_directed, open), switch) = (self.ends(), self.node.is_switch);
        let leaves_here = self.next_port == PORT;
        let p = match self.returning {
            _ if !from_directed => p,
            _ if n >= 64 => return None,
            false if p < n && (p == 0 || switch) && leaves_here => p + 1,
            false if p == n && (open || switch) => p + 1,
            false if p == n + 1 => p,
            true if 2 <= p && (p == n + 1 || (p <= n && switch)) && leaves_here => p - 1,
            true if p == 1 && (open || switch) => 0,
            true if p == 0 => 0,
            _ => return None,
        };
        let is_local = n < 64 && self.node.has_sma && p == if self.returning { 0 } else { n + 1 };
        let slid = if self.permissive_slid { 0xffff } else { LID };
        Some((
            p,
            if is_local {
                Outbound::Local { slid }
            } else {
                Outbound::Wire
            },
        ))
    }

    /// S2 and S3: the new pointer, and where the SMP goes.
    fn received(&self) -> Option<(u8, Inbound)> {
        let (p, n) = (self.pointer, self.count);
        let (
            (_, open),
            Node {
                is_switch, has_sma, ..
            },
        ) = (self.ends(), self.node);
        let passes = is_switch && self.next_port != NO_PORT;
        Some(match self.returning {
            _ if n >= 64 => return None,
            false if 0 < p && p < n && passes => (p, Inbound::Forward(self.next_port)),
            false if p == n && open && has_sma => (p + 1, Inbound::Deliver),
            false if p == n && !open && is_switch => (p, Inbound::Deliver),
            false if p == n + 1 && has_sma => (p, Inbound::Deliver),
            true if p == 0 || (p == 1 && open) => (0, Inbound::Deliver),
            true if 2 <= p && p <= n && passes => (p, Inbound::Forward(self.next_port)),
            // After this step the SMP is treated as any other. Only with one hop is it home.
            true if p == 2 && n == 1 && self.next_port == PORT && open => (0, Inbound::Deliver),
            _ => return None,
        })
    }
}

fn cases() -> impl Iterator<Item = Case> {
    let values = || (0..=66).chain([127, 128, 254, 255]);
    let hops = values().flat_map(move |pointer| values().map(move |count| (pointer, count)));
    hops.flat_map(|(pointer, count)| {
        (0..3 * 64).map(move |bits: usize| Case {
            pointer,
            count,
            returning: bits & 1 != 0,
            permissive_slid: bits & 2 != 0,
            permissive_dlid: bits & 4 != 0,
            node: Node {
                is_switch: bits & 8 != 0,
                has_sma: bits & 16 != 0,
                is_opa: bits & 32 != 0,
                last_port: OTHER_PORT.into(),
            },
            next_port: [PORT, OTHER_PORT, NO_PORT][bits / 64],
        })
    })
}

#[test]
fn s1_every_send_follows_the_rules_and_changes_only_the_pointer() {
    for case in cases() {
        let (mut smp, mut expected) = (case.smp(), case.smp());
        let result = outbound(&mut smp, &case.node, PORT.into()).ok();
        assert_eq!(
            result.map(|way| (smp.as_bytes()[6], way)),
            case.sent(),
            "{case:?}"
        );
        expected.as_mut_bytes()[6] = smp.as_bytes()[6];
        assert!(smp.as_bytes() == expected.as_bytes(), "{case:?}");
    }
}

#[test]
fn s2_s3_every_receive_follows_the_rules_and_records_the_port() {
    for case in cases() {
        let (mut smp, mut expected) = (case.smp(), case.smp());
        let result = inbound(&mut smp, &case.node, PORT.into()).ok();
        assert_eq!(
            result.map(|way| (smp.as_bytes()[6], way)),
            case.received(),
            "{case:?}"
        );
        expected.as_mut_bytes()[6] = smp.as_bytes()[6];
        if result.is_some() && !case.returning && (1..=case.count).contains(&case.pointer) {
            expected.as_mut_bytes()[case.paths() + 64 + usize::from(case.pointer)] = PORT;
        }
        assert!(
            result.is_none() || smp.as_bytes() == expected.as_bytes(),
            "{case:?}"
        );
    }
}

#[test]
fn s6_an_opa_source_lid_must_fit_16_bits() {
    let case = cases()
        .find(|case| case.node.is_opa && !case.permissive_slid)
        .unwrap();
    let mut smp = case.smp();
    smp.as_mut_bytes()[33] = 1;
    assert_eq!(outbound(&mut smp, &case.node, PORT.into()), Err(BadRoute));
}
