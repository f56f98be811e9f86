// SPDX-License-Identifier: GPL-2.0

//! `madctl`'s log, metrics and limits, beside OpenSM and Prometheus.

use crate::{
    checks::{explain_a_timeout, MADCTL},
    Cluster,
};
use harness::{ensure, wait_for, Context, Result};
use std::{
    fs,
    net::TcpListener,
    path::Path,
    process::{Child, Command, Stdio},
};

const MONITORING: &str = "packaging/monitoring";

pub fn the_log_names_the_peer_and_the_program(c: &mut Cluster) -> Result<()> {
    let lines = explain_a_timeout(c)?;
    ensure!(
        lines.lines().count() == 1 && lines.contains("comm smpquery"),
        "{lines}"
    );
    // The SM has brought this port up.
    let script = format!(
        "{MADCTL} log -l {} | grep 'event port reason active'",
        c.device(1)
    );
    c.on(1).sh(&script).map(drop)
}

/// A server on the host, which ends with this.
struct Server(Child, String);

impl Server {
    fn start(program: &str, arguments: &[String], log: &Path) -> Result<Self> {
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        let mut command = Command::new(program);
        command
            .args(arguments)
            .arg(format!("--web.listen-address={address}"));
        let child = command.stderr(fs::File::create(log)?).spawn();
        Ok(Self(
            child.context(format!("cannot start {program}"))?,
            address,
        ))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn promtool(arguments: &[&str], input: Stdio) -> Result<String> {
    let output = Command::new("promtool")
        .args(arguments)
        .stdin(input)
        .output();
    let output = output.context("cannot start promtool")?;
    let said = String::from_utf8([output.stdout, output.stderr].concat())?;
    ensure!(output.status.success(), "promtool {arguments:?}: {said}");
    Ok(said)
}

/// The queries of the dashboard, and those of the alerts without their thresholds.
fn queries() -> Result<Vec<String>> {
    let dashboard = fs::read_to_string(format!("{MONITORING}/dashboard.json"))?;
    let dashboard: serde_json::Value = serde_json::from_str(&dashboard)?;
    let panels = dashboard["panels"].as_array().context("no panels")?.iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().into_iter().flatten());
    let filled = |expr: &str| {
        expr.replace("$__rate_interval", "5m")
            .replace("$instance", ".*")
    };
    let mut queries: Vec<_> = targets
        .filter_map(|target| target["expr"].as_str())
        .map(filled)
        .collect();
    for rule in fs::read_to_string(format!("{MONITORING}/alerts.yml"))?
        .split("expr:")
        .skip(1)
    {
        let (query, _) = rule
            .trim_start_matches([' ', '>'])
            .split_once(" > ")
            .context("no threshold")?;
        queries.push(query.into());
    }
    Ok(queries)
}

pub fn prometheus_scrapes_the_metrics_through_node_exporter(c: &mut Cluster) -> Result<()> {
    c.on(0).sh(&format!(
        "mkdir -p /out/textfile; {MADCTL} metrics -w /out/textfile/ib_mad.prom"
    ))?;
    let logs = c.on(0).logs().to_owned();
    promtool(
        &["check", "metrics"],
        fs::File::open(logs.join("textfile/ib_mad.prom"))?.into(),
    )?;
    promtool(
        &["test", "rules", &format!("{MONITORING}/alerts-test.yml")],
        Stdio::null(),
    )?;

    let arguments = [
        "--collector.disable-defaults".into(),
        "--collector.textfile".into(),
        format!("--collector.textfile.directory={}/textfile", logs.display()),
    ];
    let exporter = Server::start(
        "prometheus-node-exporter",
        &arguments,
        &logs.join("node_exporter.log"),
    )?;
    let folder = tempfile::tempdir()?;
    let job = format!(
        "{{job_name: node, scrape_interval: 1s, static_configs: [targets: ['{}']]}}",
        exporter.1
    );
    fs::write(
        folder.path().join("config"),
        format!("scrape_configs: [{job}]"),
    )?;
    let arguments = [
        format!("--config.file={}/config", folder.path().display()),
        format!("--storage.tsdb.path={}/data", folder.path().display()),
    ];
    let prometheus = Server::start("prometheus", &arguments, &logs.join("prometheus.log"))?;
    let (url, queries) = (format!("http://{}", prometheus.1), queries()?);
    ensure!(queries.len() >= 15, "{queries:?}");
    for query in queries {
        wait_for(&format!("a result of {query}"), || {
            let result = promtool(&["query", "instant", &url, &query], Stdio::null());
            Ok(result.ok().filter(|series| series.contains(&c.device(0))))
        })?;
    }
    Ok(())
}

pub fn a_limit_shields_opensm_from_one_peer(c: &mut Cluster) -> Result<()> {
    let (link, sm) = (c.device(0), c.lid(0));
    let limit = format!("--link {link} --class sa");
    c.on(0)
        .sh(&format!("{MADCTL} limit add {limit} --rate 5 --burst 20"))?;
    let node = super::notices::umad(c)?;
    let flood = c.on(1).spawn(
        "flood",
        &format!("exec build/cargo/debug/sa-client flood {node} {sm}"),
    )?;
    c.on(0).wait_until(&format!(
        "{MADCTL} limit show | grep -E 'dropped [0-9]{{4}}'"
    ))?;
    // The SM's own port is another peer. With the flood unchecked, the SA's queue grows without end.
    for _ in 0..5 {
        let record = c.diag(0, &format!("saquery NR {sm}"))?;
        ensure!(record.contains("NodeRecord"), "{record}");
    }
    c.on(1).stop(&flood)?;
    let script = format!("{MADCTL} log | grep 'reason rate_limit lid {} '", c.lid(1));
    c.on(0).sh(&script)?;
    c.on(0).sh(&format!("{MADCTL} limit del {limit}")).map(drop)
}
