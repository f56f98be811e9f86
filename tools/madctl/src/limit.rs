// SPDX-License-Identifier: GPL-2.0

//! `madctl limit`.

use crate::{
    cli::{AddLimit, At, Requests},
    kernel::Control,
    names,
    output::Row,
};
use anyhow::{ensure, Context, Result};
use mad_proto::{
    address::Peer,
    ctl::{self, Limit},
    wire::class,
};

/// The limit for these requests on each port of their link, without a rate.
fn scopes(control: &Control, requests: &Requests) -> Result<Vec<Limit>> {
    let lid = requests.lid.map(Peer::Local);
    let peer = lid.or(requests.gid.map(|gid| Peer::Global(gid.octets())));
    let mut scope = Limit {
        mgmt_class: requests.class.unwrap_or(0).into(),
        peer: peer.map(Into::into).unwrap_or_default(),
        ..Limit::default()
    };
    if requests.class.is_some() {
        scope.flags |= Limit::MATCH_CLASS;
    }
    if peer.is_none() && !requests.total {
        scope.flags |= Limit::EACH_PEER;
    }
    let number = u32::from(!requests.class.is_some_and(class::is_smp));
    let places = (control.qps(Some(&requests.link))?.into_iter()).map(|qp| qp.record.place);
    let scopes: Vec<_> = (places.filter(|place| place.qp == number))
        .map(|place| Limit { place, ..scope })
        .collect();
    ensure!(
        !scopes.is_empty(),
        "{} carries no MADs of that class",
        requests.link
    );
    Ok(scopes)
}

pub fn add(options: &AddLimit) -> Result<()> {
    let control = Control::open("CAP_NET_ADMIN")?;
    for mut limit in scopes(&control, &options.requests)? {
        (limit.rate, limit.burst) = (options.rate, options.burst.unwrap_or(options.rate));
        (control.change_limit(ctl::SET_LIMIT, limit)?)
            .context("the port has too many limits already")?;
    }
    Ok(())
}

pub fn delete(requests: &Requests) -> Result<()> {
    let (control, mut found) = (Control::open("CAP_NET_ADMIN")?, None);
    for limit in scopes(&control, requests)? {
        found = control.change_limit(ctl::DEL_LIMIT, limit)?.or(found);
    }
    found.context("there is no limit for exactly those requests; see madctl limit show")
}

pub fn show(at: &At) -> Result<Vec<Row>> {
    let (control, mut rows) = (Control::open("CAP_NET_ADMIN")?, Vec::new());
    for qp in control.qps(at.link.as_ref())? {
        for limit in control.list::<Limit>(qp.record.place)? {
            let mut row = qp.row();
            if limit.flags & Limit::MATCH_CLASS != 0 {
                row.text("class", names::class(limit.mgmt_class as u8));
            }
            let scope = match (limit.peer.flags, limit.flags & Limit::EACH_PEER) {
                (0, 0) => "total",
                (0, _) => "each-peer",
                _ => "one-peer",
            };
            row.text("scope", scope).address(&limit.peer);
            row.number("rate", limit.rate).number("burst", limit.burst);
            row.number("passed", limit.passed)
                .number("dropped", limit.dropped);
            rows.push(row);
        }
    }
    Ok(rows)
}
