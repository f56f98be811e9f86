// SPDX-License-Identifier: GPL-2.0

//! `madctl report`. Nothing that it gathers holds a payload or a key.

use crate::{
    cli::{At, Peers, Report},
    kernel::Control,
    latency, limit, log, metrics, notice,
    output::Row,
    private, show, sysfs,
};
use anyhow::{ensure, Context, Result};
use std::{
    fs::File,
    io::{IsTerminal, Write},
    time::UNIX_EPOCH,
};

const PORT_ATTRIBUTES: [&str; 8] = [
    "state",
    "phys_state",
    "link_layer",
    "rate",
    "lid",
    "lid_mask_count",
    "sm_lid",
    "sm_sl",
];

/// A row for each of these files that can be read.
fn contents(paths: impl IntoIterator<Item = String>) -> Vec<Row> {
    let row = |path: String| {
        let mut row = Row::default();
        row.text("file", &path).text("value", sysfs::text(&path)?);
        Some(row)
    };
    paths.into_iter().filter_map(row).collect()
}

fn versions() -> Vec<Row> {
    let of_module = |module| {
        ["version", "srcversion", "taint"].map(|name| format!("/sys/module/{module}/{name}"))
    };
    let mut rows = vec![Row::default()];
    rows[0].text("madctl", env!("CARGO_PKG_VERSION"));
    rows.extend(contents(["/proc/version".into(), "/proc/uptime".into()]));
    rows.extend(contents(["ib_core", "ib_umad"].map(of_module).concat()));
    rows
}

fn parameters() -> Vec<Row> {
    let folders = ["ib_core", "ib_umad"].map(|module| format!("/sys/module/{module}/parameters"));
    let mut paths = Vec::from_iter(folders.iter().flat_map(sysfs::entries));
    paths.sort();
    contents(paths.iter().map(|path| path.display().to_string()))
}

fn listings(at: &At) -> Result<Vec<(&'static str, Vec<Row>)>> {
    let control = Control::open("CAP_NET_ADMIN")?;
    let (qps, mut ports) = (control.qps(at.link.as_ref())?, Vec::new());
    for qp in &qps {
        let (device, port) = (
            format!("/sys/class/infiniband/{}", qp.device),
            qp.record.place.port,
        );
        ports.extend(["fw_ver", "hca_type", "board_id"].map(|name| format!("{device}/{name}")));
        ports.extend(PORT_ATTRIBUTES.map(|name| format!("{device}/ports/{port}/{name}")));
    }
    ports.sort();
    ports.dedup();
    let peers = Peers {
        at: at.clone(),
        interval: 1,
        count: 256,
    };
    Ok(vec![
        ("log", log::all(&control, &qps)?),
        ("versions", versions()),
        ("parameters", parameters()),
        ("ports", contents(ports)),
        ("agents", show::agents(at)?),
        ("stats", show::statistics(at)?),
        ("requests", show::requests(at)?.collect()),
        ("rmpp", show::transfers(at)?),
        ("latency", latency::show(at)?),
        ("subscriptions", notice::list(at)?),
        ("limits", limit::show(at)?),
        ("peers", show::peers(&peers)?),
    ])
}

fn pack(files: &[(String, Vec<u8>)], out: File) -> Result<()> {
    ensure!(
        !out.is_terminal(),
        "it is a terminal, and an archive is not text"
    );
    let mut archive = tar::Builder::new(out);
    for (name, bytes) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(UNIX_EPOCH.elapsed()?.as_secs());
        archive.append_data(&mut header, format!("madctl-report/{name}"), &bytes[..])?;
    }
    Ok(archive.into_inner()?.flush()?)
}

pub fn run(options: &Report) -> Result<()> {
    let mut files = vec![(
        "metrics.prom".into(),
        metrics::text(&options.at)?.into_bytes(),
    )];
    for (name, rows) in listings(&options.at)? {
        let mut text = Vec::new();
        rows.iter()
            .try_for_each(|row| row.write_line(false, &mut text))?;
        files.push((format!("{name}.txt"), text));
        files.push((format!("{name}.json"), serde_json::to_vec(&rows)?));
    }
    let path = &options.write;
    (private::create(path).map_err(Into::into))
        .and_then(|file| pack(&files, file))
        .with_context(|| format!("cannot write to {path:?}"))?;
    if !private::is_stdout(path) {
        eprintln!("madctl: wrote {path:?}");
    }
    Ok(())
}
