// SPDX-License-Identifier: GPL-2.0

//! The PCI function: configuration space and interrupts.

use crate::bytes::Fields;
use std::{fs::File, io::Write};

pub const CONFIG_SIZE: usize = 256;

const MSIX_CAPABILITY: usize = 0x40;

/// Command, cache line size, latency timer, interrupt line and MSI-X control. QEMU keeps the BARs itself.
const WRITABLE: [usize; 6] = [0x04, 0x05, 0x0c, 0x0d, 0x3c, MSIX_CAPABILITY + 3];

/// A 64-bit memory BAR.
pub struct Bar {
    pub index: u32,
    pub size: u64,
    pub prefetchable: bool,
}

/// How a model appears on the bus.
pub struct Layout {
    pub device: u16,
    /// The class code and the revision.
    pub class: u32,
    pub bars: &'static [Bar],
    /// How many MSI-X vectors there are.
    pub vectors: u32,
    /// Where their table and their pending bits are in BAR 0.
    pub vector_table: u32,
    pub pending_bits: u32,
}

pub struct Config([u8; CONFIG_SIZE]);

impl Config {
    pub fn new(layout: &Layout) -> Self {
        let id = (u32::from(layout.device) << 16) | 0x15b3;
        let bars = (layout.bars.iter()).map(|bar| {
            (
                0x10 + 4 * bar.index as usize,
                0x4 | (u32::from(bar.prefetchable) << 3),
            )
        });
        let mut space = [0; CONFIG_SIZE];
        for (at, word) in bars.chain([
            (0x00, id),
            (0x04, 0x0010_0000), // There are capabilities.
            (0x08, layout.class),
            (0x2c, id),
            (0x34, MSIX_CAPABILITY as u32),
            (0x3c, 0x100), // INTA.
            (MSIX_CAPABILITY, ((layout.vectors - 1) << 16) | 0x11),
            (MSIX_CAPABILITY + 4, layout.vector_table),
            (MSIX_CAPABILITY + 8, layout.pending_bits),
        ]) {
            space.put(at, &word.to_le_bytes());
        }
        Self(space)
    }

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

/// How an EQ interrupts the host.
#[derive(Clone, Copy)]
pub enum Interrupt {
    Pin,
    Vector(usize),
}

pub struct Interrupts {
    pub pin: Line,
    pub vectors: Vec<Line>,
    /// The EQs that are holding the pin, a bit each.
    pub(super) cause: u32,
}

impl Interrupts {
    pub fn new(layout: &Layout) -> Self {
        Self {
            pin: Line::default(),
            vectors: (0..layout.vectors).map(|_| Line::default()).collect(),
            cause: 0,
        }
    }

    pub(super) fn raise(&mut self, interrupt: Interrupt, eq: u32) {
        match interrupt {
            Interrupt::Vector(vector) => self.vectors.get_mut(vector).map_or((), Line::raise),
            Interrupt::Pin => {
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
