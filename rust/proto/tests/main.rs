// SPDX-License-Identifier: GPL-2.0

//! Tests of the protocol on a virtual clock. Ids such as K12 and F3 are those of
//! Documentation/maintainers/contract.md and Documentation/maintainers/field-cases.md.

mod back_off;
mod flow_control;
mod formats;
mod loss;
mod notices;
mod observing;
mod reassembly;
mod recording;
mod recovery;
mod redirection;
mod registration;
mod requests;
mod rmpp_sending;
mod routing;
mod sa_model;
mod scale;
mod screening;
mod simulation;
mod smi;
mod store;
mod subscribing;

use mad_proto::{
    rmpp::Control,
    wire::{class, method},
};
use mad_sim::{Agent, Node, Packet, Post};

const CLIENT: u32 = 1;
const SERVER: u32 = 2;

/// A node with one agent, which claims no requests.
fn client() -> (Node, Agent) {
    let mut node = Node::new(CLIENT);
    let agent = node.agent(None);
    (node, agent)
}

/// A node with an SA that serves GetTable.
fn server() -> (Node, Agent) {
    let mut node = Node::new(SERVER);
    let agent = node.agent(Some(mad_sim::claim(class::SA, &[method::GET_TABLE])));
    (node, agent)
}

/// A GetTable for the server.
fn query(agent: Agent, number: u32) -> Post {
    Post::new(SERVER, agent.request(class::SA, method::GET_TABLE, number))
}

/// The answer to an RMPP packet.
fn control(to: &Packet, control: Control) -> Packet {
    Packet::new(to.to, to.source.lid, control.answer(&to.mad))
}

fn ack(to: &Packet, segment: u32, window: u32) -> Packet {
    control(to, Control::Ack { segment, window })
}

/// When the packets of a log were sent.
fn times(log: &[(u64, Packet)]) -> Vec<u64> {
    log.iter().map(|(at, _)| *at).collect()
}

/// The lower halves of the TIDs of `packets`.
fn numbers(packets: &[Packet]) -> Vec<u32> {
    packets
        .iter()
        .map(|packet| packet.mad.header.tid.get() as u32)
        .collect()
}
