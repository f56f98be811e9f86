// SPDX-License-Identifier: GPL-2.0

//! The extensions against OpenSM, by way of the programs and the module in `samples/`.

use super::{events::wait_for_sweep, managers::wait_for_roles};
use crate::{
    checks::{self, Printer, SUBSCRIBER},
    Cluster,
};
use harness::{ensure, wait_for, Context, Result};

/// `samples/srp_discover`, loaded.
pub struct Module {
    /// Where in the kernel's log it starts.
    start: usize,
}

impl Module {
    pub fn load(c: &mut Cluster) -> Result<Self> {
        let guest = c.on(SUBSCRIBER);
        let start = guest.kernel_log()?.len();
        guest.sh("insmod /modules/tests/srp_discover.ko")?;
        Ok(Self { start })
    }

    pub fn unload(self, c: &mut Cluster) -> Result<()> {
        c.on(SUBSCRIBER).sh("rmmod srp_discover").map(drop)
    }

    /// What it has said of the subscriber's port.
    pub fn lines(&self, c: &mut Cluster) -> Result<Vec<String>> {
        let prefix = format!("{}: srp_discover: port 1: ", c.device(SUBSCRIBER));
        let log = c.on(SUBSCRIBER).kernel_log()?;
        let said = |line: &str| Some(line.split_once(&prefix)?.1.trim_end().to_owned());
        Ok(log[self.start..].lines().filter_map(said).collect())
    }

    fn count(&self, c: &mut Cluster, text: &str) -> Result<usize> {
        Ok(self.lines(c)?.iter().filter(|line| *line == text).count())
    }

    /// Waits until it has said `text` at least so often, and returns how often.
    fn wait_for(&self, c: &mut Cluster, text: &str, times: usize) -> Result<usize> {
        wait_for(&format!("the module to say {text:?} {times} times"), || {
            Ok(Some(self.count(c, text)?).filter(|&count| count >= times))
        })
    }

    /// Waits until the last scan is whole and has found these targets.
    pub fn wait_for_targets(&self, c: &mut Cluster, expected: &[&str]) -> Result<()> {
        wait_for(&format!("a scan that finds {expected:?}"), || {
            let lines = self.lines(c)?;
            let scan = lines
                .rsplit(|line| line == "scan begins")
                .next()
                .unwrap_or_default();
            let mut found: Vec<_> = scan
                .iter()
                .filter(|line| line.starts_with("id_ext="))
                .collect();
            found.sort();
            let is_whole = scan.iter().any(|line| line == "scan ends");
            Ok((is_whole && found == expected).then_some(()))
        })
    }
}

/// Waits until the SA has so many subscriptions to trap 65.
pub fn wait_for_subscriptions(c: &mut Cluster, count: usize) -> Result<()> {
    let query = c.diag_command(0, "saquery --smkey 1 InformInfoRecord");
    let script =
        format!(r"{query} >/tmp/table; test $(grep -c 'trap_num\.*65$' /tmp/table) = {count}");
    c.on(0).wait_until(&script).map(drop)
}

/// Fails unless a sample ends with this message.
pub fn expect_refusal(c: &mut Cluster, command: &str, message: &str) -> Result<()> {
    let output = c.on(SUBSCRIBER).run(command)?;
    let is_refused = !output.success() && output.stderr.contains(message);
    ensure!(is_refused, "`{command}` said {:?}", output.stderr);
    Ok(())
}

pub fn notices_are_shared_and_outlive_a_client_and_an_sm(c: &mut Cluster) -> Result<()> {
    if !checks::has_extensions(c) {
        return expect_refusal(c, &Printer::command(c, "65"), "cannot share notices");
    }
    let node = checks::bystander(c, 0).context("no passive node")?;
    let module = Module::load(c)?;
    let first = Printer::start(c, "first-printer", "64 65")?;
    let second = Printer::start(c, "second-printer", "64 65")?;
    let listener = Printer::start(c, "listener", "")?;
    module.wait_for(c, "subscribed", 1)?;
    // One for each port, as the module runs on both.
    wait_for_subscriptions(c, 2)?;
    let mut departures = 0;
    let mut bounce = |c: &mut Cluster, printers: &[&Printer]| {
        let returns = module.count(c, "trap 64")?;
        checks::leave_and_return(c, node, printers)?;
        departures += 1;
        module.wait_for(c, "trap 64", returns + 1)?;
        let heard = module.count(c, "trap 65")?;
        ensure!(
            heard == departures,
            "the module heard of {heard} departures, not {departures}"
        );
        Ok(())
    };
    bounce(c, &[&first, &second, &listener])?;

    c.on(SUBSCRIBER).stop(&first.0)?;
    c.on(SUBSCRIBER).stop(&listener.0)?;
    bounce(c, &[&second])?;

    c.start_sm(1, "")?;
    wait_for_roles(c, 0)?;
    let gaps = (second.count("subscribed")?, module.count(c, "subscribed")?);
    c.stop_sm(0, "KILL")?;
    second.wait_for_more("subscribed", gaps.0)?;
    module.wait_for(c, "subscribed", gaps.1 + 1)?;
    wait_for_sweep(c, 1)?;
    bounce(c, &[&second])?;

    module.unload(c)?;
    wait_for_subscriptions(c, 1)?;
    c.on(SUBSCRIBER).stop(&second.0)?;
    wait_for_subscriptions(c, 0)?;
    c.stop_sm(1, "TERM")?;
    c.bring_up("")
}

pub fn a_service_record_server_runs_beside_opensm(c: &mut Cluster) -> Result<()> {
    let command = format!(
        "build/samples/serve_service {} 1 beside-opensm",
        c.device(0)
    );
    if !checks::has_extensions(c) {
        return expect_refusal(c, &command, "cannot take over ServiceRecord");
    }
    let is_listed = |c: &mut Cluster| {
        Result::<_>::Ok(
            c.diag(1, "saquery ServiceRecord")?
                .contains("beside-opensm"),
        )
    };
    let server = c.on(0).spawn("serve_service", &format!("exec {command}"))?;
    server.wait_for_log("serving")?;
    ensure!(is_listed(c)?, "the server did not answer");
    checks::node_records(c, 1)?;
    c.on(0).stop(&server)?;
    ensure!(!is_listed(c)?, "the record outlived its server");
    Ok(())
}

pub fn the_srp_sample_lists_what_ibsrpdm_does(c: &mut Cluster) -> Result<()> {
    let rescans = c.on(SUBSCRIBER).stack().rust_core();
    let mut module = Module::load(c)?;
    module.wait_for_targets(c, &[])?;

    // The target serves both ports, and each raises trap 144. ibsrpdm reads the SCSI hosts in sysfs.
    c.on(0).sh("modprobe -a ib_srpt scsi_mod")?;
    let device = c.device(SUBSCRIBER);
    let listed = c.on(SUBSCRIBER).wait_until(&format!(
        "umad=$(grep -lx {device} /sys/class/infiniband_mad/umad*/ibdev)
        ibsrpdm -c -d /dev/infiniband/$(basename ${{umad%/*}}) >/tmp/targets
        test $(wc -l </tmp/targets) = 2 && cat /tmp/targets"
    ))?;
    let mut targets: Vec<_> = listed.lines().collect();
    targets.sort();
    if rescans {
        module.wait_for(c, "trap 144", 1)?;
    } else {
        module.unload(c)?;
        module = Module::load(c)?;
    }
    module.wait_for_targets(c, &targets)?;

    c.on(0).sh("rmmod ib_srpt")?;
    if rescans {
        module.wait_for_targets(c, &[])?;
    }
    module.unload(c)?;
    checks::wait_for_represses(c)
}
