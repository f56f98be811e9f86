// SPDX-License-Identifier: GPL-2.0

//! The emulated nodes answer all that the tools of infiniband-diags ask.

use super::faults::{expect_line, lid, node};
use crate::{dump::number, Cluster};
use harness::{ensure, Result};

/// Fails unless a diagnostic succeeds, and prints this value for a field.
fn expect_field(c: &mut Cluster, command: &str, field: &str, value: u64) -> Result<()> {
    let text = c.diag(1, command)?;
    ensure!(
        number(&text, field)? == value,
        "{field} is not {value} in `{command}`:\n{text}"
    );
    Ok(())
}

pub fn perfquery_reads_and_resets_every_attribute(c: &mut Cluster) -> Result<()> {
    // Port 6 has no cable, so nothing else moves its counters.
    let port = format!("{} 6", lid(c, "leaf-a")?);
    for (option, counter) in [
        ("", "PortXmitWait"),
        ("", "ExcessiveBufferOverrunErrors"),
        ("-x", "PortMulticastRcvPkts"),
        ("-X", "XmtDataSL9"),
        ("-S", "RcvDataSL15"),
        ("-D", "PortSwHOQLifetimeLimitDiscards"),
        ("-E", "PortLoopingErrors"),
        ("-T", "FECUncorrectableBlockCtrLane11"),
        ("--oprcvcounters", "PortOpRcvData"),
        ("--flowctlcounters", "PortRcvFlowPkts"),
        ("--vloppackets", "PortVLOpPackets14"),
        ("--vlopdata", "PortVLOpData3"),
        ("--vlxmitflowctlerrors", "PortVLXmitFlowCtlUpdateErrors6"),
        ("--vlxmitcounters", "PortVLXmitWait15"),
        ("--swportvlcong", "SWPortVLCongestion1"),
        ("--rcvcc", "PortPktRcvBECN"),
        ("--slrcvfecn", "PortSLRcvFECN7"),
        ("--slrcvbecn", "PortSLRcvBECN8"),
        ("--xmitcc", "PortXmitTimeCong"),
        ("--vlxmittimecc", "PortVLXmitTimeCong14"),
    ] {
        c.emu
            .command(&format!("counter set leaf-a 6 {counter} 2"))?;
        expect_field(c, &format!("perfquery {option} -r {port}"), counter, 2)?;
        expect_field(c, &format!("perfquery {option} {port}"), counter, 0)?;
    }
    expect_field(c, &format!("perfquery -c {port}"), "PortSelect", 6)
}

pub fn ibccquery_reads_what_ibccconfig_has_set(c: &mut Cluster) -> Result<()> {
    let (switch, host) = (lid(c, "leaf-a")?, lid(c, "store-1")?);
    for (attribute, target, setting, field, value) in [
        ("CP", host, "", "ClassVersion", 2),
        ("CI", host, "", "ControlTableCap", 2),
        ("CL", switch, "", "LogType", 1),
        ("CL", host, "", "LogType", 2),
        ("CK", host, "0 0 60 0", "CC_KeyLeasePeriod", 60),
        ("SS", switch, "0x1f 0x6 0x0 5 8 3 0:10 9", "Marking_Rate", 9),
        ("SP", switch, "0 1 0 7 4 11", "Cong_Parm_Marking_Rate", 11),
        ("CS", host, "1 0x1 150 2 3 4", "CCTI_Timer", 150),
        ("CT", host, "1 0 1:77 2:88", "CCT_Multiplier", 77),
    ] {
        if !setting.is_empty() {
            c.diag(1, &format!("ibccconfig {attribute} {target} {setting}"))?;
        }
        expect_field(c, &format!("ibccquery {attribute} {target}"), field, value)?;
    }
    let query = format!("ibccquery TI {switch}");
    let first = number(&c.diag(1, &query)?, "Timestamp")?;
    ensure!(
        number(&c.diag(1, &query)?, "Timestamp")? != first,
        "the clock stands still"
    );
    Ok(())
}

pub fn vendstat_gets_answers(c: &mut Cluster) -> Result<()> {
    let switch = lid(c, "leaf-b")?;
    c.emu.command("counter set leaf-b 6 PortXmitWait 0x77")?;
    for (option, port, line) in [
        ("-N", "", &["hw_dev_id:", "0xb924"][..]),
        ("-N", "", &["fw_version:", "01.00.00"]),
        ("-w", "", &["Port 6: PortXmitWait 0x77"]),
        ("-i", "2", &["2 counter groups"]),
        ("-W 0x40,0xabc", "", &["at 0x40: 0xabc"]),
        ("-R 0x40,0xf0", "", &["at 0x40: 0xb0"]),
    ] {
        expect_line(c, &format!("vendstat {option} {switch} {port}"), line)?;
    }
    let text = c.diag(1, &format!("vendstat -c 2,8 {switch} 2 2>&1"))?;
    ensure!(!text.contains("failure"), "{text}");
    Ok(())
}

pub fn ibportstate_narrows_a_link(c: &mut Cluster) -> Result<()> {
    let port = format!("{} 2", lid(c, "leaf-b")?);
    for (mask, width) in [(1, "1X"), (3, "4X")] {
        c.diag(1, &format!("ibportstate {port} width {mask}"))?;
        c.diag(1, &format!("ibportstate {port} reset"))?;
        c.wait_for_master(0)?;
        expect_line(
            c,
            &format!("ibportstate {port}"),
            &["LinkWidthActive", width],
        )?;
    }
    Ok(())
}

pub fn the_other_diagnostics_get_answers(c: &mut Cluster) -> Result<()> {
    let (switch, host) = (lid(c, "leaf-a")?, node(c, "store-1")?.ports[0]);
    let (guid, host) = (format!("{:x}", host.guid), host.lid);
    for (command, line) in [
        (
            format!("smpquery PIE {switch} 7"),
            &["EDRFECModeSupported", "1"][..],
        ),
        (format!("smpquery MEPI {switch} 7"), &["LinkSpeedActive"]),
        (format!("smpquery SI {switch}"), &["LinearFdbCap", "49152"]),
        (format!("smpquery PKeys {host}"), &["0xffff"]),
        (
            format!("smpquery SL2VL {switch} 7"),
            &["ports: in  8, out  7"],
        ),
        (format!("smpquery VLArb {switch} 7"), &["WEIGHT"]),
        (format!("smpquery GI {host}"), &[guid.as_str()]),
        (format!("smpdump -s {host} 0x10"), &["store-1"]),
        (format!("ibaddr {host}"), &["GID fe80::"]),
        (format!("ibsysstat {host} ping"), &["succeeded"]),
        (format!("ibsysstat {host} host"), &["store-1"]),
        (format!("ibroute -M {switch}"), &["valid mlids dumped"]),
        ("dump_fts".into(), &[guid.as_str(), "store-1"]),
        ("dump_lfts".into(), &[guid.as_str(), "store-1"]),
        ("dump_mfts".into(), &["valid mlids dumped"]),
        ("ibnodes".into(), &["Switch", "leaf-b"]),
        ("ibhosts".into(), &["Ca", "store-2"]),
        ("ibswitches".into(), &["Switch", "leaf-a"]),
        ("ibrouters".into(), &["Rt", "gateway"]),
    ] {
        expect_line(c, &command, line)?;
    }
    Ok(())
}

/// `ibcacheedit` and the scripts work on what `ibnetdiscover` has saved, and `ibstatus` on sysfs.
pub fn the_tools_that_read_a_cache_find_the_fabric(c: &mut Cluster) -> Result<()> {
    let (switch, device) = (node(c, "leaf-a")?.guid, c.device(1));
    c.diag(1, "ibnetdiscover --cache /run/old")?;
    for (command, expected) in [
        (
            format!(
                "ibcacheedit --switchguid {switch:#x}:0xabc /run/old /run/new
                ibnetdiscover --load-cache /run/new"
            ),
            "switchguid=0xabc",
        ),
        (
            format!("ibfindnodesusing -R -C {device} -P 1 {switch:#018x} 2"),
            "store-",
        ),
        (
            format!(
                "dump_lfts -C {device} >/run/lfts; check_lft_balance -v -l /run/lfts -i /run/old"
            ),
            "Switch Port Usage: leaf-b",
        ),
        (format!("ibstatus {device}:2"), "4: ACTIVE"),
    ] {
        let text = c.on(1).sh(&command)?;
        ensure!(text.contains(expected), "`{command}` printed:\n{text}");
    }
    Ok(())
}
