// SPDX-License-Identifier: GPL-2.0

//! What an agent asks of the kernel.

use crate::{
    abi,
    message::Patience,
    wire::{class, Qp},
    Error, Gid, Result,
};
use mad_proto::{
    notice::{BadInterest, Interest},
    registration::{Claim, Filter, Role},
    rmpp,
    umad::RegisterExt,
};
use std::{ops::RangeInclusive, time::Duration};

/// What the modules of ib-mad-rs offer beyond Linux's own.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Extension {
    /// [`Registration::listening`].
    Listen = 1 << 0,
    /// [`Registration::only`] and [`Registration::overriding`].
    Filter = 1 << 1,
    /// [`Registration::notices`].
    Subscribe = 1 << 2,
    /// [`Registration::following_redirects`].
    Redirect = 1 << 3,
    /// [`Registration::backing_off`].
    BackOff = 1 << 4,
    /// [`Agent::send_batch`](crate::Agent::send_batch) and its counterpart.
    Batch = 1 << 5,
    /// [`Registration::reporting_send_errors`].
    SendErrors = 1 << 6,
}

impl Extension {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Listen => "a listener",
            Self::Filter => "an attribute filter",
            Self::Subscribe => "a subscription",
            Self::Redirect => "following redirects",
            Self::BackOff => "backing off",
            Self::Batch => "a batch",
            Self::SendErrors => "reporting send errors",
        }
    }

    /// Fails unless it is among a file's `features`.
    pub(crate) fn require(self, features: u32) -> Result<()> {
        let module = if features == 0 { "ib_umad" } else { "ib_core" };
        match features & self as u32 {
            0 => Err(Error::Unsupported {
                extension: self,
                module,
            }),
            _ => Ok(()),
        }
    }
}

/// What an [`Agent`](crate::Agent) sends and receives. The kernel does RMPP for it.
///
/// ```
/// use ib_mad::{wire::method, Registration};
///
/// let server = Registration::server((0x30, 1), &[method::GET]).with_oui(0x001405).only(&[0x10]);
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Registration {
    pub(crate) class: u8,
    version: u8,
    pub(crate) oui: u32,
    pub(crate) methods: Vec<u8>,
    attributes: Vec<u16>,
    pub(crate) role: Role,
    policy: u32,
    pub(crate) send_errors: bool,
    pub(crate) traps: Vec<u16>,
    lids: (u16, u16),
    gids: (Gid, Gid),
    pub(crate) patience: Patience,
}

impl Registration {
    /// An agent that sends requests of `class`, or of any other class on the same QP.
    pub fn client(class: u8) -> Self {
        Self::server((class, 0), &[])
    }

    /// An agent that also gets the requests with these methods, in one version of a class.
    pub fn server((class, version): (u8, u8), methods: &[u8]) -> Self {
        Self {
            class,
            version,
            oui: 0,
            methods: methods.into(),
            attributes: Vec::new(),
            role: Role::Owner,
            policy: 0,
            send_errors: false,
            traps: Vec::new(),
            lids: Default::default(),
            gids: Default::default(),
            patience: Patience::new(Duration::from_secs(2), 3),
        }
    }

    /// A listener for up to 16 generic traps, to which the kernel subscribes at the SA. With no
    /// traps, it hears whatever Reports come.
    pub fn notices(traps: &[u16]) -> Self {
        let reports = Self::server(crate::sa::CLASS, &[crate::wire::method::REPORT]);
        Self {
            traps: traps.into(),
            ..reports.listening()
        }
    }

    /// Of the notices about a LID, hears only those in this range.
    pub fn about_lids(mut self, lids: RangeInclusive<u16>) -> Self {
        self.lids = lids.into_inner();
        self
    }

    /// Of the notices about a GID, hears only those in this range.
    pub fn about_gids(mut self, gids: RangeInclusive<Gid>) -> Self {
        self.gids = gids.into_inner();
        self
    }

    /// The vendor, for classes 0x30 to 0x4f. It is put into each such MAD that is sent without one.
    pub fn with_oui(mut self, oui: u32) -> Self {
        self.oui = oui;
        self
    }

    /// How long a request waits, and how often it is repeated. The defaults are 2 seconds and 3.
    pub fn with_timeout(mut self, timeout: Duration, retries: u32) -> Self {
        self.patience = Patience::new(timeout, retries);
        self
    }

    /// Gets only the requests for these attributes, of which there can be 16.
    pub fn only(mut self, attributes: &[u16]) -> Self {
        self.attributes = attributes.into();
        self
    }

    /// Takes these attributes from an owner of the whole method. This needs `CAP_NET_ADMIN`.
    pub fn overriding(mut self, attributes: &[u16]) -> Self {
        self.role = Role::Override;
        self.only(attributes)
    }

    /// Gets copies of the requests, and cannot answer them.
    pub fn listening(mut self) -> Self {
        self.role = Role::Listener;
        self
    }

    /// Its requests follow redirects.
    pub fn following_redirects(mut self) -> Self {
        self.policy |= abi::REDIRECT;
        self
    }

    /// Its requests are repeated after a Busy status too, with growing waits.
    pub fn backing_off(mut self) -> Self {
        self.policy |= abi::BACKOFF;
        self
    }

    /// Every failed send gives an [`Event::Failed`](crate::Event::Failed), not only a timeout.
    pub fn reporting_send_errors(mut self) -> Self {
        self.send_errors = true;
        self
    }

    /// The extensions that it uses, the most telling first.
    pub(crate) fn extensions(&self) -> impl Iterator<Item = Extension> {
        let uses = [
            (Extension::Subscribe, !self.traps.is_empty()),
            (Extension::Listen, self.role == Role::Listener),
            (Extension::Filter, !self.attributes.is_empty()),
            (Extension::Redirect, self.policy & abi::REDIRECT != 0),
            (Extension::BackOff, self.policy & abi::BACKOFF != 0),
            (Extension::SendErrors, self.send_errors),
        ];
        (uses.into_iter()).filter_map(|(extension, is_used)| is_used.then_some(extension))
    }

    /// Checks it by the kernel's own rules, as the kernel would only say `EINVAL`.
    fn claim(&self) -> Result<Option<Claim>> {
        let refuse = |why| Err(Error::Invalid(why));
        let Some(attributes) = Filter::new(&self.attributes) else {
            return refuse("a filter has at most 16 attributes");
        };
        if self.oui >> 24 != 0 {
            return refuse("an OUI has 24 bits");
        } else if self.methods.iter().any(|&method| method >= 128) {
            return refuse(
                "only the methods of requests can be served, which are those below 0x80",
            );
        } else if self.methods.is_empty() {
            return match self.role == Role::Owner && attributes.is_empty() {
                true => Ok(None),
                false => refuse("a listener or a filter needs methods"),
            };
        } else if class::has_oui(self.class) && self.oui == 0 {
            return refuse("a server of a class from 0x30 to 0x4f needs an OUI");
        } else if self.role == Role::Override && attributes.is_empty() {
            return refuse("an override needs attributes");
        }
        let claim = Claim {
            class: self.class,
            version: self.version,
            oui: self.oui,
            methods: (self.methods.iter()).fold(0, |mask, method| mask | (1 << method)),
            attributes,
            role: self.role,
        };
        match claim.is_valid(Qp::of(self.class), false) {
            true => Ok(Some(claim)),
            false => {
                refuse("only classes 0x01 to 0x4f and 0x81 can be served, in versions to 0x82")
            }
        }
    }

    pub(crate) fn request(&self) -> Result<RegisterExt> {
        let (claim, qp) = (self.claim()?, Qp::of(self.class));
        Interest::new(claim.as_ref(), &self.traps, self.lids, self.gids).map_err(|unfit| {
            Error::Invalid(match unfit {
                BadInterest::TooMany => "at most 16 traps can be watched at once",
                BadInterest::NeedsKey => {
                    "the SA reports traps 256 to 259 only to holders of the SM_Key"
                }
                BadInterest::Invalid => {
                    "a subscription needs traps below 65535, and ranges that ascend"
                }
            })
        })?;
        let has_rmpp = claim.map_or(qp == Qp::Gsi, |claim| class::has_rmpp(claim.class));
        let claim = claim.unwrap_or_default();
        let role = match self.role {
            Role::Owner => 0,
            Role::Override => abi::OVERRIDE,
            Role::Listener => abi::LISTEN,
        };
        let mut request = RegisterExt {
            qp: qp as u32,
            flags: role | self.policy,
            method_mask: [claim.methods as u64, (claim.methods >> 64) as u64],
            oui: claim.oui,
            class: claim.class,
            version: claim.version,
            rmpp_version: if has_rmpp { rmpp::VERSION } else { 0 },
            num_attrs: self.attributes.len() as u32,
            num_traps: self.traps.len() as u32,
            lids: self.lids.into(),
            gids: self.gids.into(),
            ..RegisterExt::default()
        };
        request.attrs[..self.attributes.len()].copy_from_slice(&self.attributes);
        request.traps[..self.traps.len()].copy_from_slice(&self.traps);
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_registration_is_refused_with_its_cause() {
        let server = |class| Registration::server((class, 1), &[1]);
        for (registration, cause) in [
            (server(4).only(&[1; 17]), "16 attributes"),
            (server(4).overriding(&[]), "needs attributes"),
            (server(0x30), "needs an OUI"),
            (server(0x30).with_oui(1 << 24), "24 bits"),
            (server(0x50), "only classes"),
            (Registration::server((4, 1), &[0x81]), "below 0x80"),
            (Registration::client(4).listening(), "needs methods"),
            (Registration::notices(&[64; 17]), "16 traps"),
            (Registration::notices(&[256]), "SM_Key"),
            (Registration::notices(&[]).about_lids(1..=2), "needs traps"),
        ] {
            let error = registration.request().err().expect(cause).to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
