// SPDX-License-Identifier: GPL-2.0

//! MAD agents, over the API that ib_core exports. They work on the C MAD layer too, where asking
//! for an extension gives `EOPNOTSUPP`.

mod outgoing;
mod posted;
mod received;
mod registration;
mod unused;

pub use outgoing::{Outgoing, Shape};
pub use posted::Posted;
pub use received::Received;
pub use registration::{count_refusal, features, Notices, Registration};

use crate::{
    address::{Address, Ah, Arrival, Datagram},
    device::Port,
    os::work::Work,
    sys,
};
use core::ptr::NonNull;
use kernel::{prelude::*, sync::Arc};
use mad_proto::{
    wire::{Header, Mad},
    Millis,
};
use unused::UnusedHandles;

/// What an agent does with its packets.
///
/// The methods may sleep, and may run at the same time as each other. They must not wait for a
/// MAD or drop an [`Agent`]. See also [`Registration::nonblocking`].
///
/// # Examples
///
/// ```
/// use rdma::address::Arrival;
/// use rdma::agent::{Endpoint, Handler, Received};
///
/// struct Logger;
///
/// impl Handler for Logger {
///     fn received(&self, _: Endpoint<'_>, mad: Received, from: &Arrival, request: Option<u64>) {
///         match request {
///             Some(cookie) => pr_info!("post {} is answered\n", cookie),
///             None => pr_info!("{} bytes from LID {}\n", mad.size(), from.lid()),
///         }
///     }
/// }
/// ```
pub trait Handler: Send + Sync + 'static {
    /// A MAD has come. If it answers one of the agent's posts, `request` is that post's cookie, and
    /// [`Self::completed`] follows.
    fn received(&self, agent: Endpoint<'_>, mad: Received, arrival: &Arrival, request: Option<u64>);

    /// A post has ended.
    fn completed(&self, _agent: Endpoint<'_>, _end: Completed<'_>) {}

    /// For administrators: how many MADs wait for a reader, and for how long the oldest has.
    fn backlog(&self) -> Option<(u32, Millis)> {
        None
    }
}

/// The end of a post.
///
/// # Examples
///
/// ```
/// use rdma::agent::Completed;
///
/// fn log(end: Completed<'_>) {
///     if end.result == Err(ETIMEDOUT) {
///         pr_info!("post {} gave up after {} retries\n", end.cookie, end.retries);
///     }
/// }
/// ```
pub struct Completed<'a> {
    /// What was given to [`Outgoing::post`].
    pub cookie: u64,
    /// The header that was sent.
    pub header: &'a Header,
    /// `ETIMEDOUT` if no response or ACK came, `ECANCELED` if it was cancelled or the agent is
    /// going, `ECONNABORTED` if the RMPP transfer was aborted, `ELOOP` after too many redirects,
    /// and `ECOMM` if the device failed to send it.
    pub result: Result,
    /// How many times it was sent again.
    pub retries: u32,
    /// With `ECOMM`, the device's own code for the failure.
    pub vendor_error: u32,
}

/// Why an agent discards a MAD.
///
/// # Examples
///
/// ```
/// use rdma::agent::{Discard, Endpoint, Received};
///
/// fn keep(agent: Endpoint<'_>, unread: &mut KVec<Received>, mad: Received) {
///     if unread.len() >= 100 {
///         agent.count_discard_of(Discard::UnreadLimit, &mad);
///     } else if unread.push(mad, GFP_KERNEL).is_err() {
///         agent.count_discard(Discard::NoMemory);
///     }
/// }
/// ```
#[derive(Clone, Copy)]
pub enum Discard {
    /// Its reader is too far behind.
    UnreadLimit = sys::IB_MAD_DROP_UNREAD_LIMIT as isize,
    /// Memory ran out.
    NoMemory = sys::IB_MAD_DROP_NO_MEMORY as isize,
    /// Its GRH gives no address to reply to.
    BadAddress = sys::IB_MAD_DROP_BAD_ADDRESS as isize,
    /// It was to be sent, for a client that has too many sends already.
    SendLimit = sys::IB_MAD_DROP_SEND_LIMIT as isize,
}

/// What the C agent's `context` points to.
struct Context<H> {
    port: Port,
    extensions: Option<&'static sys::ib_mad_ext_ops>,
    handler: H,
    /// Only for an agent whose handlers must not block.
    unused_handles: Option<Pin<KBox<Work<UnusedHandles>>>>,
}

/// A registered agent. Dropping it cancels its posts and waits for its handlers.
///
/// # Invariants
///
/// `raw` is registered with `context` and the callbacks for `H`.
///
/// # Examples
///
/// ```
/// use mad_proto::wire::Qp;
/// use rdma::agent::{Agent, Handler, Registration};
/// use rdma::device::Port;
///
/// fn start<H: Handler>(port: &Port, handler: H) -> Result<Agent<H>> {
///     let agent = Agent::register(port, &Registration::new(Qp::Gsi, b"mine"), handler)?;
///     pr_info!("agent {} is registered\n", agent.endpoint().id());
///     Ok(agent)
/// }
///
/// fn up_to_date<H: Handler>(agent: &Agent<H>) -> &H {
///     agent.flush_completions();
///     agent.handler()
/// }
/// ```
pub struct Agent<H: Handler> {
    raw: NonNull<sys::ib_mad_agent>,
    context: KBox<Context<H>>,
}

// SAFETY: The agent API may be called from any thread, and the handler is `Send`.
unsafe impl<H: Handler> Send for Agent<H> {}
// SAFETY: The agent API does its own locking, and the handler is `Sync`.
unsafe impl<H: Handler> Sync for Agent<H> {}

impl<H: Handler> Agent<H> {
    /// Registers an agent on `port`. The handler may run before this returns.
    pub fn register(port: &Port, registration: &Registration<'_>, handler: H) -> Result<Self> {
        let context = Context {
            port: port.clone(),
            extensions: registration::extensions(),
            handler,
            unused_handles: (registration.nonblocking.then(UnusedHandles::new)).transpose()?,
        };
        let context = KBox::new(context, GFP_KERNEL)?;
        let callbacks: registration::Callbacks = (
            Some(Self::on_send),
            Some(Self::on_receive),
            Some(Self::on_backlog),
        );
        // SAFETY: The callbacks expect this context, which `drop` frees only after unregistering.
        let raw = unsafe {
            registration.submit(port, callbacks, (&raw const *context).cast_mut().cast())
        }?;
        Ok(Self { raw, context })
    }

    /// The agent's means of sending.
    #[inline]
    pub fn endpoint(&self) -> Endpoint<'_> {
        self.context.endpoint(self.raw)
    }

    /// The handler.
    #[inline]
    pub fn handler(&self) -> &H {
        &self.context.handler
    }

    /// Waits until the completions that the device has reported have reached the handler. A
    /// handler must not call this.
    pub fn flush_completions(&self) {
        if let Some(flush) = self
            .context
            .extensions
            .and_then(|ops| ops.flush_completions)
        {
            // SAFETY: The agent is registered.
            unsafe { flush(self.raw.as_ptr()) }
        }
    }

    /// Destroys the address handles whose last send has ended, which the handlers of a nonblocking
    /// agent leave to a work item. Calling it before making a handle keeps them few. May sleep.
    #[doc(hidden)]
    pub fn destroy_unused_handles(&self) {
        if let Some(unused) = &self.context.unused_handles {
            unused.destroy();
        }
    }

    /// # Safety
    ///
    /// `raw` must be the agent of a callback for `H` that is running while the result is used.
    #[inline]
    unsafe fn context<'a>(raw: *mut sys::ib_mad_agent) -> (&'a Context<H>, Endpoint<'a>) {
        // SAFETY: The agent and its context outlive its callbacks.
        let (raw, context) = unsafe {
            (
                NonNull::new_unchecked(raw),
                &*(*raw).context.cast::<Context<H>>(),
            )
        };
        (context, context.endpoint(raw))
    }

    /// # Safety
    ///
    /// For the MAD layer alone.
    unsafe extern "C" fn on_receive(
        raw: *mut sys::ib_mad_agent,
        request: *mut sys::ib_mad_send_buf,
        receive: *mut sys::ib_mad_recv_wc,
    ) {
        // SAFETY: This is a callback of the agent.
        let (context, endpoint) = unsafe { Self::context(raw) };
        // SAFETY: The layer hands over `receive`, and keeps `request` alive during the call.
        let (mad, arrival) = unsafe { Received::from_raw(receive, endpoint) };
        // A local SMP comes with its sender's buffer, whoever that is and whatever it holds.
        let is_answer = !request.is_null() && mad.mad().header.is_response();
        // SAFETY: As above. Every buffer of this agent was posted by `Outgoing`.
        let cookie =
            unsafe { (is_answer && (*request).mad_agent == raw).then(|| posted::cookie(request)) };
        context.handler.received(endpoint, mad, &arrival, cookie);
    }

    /// # Safety
    ///
    /// For the MAD layer alone.
    unsafe extern "C" fn on_backlog(
        raw: *mut sys::ib_mad_agent,
        out: *mut sys::ib_mad_backlog,
    ) -> bool {
        // SAFETY: This is a callback of the agent, and the layer passes room for the answer.
        let ((context, _), out) = unsafe { (Self::context(raw), &mut *out) };
        let backlog = context.handler.backlog();
        if let Some((unread, oldest)) = backlog {
            (out.unread, out.oldest_ms) = (unread, oldest.try_into().unwrap_or(u32::MAX));
        }
        backlog.is_some()
    }

    /// # Safety
    ///
    /// For the MAD layer alone.
    unsafe extern "C" fn on_send(raw: *mut sys::ib_mad_agent, end: *mut sys::ib_mad_send_wc) {
        // SAFETY: The layer passes a valid completion, and with it hands back a buffer that
        // `Outgoing` posted.
        let ((context, endpoint), end, sent) = unsafe {
            (
                Self::context(raw),
                &*end,
                posted::Sent::new((*end).send_buf),
            )
        };
        let result = match end.status {
            sys::IB_WC_SUCCESS => Ok(()),
            sys::IB_WC_RESP_TIMEOUT_ERR => Err(ETIMEDOUT),
            sys::IB_WC_WR_FLUSH_ERR => Err(ECANCELED),
            sys::IB_WC_REM_ABORT_ERR => Err(ECONNABORTED),
            sys::IB_WC_REM_INV_REQ_ERR => Err(ELOOP),
            _ => Err(ECOMM),
        };
        context
            .handler
            .completed(endpoint, sent.completed(result, end.vendor_err));
        sent.free(|ah| match &context.unused_handles {
            Some(unused) => UnusedHandles::release(unused, ah),
            None => drop(ah),
        });
    }
}

impl<H: Handler> Drop for Agent<H> {
    fn drop(&mut self) {
        // SAFETY: The agent is registered. Each unposted buffer borrowed it, so none is left.
        unsafe { sys::ib_unregister_mad_agent(self.raw.as_ptr()) }
    }
}

impl<H> Context<H> {
    #[inline]
    fn endpoint(&self, raw: NonNull<sys::ib_mad_agent>) -> Endpoint<'_> {
        Endpoint {
            raw,
            port: &self.port,
            extensions: self.extensions,
        }
    }
}

/// The sending side of an agent, which its handlers get too.
///
/// # Invariants
///
/// `raw` is an agent on `port` that is alive for `'a`.
///
/// # Examples
///
/// ```
/// use mad_proto::wire::Mad;
/// use rdma::address::{Address, Arrival, Datagram};
/// use rdma::agent::{Endpoint, Outgoing};
///
/// /// Answers with `mad` as a datagram if it can, and otherwise posts `copy`.
/// fn reply(agent: Endpoint<'_>, to: &Arrival, mad: &Mad, copy: Outgoing<'_>) -> Result {
///     let address = to.reply_address(agent.port())?;
///     let datagram = Datagram::to(&address, to.qp(), to.pkey_index());
///     match datagram.and_then(|datagram| agent.send_datagram(&datagram, mad)) {
///         Some(result) => result,
///         None => copy.post(agent.reply_ah(to)?, 0),
///     }
/// }
///
/// fn send_long(agent: Endpoint<'_>, lid: u16, message: Outgoing<'_>) -> Result {
///     if !agent.has_rmpp() {
///         return Err(EMSGSIZE);
///     }
///     message.post(agent.ah(&Address { lid, ..Address::default() })?, 0)
/// }
/// ```
#[derive(Clone, Copy)]
pub struct Endpoint<'a> {
    raw: NonNull<sys::ib_mad_agent>,
    port: &'a Port,
    extensions: Option<&'static sys::ib_mad_ext_ops>,
}

impl<'a> Endpoint<'a> {
    /// The agent's port.
    #[inline]
    pub fn port(self) -> &'a Port {
        self.port
    }

    /// The upper half of the TID that brings a response back to this agent.
    #[inline]
    pub fn id(self) -> u32 {
        // SAFETY: The agent is alive, and its id is fixed.
        unsafe { (*self.raw.as_ptr()).hi_tid }
    }

    /// Whether the MAD layer runs RMPP for the agent.
    pub fn has_rmpp(self) -> bool {
        // SAFETY: The agent is alive.
        unsafe { sys::ib_mad_kernel_rmpp_agent(self.raw.as_ptr()) != 0 }
    }

    /// Makes an address handle. May sleep.
    pub fn ah(self, address: &Address) -> Result<Arc<Ah>> {
        // SAFETY: An agent's QP is in the MAD layer's domain at its port.
        let ah = unsafe { Ah::new(self.pd(), self.port, address) }?;
        Ok(Arc::new(ah, GFP_KERNEL)?)
    }

    /// Makes the address handle for a reply. May sleep.
    pub fn reply_ah(self, to: &Arrival) -> Result<Arc<Ah>> {
        // SAFETY: An agent's QP is in the MAD layer's domain at its port.
        let ah = unsafe { Ah::reply(self.pd(), self.port, to) }?;
        Ok(Arc::new(ah, GFP_KERNEL)?)
    }

    /// Sends a MAD that expects no response, at a fraction of the cost of a post. The handler does
    /// not hear of its end. May sleep.
    ///
    /// With `None` nothing has happened, and the MAD is to be posted instead. That is so while the
    /// send queue is full, for example, and always on the C MAD layer.
    #[inline]
    #[must_use]
    pub fn send_datagram(self, to: &Datagram, mad: &Mad) -> Option<Result> {
        let send = self.extensions?.send_datagram?;
        let (to, mad) = (core::ptr::from_ref(to), core::ptr::from_ref(mad));
        // SAFETY: The agent is alive, and both types have the layout of their C twins.
        match unsafe { send(self.raw.as_ptr(), to.cast(), mad.cast()) } {
            0 => Some(Ok(())),
            errno => (errno != EAGAIN.to_errno()).then(|| kernel::error::to_result(errno)),
        }
    }

    /// Counts a MAD that the agent had to discard, where the MAD layer keeps counters.
    pub fn count_discard(self, why: Discard) {
        if let Some(count) = self.extensions.and_then(|ops| ops.count_drop) {
            // SAFETY: The agent is alive.
            unsafe { count(self.raw.as_ptr(), why as u32) }
        }
    }

    /// The same for a message that is still at hand, whose sender the log then names.
    pub fn count_discard_of(self, why: Discard, mad: &Received) {
        if let Some(count) = self.extensions.and_then(|ops| ops.count_dropped_recv) {
            // SAFETY: The agent is alive, and the function only reads the receive.
            unsafe { count(self.raw.as_ptr(), why as u32, mad.as_raw()) }
        }
    }

    fn pd(self) -> *mut sys::ib_pd {
        // SAFETY: The agent is alive, and so is its QP.
        unsafe { (*(*self.raw.as_ptr()).qp).pd }
    }
}
