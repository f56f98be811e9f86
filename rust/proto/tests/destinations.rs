// SPDX-License-Identifier: GPL-2.0

//! Flow control by destination: nobody's receive queue is overrun, and nobody waits for the dead.

use crate::{client, query, server, CLIENT, SERVER};
use mad_proto::{
    engine::Outcome,
    wire::{class, method},
};
use mad_sim::{claim, exchange, pattern, Agent, Node, Packet, Post};
use zerocopy::IntoBytes;

const DEAD: u32 = 1000;
const RECEIVE_DEPTH: usize = 512;

fn connect(agent: Agent, to: u32, number: u32) -> Post {
    let mut mad = agent.request(class::CM, method::SEND, number);
    mad.header.attribute.set(0x0010);
    Post::new(to, mad).waiting(500, 3)
}

fn count_to(packets: &[Packet], to: u32) -> usize {
    packets.iter().filter(|packet| packet.to == to).count()
}

#[test]
fn d15_a_live_node_does_not_wait_behind_a_dead_one() {
    let (mut node, agent) = client();
    (0..2000).for_each(|number| _ = node.post(agent, connect(agent, DEAD, number)));
    (2000..4000).for_each(|number| _ = node.post(agent, connect(agent, SERVER, number)));
    let sent = node.drain();
    assert_eq!((count_to(&sent, DEAD), count_to(&sent, SERVER)), (128, 128));
}

#[test]
fn d15_the_ceiling_holds_and_the_dead_yield() {
    let (mut node, agent) = client();
    (0..20_000)
        .for_each(|number| _ = node.post(agent, connect(agent, DEAD + number % 100, number)));
    assert_eq!(node.drain().len(), RECEIVE_DEPTH / 2);
    node.post(agent, connect(agent, SERVER, 20_000));
    assert!(node.run_until(9).is_empty());
    let sent = Vec::from_iter(node.run_until(10).into_iter().map(|(_, packet)| packet));
    assert_eq!(
        (sent.len(), count_to(&sent, SERVER)),
        (RECEIVE_DEPTH / 2, 1)
    );
    node.run_until(60_000);
    assert_eq!(node.outcomes(), [Outcome::TimedOut; 20_001]);
    node.assert_finished();
}

#[test]
fn d15_the_ceiling_is_for_all_agents_and_an_answer_makes_room_at_once() {
    let mut node = Node::new(CLIENT);
    for _ in 0..1000 {
        let agent = node.agent(None);
        node.post(agent, query(agent, 1).waiting(100, 0));
    }
    for expected in [256, 256, 256, 232] {
        let sent = node.drain();
        assert_eq!(sent.len(), expected);
        sent.iter().for_each(|it| node.receive(&it.response(0)));
    }
    node.assert_finished();
}

#[test]
fn d15_directed_smps_count_by_path() {
    let mut node = Node::new(CLIENT);
    let agent = node.agent(Some(claim(class::SM_DIRECTED, &[])));
    let mut send = |path: &[u8], count| {
        for number in 0..count {
            let mut mad = agent.request(class::SM_DIRECTED, method::GET, number);
            mad.header.class_specific = [0, path.len() as u8];
            mad.as_mut_bytes()[129..][..path.len()].copy_from_slice(path);
            node.post(agent, Post::new(0xffff, mad).waiting(100, 0));
        }
        node.drain().len()
    };
    assert_eq!(send(&[1, 5], 1000), 128);
    assert_eq!(
        [send(&[1, 6], 1), send(&[1], 1), send(&[1, 5], 1)],
        [1, 1, 0]
    );
}

/// Hands `node` all that has been sent to it, which must fit its receive queue.
fn fill_queue(node: &mut Node, packets: Vec<Packet>) -> usize {
    assert!(packets.len() <= RECEIVE_DEPTH, "{} packets", packets.len());
    packets.iter().for_each(|packet| node.receive(packet));
    packets.len()
}

#[test]
fn f35_transfers_that_are_sent_at_once_fit_the_receive_queue() {
    for (count, len, agents) in [(384, 64 << 10, 1), (6144, 4 << 10, 100), (2000, 10, 1)] {
        let (mut sender, mut receiver) = (Node::new(CLIENT), server().0);
        let agents = Vec::from_iter((0..agents).map(|_| sender.agent(None)));
        for (number, &agent) in (0..count).zip(agents.iter().cycle()) {
            sender.post(agent, query(agent, number).carrying(pattern(1, len)));
        }
        // The receiver is slow, and takes nothing until the sender has sent all that it dares to.
        loop {
            assert!(receiver.reassembler.remembered() as usize - receiver.inbox.len() <= 256);
            let sent = sender.run_until(sender.now + 100).into_iter();
            if fill_queue(&mut receiver, sent.map(|(_, packet)| packet).collect()) == 0 {
                break;
            }
            fill_queue(&mut sender, receiver.drain());
        }
        assert_eq!(sender.outcomes(), vec![Outcome::Success; count as usize]);
        assert_eq!(receiver.inbox.len(), count as usize);
        let payload = pattern(1, len);
        assert!((receiver.inbox.iter()).all(|it| it.message.payload == payload));
        sender.assert_finished();
    }
}

#[test]
fn f35_long_transfers_let_a_short_one_through() {
    let ((mut sender, agent), mut receiver) = (client(), server().0);
    (0..4)
        .for_each(|number| _ = sender.post(agent, query(agent, number).carrying(vec![0; 4 << 20])));
    for _ in 0..2 {
        fill_queue(&mut receiver, sender.drain());
        fill_queue(&mut sender, receiver.drain());
    }
    sender.post(agent, query(agent, 4).carrying(vec![0; 1000]));
    exchange([&mut sender, &mut receiver], |_| true);
    assert_eq!((sender.done[0].serial, sender.done.len()), (4, 5));
}

#[test]
fn f35_transfers_to_a_dead_node_hold_up_no_other() {
    let ((mut sender, agent), mut receiver) = (client(), server().0);
    for number in 0..2000 {
        let mut post = query(agent, number).carrying(vec![0; 1000]);
        post.to = DEAD;
        sender.post(agent, post);
    }
    sender.post(agent, query(agent, 5000).carrying(vec![0; 100_000]));
    exchange([&mut sender, &mut receiver], |packet| packet.to != DEAD);
    assert_eq!(sender.outcomes(), [Outcome::Success]);
}

#[test]
fn f35_abandoned_windows_yield_to_other_transfers_to_their_node() {
    let ((mut sender, agent), mut receiver) = (client(), server().0);
    let table = |number| query(agent, number).carrying(vec![0; 100_000]);
    (0..3).for_each(|number| _ = sender.post(agent, table(number)));
    exchange([&mut sender, &mut receiver], |packet| packet.rmpp().2 == 1);
    sender.post(agent, table(3));
    assert!(sender.run_until(499).is_empty());
    sender.now = 500;
    sender.expire();
    exchange([&mut sender, &mut receiver], |_| true);
    assert_eq!(sender.outcomes(), [Outcome::Success]);
}
