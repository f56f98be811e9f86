// SPDX-License-Identifier: GPL-2.0

//! What is counted, and why a packet is dropped.

/// Defines an enum whose variants have stable names and are numbered from 0.
macro_rules! named {
    ($(#[$doc:meta])* $type:ident { $($(#[$about:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Eq, PartialEq)]
        pub enum $type {
            $($(#[$about])* $variant,)*
        }

        impl $type {
            /// Every variant, in order. New ones go at the end.
            pub const ALL: &'static [Self] = &[$(Self::$variant,)*];

            /// The name that administrators see.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

named! {
    /// Something that happened in the normal course of work.
    Event {
        /// A packet arrived, or a message was delivered to an agent.
        Received = "rx",
        /// A packet went to the device.
        Sent = "tx",
        /// A request or an RMPP window was sent again.
        Retry = "retries",
        /// A send ended unanswered.
        Timeout = "timeouts",
        /// A trap from the local device went to the SM.
        TrapForwarded = "traps_forwarded",
        /// The device refused or failed a send.
        SendError = "send_errors",
        /// A request followed a redirect.
        Redirect = "redirects",
        /// A request waited after a Busy status.
        Busy = "busy",
        /// The QP failed, and was reset or created anew.
        Reset = "resets",
        /// A registration met another agent's claim, or a limit on agents, owners or listeners.
        AgentRefused = "refused_agents",
        /// A send met a limit on the QP's buffers or on a umad file's writes.
        SendRefused = "refused_sends",
        /// The device held sends for a long time, and completed none.
        Stall = "stalls",
    }
}

named! {
    /// Why a packet reached nobody.
    Reason {
        /// It was shorter than a MAD header.
        Short = "short",
        /// Its base version is unknown.
        BadVersion = "bad_version",
        /// Its class belongs on the other QP.
        WrongQp = "wrong_qp",
        /// It was a CM message with a method other than Send.
        BadCm = "bad_cm",
        /// Its directed route is invalid here.
        BadRoute = "bad_route",
        /// No agent is registered for the request.
        NoAgent = "no_agent",
        /// No request waits for the response: it is late, a duplicate, or a stranger's.
        Unmatched = "unmatched",
        /// The local device raised a trap, but no SM is known yet.
        TrapNoSm = "trap_no_sm",
        /// The local device raised a directed-route trap, which has no path.
        TrapDirected = "trap_directed",
        /// The security policy denies the agent this partition.
        Security = "security",
        /// Memory ran out.
        NoMemory = "no_memory",
        /// The device reported a receive error.
        ReceiveError = "receive_error",
        /// Its RMPP header broke the protocol.
        RmppInvalid = "rmpp_invalid",
        /// It belongs to no known RMPP transfer.
        RmppUnknown = "rmpp_unknown",
        /// It was a segment beyond the window.
        RmppWindow = "rmpp_window",
        /// It was a segment that had already arrived.
        RmppDuplicate = "rmpp_duplicate",
        /// Its transfer would exceed a limit on reassembly.
        RmppLimit = "rmpp_limit",
        /// Its transfer did not finish in time.
        RmppExpired = "rmpp_expired",
        /// It was a reply, ACK or trap of the core's own that could not be sent.
        ReplyFailed = "reply_failed",
        /// A listener had too many copies waiting.
        ListenerFull = "listener_full",
        /// It repeated a Report that the listeners already had.
        RepeatedReport = "repeated_report",
        /// An agent or a umad file had too much unread.
        UnreadLimit = "unread_limit",
        /// Its GRH gives no address to reply to.
        BadAddress = "bad_address",
        /// It was a request beyond a limit that the administrator has set.
        RateLimit = "rate_limit",
        /// Too many packets were waiting for the firmware, or for the resolution of an address.
        LaneFull = "lane_full",
    }
}

/// The counters of a QP or of an agent.
#[derive(Clone, Debug, Default)]
pub struct Counters {
    events: [u64; Event::ALL.len()],
    drops: [u64; Reason::ALL.len()],
}

impl Counters {
    /// How often `event` has happened.
    pub fn event(&self, event: Event) -> u64 {
        self.events.get(event as usize).copied().unwrap_or(0)
    }

    /// How many packets were dropped for `reason`.
    pub fn drops(&self, reason: Reason) -> u64 {
        self.drops.get(reason as usize).copied().unwrap_or(0)
    }

    /// Counts `event` so many `times`.
    #[inline]
    pub fn count(&mut self, event: Event, times: u64) {
        if let Some(counter) = self.events.get_mut(event as usize) {
            *counter = counter.wrapping_add(times);
        }
    }

    /// Counts a dropped packet.
    pub fn count_drop(&mut self, reason: Reason) {
        if let Some(counter) = self.drops.get_mut(reason as usize) {
            *counter = counter.wrapping_add(1);
        }
    }
}
