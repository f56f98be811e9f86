// SPDX-License-Identifier: GPL-2.0

//! The control device of `rdma/ib_mad_ctl.h`.

use crate::{cli::Link, output::padded, output::Row};
use anyhow::{anyhow, bail, ensure, Result};
use mad_proto::ctl::{self, Listed, Place};
use std::{
    fs::File,
    io::{self, ErrorKind},
    os::fd::AsRawFd,
    path::Path,
};
use zerocopy::{FromBytes, IntoBytes};

const NODE: &str = "/dev/infiniband/madctl";

/// Makes an ioctl whose argument starts with its size.
///
/// # Safety
///
/// Every address in the argument must be valid for what the kernel does with it.
unsafe fn ioctl<T: FromBytes + IntoBytes>(
    file: &File,
    command: u32,
    argument: &mut T,
) -> io::Result<usize> {
    let bytes = argument.as_mut_bytes();
    bytes[..4].copy_from_slice(&(size_of::<T>() as u32).to_ne_bytes());
    // SAFETY: The kernel keeps within that size, and any bytes are a valid `T`.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), command as _, bytes.as_mut_ptr()) };
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Fails unless the loaded MAD layer is ours.
pub fn require_core() -> Result<()> {
    if Path::new("/sys/class/misc/ib_madctl").exists() {
        Ok(())
    } else if Path::new("/sys/class/infiniband").exists() {
        bail!("this needs the ib_core of ib-mad-rs, but the kernel's own is loaded")
    } else {
        bail!("the ib_core module is not loaded")
    }
}

pub struct Control {
    pub file: File,
    /// The privilege that the command needs.
    needs: &'static str,
}

/// QP0 or QP1 of a port.
pub struct Qp {
    pub device: String,
    pub record: ctl::Qp,
}

impl Qp {
    pub fn link(&self) -> String {
        format!("{}/{}", self.device, self.record.place.port)
    }

    /// Starts a row about it.
    pub fn row(&self) -> Row {
        let mut row = Row::default();
        row.text("link", self.link());
        row
    }
}

impl Control {
    pub fn open(needs: &'static str) -> Result<Self> {
        let file = File::open(NODE).or_else(|error| {
            require_core()?;
            bail!("cannot open {NODE}: {error}")
        })?;
        Ok(Self { file, needs })
    }

    fn explain(&self, error: io::Error) -> anyhow::Error {
        match error.kind() {
            ErrorKind::PermissionDenied => anyhow!("this needs {}, so run it as root", self.needs),
            ErrorKind::StorageFull => anyhow!("too many captures are running already"),
            ErrorKind::Unsupported => anyhow!("the loaded ib_core is older than this madctl"),
            _ => anyhow!("{NODE}: {error}"),
        }
    }

    /// A whole listing. That of a QP which goes away ends early.
    pub fn list<T: Listed + Copy>(&self, place: Place) -> Result<Vec<T>> {
        let (mut all, mut page) = (Vec::new(), vec![T::new_zeroed(); 256]);
        let mut list = ctl::List {
            kind: T::KIND,
            count: page.len() as u32,
            record_size: size_of::<T>() as u32,
            place,
            ..Default::default()
        };
        while list.cursor != ctl::END {
            list.records = page.as_mut_ptr() as u64;
            // SAFETY: The page has room for `count` records, and any bytes are a valid one.
            match unsafe { ioctl(&self.file, ctl::LIST, &mut list) } {
                Ok(count) => all.extend(page.iter().take(count)),
                Err(error) if error.raw_os_error() == Some(libc::ENODEV) => break,
                Err(error) => return Err(self.explain(error)),
            }
        }
        Ok(all)
    }

    /// The QPs of `link`, or of every port.
    pub fn qps(&self, link: Option<&Link>) -> Result<Vec<Qp>> {
        let qp = |record: ctl::Qp| Qp {
            device: padded(&record.device_name).into(),
            record,
        };
        let mut qps: Vec<_> = self.list(Place::default())?.into_iter().map(qp).collect();
        if let Some(link) = link {
            qps.retain(|qp| link.covers(&qp.device, qp.record.place.port));
            ensure!(!qps.is_empty(), "there is no link {link} that carries MADs");
        }
        Ok(qps)
    }

    pub fn start_capture(&self, mut capture: ctl::Capture) -> Result<()> {
        // SAFETY: The argument holds no address.
        let result = unsafe { ioctl(&self.file, ctl::CAPTURE, &mut capture) };
        result.map(drop).map_err(|error| self.explain(error))
    }

    /// Sets or deletes a limit. Gives `None` if there is no room for it, or no such limit.
    pub fn change_limit(&self, command: u32, mut limit: ctl::Limit) -> Result<Option<()>> {
        // SAFETY: The argument holds no address.
        match unsafe { ioctl(&self.file, command, &mut limit) } {
            Ok(_) => Ok(Some(())),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOSPC | libc::ENOENT)) => {
                Ok(None)
            }
            Err(error) => Err(self.explain(error)),
        }
    }

    pub fn totals(&self) -> Result<ctl::Totals> {
        let mut totals = ctl::Totals::default();
        // SAFETY: The argument holds no address.
        unsafe { ioctl(&self.file, ctl::TOTALS, &mut totals) }?;
        Ok(totals)
    }
}
