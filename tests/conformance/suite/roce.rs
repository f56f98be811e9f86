// SPDX-License-Identifier: GPL-2.0

//! umad on RoCE, where resolving the address for a reply can sleep. The device is `rdma_rxe`.

use crate::rig::*;
use std::{fs, net::Ipv4Addr, path::Path, process::Command};

const GIDS: &str = "/sys/class/infiniband/rxe0/ports/1/gids";

fn sh(script: &str) {
    let status = Command::new("sh").args(["-ec", script]).status();
    assert!(status.unwrap().success(), "{script}");
}

/// A device whose packets come back to itself.
struct SoftRoce;

impl SoftRoce {
    fn new() -> Self {
        sh("modprobe -a dummy rdma_rxe
            ip link add roce type dummy
            ip address add 192.0.2.1/24 dev roce
            ip address add 192.0.2.2/32 dev roce
            ip link set roce up
            rdma link add rxe0 type rxe netdev roce");
        Self
    }

    /// The GID of the address 192.0.2.`host`, and its index.
    fn gid(&self, host: u8) -> ([u8; 16], u8) {
        let gid = Ipv4Addr::new(192, 0, 2, host).to_ipv6_mapped();
        let is_at = |index: &u8| {
            fs::read_to_string(format!("{GIDS}/{index}"))
                .is_ok_and(|it| it.trim().parse() == Ok(gid))
        };
        wait_until("the GID is there", || (0..8).any(|index| is_at(&index)));
        (gid.octets(), (0..8).find(is_at).unwrap())
    }

    fn open(&self, wanted: Registration) -> (Umad, AgentId) {
        let mut nodes = fs::read_dir(umad::CLASS_DIR).unwrap().map(Result::unwrap);
        let is_ours = |node: &fs::DirEntry| {
            fs::read_to_string(node.path().join("ibdev")).is_ok_and(|name| name == "rxe0\n")
        };
        let path = Path::new("/dev/infiniband").join(nodes.find(is_ours).unwrap().file_name());
        let umad = Umad(umad::open_node(&path, libc::O_NONBLOCK).unwrap());
        let id = umad.agent(wanted);
        (umad, id)
    }

    /// The header for a send from 192.0.2.1 to 192.0.2.2.
    fn route(&self, id: AgentId) -> Header {
        Header {
            grh_present: 1,
            gid: self.gid(2).0,
            gid_index: self.gid(1).1,
            hop_limit: 64,
            ..id.to(0, 1)
        }
    }
}

impl Drop for SoftRoce {
    fn drop(&mut self) {
        sh("rdma link delete rxe0; ip link delete roce; modprobe -r rdma_rxe");
    }
}

/// U9.
fn a_request_can_be_answered_by_its_header() {
    let roce = SoftRoce::new();
    // Not performance management, whose responses the newest `rdma_rxe` takes for requests to itself.
    let get = Mad::new(class::DEVICE, method::GET).with_tid(1);
    let (server, _) = roce.open(Registration::server(class::DEVICE, &[method::GET]));
    let (client, id) = roce.open(Registration::client(1));
    client.send(roce.route(id).waiting(NEVER_MS, 0), &get);
    // A read that fails must not lose the address.
    assert_ne!(server.poll(libc::POLLIN, PATIENCE), 0);
    assert_eq!(errno(server.read(&mut [0; 100])), EINVAL);
    let Record { header, mad } = server.receive();
    assert_eq!(
        (header.grh_present, header.gid, header.gid_index),
        (1, roce.gid(1).0, roce.gid(2).1)
    );
    server.send(header, &mad.response());
    if !rust_core() {
        // K24: the C core takes the IPv4 header for a GRH, and so matches no response.
        await_idle();
        return assert!(client.try_receive().is_none());
    }
    let response = client.receive();
    assert_eq!(
        (response.header.status, response.header.gid),
        (0, roce.gid(2).0)
    );
}

/// U9. The C `ib_umad` resolves the address on arrival, while it still exists.
fn v16_the_reader_resolves_the_address_for_a_reply() {
    let roce = SoftRoce::new();
    let (server, _) = roce.open(get_server());
    let (client, id) = roce.open(Registration::client(1));
    let (route, (_, index)) = (roce.route(id), roce.gid(2));
    client.send(route, &get(1));
    assert_ne!(server.poll(libc::POLLIN, PATIENCE), 0);
    sh("ip address del 192.0.2.2/32 dev roce");
    wait_until("the GID has gone", || {
        !fs::read_to_string(format!("{GIDS}/{index}")).is_ok_and(|gid| gid.contains("c000:0202"))
    });
    assert_eq!(server.try_receive().is_none(), rust_umad());
    if rust_core() && rust_umad() {
        assert_eq!(text(format!("{GIDS}/../mad/drop_bad_address")), "1");
    }
}

cases![
    a_request_can_be_answered_by_its_header,
    v16_the_reader_resolves_the_address_for_a_reply,
];
