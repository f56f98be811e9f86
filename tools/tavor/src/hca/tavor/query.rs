// SPDX-License-Identifier: GPL-2.0

//! What the firmware says about itself and the card.

use crate::bytes::Fields;

pub type Reply = [u8; 256];

/// The driver lays its tables out in this much card memory, which it never touches.
const DDR_SIZE: u64 = 256 << 20;
const FIRMWARE_SIZE: u64 = 1 << 20;

pub fn firmware() -> Reply {
    let mut reply = [0; 256];
    reply.put64(0x00, (3 << 32) | 5); // Version 3.5.0
    reply[0x0f] = 4; // 16 commands at a time
    reply.put64(0x20, DDR_SIZE - FIRMWARE_SIZE);
    reply.put64(0x28, DDR_SIZE - 1);
    reply.put64(0x30, 0x1_f000); // The buffer for fatal errors, in BAR 0
    reply.put32(0x38, 4);
    reply
}

pub fn ddr() -> Reply {
    let mut reply = [0; 256];
    reply.put64(0x08, DDR_SIZE - 1);
    reply[0x13] = 1 << 4; // Hidden
    reply
}

pub fn limits(ports: u8) -> Reply {
    let mut reply = [0; 256];
    // Nearly all of these are logarithms to base 2.
    for (at, value) in [
        (0x11, 16),           // Work requests on a queue
        (0x12, 4),            // Reserved QPs
        (0x13, 24),           // QPs
        (0x19, 17),           // Entries on a CQ
        (0x1a, 7),            // Reserved CQs
        (0x1b, 24),           // CQs
        (0x1d, 24),           // Memory regions
        (0x1f, 6),            // EQs
        (0x21, 30),           // The size of a region
        (0x22, 4),            // Reserved regions
        (0x23, 24),           // Segments of the translation table
        (0x27, 16),           // Address vectors
        (0x29, 7),            // RDMA reads from a QP
        (0x2b, 7),            // RDMA reads to a QP
        (0x2f, 24),           // RDMA reads in all
        (0x35, 15),           // ACK delay
        (0x36, 0x43),         // MTU 2048, 1x and 4x
        (0x37, 0x40 | ports), // Eight VLs, and the ports as a plain count
        (0x3b, 0),            // GIDs
        (0x3f, 2),            // P_Keys
        (0x48, 0x10),         // One reserved doorbell page
        (0x4b, 12),           // The smallest page
        (0x51, 59),           // Scatter entries, as a plain count
        (0x61, 5),            // QPs in a multicast group
        (0x63, 13),           // Multicast groups
        (0x64, 0x40),         // Four reserved protection domains
        (0x65, 24),           // Protection domains
    ] {
        reply[at] = value;
    }
    // RC, UD, the two key violation counters and UD multicast.
    reply.put32(0x44, 1 | (1 << 2) | (1 << 8) | (1 << 9) | (1 << 21));
    // The size of a work request, then those of the QP, extended QP, EQ, CQ and doorbell page contexts.
    for (at, size) in [
        (0x52, 1008),
        (0x82, 256),
        (0x86, 32),
        (0x88, 64),
        (0x8a, 64),
        (0x8e, 32),
    ] {
        reply.put16(at, size);
    }
    reply
}
