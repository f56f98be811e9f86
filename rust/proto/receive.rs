// SPDX-License-Identifier: GPL-2.0

//! The way of a received packet, from top to bottom. Each step returns what to do next, and the
//! kernel and the simulator carry that out.
//!
//! 1. [`Entrance::screen`] drops what is malformed, and picks out what only passes through.
//! 2. The caller offers the packet to the driver, and asks [`Entrance::after_driver`]. Other packets
//!    may overtake one that waits for the firmware between the two.
//! 3. [`Routing::ask`] finds the agent or the request that the packet is for. It is asked again for
//!    a message that has been reassembled, and for a redirect that cannot be followed.
//! 4. A request goes to its owner and its listeners. If it has no owner, [`Routing::answer_unowned`]
//!    makes the reply.

use crate::{
    address::Source,
    engine::{Engine, Environment, Incoming, Verdict},
    report,
    smi::{self, Inbound, Node},
    stats::Reason,
    trap,
    wire::{self, attribute, class, method, Header, Mad, Qp, RmppHeader, MAD_SIZE, OPA_VERSION},
    Millis,
};

/// The classes whose requests mthca, mlx4 and mlx5 pass to their firmware: the SM's, performance
/// management, Mellanox's two vendor classes, and congestion control.
const FIRMWARE_CLASSES: [u8; 6] = [
    class::SM,
    class::SM_DIRECTED,
    class::PERFORMANCE,
    0x09,
    0x0a,
    0x21,
];

/// The QP by which packets come in.
#[derive(Clone, Copy, Debug)]
pub struct Entrance {
    /// Which QP it is.
    pub qp: Qp,
    /// The node that it belongs to.
    pub node: Node,
    /// Whether a trap from LID 0 is the device's own.
    pub raises_local_traps: bool,
    /// Whether its packets travel in Ethernet frames.
    pub is_ethernet: bool,
}

/// What to do with a well-formed packet.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Screened {
    /// It is the device's own trap. Send it to the SM, by [`trap::route`].
    LocalTrap,
    /// It is a directed SMP for another node.
    PassOn {
        /// The port of this switch to send it out of.
        exit_port: u8,
        /// How many of its bytes to send.
        len: usize,
    },
    /// Offer it to the driver, which may wait long for its firmware.
    ForFirmware,
    /// Offer it to the driver, which returns at once.
    ForDriver,
}

/// What a driver did with a MAD.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Processed {
    /// Nothing: it is for the agents.
    Passed,
    /// It failed. The MAD is for the agents, but gets no "unsupported" reply.
    Failed,
    /// It took it.
    Consumed,
    /// It wrote a reply.
    Replied,
}

/// The outputs of a driver's `process_mad`.
#[derive(Clone, Copy, Debug)]
pub struct Processing {
    /// What the driver did.
    pub result: Processed,
    /// Whether its result had contradictory or unknown bits, which fails a local SMP.
    pub is_unclear: bool,
    /// The length of the reply, which only an OPA driver sets.
    pub len: usize,
    /// The partition of the reply, likewise.
    pub pkey_index: u16,
}

/// What to do with a packet that the driver has seen.
#[derive(Clone, Copy, Debug)]
pub enum AfterDriver {
    /// Nothing.
    Done,
    /// Send the driver's reply back.
    Reply {
        /// How many of its bytes to send.
        len: usize,
        /// The partition to send it in.
        pkey_index: u16,
    },
    /// Take it to the agents.
    Route(Routing),
}

impl Entrance {
    /// Checks a packet of `len` bytes that came in by the node's port `port`, and moves a directed
    /// SMP one hop along its route.
    pub fn screen(
        &self,
        mad: &mut Mad,
        len: usize,
        source: &Source,
        port: u32,
    ) -> Result<Screened, Reason> {
        wire::validate(&mad.header, len, self.qp, self.node.is_opa)?;
        if self.raises_local_traps && trap::is_local(&mad.header, source.lid) {
            return Ok(Screened::LocalTrap);
        }
        if mad.header.class != class::SM_DIRECTED {
            return Ok(self.offer(&mad.header));
        }
        match smi::inbound(mad, &self.node, port).map_err(|_| Reason::BadRoute)? {
            Inbound::Deliver => Ok(self.offer(&mad.header)),
            Inbound::Forward(exit_port) => {
                let len = self.wire_len(mad, len);
                Ok(Screened::PassOn { exit_port, len })
            }
        }
    }

    /// Tells whether the driver may ask its firmware about a packet.
    fn offer(&self, header: &Header) -> Screened {
        let is_slow = match header.class {
            // Behind a long command, this would have another SM take ours for dead.
            class if class::is_smp(class) && header.attribute.get() == attribute::SM_INFO => false,
            // On Ethernet, mlx4 reads its counters without a look at the method.
            class::PERFORMANCE if self.is_ethernet => true,
            class => {
                FIRMWARE_CLASSES.contains(&class)
                    && (!header.is_response() || header.method == method::TRAP_REPRESS)
            }
        };
        match is_slow && self.node.has_sma {
            true => Screened::ForFirmware,
            false => Screened::ForDriver,
        }
    }

    /// Takes the driver's result, and the start of the `reply` that it may have written.
    pub fn after_driver(&self, source: &Source, done: &Processing, reply: &Mad) -> AfterDriver {
        // Only an OPA driver chooses the partition of a reply.
        let pkey_index = match self.node.is_opa {
            true => done.pkey_index,
            false => source.pkey_index,
        };
        match done.result {
            Processed::Consumed => AfterDriver::Done,
            Processed::Replied => {
                let len = self.wire_len(reply, done.len);
                AfterDriver::Reply { len, pkey_index }
            }
            Processed::Passed | Processed::Failed => AfterDriver::Route(Routing {
                driver_failed: done.result == Processed::Failed,
                reply_pkey_index: pkey_index,
                ..Routing::new(*source)
            }),
        }
    }

    /// Only a MAD of the OPA kind has a length of its own.
    fn wire_len(&self, mad: &Mad, len: usize) -> usize {
        match self.node.is_opa && mad.header.base_version == OPA_VERSION {
            true => len,
            false => MAD_SIZE,
        }
    }
}

/// A packet on its way to an agent, with what the earlier steps have found out about it.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    source: Source,
    /// The driver failed on it, so it gets no "unsupported" reply.
    driver_failed: bool,
    reply_pkey_index: u16,
    reassembled: bool,
    is_final: bool,
}

impl Routing {
    /// For a packet that the driver has passed on. A [`Verdict::Stray`] begins here on its new QP.
    pub fn new(source: Source) -> Self {
        Self {
            source,
            driver_failed: false,
            reply_pkey_index: source.pkey_index,
            reassembled: false,
            is_final: false,
        }
    }

    /// How the packet arrived.
    pub fn source(&self) -> &Source {
        &self.source
    }

    /// Asks the engine what the packet is for. That may end the request that it answers.
    pub fn ask<E: Environment>(
        &self,
        engine: &mut Engine<E>,
        mad: &Mad,
        now: Millis,
    ) -> Verdict<E::AgentRef> {
        let incoming = Incoming {
            mad,
            source: &self.source,
            reassembled: self.reassembled,
            is_final: self.is_final,
        };
        engine.receive(&incoming, now)
    }

    /// After [`Verdict::Segment`], goes on with the message that the packet has completed, whose
    /// first packet came from `source`. That verdict does not come again.
    #[must_use]
    pub fn reassembled(self, source: Source) -> Self {
        Self {
            source,
            reassembled: true,
            ..self
        }
    }

    /// After [`Verdict::Redirect`], goes on with a response whose address cannot be used, so that its
    /// agent gets it as it is. That verdict does not come again.
    #[must_use]
    pub fn not_redirected(self) -> Self {
        Self {
            is_final: true,
            ..self
        }
    }

    /// Whether `mad` heads a whole message, and is not just one packet of a transfer.
    pub fn is_whole(&self, mad: &Mad) -> bool {
        self.reassembled || !mad.is_rmpp()
    }

    /// Turns a request of `len` bytes that no agent owns into its reply, if the protocol wants one,
    /// and gives the reply's length and partition. `is_heard` says that a listener took the request.
    pub fn answer_unowned(
        &self,
        mad: &mut Mad,
        len: usize,
        is_heard: bool,
    ) -> Option<(usize, u16)> {
        let len = if is_heard && mad.header.method == method::REPORT {
            report::answer(&mut mad.header);
            if self.reassembled {
                // The answer is one plain packet.
                mad.rmpp = RmppHeader::default();
            }
            len
        } else if self.driver_failed {
            return None;
        } else {
            wire::refuse(&mut mad.header)?
        };
        Some((len, self.reply_pkey_index))
    }
}
