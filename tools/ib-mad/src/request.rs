// SPDX-License-Identifier: GPL-2.0

//! Requests that wait for their responses.

use crate::{
    wire::method, Agent, Attribute, Destination, Error, Event, Extension, Failure, Message, Result,
};
use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

/// How many requests of [`Agent::get_all`] are outstanding. SMPs have no flow control on the wire.
const WINDOW: usize = 8;
/// How long after its timeout a request may end. Linux gives a response by RMPP 40 seconds.
const GRACE: Duration = Duration::from_secs(60);

/// Requests on their way.
struct Flight {
    /// One for each request so far.
    outcomes: Vec<Result<Message>>,
    /// The index of each outstanding one, by its TID.
    pending: HashMap<u32, usize>,
    /// The longest that any may take.
    limit: Duration,
}

impl Agent {
    /// Sends a request and waits for its response, whatever status that has.
    pub fn request(&mut self, request: Message) -> Result<Message> {
        self.request_all([request], 1)?.remove(0)
    }

    /// Reads an attribute.
    pub fn get<'a, A: Attribute>(
        &mut self,
        from: impl Into<Destination<'a>>,
        modifier: u32,
    ) -> Result<A> {
        let request = Message::get::<A>(from)?.with_modifier(modifier);
        self.request(request)?.checked()?.value()
    }

    /// Writes an attribute, and gives what it has become.
    pub fn set<'a, A: Attribute>(
        &mut self,
        at: impl Into<Destination<'a>>,
        modifier: u32,
        value: &A,
    ) -> Result<A> {
        let request = Message::carrying(at, method::SET, value)?.with_modifier(modifier);
        self.request(request)?.checked()?.value()
    }

    /// Reads an attribute at each destination and modifier, eight at a time.
    pub fn get_all<'a, A: Attribute>(
        &mut self,
        from: impl IntoIterator<Item = (impl Into<Destination<'a>>, u32)>,
    ) -> Result<Vec<Result<A>>> {
        let get = |(from, modifier)| Ok(Message::get::<A>(from)?.with_modifier(modifier));
        let requests = from.into_iter().map(get).collect::<Result<Vec<_>>>()?;
        let outcomes = self.request_all(requests, WINDOW)?.into_iter();
        Ok(outcomes
            .map(|outcome| outcome?.checked()?.value())
            .collect())
    }

    /// Makes many requests with up to `window` outstanding, and gives their outcomes in order.
    ///
    /// It uses batches where the kernel has them. It fails as a whole only if it cannot receive.
    pub fn request_all(
        &mut self,
        requests: impl IntoIterator<Item = Message>,
        window: usize,
    ) -> Result<Vec<Result<Message>>> {
        let (mut requests, window) = (requests.into_iter().peekable(), window.max(1));
        let mut flight = Flight {
            outcomes: Vec::new(),
            pending: HashMap::new(),
            limit: Duration::ZERO,
        };
        while requests.peek().is_some() || !flight.pending.is_empty() {
            let room = window - flight.pending.len();
            self.launch(&mut flight, requests.by_ref().take(room));
            self.land(&mut flight)?;
        }
        Ok(flight.outcomes)
    }

    fn launch(&mut self, flight: &mut Flight, requests: impl Iterator<Item = Message>) {
        let mut ready = Vec::new();
        for mut request in requests {
            let prepared = self.prepare(&mut request);
            let record = request.start().record;
            let attempt = Duration::from_millis(record.timeout_ms.into());
            flight.limit = (flight.limit).max(attempt.saturating_mul(record.retries + 1));
            let cause = match prepared {
                Err(error) => error,
                Ok(()) if attempt.is_zero() || request.header().is_response() => {
                    Error::Invalid("only a request with a timeout gets a response")
                }
                Ok(()) => {
                    ready.push((flight.outcomes.len(), request));
                    Failure::Unreported.into()
                }
            };
            flight.outcomes.push(Err(cause));
        }
        let mut rest = &ready[..];
        while let [(index, first), others @ ..] = rest {
            let sent = match !others.is_empty() && self.supports(Extension::Batch) {
                true => self.write_batch(rest.iter().map(|(_, request)| request)),
                false => self.write(first).map(|()| 1),
            };
            match sent {
                Ok(count) => {
                    let sent = rest[..count].iter();
                    (flight.pending).extend(sent.map(|(index, request)| (request.tid(), *index)));
                    rest = &rest[count..];
                }
                Err(error) => (flight.outcomes[*index], rest) = (Err(error), others),
            }
        }
    }

    /// Waits until at least one outstanding request has ended.
    fn land(&mut self, flight: &mut Flight) -> Result<()> {
        let (before, start) = (flight.pending.len(), Instant::now());
        // Only our ib_umad ends every request with a record.
        let limit = match self.supports(Extension::SendErrors) {
            true => Duration::MAX,
            false => flight.limit.saturating_add(GRACE),
        };
        while before != 0 && flight.pending.len() == before {
            let events = self.fetch(before, limit.saturating_sub(start.elapsed()))?;
            if events.is_empty() {
                flight.pending.clear();
            }
            for event in events {
                // The TID of a peer's request, or of our response to it, is the peer's choice.
                let (message, is_ours) = match &event {
                    Event::Received(message) => (message, message.header().is_response()),
                    Event::Failed(message, _) => (message, !message.header().is_response()),
                };
                let index = is_ours.then(|| flight.pending.remove(&message.tid()));
                match (index.flatten(), event) {
                    (Some(index), Event::Received(message)) => flight.outcomes[index] = Ok(message),
                    (Some(index), Event::Failed(_, why)) => {
                        flight.outcomes[index] = Err(why.into())
                    }
                    (None, event) => self.set_aside.push_back(event),
                }
            }
        }
        Ok(())
    }
}
