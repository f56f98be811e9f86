// SPDX-License-Identifier: GPL-2.0

//! What the card says that it can do (`cmd_hca_cap`). Each capability that stays zero keeps the driver out of one of
//! its subsystems, such as flow steering, the switch or on-demand paging.

use super::command::{Failure, Outcome};
use super::{bits::Field, Mlx5, VECTORS};
use crate::Feature;

pub const LOG_UAR_SIZE: Field = Field(0x490, 16);
/// The logarithm of how many QPs, CQs, keys and so on there may be of each.
pub const LOG_OBJECTS: u32 = 16;
pub const LOG_EQS: u32 = VECTORS.ilog2() + 1;
pub const LOG_QUEUE_SIZE: u32 = 15;
pub const LOG_RING_SIZE: u32 = 22;
/// The smallest GID table that can be declared.
pub const GIDS: u16 = 8;

/// Groups of capabilities.
const GENERAL: u16 = 0;
const ATOMIC: u16 = 3;

impl Mlx5 {
    pub(super) fn capabilities(&self, ports: u32, group: u16, out: &mut [u8]) -> Outcome {
        match group {
            GENERAL => self.general_capabilities(ports, out),
            // The CM allows atomics on each connection that it accepts, which the driver refuses unless the two
            // operations are declared. No size is declared for them, so programs are told that there are none.
            ATOMIC => Field(0x90, 16).set(out, 3),
            _ => return Err(Failure::BadParameter),
        }
        Ok(())
    }

    fn general_capabilities(&self, ports: u32, out: &mut [u8]) {
        let has = |feature| u32::from(self.card.has(feature));
        for (field, value) in [
            // log_max_srq_sz. This allows the driver's own placeholders, and no SRQ that could be of use.
            (Field(0x080, 8), 1),
            (Field(0x088, 8), LOG_QUEUE_SIZE), // log_max_qp_sz
            (Field(0x09b, 5), LOG_OBJECTS),    // log_max_qp
            (Field(0x0ab, 5), LOG_OBJECTS),    // log_max_srq
            (Field(0x0c8, 8), LOG_RING_SIZE),  // log_max_cq_sz
            (Field(0x0db, 5), LOG_OBJECTS),    // log_max_cq
            (Field(0x0e0, 8), LOG_RING_SIZE),  // log_max_eq_sz
            (Field(0x0ea, 6), LOG_OBJECTS),    // log_max_mkey
            (Field(0x0fc, 4), LOG_EQS),        // log_max_eq
            (Field(0x11a, 6), 9),              // log_max_klm_list_size
            (Field(0x14a, 6), 4),              // log_max_ra_req_qp
            (Field(0x15a, 6), 4),              // log_max_ra_res_qp
            (Field(0x1a2, 1), has(Feature::IbVirt)), // ib_virt
            (Field(0x1ab, 5), 15),             // local_ca_ack_delay
            (Field(0x1b8, 8), ports),          // num_ports
            (Field(0x1c3, 5), 30),             // log_max_msg
            (Field(0x21e, 1), 1),              // atomic
            (Field(0x236, 2), 3),              // qkv and pkv: the key violation counters
            (Field(0x238, 1), has(Feature::DethSqpn)), // set_deth_sqpn
            (Field(0x23c, 1), 1),              // xrc, without which Linux 6.12 does not probe
            (Field(0x23d, 1), 1),              // ud
            (Field(0x23f, 1), 1),              // rc
            (Field(0x258, 8), 12),             // log_pg_sz
            (Field(0x26b, 5), 9),              // log_bf_reg_size
            (Field(0x290, 16), 1024),          // max_wqe_sz_sq
            (Field(0x2b0, 16), 512),           // max_wqe_sz_rq
            (Field(0x2e7, 25), 48),            // max_qp_mcg
            (Field(0x318, 8), LOG_OBJECTS),    // log_max_mcg
            (Field(0x32b, 5), LOG_OBJECTS),    // log_max_pd
            (LOG_UAR_SIZE, self.log_uar_size.into()),
        ] {
            field.set(out, value);
        }
    }
}
