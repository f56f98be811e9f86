// SPDX-License-Identifier: GPL-2.0

//! Where the chosen kernel is, and our modules for it.

use crate::{bail, ensure, Arch, Context, Result};
use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

/// The kernel that `KERNEL`, `ARCH` and `FLAVOUR` name.
pub(crate) struct Kernel {
    /// Holds `vmlinuz` and the stock `modules`.
    pub(crate) folder: PathBuf,
    /// Holds our `modules`.
    pub(crate) built: PathBuf,
    pub(crate) arch: Arch,
}

impl Kernel {
    pub(crate) fn is_debug() -> bool {
        env::var("KERNEL").is_ok_and(|name| name == "debug")
    }

    pub(crate) fn from_env() -> Result<Self> {
        if Self::is_debug() {
            return Ok(Self::at("/opt/kernel/debug", "build/debug", Arch::Amd64));
        }
        let output = Command::new("/src/scripts/env/kernel")
            .arg("--where")
            .output()
            .context("there is no guest kernel here: run this through scripts/in-env")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", complaint.trim());
        match String::from_utf8(output.stdout)?
            .lines()
            .collect::<Vec<_>>()[..]
        {
            [folder, built, "amd64"] => Ok(Self::at(folder, built, Arch::Amd64)),
            [folder, built, "arm64"] => Ok(Self::at(folder, built, Arch::Arm64)),
            ref other => bail!("scripts/env/kernel printed {other:?}"),
        }
    }

    fn at(folder: &str, built: &str, arch: Arch) -> Self {
        Self {
            folder: folder.into(),
            built: Path::new("/src").join(built),
            arch,
        }
    }
}
