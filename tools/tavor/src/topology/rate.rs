// SPDX-License-Identifier: GPL-2.0

//! Link widths and speeds: their names, and their bits in PortInfo.

use std::fmt;

/// Lanes, and the LinkWidthActive bit.
const WIDTHS: [(&str, u8); 5] = [("4", 2), ("1", 1), ("2", 16), ("8", 4), ("12", 8)];

/// Name, LinkSpeedActive bit and LinkSpeedExtActive bit. PortInfo shows FDR10 as QDR; XDR runs as NDR.
const SPEEDS: [(&str, u8, u8); 9] = [
    ("SDR", 1, 0),
    ("DDR", 2, 0),
    ("QDR", 4, 0),
    ("FDR10", 4, 0),
    ("FDR", 4, 1),
    ("EDR", 4, 2),
    ("HDR", 4, 4),
    ("NDR", 4, 8),
    ("XDR", 4, 8),
];

/// A width and a speed. The default is a Tavor's, 4xSDR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rate {
    width: usize,
    speed: usize,
}

impl Rate {
    /// Parses a word such as `4xNDR`.
    pub fn parse(word: &str) -> Option<Self> {
        let (lanes, speed) = word.split_once(['x', 'X'])?;
        Some(Self {
            width: WIDTHS.iter().position(|known| known.0 == lanes)?,
            speed: SPEEDS
                .iter()
                .position(|known| known.0.eq_ignore_ascii_case(speed))?,
        })
    }

    pub fn width_bit(self) -> u8 {
        WIDTHS[self.width].1
    }

    pub fn speed_bit(self) -> u8 {
        SPEEDS[self.speed].1
    }

    pub fn extended_speed_bit(self) -> u8 {
        SPEEDS[self.speed].2
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", WIDTHS[self.width].0, SPEEDS[self.speed].0)
    }
}
