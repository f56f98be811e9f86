// SPDX-License-Identifier: GPL-2.0

//! What the firmware says about itself, the card and its ports.

use crate::{bytes::Fields, Model};

pub type Reply = [u8; 256];

/// The sizes of the contexts that the card checks the driver has mapped.
pub const QP_CONTEXT: u16 = 256;
pub const CONTEXT: u16 = 64;

pub fn firmware() -> Reply {
    let mut reply = [0; 256];
    for (at, value) in [
        (0x00, 1), // The pages that the firmware needs
        (0x02, 2), // Version 2.42.5000, with the last number in the middle
        (0x04, 5000),
        (0x06, 42),
        (0x0a, 3), // The revision of the command interface
        (0x0e, 4), // 16 commands at a time
    ] {
        reply.put16(at, value);
    }
    reply.put64(0x20, 0xf_0058); // The register that clears the interrupt pin, in BAR 0
    reply.put64(0x30, 0x1_f000); // The buffer for fatal errors, there too
    reply.put32(0x38, 16);
    reply
}

pub fn limits(ports: u8, has_port_events: bool) -> Reply {
    let mut reply = [0; 256];
    // Nearly all of these are logarithms to base 2. An SRQ can hold nothing, so the driver makes none.
    for (at, value) in [
        (0x11, 14),    // Work requests on a queue
        (0x12, 6),     // Reserved QPs
        (0x13, 24),    // QPs
        (0x19, 22),    // Entries on a CQ
        (0x1a, 7),     // Reserved CQs
        (0x1b, 24),    // CQs
        (0x1d, 24),    // Memory regions
        (0x1f, 6),     // EQs
        (0x20, 0x40),  // Reserved entries of the translation table
        (0x22, 8),     // Reserved regions, which keeps the key that ends a scatter list out of use
        (0x29, 7),     // RDMA reads from a QP
        (0x2b, 7),     // RDMA reads to a QP
        (0x2f, 24),    // RDMA reads in all
        (0x35, 15),    // ACK delay
        (0x37, ports), // Ports, as a plain count
        (0x38, 30),    // The size of a message
        (0x48, 0x10),  // One reserved doorbell page
        (0x4b, 12),    // The smallest page
        (0x51, 32),    // Gather entries, as a plain count
        (0x55, 32),    // Scatter entries, too
        (0x61, 8),     // QPs in a multicast group
        (0x63, 13),    // Multicast groups
        (0x64, 0x40),  // Four reserved protection domains
        (0x65, 17),    // Protection domains
    ] {
        reply[at] = value;
    }
    reply.put32(0x40, u32::from(has_port_events) << 27);
    // RC, UD, the two key violation counters and UD multicast.
    reply.put32(0x44, 1 | (1 << 2) | (1 << 8) | (1 << 9) | (1 << 21));
    for (at, size) in [
        (0x52, 1008), // A send request
        (0x56, 512),  // A receive request
        (0x80, 32),   // The record of an RDMA read
        (0x82, QP_CONTEXT),
        (0x84, 128),     // A QP's auxiliary context
        (0x86, CONTEXT), // Its alternate path
        (0x88, CONTEXT), // An EQ
        (0x8a, CONTEXT), // A CQ
        (0x8c, CONTEXT), // An SRQ
        (0x8e, CONTEXT), // The region of a queue
        (0x90, 8),       // An entry of the translation table
        (0x92, CONTEXT), // A memory region
    ] {
        reply.put16(at, size);
    }
    // Local and remote invalidation, and fast registration.
    reply.put32(0x94, (1 << 6) | (1 << 7) | (1 << 11));
    reply.put64(0xa0, 1 << 40); // The size of the ICM
    reply
}

pub fn port() -> Reply {
    let mut reply = [0; 256];
    reply[0x00] = 1; // InfiniBand only
    reply[0x01] = 5; // MTU 4096
    reply[0x06] = 3; // 1x and 4x
    reply[0x07] = Model::Mlx4.pkeys().ilog2() as u8; // And one GID
    reply[0x0a] = 0x77; // The MACs and VLANs that the driver wants room for, even on InfiniBand
    reply[0x0b] = 8; // VLs
    reply
}
