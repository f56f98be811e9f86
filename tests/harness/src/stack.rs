// SPDX-License-Identifier: GPL-2.0

//! Which of the two modules are ours.

use crate::{anyhow, Error, Result};
use std::{env, fmt, str::FromStr};

/// A choice of `ib_core` and `ib_umad`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    /// Both of ours.
    Rust,
    /// Both of the kernel's.
    C,
    /// Our core under the kernel's `ib_umad`.
    RustCore,
    /// Our `ib_umad` over the kernel's core.
    RustUmad,
}

impl Stack {
    /// Every stack.
    pub const ALL: [Self; 4] = [Self::Rust, Self::C, Self::RustCore, Self::RustUmad];

    /// The stack that `STACK` names, or ours.
    pub fn from_env() -> Result<Self> {
        match env::var("STACK") {
            Ok(name) if !name.trim().is_empty() => name.parse(),
            _ => Ok(Self::Rust),
        }
    }

    /// Its name in `STACK`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rust => "rust",
            Self::C => "c",
            Self::RustCore => "rust-core",
            Self::RustUmad => "rust-umad",
        }
    }

    /// Whether `ib_core` is ours.
    pub fn rust_core(self) -> bool {
        matches!(self, Self::Rust | Self::RustCore)
    }

    /// Whether `ib_umad` is ours.
    pub fn rust_umad(self) -> bool {
        matches!(self, Self::Rust | Self::RustUmad)
    }
}

impl FromStr for Stack {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL
            .into_iter()
            .find(|stack| stack.name().eq_ignore_ascii_case(name.trim()))
            .ok_or_else(|| anyhow!("STACK is rust, c, rust-core or rust-umad, not {name:?}"))
    }
}

impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
