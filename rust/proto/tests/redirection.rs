// SPDX-License-Identifier: GPL-2.0

//! Following ClassPortInfo redirects.

use crate::{client, query, SERVER};
use mad_proto::{
    engine::{Outcome, MAX_REDIRECTS},
    wire::status,
};
use mad_sim::{Node, Packet};
use zerocopy::IntoBytes;

/// A client whose request is with the device, and that request.
fn asking(follows: bool, retries: u32) -> (Node, Packet) {
    let (mut node, agent) = client();
    node.post(
        agent,
        query(agent, 1)
            .waiting(100, retries)
            .with_policy(follows, false, 0),
    );
    let request = node.take_sent().remove(0);
    (node, request)
}

fn redirect(request: &Packet, lid: u8, qp: u8) -> Packet {
    let mut response = request.response(status::REDIRECT);
    let info = &mut response.mad.as_mut_bytes()[56..];
    (info[29], info[35]) = (lid, qp);
    response
}

#[test]
fn a_redirect_is_followed_even_if_it_beats_the_send_completion() {
    for early in [false, true] {
        let (mut node, request) = asking(true, 0);
        if !early {
            node.settle();
        }
        node.receive(&redirect(&request, 7, 1));
        let [again] = node.drain().try_into().unwrap();
        assert_eq!(
            (again.to, again.mad.as_bytes()),
            (7, request.mad.as_bytes())
        );
        node.receive(&again.response(0));
        assert_eq!(
            (node.inbox.len(), node.outcomes()),
            (1, vec![Outcome::Success])
        );
    }
}

#[test]
fn a_redirect_is_delivered_if_unwanted_or_unusable() {
    for (follows, qp) in [(false, 1), (true, 0)] {
        let (mut node, request) = asking(follows, 0);
        node.settle();
        node.receive(&redirect(&request, 7, qp));
        assert_eq!(
            node.inbox[0].message.first.mad.header.status.get(),
            status::REDIRECT
        );
        node.assert_finished();
    }
}

#[test]
fn a_loop_of_redirects_ends_the_request() {
    let (mut node, mut request) = asking(true, 3);
    node.settle();
    for _ in 0..MAX_REDIRECTS {
        node.receive(&redirect(&request, 7, 1));
        request = node.drain().remove(0);
    }
    node.receive(&redirect(&request, 7, 1));
    assert_eq!(node.outcomes(), [Outcome::RedirectLoop]);
    assert!(node.inbox.is_empty());
}

#[test]
fn silence_falls_back_to_the_first_address_within_the_deadline() {
    let (mut node, request) = asking(true, 2);
    node.run_until(50);
    node.receive(&redirect(&request, 7, 1));
    let sent = node
        .run_until(1000)
        .into_iter()
        .map(|(at, packet)| (at, packet.to));
    assert_eq!(
        Vec::from_iter(sent),
        [(50, 7), (150, SERVER), (250, SERVER)]
    );
    assert_eq!(
        (node.done[0].outcome, node.done[0].at),
        (Outcome::TimedOut, 300)
    );
}
