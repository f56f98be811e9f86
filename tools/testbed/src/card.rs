// SPDX-License-Identifier: GPL-2.0

//! The models of HCA that a cluster can have, and the stock drivers for them.

use harness::{bail, ensure, wait_for, Context, Guest, Result};
use std::env;
use tavor::{Card, Feature, Model};

/// What a test must know of a model's driver.
#[derive(Debug, PartialEq, Eq)]
pub struct Driver {
    /// The card's everyday name.
    pub card: &'static str,
    /// The modules, in the order in which they are removed.
    pub modules: &'static [&'static str],
    /// What the names of its devices start with.
    pub prefix: &'static str,
    /// What `ibstat` calls the card.
    pub ca_type: &'static str,
    /// The function that the core offers MADs to, as a kprobe names it.
    pub process_mad: &'static str,
    /// Whether the card hands its own traps to the host, with source LID 0, for the host to send.
    pub host_sends_traps: bool,
}

const MTHCA: Driver = Driver {
    card: "Tavor",
    modules: &["ib_mthca"],
    prefix: "mthca",
    ca_type: "MT23108",
    process_mad: "ib_mthca:mthca_process_mad",
    host_sends_traps: true,
};

const MLX4: Driver = Driver {
    card: "ConnectX-3",
    modules: &["mlx4_ib", "mlx4_core"],
    prefix: "mlx4_",
    ca_type: "MT4099",
    process_mad: "mlx4_ib:mlx4_ib_process_mad",
    host_sends_traps: true,
};

const MLX5: Driver = Driver {
    card: "ConnectX-5",
    modules: &["mlx5_ib", "mlx5_core"],
    prefix: "mlx5_",
    ca_type: "MT4119",
    process_mad: "mlx5_ib:mlx5_ib_process_mad",
    host_sends_traps: false,
};

impl Driver {
    /// The driver of a card.
    pub fn of(card: Card) -> &'static Self {
        match card.model {
            Model::Tavor => &MTHCA,
            Model::Mlx4 => &MLX4,
            Model::Mlx5 => &MLX5,
        }
    }

    /// Loads the modules, and checks that they have made these devices.
    pub(crate) fn load(&self, guest: &mut Guest, devices: &[String]) -> Result<()> {
        let script = format!(
            "modprobe -a {}; ls /sys/class/infiniband",
            self.modules.join(" ")
        );
        // ib_mthca gives the HCA 100 ms for its first interrupt, which a busy host can miss.
        let missed = |guest: &mut Guest| {
            Result::<_>::Ok(guest.kernel_log()?.matches("NOP command failed").count())
        };
        wait_for("the driver to probe", || {
            let before = missed(guest)?;
            let found = guest.sh(&script)?;
            if devices.iter().all(|device| found.contains(device)) {
                return Ok(Some(()));
            }
            let slow = *self == MTHCA && missed(guest)? > before;
            ensure!(slow, "the driver did not probe:\n{}", guest.kernel_log()?);
            self.unload(guest)?;
            Ok(None)
        })
    }

    pub(crate) fn unload(&self, guest: &mut Guest) -> Result<()> {
        guest
            .sh(&format!("rmmod {}", self.modules.join(" ")))
            .map(drop)
    }
}

/// The cards of HCA 0 and HCA 1. The default is two Tavors.
#[derive(Clone, Copy)]
pub struct Cards(pub [Card; 2]);

impl Default for Cards {
    fn default() -> Self {
        Model::Tavor.into()
    }
}

impl From<Model> for Cards {
    fn from(model: Model) -> Self {
        Self([model.into(); 2])
    }
}

impl Cards {
    /// What `HCA` names: one card for both, such as `mlx4`, or one for each, such as `mlx5+mlx4`.
    pub fn from_env() -> Result<Option<Self>> {
        let cards = named_cards()?;
        match cards[..] {
            [] => Ok(None),
            [both] => Ok(Some(Self([both; 2]))),
            [first, second] => Ok(Some(Self([first, second]))),
            _ => bail!("HCA names {} cards, and this command uses two", cards.len()),
        }
    }

    /// Two cards of each model in turn.
    pub fn each_model() -> Vec<Self> {
        Model::ALL.map(Self::from).into()
    }

    /// If these are two plain cards of one model, takes from one of them the features that change
    /// what the driver does with MADs. One boot then runs both of the driver's paths.
    pub fn varied(mut self, hca: usize) -> Self {
        let plain = Card::from(self.0[0].model);
        if self.0 == [plain; 2] {
            self.0[hca] = match plain.model {
                Model::Tavor => plain,
                Model::Mlx4 => plain.without(Feature::PortEvents),
                Model::Mlx5 => plain.without(Feature::DethSqpn).without(Feature::IbVirt),
            };
        }
        self
    }

    /// The model, or both models, for the names of tests and logs.
    pub fn name(self) -> String {
        match self.0.map(|card| Card::from(card.model)) {
            [first, second] if first == second => first.to_string(),
            [first, second] => format!("{first}+{second}"),
        }
    }

    /// The driver of one card.
    pub fn driver(self, hca: usize) -> &'static Driver {
        Driver::of(self.0[hca])
    }
}

/// The cards in `HCA`, which has a `+` between them.
pub fn named_cards() -> Result<Vec<Card>> {
    let text = env::var("HCA").unwrap_or_default();
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let cards: Result<_, _> = text.split('+').map(str::parse).collect();
    cards.context("cannot use HCA")
}
