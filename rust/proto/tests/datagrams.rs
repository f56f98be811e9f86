// SPDX-License-Identifier: GPL-2.0

//! Packets that take no transaction.

use crate::{client, query};
use mad_proto::{engine::Outcome, stats::Event};
use mad_sim::{Agent, Node};

/// Offers a datagram that the device takes, and tells whether it was let through.
fn send(node: &mut Node, agent: Agent) -> bool {
    (node.engine.send_datagram(agent.handle, |_| Some(Ok(())))).is_some()
}

#[test]
fn d13_datagrams_fill_the_send_queue_and_no_more() {
    let (mut node, agent) = client();
    let sent = (0..200).filter(|_| send(&mut node, agent)).count();
    assert_eq!(
        (sent, node.engine.in_flight(), node.engine.outstanding()),
        (128, 128, 0)
    );
    (0..128).for_each(|_| node.engine.datagram_sent(agent.handle, Outcome::Success));
    assert!(node.engine.in_flight() == 0 && !node.engine.has_completions());
    assert_eq!(node.engine.counters.event(Event::Sent), 128);
}

#[test]
fn d13_a_datagram_overtakes_nothing() {
    let (mut node, agent) = client();
    node.engine.set_paused(true);
    assert!(!send(&mut node, agent));
    node.engine.set_paused(false);
    (0..130).for_each(|number| _ = node.post(agent, query(agent, number)));
    node.complete(1, Outcome::Success);
    assert!(!send(&mut node, agent));
    node.settle();
    assert!(send(&mut node, agent));
}

#[test]
fn a_datagram_may_fail_after_its_agent_has_gone() {
    let (mut node, agent) = client();
    let refused = node.engine.send_datagram(agent.handle, |_| Some(Err(())));
    assert_eq!((refused, node.engine.in_flight()), (Some(Err(())), 0));
    assert!(send(&mut node, agent));
    node.engine.close(agent.handle);
    assert!(!send(&mut node, agent));
    let (status, vendor) = (1, 0);
    (node.engine).datagram_sent(agent.handle, Outcome::Failed { status, vendor });
    assert_eq!(node.engine.counters.event(Event::SendError), 2);
    node.assert_finished();
}
