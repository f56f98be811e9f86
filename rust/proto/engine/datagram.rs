// SPDX-License-Identifier: GPL-2.0

//! Packets that expect no answer, and whose sender needs no completion. They take no transaction.

use super::{queue::WireError, Engine, Environment, Outcome};
use crate::{stats::Event, store::Handle};

impl<E: Environment> Engine<E> {
    /// Lets `transmit` hand one packet to the device, if it can go at once and overtakes nothing.
    ///
    /// `None`, from here or from `transmit`, means that the packet has to be posted instead.
    #[inline]
    pub fn send_datagram(
        &mut self,
        agent: Handle,
        transmit: impl FnOnce(&mut E::Wire) -> Option<Result<(), WireError<E>>>,
    ) -> Option<Result<(), WireError<E>>> {
        if !self.is_open() {
            return None;
        }
        let agent = (self.agents.resolve_mut(agent)).filter(|agent| !agent.closing)?;
        let result = transmit(&mut self.wire)?;
        let event = match result {
            Ok(()) => {
                self.in_flight = self.in_flight.wrapping_add(1);
                Event::Sent
            }
            Err(_) => Event::SendError,
        };
        agent.counters.count(event, 1);
        self.counters.count(event, 1);
        Some(result)
    }

    /// As [`Self::sent`], for a packet of [`Self::send_datagram`]. Its agent may have gone.
    #[inline]
    pub fn datagram_sent(&mut self, agent: Handle, outcome: Outcome) {
        self.free_slot();
        if outcome != Outcome::Success {
            self.counters.count(Event::SendError, 1);
            if let Some(agent) = self.agents.resolve_mut(agent) {
                agent.counters.count(Event::SendError, 1);
            }
        }
    }
}
