// SPDX-License-Identifier: GPL-2.0

//! The system tests, in lists that share a boot. A test leaves the subnet as it found it.

mod attributes;
mod diagnostics;
mod drivers;
mod events;
mod extensions;
mod faults;
mod history;
mod ipoib;
mod library;
mod madctl;
mod malformed;
mod managers;
mod mlx5;
mod notices;
mod ports;
mod recovery;
mod rmpp;
mod srp;
mod tables;
mod traps;
mod verbs;

use crate::Cluster;
use harness::{Guest, Result};

pub use events::{a_pulled_cable_is_routed_around, the_driver_and_the_stack_reload};
pub use faults::test_bed;
pub use notices::with_partition_file;
pub use ports::four_hcas;
pub use srp::use_disk;
pub use tables::large_fabric;

/// A test and its name.
pub type Case<F = Cluster> = (&'static str, fn(&mut F) -> Result<()>);

macro_rules! cases {
    ($($module:ident::$test:ident),* $(,)?) => {
        &[$((concat!(stringify!($module), "::", stringify!($test)), $module::$test)),*]
    };
}

/// For a guest with no HCA.
pub const DRIVERS: &[Case<Guest>] = cases![
    drivers::the_c_mad_layer_is_only_in_the_c_core,
    drivers::mlx4_mlx5_and_hfi1_load,
    drivers::rping_connects_over_roce,
];

/// For such a guest too, but slow.
pub const CONNECTIONS: &[Case<Guest>] =
    cases![drivers::f4_ib_cm_makes_two_sets_of_1000_connections_at_once];

/// For one guest with both HCAs.
pub const SINGLE: &[Case] = cases![
    tables::nodes_match_the_fabric,
    tables::ports_match_the_fabric,
    tables::links_match_the_fabric,
    tables::forwarding_matches_the_fabric,
    tables::every_other_table_has_its_records,
    tables::services_subscriptions_and_groups_are_listed,
    diagnostics::ibstat,
    diagnostics::ibnetdiscover,
    diagnostics::ibroute,
    diagnostics::perfquery,
    diagnostics::ibping,
    diagnostics::ibtracert,
    diagnostics::iblinkinfo_of_one_switch,
    diagnostics::smpquery_by_a_combined_route,
    diagnostics::sminfo_at_zero_hops_and_by_lid,
    diagnostics::f25_ibportstate_needs_no_choice_of_hca,
    diagnostics::f26_a_second_ping_server_is_refused_in_the_log,
    traps::reach_a_remote_sm,
    traps::reach_a_local_sm,
    traps::repeat_until_repressed,
    traps::from_other_nodes_are_not_forwarded,
    malformed::are_dropped_and_counted,
    library::the_walk_finds_what_ibnetdiscover_does,
    madctl::watches_notices,
    rmpp::survives_lost_segments,
    rmpp::survives_lost_acks,
    rmpp::survives_doubled_packets,
    rmpp::survives_reordered_segments,
];

/// More for that guest, if HCA 1 leaves its traps to the host.
pub const HOST_TRAPS: &[Case] = cases![
    traps::are_forwarded_unchanged,
    traps::of_other_classes_go_to_qp1,
];

/// More for such an HCA, which the C core cannot run.
pub const HOST_TRAPS_ON_RUST_CORE: &[Case] = cases![
    traps::of_the_directed_class_are_dropped,
    traps::follow_the_sm_lid_of_the_port,
];

/// More for a guest with any HCAs, which the C core cannot run.
pub const RUST_CORE: &[Case] = cases![madctl::f14_tshark_reads_the_payload_lengths_of_sa_messages,];

/// For one guest with both HCAs, and changes to the hardware.
pub const EVENTS: &[Case] = cases![
    rmpp::gives_up_without_acks,
    events::a_pulled_cable_is_routed_around,
    extensions::a_service_record_server_runs_beside_opensm,
    library::serves_a_record_beside_opensm,
    library::watches_a_port_leave_and_return,
    extensions::the_srp_sample_lists_what_ibsrpdm_does,
    extensions::notices_are_shared_and_outlive_a_client_and_an_sm,
    events::the_driver_and_the_stack_reload,
    managers::f24_failover_link_bounce_and_unplug,
];

/// More for that guest: cards that are slow.
pub const SLOW_CARDS: &[Case] = cases![
    recovery::v1_a_firmware_command_of_12_s_resets_nothing,
    recovery::an_answer_may_come_before_its_request_has_completed,
];

/// More for that guest: cards that are stuck or broken, which the C core does not outlast.
pub const BROKEN_CARDS: &[Case] = cases![
    recovery::f6_v2_v3_v4_v5_a_stalled_qp_is_left_alone,
    recovery::v3_a_failed_send_does_not_halt_its_qp,
    recovery::v2_a_qp1_in_error_is_repaired_with_the_link_up,
    recovery::v4_a_qp0_in_error_is_repaired,
];

/// More for that guest, on our core, if HCA 1 is a ConnectX. The kernel cannot move a Tavor.
pub const NAMESPACES: &[Case] =
    cases![recovery::v12_a_device_moves_to_another_network_namespace_and_back];

/// For one guest with two ConnectX-5s, of which the second has no SMI.
pub const FUNCTIONS: &[Case] = cases![
    mlx5::the_card_is_its_own_sma_and_pma,
    mlx5::a_port_with_no_smi_refuses_smps_and_keeps_qp1,
    mlx5::srp_uses_fast_registration,
    mlx5::the_host_sets_the_node_description,
    verbs::ibv_devinfo_shows_each_port,
    verbs::rping_runs_on_one_port_and_between_two,
    verbs::ibacm_resolves_a_path,
    verbs::srp_daemon_logs_in_to_a_target_that_comes_later,
];

/// For one guest with both of our modules, whose SM is reconfigured and restarted.
pub const NOTICES: &[Case] = cases![
    history::the_log_names_the_peer_and_the_program,
    history::a_limit_shields_opensm_from_one_peer,
    history::prometheus_scrapes_the_metrics_through_node_exporter,
    notices::f48_the_default_partition_moves,
    notices::f55_the_srp_sample_looks_in_each_partition,
    notices::f57_an_override_checks_the_sa_key,
    notices::f56_subscribers_wait_while_no_sm_runs,
    notices::f47_opensm_restarts_without_client_reregister,
    // Last, because for 30 seconds after another program's record ends, a repeated event is a gap.
    notices::f49_another_program_subscribes_to_the_same_trap,
];

/// For two guests.
pub const PAIR: &[Case] = cases![
    diagnostics::ibnetdiscover,
    diagnostics::ibping,
    srp::a_disk_beside_the_sm,
    srp::a_disk_across_the_fabric_from_the_sm,
    srp::login_survives_a_lost_request_and_a_doubled_reply,
    ipoib::joins_and_pings,
    ipoib::carries_traffic_on_two_partitions,
    ipoib::the_driver_is_unloaded_and_loaded_under_traffic,
    managers::handover_and_failover,
];

/// For [`four_hcas`]. An SRP target there is on its second port.
pub const MODELS: &[Case] = cases![
    tables::nodes_match_the_fabric,
    tables::ports_match_the_fabric,
    diagnostics::ibstat,
    diagnostics::ibnetdiscover,
    diagnostics::perfquery,
    diagnostics::ibping,
    traps::reach_a_remote_sm,
    ports::the_hcas_replace_the_named_hosts,
    ports::a_second_port_asks_and_answers,
    ports::a_second_port_loses_its_link_alone,
    ports::ipoib_runs_on_second_ports,
    srp::a_disk_beside_the_sm,
    srp::a_disk_across_the_fabric_from_the_sm,
];

/// More for two guests, of which one runs the C stack.
pub const MIXED: &[Case] = cases![rmpp::a_message_crosses_a_lossy_wire_each_way];

/// For one guest with both HCAs, before any SM has run. The last test leaves M_Keys behind.
pub const UNMANAGED: &[Case] = cases![
    traps::wait_for_the_first_sm,
    madctl::tshark_decodes_a_bring_up_a_trap_and_a_table,
    managers::f23_m_keys_and_ten_priority_swaps,
];

/// For [`large_fabric`].
pub const LARGE: &[Case] = cases![
    tables::nodes_match_the_fabric,
    tables::a_table_of_over_1000_segments_arrives_whole,
    library::the_walk_finds_what_ibnetdiscover_does,
];

/// For a fabric of over 3,000 nodes.
pub const HUGE: &[Case] = cases![tables::nodes_match_the_fabric];

/// For [`test_bed`].
pub const TOOLS: &[Case] = cases![
    srp::a_disk_across_the_fabric_from_the_sm,
    faults::ibqueryerrors_finds_a_counter_that_was_set,
    faults::perfquery_sees_a_counter_rise,
    faults::iblinkinfo_finds_a_slow_link,
    faults::opensm_and_ibqueryerrors_see_a_link_flap,
    faults::ibping_and_ibqueryerrors_see_lost_packets,
    faults::opensm_logs_a_mute_attribute,
    faults::ibnetdiscover_misses_a_mute_node,
    faults::smpquery_times_out_on_a_slow_node,
    faults::the_sa_learns_of_nodes_that_come_and_go,
    faults::ibidsverify_finds_a_duplicate_lid,
    faults::opensm_logs_a_duplicate_guid,
    attributes::perfquery_reads_and_resets_every_attribute,
    attributes::ibccquery_reads_what_ibccconfig_has_set,
    attributes::vendstat_gets_answers,
    attributes::ibportstate_narrows_a_link,
    attributes::the_other_diagnostics_get_answers,
    attributes::the_tools_that_read_a_cache_find_the_fabric,
    // Last, because the second subnet keeps its LIDs.
    ports::a_second_sm_runs_the_subnet_of_port_2,
];
