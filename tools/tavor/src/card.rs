// SPDX-License-Identifier: GPL-2.0

//! The models of HCA, their options, and what the fabric sees of each.

use crate::topology::{Rate, TAVOR_DEVICE};
use crate::Error;
use std::{fmt, str::FromStr};

/// A model of HCA.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Model {
    /// An MT23108, for `ib_mthca`.
    #[default]
    Tavor,
    /// A ConnectX-3, for `mlx4_core` and `mlx4_ib`.
    Mlx4,
    /// A ConnectX-5, for `mlx5_core` and `mlx5_ib`.
    Mlx5,
}

impl Model {
    pub const ALL: [Self; 3] = [Self::Tavor, Self::Mlx4, Self::Mlx5];

    /// The device ID, on PCI and in NodeInfo.
    pub(crate) const fn device(self) -> u16 {
        match self {
            Self::Tavor => TAVOR_DEVICE,
            Self::Mlx4 => 0x1003,
            Self::Mlx5 => 0x1017,
        }
    }

    pub(crate) fn rate(self) -> Rate {
        let name = match self {
            Self::Tavor => "4xSDR",
            Self::Mlx4 => "4xFDR",
            Self::Mlx5 => "4xEDR",
        };
        Rate::parse(name).unwrap_or_default()
    }

    /// The size of the P_Key table. It is short where the driver allows that, because ib_core reads the table again,
    /// an entry at a time, at each port event.
    pub(crate) fn pkeys(self) -> usize {
        match self {
            Self::Tavor | Self::Mlx4 => 4,
            Self::Mlx5 => 128,
        }
    }

    /// Whether the card answers SMPs and PMA requests, and sends its traps, without the host.
    pub(crate) fn own_agents(self) -> bool {
        self == Self::Mlx5
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tavor => "tavor",
            Self::Mlx4 => "mlx4",
            Self::Mlx5 => "mlx5",
        })
    }
}

impl FromStr for Model {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        (Self::ALL.into_iter())
            .find(|model| model.to_string().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| {
                Error::new(format!(
                    "there is no HCA model {name:?}: they are tavor, mlx4 and mlx5"
                ))
            })
    }
}

/// Something that a model has unless it is taken away, and that changes how its driver works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// A ConnectX-3 reports changes to its port. Without this, the driver learns of them by watching SMPs.
    PortEvents,
    /// A ConnectX-5's UD QPs can send as QP1, so the driver makes one for each P_Key.
    DethSqpn,
    /// A ConnectX-5 has commands that query its port. Without them, each query is a MAD for the firmware.
    IbVirt,
    /// A ConnectX-5's port gives the host a QP0. A virtual function's port does not.
    Smi,
}

/// Each feature, the model that has it, and the option that takes it away.
const OPTIONS: [(Feature, Model, &str); 4] = [
    (Feature::PortEvents, Model::Mlx4, "no-port-events"),
    (Feature::DethSqpn, Model::Mlx5, "no-deth-sqpn"),
    (Feature::IbVirt, Model::Mlx5, "no-ib-virt"),
    (Feature::Smi, Model::Mlx5, "no-smi"),
];

/// A model and its options, written as `mlx5` or `mlx5,no-deth-sqpn,no-ib-virt`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Card {
    pub model: Model,
    /// A bit for each feature that was taken away.
    lacks: u8,
}

impl Card {
    #[must_use]
    pub fn without(mut self, feature: Feature) -> Self {
        self.lacks |= u8::from(self.has(feature)) << feature as u8;
        self
    }

    pub fn has(self, feature: Feature) -> bool {
        self.lacks & (1 << feature as u8) == 0 && self.options().any(|known| known.0 == feature)
    }

    fn options(self) -> impl Iterator<Item = (Feature, &'static str)> {
        (OPTIONS.into_iter())
            .filter(move |option| option.1 == self.model)
            .map(|(feature, _, name)| (feature, name))
    }
}

impl From<Model> for Card {
    fn from(model: Model) -> Self {
        Self { model, lacks: 0 }
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.model)?;
        (self.options())
            .filter(|&(feature, _)| !self.has(feature))
            .try_for_each(|(_, name)| write!(f, ",{name}"))
    }
}

impl FromStr for Card {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut words = text.split(',').map(str::trim);
        let mut card = Self::from(words.next().unwrap_or_default().parse::<Model>()?);
        for word in words {
            let known = (card.options()).find(|(_, name)| name.eq_ignore_ascii_case(word));
            let Some((feature, _)) = known else {
                let names: Vec<_> = card.options().map(|(_, name)| name).collect();
                return Err(Error::new(format!(
                    "{} has no option {word:?}: its options are {names:?}",
                    card.model
                )));
            };
            card = card.without(feature);
        }
        if card.model == Model::Mlx5 && !card.has(Feature::Smi) && !card.has(Feature::IbVirt) {
            return Err(Error::new(
                "no-smi cannot go with no-ib-virt, which removes the query that reports it",
            ));
        }
        Ok(card)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_read_as_it_is_typed_and_printed_in_one_form() {
        let card: Card = " MLX5, no-smi ,No-Deth-Sqpn".parse().unwrap();
        assert_eq!(card.to_string(), "mlx5,no-deth-sqpn,no-smi");
        assert!(card.has(Feature::IbVirt) && !card.has(Feature::PortEvents));
    }

    #[test]
    fn a_bad_card_gets_an_error_that_names_the_cause() {
        for (text, expected) in [
            ("", "they are tavor, mlx4 and mlx5"),
            ("mlx4,no-smi", "no-port-events"),
            ("mlx5,no-smi,no-ib-virt", "cannot go with"),
        ] {
            let error = text.parse::<Card>().unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
