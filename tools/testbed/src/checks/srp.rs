// SPDX-License-Identifier: GPL-2.0

//! SRP with the stock target, initiator and tools, in the steps that an administrator takes.

use crate::{cluster::ACTIVE, Cluster};
use harness::{ensure, wait_for, Context, Result};
use tavor::{PortView, Record};

const IS_DEVICE_MANAGEMENT: u32 = 1 << 19;
const CONFIG: &str = "/sys/kernel/config/target";
const DISK_MIB: u64 = 2;

/// A kind of MAD: its name, class, method and attribute.
type Message = (&'static str, u8, u8, u16);

const PORT_QUERY: Message = ("PortInfoRecord query", 0x03, 0x12, 0x12);
const PATH_QUERY: Message = ("PathRecord query", 0x03, 0x01, 0x35);
const DESCRIPTIONS: [Message; 3] = [
    ("IOUnitInfo", 0x06, 0x81, 0x10),
    ("IOControllerProfile", 0x06, 0x81, 0x11),
    ("ServiceEntries", 0x06, 0x81, 0x12),
];
const REQ: Message = ("CM REQ", 0x07, 0x03, 0x10);
const REP: Message = ("CM REP", 0x07, 0x03, 0x13);
const RTU: Message = ("CM RTU", 0x07, 0x03, 0x14);
const DREQ: Message = ("CM DREQ", 0x07, 0x03, 0x15);
const DREP: Message = ("CM DREP", 0x07, 0x03, 0x16);

/// Waits until the recording has such a MAD from an HCA, delivered.
fn expect_sent(c: &Cluster, hca: usize, message: Message) -> Result<Record> {
    let (name, class, method, attribute) = message;
    let node = c.emu.tavor(hca).node;
    let wanted = |mad: &Record| {
        (mad.from.node, mad.class(), mad.method(), mad.attribute())
            == (node, Some(class), Some(method), Some(attribute))
            && mad.to.is_some()
    };
    wait_for(&format!("a {name} from HCA {hca}"), || {
        Ok(c.emu.recorded().into_iter().find(wanted))
    })
}

/// Waits until neither HCA repeats a trap.
pub fn wait_for_represses(c: &Cluster) -> Result<()> {
    wait_for("the SM to repress the capability traps", || {
        let pending = c.emu.counts(0)?.traps_pending + c.emu.counts(1)?.traps_pending;
        Ok((pending == 0).then_some(()))
    })
}

/// A RAM disk that one HCA serves to the other.
pub struct Srp {
    target: usize,
    /// The index of the target's port: its last on the subnet.
    portal: usize,
    initiator: usize,
}

impl Srp {
    /// Loads `ib_srpt` and exports the disk. The port must then say that it has device management.
    pub fn serve(c: &mut Cluster, target: usize) -> Result<Self> {
        let portal = c
            .ports(target)
            .iter()
            .take(2)
            .rposition(|port| port.state == ACTIVE && port.sm_lid == c.port(0).sm_lid);
        let srp = Self {
            target,
            portal: portal.context("the target has no active port")?,
            initiator: 1 - target,
        };
        ensure!(
            !srp.advertised(c),
            "IsDeviceManagement is set without ib_srpt"
        );
        let script = format!(
            "modprobe ib_srpt
            mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
            {}
            mkdir -p $disk
            echo rd_pages={} >$disk/control
            echo 1 >$disk/enable
            mkdir -p $portal/lun/lun_0 $acl/lun_0
            ln -s $disk $portal/lun/lun_0/disk
            ln -s $portal/lun/lun_0 $acl/lun_0/disk
            echo 1 >$portal/enable",
            srp.folders(c),
            DISK_MIB * 256,
        );
        c.on(target).sh(&script)?;
        ensure!(srp.advertised(c), "ib_srpt did not set IsDeviceManagement");
        Ok(srp)
    }

    /// Finds the target as `ibsrpdm` does, and returns its description.
    pub fn discover(&self, c: &mut Cluster) -> Result<String> {
        c.emu.start_recording();
        let (device, gid) = (c.device(self.initiator), self.gid(c));
        // The SM learns of the capability from a trap, in its own time.
        let text = c.on(self.initiator).wait_until(&format!(
            "umad=$(grep -lx {device} /sys/class/infiniband_mad/umad*/ibdev | sed -n 1p)
            units=$(ibsrpdm -d /dev/infiniband/$(basename ${{umad%/*}}))
            [[ $units == *{gid}*service\\[* ]] && echo \"$units\""
        ))?;
        let heading = "IO Unit Info:";
        let unit = text
            .split(heading)
            .find(|unit| unit.contains(&gid))
            .context("no unit has the GID")?;
        let lid = format!("{:04x}", self.port(c).lid);
        ensure!(
            crate::dump::field(unit, "port LID")? == lid,
            "the LID is not {lid}:{unit}"
        );
        for expected in ["Linux SRP target", "SRP.T10:"] {
            ensure!(unit.contains(expected), "no {expected:?} in:{unit}");
        }

        // The capability mask is bit 7 of the SA's component mask, and 24 bytes into the record.
        let query = expect_sent(c, self.initiator, PORT_QUERY)?.bytes;
        let by_capability =
            query[55] & 0x80 != 0 && query[80..84] == IS_DEVICE_MANAGEMENT.to_be_bytes();
        ensure!(by_capability, "the SA was not asked for IsDeviceManagement");
        for description in DESCRIPTIONS {
            expect_sent(c, self.target, description)?;
        }
        Ok(format!("{heading}{}", unit.trim_end()))
    }

    /// Has `srp_daemon` look once and log in, and returns the disk that appears.
    pub fn log_in(&self, c: &mut Cluster) -> Result<String> {
        c.emu.start_recording();
        let script = Self::daemon(&c.device(self.initiator), &self.gid(c)) + " -o";
        let guest = c.on(self.initiator);
        guest.sh(&script)?;
        ensure!(
            !guest.sh("ls /sys/class/srp_remote_ports")?.is_empty(),
            "ib_srp did not log in:\n{}",
            guest.kernel_log()?
        );
        self.wait_for_disk(c)
    }

    /// The script that runs `srp_daemon` on a device. A target module serves every port of its host, so the daemon
    /// may log in only to the one with this GID.
    pub fn daemon(device: &str, gid: &str) -> String {
        format!(
            "modprobe -a ib_uverbs ib_srp sd_mod
            printf 'a dgid={gid}\\nd\\n' >/run/srp.rules
            exec srp_daemon -e -t 60000 -f /run/srp.rules -i {device} -p 1"
        )
    }

    /// Waits for the disk, and for the MADs of its login in the recording. Returns the disk.
    pub fn wait_for_disk(&self, c: &mut Cluster) -> Result<String> {
        let guest = c.on(self.initiator);
        let disk = guest.wait_until(
            "disk=/dev/$(ls /sys/class/srp_remote_ports/*/device/../target*/*/block)
            test -b $disk && echo $disk",
        )?;
        for (hca, message) in [
            (self.initiator, PATH_QUERY),
            (self.initiator, REQ),
            (self.target, REP),
            (self.initiator, RTU),
        ] {
            expect_sent(c, hca, message)?;
        }
        Ok(disk.trim().into())
    }

    /// Why the disk cannot be used, if it cannot. Stock `ib_srpt` maps a reply's pages before they
    /// are filled, and never syncs them.
    pub fn why_no_data(&self, c: &mut Cluster) -> Option<&'static str> {
        let reason = "Left out: the disk's data. Stock ib_srpt sends zeros through bounce buffers.";
        c.on(self.target).has_bounce_buffers().then_some(reason)
    }

    /// Fills the disk with random data and reads it back, past the page cache. Returns the two checksum lines.
    pub fn write_and_read(&self, c: &mut Cluster, disk: &str) -> Result<String> {
        let before = c.emu.counts(self.target)?.rc_bytes;
        let sums = c.on(self.initiator).sh(&format!(
            "cd /run
            head -c {DISK_MIB}M /dev/urandom >written
            dd if=written of={disk} bs=256K oflag=direct conv=nocreat status=none
            dd if={disk} of=read bs=256K iflag=direct status=none
            sha256sum written read
            rm written read"
        ))?;
        let words: Vec<_> = sums.split_whitespace().collect();
        ensure!(
            matches!(words[..], [written, _, read, _] if written == read),
            "the data changed:\n{sums}"
        );
        // The target moves the data both ways, by RDMA read and RDMA write.
        let moved = c.emu.counts(self.target)?.rc_bytes - before;
        ensure!(
            moved >= (2 * DISK_MIB) << 20,
            "only {moved} bytes crossed the fabric"
        );
        Ok(sums)
    }

    /// Logs out, takes the target down and unloads both modules.
    pub fn finish(self, c: &mut Cluster, disk: &str) -> Result<()> {
        c.emu.start_recording();
        let guest = c.on(self.initiator);
        guest.sh("echo 1 >/sys/class/srp_remote_ports/$(ls /sys/class/srp_remote_ports)/delete")?;
        guest.wait_until(&format!("! test -e {disk}"))?;
        expect_sent(c, self.initiator, DREQ)?;
        expect_sent(c, self.target, DREP)?;
        c.emu.stop_recording();
        c.on(self.initiator).wait_until("rmmod ib_srp")?;

        let script = format!(
            "{}
            echo 0 >$portal/enable
            rm $acl/lun_0/disk $portal/lun/lun_0/disk
            rmdir $acl/lun_0 $acl $portal/lun/lun_0 $portal ${{portal%/*}} {CONFIG}/srpt $disk ${{disk%/*}}
            rmmod ib_srpt",
            self.folders(c)
        );
        c.on(self.target).sh(&script)?;
        ensure!(!self.advertised(c), "IsDeviceManagement outlived ib_srpt");
        wait_for_represses(c)
    }

    fn port(&self, c: &Cluster) -> PortView {
        c.ports(self.target)[self.portal]
    }

    fn advertised(&self, c: &Cluster) -> bool {
        self.port(c).capabilities & IS_DEVICE_MANAGEMENT != 0
    }

    fn gid(&self, c: &Cluster) -> String {
        format!("fe80000000000000{:016x}", self.port(c).guid)
    }

    /// Sets shell variables to the target's folders in configfs, which are named by port GUID.
    fn folders(&self, c: &Cluster) -> String {
        let [target, initiator] =
            [self.port(c), c.port(self.initiator)].map(|PortView { guid, .. }| {
                [48, 32, 16, 0]
                    .map(|shift| format!("{:04x}", (guid >> shift) as u16))
                    .join(":")
            });
        format!(
            "disk={CONFIG}/core/rd_mcp_0/disk portal={CONFIG}/srpt/{target}/tpgt_1
            acl=$portal/acls/{initiator}"
        )
    }
}
