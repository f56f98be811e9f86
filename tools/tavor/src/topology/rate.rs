// SPDX-License-Identifier: GPL-2.0

//! Link widths and speeds: their names, and their bits in PortInfo.

use std::fmt;

/// Lanes, and the LinkWidthActive bit.
const WIDTHS: [(&str, u8); 5] = [("1", 1), ("2", 16), ("4", 2), ("8", 4), ("12", 8)];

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

/// A number of lanes. A wider one is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Width(u8);

/// The speed of a lane. A faster one is greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Speed(u8);

/// A width and a speed. The default is a Tavor's, 4xSDR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rate {
    pub width: Width,
    pub speed: Speed,
}

/// As much of a rate as somebody has named.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PartialRate {
    pub width: Option<Width>,
    pub speed: Option<Speed>,
}

impl Default for Width {
    fn default() -> Self {
        Self(2)
    }
}

impl Width {
    pub fn of_lanes(lanes: &str) -> Option<Self> {
        let index = WIDTHS.iter().position(|known| known.0 == lanes)?;
        Some(Self(index as u8))
    }

    /// The widest in a mask of LinkWidthActive bits.
    pub fn best_of(mask: u8) -> Option<Self> {
        let index = WIDTHS.iter().rposition(|known| known.1 & mask != 0)?;
        Some(Self(index as u8))
    }
}

impl Speed {
    fn parse(name: &str) -> Option<Self> {
        let index = (SPEEDS.iter()).position(|known| known.0.eq_ignore_ascii_case(name))?;
        Some(Self(index as u8))
    }

    /// The fastest in masks of LinkSpeedActive and LinkSpeedExtActive bits.
    pub fn best_of(mask: u8, extended: u8) -> Option<Self> {
        let top = |mask: u8| mask.checked_ilog2().map(|bit| 1 << bit);
        let bits = match top(extended & 0xf) {
            Some(extended) => (4, extended),
            None => (top(mask & 7)?, 0),
        };
        let index = SPEEDS.iter().position(|known| (known.1, known.2) == bits)?;
        Some(Self(index as u8))
    }
}

impl Rate {
    /// Parses a word such as `4xNDR`.
    pub fn parse(word: &str) -> Option<Self> {
        PartialRate::parse(word)?.whole()
    }

    pub fn width_bit(self) -> u8 {
        WIDTHS[usize::from(self.width.0)].1
    }

    /// The widths that a port of this rate supports. Only one for HDR or faster has 2x among its narrower ones.
    pub fn width_mask(self) -> u8 {
        let narrower = WIDTHS[..usize::from(self.width.0)].iter();
        let narrower = narrower.filter(|width| width.0 != "2" || self.extended_speed_bit() >= 4);
        narrower.fold(self.width_bit(), |mask, width| mask | width.1)
    }

    pub fn speed_bit(self) -> u8 {
        SPEEDS[usize::from(self.speed.0)].1
    }

    pub fn extended_speed_bit(self) -> u8 {
        SPEEDS[usize::from(self.speed.0)].2
    }

    /// The lower width and the lower speed of the two.
    pub fn lower(self, other: Self) -> Self {
        Self {
            width: self.width.min(other.width),
            speed: self.speed.min(other.speed),
        }
    }

    /// The rate that PortInfo shows for this one.
    pub fn shown(self) -> Self {
        let speed = Speed::best_of(self.speed_bit(), self.extended_speed_bit());
        Self {
            speed: speed.unwrap_or(self.speed),
            ..self
        }
    }
}

impl PartialRate {
    /// Parses `4xNDR`, `4x` or `NDR`.
    pub fn parse(word: &str) -> Option<Self> {
        if let Some(speed) = Speed::parse(word) {
            return Some(Self {
                width: None,
                speed: Some(speed),
            });
        }
        let (lanes, speed) = word.split_once(['x', 'X'])?;
        Some(Self {
            width: Some(Width::of_lanes(lanes)?),
            speed: match speed {
                "" => None,
                name => Some(Speed::parse(name)?),
            },
        })
    }

    pub fn whole(self) -> Option<Rate> {
        Some(Rate {
            width: self.width?,
            speed: self.speed?,
        })
    }

    /// This, with its gaps filled from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            width: self.width.or(other.width),
            speed: self.speed.or(other.speed),
        }
    }

    pub fn unwrap_or(self, other: Rate) -> Rate {
        Rate {
            width: self.width.unwrap_or(other.width),
            speed: self.speed.unwrap_or(other.speed),
        }
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (width, speed) = (usize::from(self.width.0), usize::from(self.speed.0));
        write!(f, "{}x{}", WIDTHS[width].0, SPEEDS[speed].0)
    }
}
