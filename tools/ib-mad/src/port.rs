// SPDX-License-Identifier: GPL-2.0

//! Ports, as sysfs shows them.

use crate::{Error, Result};
use std::{
    fmt, fs, io,
    net::Ipv6Addr,
    path::{Path, PathBuf},
};

/// A port of a local device. Each call reads its state afresh.
#[derive(Clone, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub struct Port {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number: from 1 on an adapter, and 0 on a switch.
    pub number: u32,
}

fn text(path: PathBuf) -> Result<String> {
    match fs::read(&path) {
        Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).trim_end().into()),
        Err(cause) => Err(Error::File { path, cause }),
    }
}

/// A number in decimal, or after `0x` in hexadecimal.
fn number<T: TryFrom<u64>>(text: &str) -> Option<T> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, radix) = text
        .strip_prefix("0x")
        .map_or((&*text, 10), |hex| (hex, 16));
    u64::from_str_radix(digits, radix).ok()?.try_into().ok()
}

/// A GUID as `ibstat` or `ibv_devinfo` prints it.
fn guid(text: &str) -> Option<u64> {
    let digits = text.to_ascii_lowercase().replace(':', "");
    u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(&digits), 16).ok()
}

impl Port {
    /// The port of this name, whether or not it exists.
    pub fn new(device: &str, number: u32) -> Self {
        let device = device.into();
        Self { device, number }
    }

    /// The device nodes of one kind, `umad` or `issm`, in order of their ports.
    pub fn nodes(kind: &str) -> Vec<(Self, PathBuf)> {
        let node = |entry: fs::DirEntry| {
            let name = entry.file_name();
            name.to_str().filter(|name| name.starts_with(kind))?;
            let read = |file| text(entry.path().join(file)).ok();
            let port = Self::new(&read("ibdev")?, number(&read("port")?)?);
            Some((port, Path::new("/dev/infiniband").join(name)))
        };
        let entries = fs::read_dir("/sys/class/infiniband_mad").into_iter();
        let mut nodes: Vec<_> = entries.flatten().flatten().filter_map(node).collect();
        nodes.sort();
        nodes
    }

    /// Every port that carries MADs.
    pub fn all() -> Vec<Self> {
        Self::nodes("umad").into_iter().map(|node| node.0).collect()
    }

    /// Finds a port as a user names it: `mlx5_0/1`, `mlx5_0`, a port's GUID, or nothing for any.
    ///
    /// Of several ports it takes the first active InfiniBand one, or else the first InfiniBand one.
    pub fn find(name: &str) -> Result<Self> {
        let (name, all) = (name.trim(), Self::all());
        let is_named = |port: &&Self| match name.rsplit_once('/') {
            Some((device, n)) => device.trim() == port.device && number(n) == Some(port.number),
            None => name.is_empty() || name == port.device,
        };
        let rank = |port: &&Self| (!port.is_infiniband(), !port.is_active());
        let by_guid = || {
            let wanted = guid(name)?;
            let has_guid = |port: &&Self| port.guid().is_ok_and(|own| own == wanted);
            all.iter().find(has_guid)
        };
        let named = all.iter().filter(is_named).min_by_key(rank);
        (named.or_else(by_guid).cloned()).ok_or_else(|| Self::missing(name))
    }

    /// Finds the port with this GUID.
    pub fn by_guid(guid: u64) -> Result<Self> {
        Self::find(&format!("{guid:#018x}"))
    }

    fn missing(wanted: &str) -> Error {
        let known: Vec<_> = Self::all().iter().map(Self::to_string).collect();
        let wanted = wanted.into();
        match known.is_empty() {
            true => Error::NoPorts,
            false => Error::NoSuchPort { wanted, known },
        }
    }

    /// Its umad node.
    pub fn node(&self) -> Result<PathBuf> {
        let node = Self::nodes("umad").into_iter().find(|node| node.0 == *self);
        Ok(node.ok_or_else(|| Self::missing(&self.to_string()))?.1)
    }

    fn file(&self, name: &str) -> PathBuf {
        let Self { device, number } = self;
        format!("/sys/class/infiniband/{device}/ports/{number}/{name}").into()
    }

    /// The text of one of its files in sysfs, such as `rate`.
    pub fn attribute(&self, name: &str) -> Result<String> {
        text(self.file(name))
    }

    fn parsed<T>(&self, name: &str, parse: fn(&str) -> Option<T>) -> Result<T> {
        parse(&self.attribute(name)?).ok_or_else(|| Error::File {
            path: self.file(name),
            cause: io::ErrorKind::InvalidData.into(),
        })
    }

    /// Whether it exists and is active.
    pub fn is_active(&self) -> bool {
        (self.attribute("state")).is_ok_and(|state| state.contains("ACTIVE"))
    }

    /// Whether it exists and is no RoCE port.
    pub fn is_infiniband(&self) -> bool {
        (self.attribute("link_layer")).is_ok_and(|layer| layer == "InfiniBand")
    }

    pub(crate) fn require_infiniband(&self) -> Result<()> {
        match self.attribute("link_layer")? == "InfiniBand" {
            true => Ok(()),
            false => Err(Error::NotInfiniBand(self.to_string())),
        }
    }

    /// Its base LID.
    pub fn lid(&self) -> Result<u16> {
        self.parsed("lid", number)
    }

    /// Its first GID.
    pub fn gid(&self) -> Result<crate::Gid> {
        self.parsed("gids/0", |text| {
            Some(text.parse::<Ipv6Addr>().ok()?.octets())
        })
    }

    /// Its GUID.
    pub fn guid(&self) -> Result<u64> {
        Ok(u128::from_be_bytes(self.gid()?) as u64)
    }

    /// Where its P_Key table has a partition, as a full member if possible.
    pub fn pkey_index(&self, pkey: u16) -> Result<u16> {
        const FULL: u16 = 0x8000;
        let mut limited = None;
        for index in 0..=u16::MAX {
            match self.parsed::<u16>(&format!("pkeys/{index}"), number) {
                Ok(own) if own == pkey | FULL => return Ok(index),
                Ok(own) if own == pkey & !FULL => limited = limited.or(Some(index)),
                Ok(_) => {}
                Err(error) if index == 0 => return Err(error),
                Err(_) => break,
            }
        }
        limited.ok_or_else(|| Error::NoPartition(self.to_string(), pkey))
    }

    /// The address of its subnet's SA.
    pub fn sa_address(&self) -> Result<crate::Address> {
        let lid: u16 = self.parsed("sm_lid", number)?;
        if lid == 0 || !self.is_active() {
            self.require_infiniband()?;
            return Err(Error::NoManager(self.to_string()));
        }
        Ok(crate::Address {
            sl: self.parsed("sm_sl", number)?,
            pkey_index: self.pkey_index(crate::sa::DEFAULT_PKEY)?,
            ..lid.into()
        })
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.device.escape_default(), self.number)
    }
}
