// SPDX-License-Identifier: GPL-2.0

//! The handler that hands each response to the thread that waits for it.

use super::Response;
use crate::{
    address::{Address, Arrival},
    agent::{Completed, Endpoint, Handler, Outgoing, Received},
};
use kernel::{
    new_condvar, new_mutex,
    prelude::*,
    sync::{Arc, CondVar, Mutex},
    time::Delta,
};
use mad_proto::engine::Policy;

/// Spreads a request's attempts over `deadline`, and gives the policy that goes on until then.
pub(super) fn set_deadline(request: &mut Outgoing<'_>, deadline: Delta) -> Result<Policy> {
    let policy = Policy::patient(u32::try_from(i32::try_from(deadline.as_millis())?)?);
    let (timeout_ms, retries) = policy.attempts();
    request.set_timeout(timeout_ms, retries);
    (policy.deadline_ms != 0).then_some(policy).ok_or(EINVAL)
}

/// A request whose caller is waiting.
struct Call {
    number: u32,
    response: Option<Received>,
    end: Option<Result>,
}

#[derive(Default)]
struct Calls {
    waiting: KVec<Call>,
    last_number: u32,
    is_cancelled: bool,
}

impl Calls {
    fn find(&mut self, cookie: u64) -> Option<&mut Call> {
        (self.waiting.iter_mut()).find(|call| u64::from(call.number) == cookie)
    }
}

#[pin_data]
pub(super) struct Exchange {
    #[pin]
    calls: Mutex<Calls>,
    #[pin]
    changed: CondVar,
}

impl Exchange {
    pub(super) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            calls <- new_mutex!(Calls::default()),
            changed <- new_condvar!(),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Posts a request of `agent`, whose handler this is, and waits for its end.
    pub(super) fn call(
        &self,
        agent: Endpoint<'_>,
        mut request: Outgoing<'_>,
        to: &Address,
    ) -> Result<Response> {
        let ah = agent.ah(to)?;
        let number = self.begin()?;
        request.header().tid.set(number.into());
        request.header().set_agent_id(agent.id());
        let posted = request.post_tracked(ah, number.into());
        let response = self.finish(number, posted.as_ref().map(|_| ()).map_err(|error| *error));
        if let (Ok(posted), Err(_)) = (posted, &response) {
            // It has ended already, unless the call was cancelled.
            let _ = posted.cancel();
        }
        Response::new(&response?)
    }

    /// Ends every call, present and future.
    pub(super) fn cancel(&self) {
        self.calls.lock().is_cancelled = true;
        self.changed.notify_all();
    }

    fn begin(&self) -> Result<u32> {
        let mut calls = self.calls.lock();
        if calls.is_cancelled {
            return Err(ECANCELED);
        }
        calls.last_number = calls.last_number.wrapping_add(1);
        let number = calls.last_number;
        let call = Call {
            number,
            response: None,
            end: None,
        };
        calls.waiting.push(call, GFP_KERNEL)?;
        Ok(number)
    }

    /// Forgets a call, after waiting for its end if it was `posted`.
    fn finish(&self, number: u32, posted: Result) -> Result<Received> {
        let mut calls = self.calls.lock();
        let result = posted.and_then(|()| loop {
            let is_cancelled = calls.is_cancelled;
            let call = calls.find(number.into()).ok_or(EINVAL)?;
            match call.end {
                Some(end) => break end.and_then(|()| call.response.take().ok_or(EBADMSG)),
                None if is_cancelled => break Err(ECANCELED),
                None => self.changed.wait(&mut calls),
            }
        });
        calls.waiting.retain(|call| call.number != number);
        result
    }
}

impl Handler for Arc<Exchange> {
    fn received(&self, _: Endpoint<'_>, mad: Received, _: &Arrival, request: Option<u64>) {
        let mut calls = self.calls.lock();
        if let Some(call) = request.and_then(|cookie| calls.find(cookie)) {
            call.response = Some(mad);
        }
    }

    fn completed(&self, _: Endpoint<'_>, end: Completed<'_>) {
        if let Some(call) = self.calls.lock().find(end.cookie) {
            call.end = Some(end.result);
        }
        self.changed.notify_all();
    }
}
