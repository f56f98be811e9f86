// SPDX-License-Identifier: GPL-2.0

//! Guests on an emulated fabric, with its subnet managers.

use crate::card::{Cards, Driver};
use harness::{bail, ensure, wait_for, Config, Context, Daemon, Fixture, Guest, Result, Stack};
use std::fs;
use tavor::{Emulator, NodeView, PortView, Snapshot, Topology};
use tempfile::TempDir;

/// PortInfo's PortState of a port in use.
pub const ACTIVE: u8 = 4;

/// The memory that a guest gets for each HCA after its second.
const MIB_PER_HCA: u32 = 128;

/// OpenSM's settings. An emulated guest can stall for longer than the usual timeout of 200 ms.
const SM_SETTINGS: &str = "transaction_timeout 1500
max_wire_smps 16
max_msg_fifo_timeout 0
sminfo_polling_timeout 1000
polling_retry_number 2
force_log_flush TRUE
log_file stdout
";

/// Where a guest's SMs look for partitions at each heavy sweep. Without the file there is only the default one.
pub const PARTITIONS: &str = "/run/partitions.conf";

/// HCAs, numbered from 0, in one guest or in two. Most tests have two.
pub struct Cluster {
    /// The guests. They are dropped first, as QEMU cannot outlive its devices.
    pub guests: Vec<Guest>,
    /// The fabric.
    pub emu: Emulator,
    sms: Vec<Option<Daemon>>,
    _sockets: TempDir,
}

impl Cluster {
    /// One guest with both HCAs, and the subnet up under an SM on HCA 0.
    pub fn single(name: &str, cards: Cards, topology: &Topology) -> Result<Self> {
        Self::unmanaged(vec![Config::new(name)?], cards, topology)?.managed()
    }

    /// Two guests with an HCA each, and the subnet up under an SM on HCA 0.
    pub fn pair(name: &str, cards: Cards, stacks: [Stack; 2]) -> Result<Self> {
        let mut configs = Vec::new();
        for (hca, stack) in stacks.into_iter().enumerate() {
            let mut config = Config::new(&format!("{name}-{hca}"))?;
            config.stack = stack;
            configs.push(config);
        }
        Self::unmanaged(configs, cards, &Topology::default())?.managed()
    }

    /// One or two guests with their drivers loaded, and no SM.
    pub fn unmanaged(configs: Vec<Config>, cards: Cards, topology: &Topology) -> Result<Self> {
        Self::boot(configs, &topology.clone().with_cards(cards.0))
    }

    /// The same with the topology's own cards, however many. The guests get them in turn.
    pub fn boot(mut configs: Vec<Config>, topology: &Topology) -> Result<Self> {
        let sockets = tempfile::tempdir()?;
        let (emu, guests) = (Emulator::start(topology, sockets.path())?, configs.len());
        for hca in 0..emu.hcas() {
            let config = &mut configs[hca % guests];
            config.tavors.push(emu.socket(hca));
            if config.tavors.len() > 2 {
                config.memory += MIB_PER_HCA;
            }
        }
        let control = sockets.path().join("control.sock");
        configs[0].qemu_args.extend([
            "-chardev".into(),
            format!("socket,id=fabric,path={}", control.display()),
            "-device".into(),
            "virtserialport,chardev=fabric,name=fabric".into(),
        ]);
        let mut cluster = Self {
            guests: Vec::new(),
            sms: vec![None; emu.hcas()],
            emu,
            _sockets: sockets,
        };
        for config in configs {
            cluster.guests.push(config.boot()?);
        }
        cluster.load_drivers()?;
        (cluster.guests.iter_mut()).try_for_each(Guest::check_bouncing)?;
        Ok(cluster)
    }

    /// Brings the subnet up, under an SM on HCA 0.
    pub fn managed(mut self) -> Result<Self> {
        self.bring_up("")?;
        Ok(self)
    }

    /// Loads the driver of each HCA, and waits for its device.
    pub fn load_drivers(&mut self) -> Result<()> {
        let hcas = self.emu.hcas();
        for hca in 0..hcas {
            let (driver, device) = (self.driver(hca), self.device(hca));
            let siblings: Vec<_> = (hca..hcas)
                .step_by(self.guests.len())
                .filter(|&other| self.driver(other) == driver)
                .map(|other| self.device(other))
                .collect();
            driver.load(self.on(hca), &siblings).context(device)?;
        }
        Ok(())
    }

    /// Unloads an HCA's driver, and so removes every HCA of that model from its guest.
    pub fn unload_driver(&mut self, hca: usize) -> Result<()> {
        self.driver(hca).unload(self.on(hca))
    }

    /// Lets `tavor` control the fabric from the first guest. Returns the line that sets a user's shell up there.
    pub fn welcome_user(&mut self) -> Result<&'static str> {
        self.on(0)
            .sh(r#"mkdir -p /run/tavor; ln -s "$(port fabric)" /run/tavor/control.sock"#)?;
        Ok("export TAVOR_DIR=/run/tavor PATH=$PATH:/src/build/cargo/debug")
    }

    /// Starts the first SM, on HCA 0, and waits for the subnet.
    pub fn bring_up(&mut self, settings: &str) -> Result<()> {
        self.start_sm(0, settings)?;
        // A large fabric takes long, so wait for as long as the SM keeps sending.
        let sm = self.sm(0)?.clone();
        let mut progress = self.progress();
        while let Err(error) = sm.wait_for_log("SUBNET UP") {
            let before = std::mem::replace(&mut progress, self.progress());
            if progress == before {
                bail!("{error}; OpenSM said:\n{}", sm.log()?);
            }
        }
        self.wait_for_master(0)
    }

    /// A sum that grows as a bring-up goes on.
    fn progress(&self) -> usize {
        let node = |node: &NodeView| {
            let port = |port: &PortView| usize::from(port.state) + usize::from(port.lid != 0);
            node.forwarding.len() + node.ports.iter().map(port).sum::<usize>()
        };
        self.emu.snapshot().nodes.iter().map(node).sum()
    }

    /// Starts OpenSM on an HCA, with more lines for its configuration file.
    pub fn start_sm(&mut self, hca: usize, settings: &str) -> Result<()> {
        self.configure_sm(hca, settings)?;
        let script = format!(
            "mkdir -p /run/sm{hca}
            OSM_CACHE_DIR=/run/sm{hca} exec opensm -F /out/opensm{hca}.conf -g {:#x}",
            self.port(hca).guid
        );
        self.sms[hca] = Some(self.on(hca).spawn(&format!("opensm{hca}"), &script)?);
        Ok(())
    }

    /// Writes an SM's configuration file, which it reads again on SIGHUP.
    pub fn configure_sm(&mut self, hca: usize, settings: &str) -> Result<()> {
        let file = self.on(hca).logs().join(format!("opensm{hca}.conf"));
        let text = format!("{SM_SETTINGS}dump_files_dir /run/sm{hca}\npartition_config_file {PARTITIONS}\n{settings}\n");
        Ok(fs::write(file, text)?)
    }

    /// The SM that runs on an HCA.
    pub fn sm(&self, hca: usize) -> Result<&Daemon> {
        self.sms[hca].as_ref().context("no SM runs there")
    }

    /// Ends the SM on an HCA with a signal, such as `TERM`.
    pub fn stop_sm(&mut self, hca: usize, signal: &str) -> Result<()> {
        let sm = self.sms[hca].take().context("no SM runs there")?;
        self.on(hca).run(&format!("kill -{signal} {}", sm.pid))?;
        self.on(hca).join(&sm)
    }

    /// Waits until every cabled port of this HCA's subnet is active under its SM, and the SA answers another HCA there.
    pub fn wait_for_master(&mut self, hca: usize) -> Result<()> {
        let fabric = wait_for(&format!("a subnet under the SM on HCA {hca}"), || {
            let fabric = self.emu.snapshot().subnet(self.emu.tavor(hca));
            let sm = hca_ports(&fabric).find(|&(other, _)| other == hca);
            let is_up = sm.is_some_and(|(_, port)| is_managed_by(&fabric, port.lid));
            Ok(is_up.then_some(fabric))
        })?;
        let others = hca_ports(&fabric)
            .map(|(other, _)| other)
            .filter(|&other| other != hca);
        let (other, lid) = (others.min().unwrap_or(hca), self.lid(hca));
        let query = format!("saquery -C {} -P 1 -t 3000 NR {lid}", self.device(other));
        self.on(other)
            .wait_until(&format!("[[ $({query}) == *NodeRecord* ]]"))
            .map(drop)
    }

    /// The guest that has this HCA.
    pub fn on(&mut self, hca: usize) -> &mut Guest {
        let index = hca % self.guests.len();
        &mut self.guests[index]
    }

    /// An HCA's name in its guest.
    pub fn device(&self, hca: usize) -> String {
        let prefix = self.driver(hca).prefix;
        let earlier = (0..hca).filter(|&other| {
            other % self.guests.len() == hca % self.guests.len()
                && self.driver(other).prefix == prefix
        });
        format!("{prefix}{}", earlier.count())
    }

    /// The driver of an HCA.
    pub fn driver(&self, hca: usize) -> &'static Driver {
        Driver::of(self.emu.card(hca))
    }

    /// An HCA's first port, as the fabric has it.
    pub fn port(&self, hca: usize) -> PortView {
        self.ports(hca)[0]
    }

    /// All the ports of an HCA.
    pub fn ports(&self, hca: usize) -> Vec<PortView> {
        let mut nodes = self.emu.snapshot().nodes.into_iter();
        let node = nodes.find(|node| node.tavor == Some(hca));
        node.expect("the fabric has that HCA").ports
    }

    /// An HCA's LID.
    pub fn lid(&self, hca: usize) -> u16 {
        self.port(hca).lid
    }

    /// The command line that runs a diagnostic, such as `ibroute 3`, from an HCA.
    pub fn diag_command(&self, hca: usize, command: &str) -> String {
        let (tool, rest) = command.split_once(' ').unwrap_or((command, ""));
        format!("{tool} -C {} -t 60000 {rest}", self.device(hca))
    }

    /// Runs a diagnostic from an HCA, and returns its output.
    pub fn diag(&mut self, hca: usize, command: &str) -> Result<String> {
        let command = self.diag_command(hca, command);
        self.on(hca).sh(&command)
    }

    /// One of our core's counters for an HCA's port. The C core has none.
    pub fn counter(&mut self, hca: usize, name: &str) -> Result<Option<u64>> {
        if !self.on(hca).stack().rust_core() {
            return Ok(None);
        }
        let device = self.device(hca);
        let file = format!("/sys/class/infiniband/{device}/ports/1/mad/{name}");
        Ok(Some(self.on(hca).read(&file)?.parse()?))
    }

    /// On our core, fails unless a counter is `by` above the value that [`Cluster::counter`] gave before.
    pub fn expect_rise(
        &mut self,
        hca: usize,
        name: &str,
        from: Option<u64>,
        by: u64,
    ) -> Result<()> {
        let now = self.counter(hca, name)?;
        let expected = from.map(|from| from + by);
        ensure!(
            now == expected,
            "{name} went from {from:?} to {now:?}, not up by {by}"
        );
        Ok(())
    }
}

impl Fixture for Cluster {
    fn check(&mut self) -> Result<()> {
        self.emu.clear_faults();
        self.emu.stop_recording();
        self.guests.iter_mut().try_for_each(Guest::check)?;
        let refusals = self.emu.take_refusals();
        ensure!(
            refusals.is_empty(),
            "an HCA refused:\n{}",
            refusals.join("\n")
        );
        Ok(())
    }

    fn find_leaks(&mut self) -> Option<Result<()>> {
        self.guests.iter_mut().map(Guest::find_leaks).collect()
    }
}

/// Each HCA whose first port is in this part of the fabric, with that port.
fn hca_ports(fabric: &Snapshot) -> impl Iterator<Item = (usize, &PortView)> {
    let hcas = fabric
        .nodes
        .iter()
        .filter_map(|node| Some((node.tavor?, node.ports.first()?)));
    hcas.filter(|(_, port)| port.number == 1)
}

fn is_managed_by(fabric: &Snapshot, sm_lid: u16) -> bool {
    let addressed = |node: &NodeView| {
        crate::checks::end_ports(node).all(|port| port.lid != 0 && port.sm_lid == sm_lid)
    };
    let mut ports = fabric.nodes.iter().flat_map(|node| &node.ports);
    let settled = ports.all(|port| port.number == 0 || matches!(port.state, 1 | ACTIVE));
    let hcas_active = hca_ports(fabric).all(|(_, port)| port.state == ACTIVE);
    settled && hcas_active && fabric.nodes.iter().all(addressed)
}
