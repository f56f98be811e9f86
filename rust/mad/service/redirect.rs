// SPDX-License-Identifier: GPL-2.0

//! Following a response that sends its request elsewhere.

use crate::{
    buffer::{Packet, Reroute},
    qp::MadQp,
};
use kernel::prelude::*;
use mad_proto::{redirect::Redirect, store::Handle};
use rdma::address::{Address, Global};

/// Sends the `request` again, to the address that its `response` names, unless it has ended. May
/// wait for the resolution of that address.
pub(crate) fn follow(qp: &MadQp, request: Handle, response: &Packet) -> Result {
    let posted = qp.inspect(|engine| {
        let buffer = engine.buffer(request)?;
        Some((buffer.agent().clone(), buffer.pkey_index()))
    });
    let Some((agent, own_pkey_index)) = posted else {
        return Ok(());
    };
    let (port, to) = (qp.port(), Redirect::parse(response.mad()).ok_or(EINVAL)?);
    let pkey_index = (to.pkey).map_or(Ok(own_pkey_index), |pkey| port.pkey_index(pkey))?;
    agent.c.check_security(pkey_index)?;
    let back = response.arrival().reply_address(port)?;
    let global = to.gid.map(|gid| Global {
        gid,
        source_index: back.global.map_or(0, |global| global.source_index),
        hop_limit: u8::MAX,
        traffic_class: to.traffic_class,
        flow_label: to.flow_label,
    });
    let address = Address {
        lid: to.lid.unwrap_or(back.lid),
        sl: to.sl,
        path_bits: back.path_bits,
        global: global.or(back.global.filter(|_| to.lid.is_none())),
    };
    let reroute = Reroute {
        ah: KBox::new(qp.pair.ah(&address)?, GFP_KERNEL)?,
        qp: to.qp,
        qkey: to.qkey,
        pkey_index,
    };
    qp.redirect(request, reroute);
    Ok(())
}
