// SPDX-License-Identifier: GPL-2.0

//! Fetches work requests at a doorbell.
//!
//! A queue is a linked list, in which a request's size and opcode are in its predecessor or in the doorbell. The
//! driver may reuse a request once it is complete, so a doorbell's whole chain is copied first.

use super::{qp::at, Tavor};
use crate::bytes::Fields;
use crate::hca::mailbox::work::{decode, send, SIGNALLED};
use crate::hca::work::{Send, SEGMENT};
use crate::hca::{memory::Right, receive::Receive, Engine};

const SIZE_MASK: u32 = 0x3f;
/// In a link: the next request has a doorbell of its own.
const OWN_DOORBELL: u32 = 1 << 7;
const ADDRESS_VECTOR: usize = 32;
const MAX_QUEUE: usize = 1 << 16;

impl Tavor {
    /// The address and the bytes of the request to which a link leads. It has at least one segment.
    fn fetch(
        &self,
        engine: &mut Engine,
        number: u32,
        link: u32,
        size: u32,
    ) -> Option<(u32, Vec<u8>)> {
        let (address, size) = (link & !SIZE_MASK, (size & SIZE_MASK) as usize * SEGMENT);
        let qp = engine
            .resources
            .qps
            .get(&number)
            .zip(self.qps.0.get(&number));
        let bytes = qp
            .filter(|(qp, _)| size > 0 && qp.sends.len().max(qp.receives.len()) < MAX_QUEUE)
            .and_then(|(qp, context)| {
                let at = qp.pointer(context.be32(at::QUEUE_KEY), address.into());
                engine.read(at, size, Right::Local)
            });
        if bytes.is_none() {
            engine.refuse(format_args!(
                "QP {number:#x} cannot take the request at {address:#x}"
            ));
        }
        Some((address, bytes?))
    }

    pub(super) fn fetch_sends(
        &self,
        engine: &mut Engine,
        number: u32,
        mut link: u32,
        mut size: u32,
    ) -> Vec<Send> {
        let mut chain = Vec::new();
        while let Some((id, bytes)) = self.fetch(engine, number, link, size) {
            let opcode = (link & 0x1f) as u8;
            (link, size) = (bytes.be32(0), bytes.be32(4));
            let qp = &engine.resources.qps[&number];
            let vector = |segment: &[u8]| {
                let at = qp.pointer(segment.be32(4), segment.be64(8));
                engine.read(at, ADDRESS_VECTOR, Right::Local)
            };
            let mut send = send(
                id,
                opcode,
                &bytes,
                decode(qp.transport, opcode, &bytes, vector),
            );
            let chained = size & SIZE_MASK != 0 && size & OWN_DOORBELL == 0;
            send.signalled |= self.qps.0[&number][at::SEND_FLAGS] & SIGNALLED != 0;
            chain.push(Send { chained, ..send });
            if !chained || chain.len() >= MAX_QUEUE {
                break;
            }
        }
        chain
    }

    pub(super) fn post_receives(&self, engine: &mut Engine, number: u32, mut link: u32, count: u8) {
        let mut size = link;
        for _ in 0..if count == 0 { 256 } else { count.into() } {
            let Some((id, mut bytes)) = self.fetch(engine, number, link, size) else {
                break;
            };
            (link, size) = (bytes.be32(0), bytes.be32(4));
            let segments = bytes.split_off(SEGMENT);
            if let Some(qp) = engine.resources.qps.get_mut(&number) {
                qp.receives.push_back(Receive { id, segments });
            }
        }
        engine.flush(number);
    }
}
