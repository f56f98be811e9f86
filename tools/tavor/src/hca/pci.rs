// SPDX-License-Identifier: GPL-2.0

//! The PCI function: configuration space and interrupts.

use crate::bytes::Fields;
use crate::topology::TAVOR_DEVICE;
use std::{fs::File, io::Write};

pub const BAR_SIZE: u64 = 1 << 20;
pub const CONFIG_SIZE: usize = 256;
pub const MSIX_VECTORS: usize = 3;

const MSIX_CAPABILITY: usize = 0x40;
/// An EQ's interrupt number is this plus its MSI-X vector; lower numbers mean the pin.
const FIRST_MSIX_INTERRUPT: u8 = 128;

/// Command, cache line size, latency timer, interrupt line and MSI-X control. QEMU keeps the BARs itself.
const WRITABLE: [usize; 6] = [0x04, 0x05, 0x0c, 0x0d, 0x3c, MSIX_CAPABILITY + 3];

pub struct Config([u8; CONFIG_SIZE]);

impl Default for Config {
    fn default() -> Self {
        let id = (u32::from(TAVOR_DEVICE) << 16) | 0x15b3;
        let mut space = [0; CONFIG_SIZE];
        // BAR 4 is left out: that hides the card's own memory, and keeps address vectors in the guest's.
        for (at, word) in [
            (0x00, id),
            (0x04, 0x0010_0000), // There are capabilities.
            (0x08, 0x0c06_00a1), // InfiniBand, revision A1.
            (0x10, 0x4),         // BAR 0 is 64-bit.
            (0x18, 0xc),         // BAR 2 is 64-bit and prefetchable.
            (0x2c, id),
            (0x34, MSIX_CAPABILITY as u32),
            (0x3c, 0x100), // INTA.
            (MSIX_CAPABILITY, ((MSIX_VECTORS as u32 - 1) << 16) | 0x11),
            (MSIX_CAPABILITY + 4, 0x8_2000), // The table and the pending bits are in BAR 0.
            (MSIX_CAPABILITY + 8, 0x8_2200),
        ] {
            space.put(at, &word.to_le_bytes());
        }
        Self(space)
    }
}

impl Config {
    pub fn read(&self, offset: usize, data: &mut [u8]) {
        data.iter_mut()
            .zip(self.0.iter().skip(offset))
            .for_each(|(out, byte)| *out = *byte);
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        for (at, &byte) in (offset..CONFIG_SIZE)
            .zip(data)
            .filter(|(at, _)| WRITABLE.contains(at))
        {
            self.0[at] = byte;
        }
    }
}

/// An interrupt, which QEMU takes from an eventfd.
#[derive(Default)]
pub struct Line {
    eventfd: Option<File>,
    /// It was raised while there was no eventfd.
    missed: bool,
}

impl Line {
    pub fn connect(&mut self, eventfd: Option<File>) {
        self.eventfd = eventfd;
        if self.missed {
            self.raise();
        }
    }

    fn raise(&mut self) {
        let written = self
            .eventfd
            .as_ref()
            .map(|mut eventfd| eventfd.write_all(&1u64.to_ne_bytes()));
        self.missed = !matches!(written, Some(Ok(())));
    }
}

#[derive(Default)]
pub struct Interrupts {
    pub pin: Line,
    pub vectors: [Line; MSIX_VECTORS],
    /// The EQs that are holding the pin, a bit each.
    pub(super) cause: u32,
}

impl Interrupts {
    pub(super) fn raise(&mut self, interrupt: u8, eq: u32) {
        match interrupt.checked_sub(FIRST_MSIX_INTERRUPT) {
            Some(vector) => self
                .vectors
                .get_mut(usize::from(vector))
                .map_or((), Line::raise),
            None => {
                self.cause |= 1 << (eq % 32);
                self.pin.raise();
            }
        }
    }

    /// The pin is level-triggered: it fires again at each unmask for as long as there is a cause.
    pub fn unmask_pin(&mut self) {
        if self.cause != 0 {
            self.pin.raise();
        }
    }
}
