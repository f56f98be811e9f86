// SPDX-License-Identifier: GPL-2.0

//! Runs one workload of the benchmark inside a guest, and prints one number for each round.

mod endpoint;
mod memory;
mod meter;
mod requests;
mod storm;
mod transfers;
mod waits;

use harness::{bail, Result};
use meter::Meter;

fn main() -> Result<()> {
    let mut args = pico_args::Arguments::from_env();
    let meter = Meter {
        busy: args.contains("--busy"),
        rounds: args.value_from_str("--rounds")?,
        ops: args.value_from_str("--ops")?,
    };
    let workload = match args.free_from_str::<String>()?.as_str() {
        "pipe" => requests::pipe,
        "request" => requests::request,
        "directed" => requests::directed,
        "window" => requests::window,
        "batch" => requests::batch,
        "post" => requests::post,
        "cancel" => requests::cancel,
        "close" => requests::close,
        "smp-latency" => requests::smp_latency,
        "request-latency" => requests::request_latency,
        "rmpp" => transfers::rmpp,
        "reassembly" => transfers::reassembly,
        "loss" => transfers::loss,
        "burst" => transfers::burst,
        "beside-firmware" => waits::beside_firmware,
        "beside-handler" => waits::beside_handler,
        "timeout" => waits::timeout,
        "behind-dead-node" => waits::behind_dead_node,
        "flooded-server" => waits::flooded_server,
        "used-port" => memory::used_port,
        "port" => memory::port,
        "queued" => memory::queued,
        "message" => memory::message,
        "paths" => storm::paths,
        other => bail!("no such workload: {other}"),
    };
    workload(&meter, args.opt_free_from_str()?.unwrap_or(0));
    Ok(())
}
