// SPDX-License-Identifier: GPL-2.0

//! RDMA netlink's query for a character device, which no command-line tool makes.

use conformance::loopback::Device;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::process::Command;

/// `RDMA_NLDEV_CMD_GET_CHARDEV` of `RDMA_NL_NLDEV`.
const GET_CHARDEV: u16 = (5 << 10) + 15;
const DEV_INDEX: u16 = 1;
const PORT_INDEX: u16 = 3;
const CHARDEV_TYPE: u16 = 69;
const CHARDEV_NAME: u16 = 70;
const CHARDEV_ABI: u16 = 71;
const CHARDEV: u16 = 72;
const HEADER_LEN: usize = size_of::<libc::nlmsghdr>();

fn index_of(device: &Device) -> u32 {
    let shown = Command::new("rdma")
        .args(["dev", "show", device.name()])
        .output()
        .unwrap()
        .stdout;
    String::from_utf8(shown)
        .unwrap()
        .split(':')
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [
        &(4 + value.len() as u16).to_ne_bytes(),
        &kind.to_ne_bytes(),
        value,
    ]
    .concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn find(mut attributes: &[u8], wanted: u16) -> &[u8] {
    loop {
        let [len, kind] = [0, 2].map(|at| u16::from_ne_bytes([attributes[at], attributes[at + 1]]));
        if kind == wanted {
            return &attributes[4..len.into()];
        }
        attributes = &attributes[usize::from(len).next_multiple_of(4)..];
    }
}

fn exchange(body: &[u8]) -> Vec<u8> {
    // SAFETY: The descriptor is checked, and is new, so nothing else owns it.
    let mut socket = unsafe {
        let fd = libc::socket(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_RDMA);
        assert!(fd >= 0, "no RDMA netlink socket");
        File::from_raw_fd(fd)
    };
    let len = ((HEADER_LEN + body.len()) as u32).to_ne_bytes();
    let flags = (libc::NLM_F_REQUEST as u16).to_ne_bytes();
    socket
        .write_all(&[&len[..], &GET_CHARDEV.to_ne_bytes(), &flags, &[0; 8], body].concat())
        .unwrap();
    let mut reply = vec![0; 4096];
    let len = socket.read(&mut reply).unwrap();
    reply.truncate(len);
    reply
}

/// Returns the node's name, its major and minor, and the ABI version; or an error number.
pub fn query_chardev(
    device: &Device,
    port: Option<u32>,
    client: &str,
) -> Result<(String, (u32, u32), u64), i32> {
    let mut body = attribute(DEV_INDEX, &index_of(device).to_ne_bytes());
    body.extend(attribute(CHARDEV_TYPE, format!("{client}\0").as_bytes()));
    body.extend(
        port.iter()
            .flat_map(|port| attribute(PORT_INDEX, &port.to_ne_bytes())),
    );

    let reply = exchange(&body);
    let (header, body) = reply.split_at(HEADER_LEN);
    if header[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes() {
        return Err(-i32::from_ne_bytes(*body.first_chunk().unwrap()));
    }
    let [dev, abi] =
        [CHARDEV, CHARDEV_ABI].map(|kind| u64::from_ne_bytes(find(body, kind).try_into().unwrap()));
    let name = String::from_utf8_lossy(find(body, CHARDEV_NAME)).replace('\0', "");
    Ok((name, (libc::major(dev), libc::minor(dev)), abi))
}
