// SPDX-License-Identifier: GPL-2.0

//! Seeded random system calls and packets. No byte of an earlier packet may show in a later one.

use crate::{dice::Dice, flood::*, rig::*};
use conformance::umad::{HEADER_LEN, REGISTER_AGENT, REGISTER_AGENT2, UNREGISTER_AGENT};
use std::os::fd::AsRawFd;

/// Fills the buffers before a run. No random input has it.
const POISON: u8 = 0xa5;
const CLASSES: [u8; 7] = [0x01, 0x81, 0x03, 0x04, 0x06, 0x07, 0x30];
const METHODS: [u8; 8] = [0x01, 0x02, 0x03, 0x05, 0x06, 0x12, 0x81, 0x92];

impl Dice {
    /// Changes up to three bytes, mostly to values near a limit.
    fn spoil(&mut self, bytes: &mut [u8]) {
        for _ in 0..self.below(4) {
            let any = self.below(POISON.into()) as u8;
            bytes[self.below(bytes.len())] = self.pick(&[0, 1, 2, 0x3f, 0x40, 0x80, 0xff, any]);
        }
    }

    /// A MAD that is nearly right, often part of one of a few RMPP transfers.
    fn mad(&mut self) -> Mad {
        let mut mad = Mad::new(self.pick(&CLASSES), self.pick(&METHODS))
            .with_base_version(self.pick(&[1, 1, OPA]))
            .with_tid(self.below(8) as u64)
            .with_bytes(24, &[1, self.pick(&[1, 1, 1, 2, 3]), self.below(8) as u8])
            .with_segment(self.below(4) as u32)
            .with_payload_len(self.below(500) as u32);
        self.spoil(&mut mad[..64]);
        let any = self.below(OPA_MAD_LEN);
        mad.with_len(self.pick(&[MAD_LEN, MAD_LEN, any % MAD_LEN, any]))
    }
}

/// Runs poison through every receive and send buffer, and through the heap.
fn poisoned(flags: u32) -> Rig {
    let rig = unrecorded(flags);
    let (umad, id) = open_with(&rig, get_server());
    let (version, len) = if flags == 0 {
        (1, MAD_LEN)
    } else {
        (OPA, OPA_MAD_LEN)
    };
    let poison = Mad(vec![POISON; len]).with_bytes(0, &[version, class::PERF, 1, method::GET]);
    let stall = rig.stall();
    for tid in 0..u64::from(RECV_DEPTH) {
        rig.inject(&poison);
        umad.send(id.to(PEER, 1), &poison.clone().with_tid(tid));
    }
    drop(stall);
    wait_until("all is sent", || rig.get(Reg::Sent) == RECV_DEPTH);
    drain(&rig);
    rig.set(Reg::Capture, true);
    rig
}

/// Takes what the port has sent and what the file holds, and gives the number of each.
fn inspect(rig: &Rig, umad: &Umad) -> [usize; 2] {
    let check = |bytes: &[u8]| {
        // Most packets have no such byte at all, which is quick to see.
        let is_stale = bytes.contains(&POISON) && bytes.windows(4).any(|run| run == [POISON; 4]);
        assert!(!is_stale, "stale bytes in {bytes:02x?}");
    };
    let sent = [rig.settle(0), rig.settle(1)].concat();
    sent.iter().for_each(|packet| check(&packet.mad));
    rig.processed().iter().for_each(|packet| check(&packet.mad));
    let records = std::iter::from_fn(|| umad.try_receive());
    let read = records.inspect(|record| check(&record.header.record(&record.mad)));
    [sent.len(), read.count()]
}

/// Does `step` again and again on a file that serves every class, on InfiniBand and on OPA.
fn run(mut step: impl FnMut(&mut Dice, &Rig, &Umad)) {
    for flags in [0, shape::OPA] {
        let rig = poisoned(flags);
        let umad = Umad::open(&rig);
        for class in CLASSES {
            let server = Registration::server(class, &[method::SET, method::GET_TABLE]);
            let rmpp = u8::from(class::data_offset(class) > 24);
            umad.agent(Registration { rmpp, ..server });
        }
        let (mut dice, mut totals) = (Dice(flags.into()), [0; 2]);
        for _ in 0..10 {
            (0..150).for_each(|_| step(&mut dice, &rig, &umad));
            let [sent, read] = inspect(&rig, &umad);
            totals = [totals[0] + sent, totals[1] + read];
        }
        assert!(
            totals.iter().all(|&total| total > 10),
            "too little got through: {totals:?}"
        );
        drop(umad);
        assert_serves(&rig);
    }
}

fn inject(dice: &mut Dice, rig: &Rig) {
    let mad = dice.mad();
    let class = mad.get(1).copied().unwrap_or(0);
    let meta = Meta {
        pkey_index: dice.below(PKEYS) as u32,
        ..Meta::from_peer(&Mad::new(class, 0))
    };
    let grh = (dice.below(8) == 0).then(|| grh(PEER_GID, dice.pick(&[OTHER_GID, [0; 16]])));
    // Only OPA's buffers take more.
    let len = mad.len().min(if mad.first() == Some(&OPA) {
        OPA_MAD_LEN
    } else {
        MAD_LEN
    });
    rig.inject_routed(meta, grh, &mad[..len]);
}

fn ioctl(dice: &mut Dice, umad: &Umad) {
    let extension = 0x1bc0 + dice.below(8) as u32;
    let command = dice.pick(&[REGISTER_AGENT, REGISTER_AGENT2, UNREGISTER_AGENT, extension]);
    let mut argument = [0; 1024];
    // The first word is a size for the extensions, and an id for the others.
    let id = CLASSES.len() + dice.below(30);
    argument[0] = dice.pick(&[id as u8, 16, 24, 48, 64]);
    argument[dice.pick(&[8, 21])] = dice.pick(&CLASSES);
    dice.spoil(&mut argument[1..64]);
    // SAFETY: The argument is larger than that of any command, and holds no address of ours.
    unsafe { libc::ioctl(umad.0.as_raw_fd(), command.into(), &mut argument) };
}

fn malformed_mads_show_no_stale_bytes() {
    run(|dice, rig, _| inject(dice, rig));
}

fn random_writes_and_ioctls_show_no_stale_bytes() {
    run(|dice, rig, umad| match dice.below(8) {
        0 => inject(dice, rig),
        1 | 2 => ioctl(dice, umad),
        _ => {
            let to = AgentId(dice.below(10) as u32).to(PEER, 1);
            let mut record = to
                .waiting(dice.pick(&[0, 1, NEVER_MS]), 0)
                .record(&dice.mad());
            // A request that repeats without end would overrun the capture, so retries stay 0.
            dice.spoil(&mut record[16..HEADER_LEN]);
            let result = umad.write(&record);
            assert!(result.is_err() || result.unwrap() == record.len());
        }
    });
}

cases![
    malformed_mads_show_no_stale_bytes,
    random_writes_and_ioctls_show_no_stale_bytes,
];
