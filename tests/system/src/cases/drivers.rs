// SPDX-License-Identifier: GPL-2.0

//! The kernel's other drivers, unmodified.

use harness::{ensure, Guest, Result};

/// Private functions of mad.c, smi.c, agent.c and mad_rmpp.c.
const C_FUNCTIONS: [&str; 4] = [
    "ib_mad_recv_done",
    "smi_handle_dr_smp_recv",
    "agent_send_response",
    "ib_process_rmpp_recv_wc",
];

pub fn the_c_mad_layer_is_only_in_the_c_core(guest: &mut Guest) -> Result<()> {
    let symbols = guest.sh("grep -F '[ib_core]' /proc/kallsyms")?;
    let ours = guest.stack().rust_core();
    for name in C_FUNCTIONS {
        let linked = symbols.split_whitespace().any(|word| word == name);
        ensure!(linked != ours, "{name} is in ib_core: {linked}");
    }
    ensure!(
        symbols.contains(" _R") == ours,
        "Rust code is in ib_core: {}",
        !ours
    );
    Ok(())
}

/// This guest has no such hardware, so this shows only that every symbol resolves and init runs.
pub fn mlx4_mlx5_and_hfi1_load(guest: &mut Guest) -> Result<()> {
    // The tracing code objects to hfi1's own trace events, on the C core too.
    guest.excuse_warning("Event hfi1_txq_complete has double dereference in TP_printk");
    let drivers = "mlx4_ib mlx5_ib hfi1";
    let users = guest.sh(&format!(
        "modprobe -a {drivers}; ls /sys/module/ib_core/holders"
    ))?;
    for driver in drivers.split(' ') {
        ensure!(
            users.lines().any(|user| user == driver),
            "{driver} does not use ib_core"
        );
    }
    guest.sh(&format!("rmmod {drivers}")).map(drop)
}

/// Makes `rxe0`, with the address 192.0.2.1.
fn add_roce(guest: &mut Guest) -> Result<()> {
    guest.sh("modprobe -a dummy rdma_rxe rdma_ucm ib_uverbs
        ip link add roce type dummy
        ip address add 192.0.2.1/24 dev roce
        ip link set roce up
        rdma link add rxe0 type rxe netdev roce")?;
    guest
        .wait_until("grep ffff:c000:0201 /sys/class/infiniband/rxe0/ports/1/gids/[0-3]")
        .map(drop)
}

/// Both ends of each connection are on one port, so one agent of `ib_cm` sends all REQs and REPs.
pub fn f4_ib_cm_makes_two_sets_of_1000_connections_at_once(guest: &mut Guest) -> Result<()> {
    add_roce(guest)?;
    let script = "cm='ucmatose -c 1000 -C 0 -S 0'
        for port in 7001 7002; do $cm -b 192.0.2.1 -p $port & pids+=($!); done
        until [[ $(rdma resource show cm_id) == *LISTEN*LISTEN* ]]; do sleep 0.1; done
        for port in 7001 7002; do $cm -s 192.0.2.1 -p $port & pids+=($!); done
        for pid in ${pids[*]}; do wait $pid; done";
    guest.sh_for(script, 5 * harness::PATIENCE)?;
    let port = "/sys/class/infiniband/rxe0/ports/1";
    for (counter, expected) in [
        ("cm_rx_msgs/rtu", "2000"),
        ("cm_tx_retries/req", "0"),
        ("cm_tx_retries/rep", "0"),
    ] {
        let value = guest.read(&format!("{port}/{counter}"))?;
        ensure!(value == expected, "{counter} is {value}");
    }
    Ok(())
}

pub fn rping_connects_over_roce(guest: &mut Guest) -> Result<()> {
    add_roce(guest)?;
    let server = guest.spawn("rping", "exec rping -s -a 192.0.2.1 -C 3 -V")?;
    guest.wait_until("[[ $(rdma resource show cm_id) == *LISTEN* ]]")?;
    let text = guest.sh("rping -c -a 192.0.2.1 -C 3 -V -v")?;
    ensure!(text.matches("ping data: rdma-ping-").count() == 3, "{text}");
    guest.join(&server)?;

    // The connection was made with MADs on QP1.
    for message in ["req", "rep", "rtu"] {
        let file = format!("/sys/class/infiniband/rxe0/ports/1/cm_rx_msgs/{message}");
        ensure!(guest.read(&file)? != "0", "ib_cm received no {message}");
    }
    guest
        .sh("rdma link delete rxe0; ip link delete roce")
        .map(drop)
}
