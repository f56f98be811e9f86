// SPDX-License-Identifier: GPL-2.0

//! What is measured, and the marks that it is held to.

/// What a case measures, which also decides the guest that it runs in.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Guest time on the loopback HCA.
    Wait,
    /// Messages that never arrive.
    Loss,
    /// The share of the instructions that goes to the log and the histograms, which C lacks.
    History,
    /// Instructions per operation, and wall time.
    Cost,
    /// Bytes.
    Memory,
    /// Wall time on the loopback HCA.
    Time,
    /// Guest time on the Tavor fabric.
    Fabric,
}

/// What our stack should reach.
#[derive(Clone, Copy)]
pub enum Mark {
    None,
    /// C's figure divided by ours is at least this.
    Ratio(f64),
    /// Our figure is at most so many times ours for the named case.
    Within(f64, &'static str),
    /// Our figure is at most this.
    Below(f64),
    /// Our figure is at most this much more than C's.
    Extra(f64),
    Both(&'static Mark, &'static Mark),
}

#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    pub title: &'static str,
    pub kind: Kind,
    /// The client's workload and its argument, or a job on the fabric.
    pub work: &'static str,
    /// What C runs instead.
    pub c_work: Option<&'static str>,
    pub ops: u32,
    pub mark: Mark,
    /// C takes minutes, so it runs only on request. No wall time is taken.
    pub large: bool,
}

use {Kind::*, Mark::*};

const fn case(
    kind: Kind,
    name: &'static str,
    work: &'static str,
    ops: u32,
    mark: Mark,
    title: &'static str,
) -> Case {
    Case {
        name,
        title,
        kind,
        work,
        c_work: Option::None,
        ops,
        mark,
        large: false,
    }
}

impl Case {
    /// Long rounds vary little, so there are fewer of them.
    pub fn rounds(&self, usual: u32) -> u32 {
        if self.ops < 10_000 && self.kind != Loss {
            usual
        } else {
            usual - 2
        }
    }

    const fn large(mut self) -> Self {
        self.large = true;
        self
    }

    const fn against(mut self, work: &'static str) -> Self {
        self.c_work = Some(work);
        self
    }
}

/// Memory comes first, before other cases have left anything in the kernel's caches.
#[rustfmt::skip]
pub const CASES: &[Case] = &[
    case(Memory, "memory-port", "port", 16, Ratio(1.0), "An idle port"),
    case(Memory, "memory-history", "used-port 300", 4, Extra(262_144.0), "A port whose log is full"),
    case(Memory, "memory-mad", "queued", 2000, Ratio(1.0), "A queued MAD"),
    case(Memory, "memory-message", "message", 2, Ratio(1.0), "A queued message of 1 MiB"),

    case(Wait, "trip-idle", "beside-firmware 0", 40, None, "A round trip on an idle port"),
    case(Wait, "trip-firmware", "beside-firmware 8", 40, Within(2.0, "trip-idle"), "The same, while its firmware is polled"),
    case(Wait, "trip-handler", "beside-handler 1000", 40, Within(2.0, "trip-idle"), "The same, while a handler sleeps for 1 s"),
    case(Wait, "timeout-hang", "timeout 12000", 1, Below(150e6), "A 100 ms timeout, in a firmware hang of 12 s"),
    case(Wait, "dead-node", "behind-dead-node 2000", 1, Below(10e6), "A CM request behind 2,000 to a dead node"),
    case(Wait, "server-idle", "flooded-server 0", 40, None, "A query to an idle server"),
    case(Wait, "server-flood", "flooded-server 5", 40, Within(3.0, "server-idle"), "The same, while another peer floods it"),
    case(Loss, "rmpp-burst", "burst 16", 1536, Below(0.0), "1,536 messages of 16 KiB at once, no retries"),
    case(History, "history", "request", 1000, Below(3.0), "Log and histograms in a round trip"),

    case(Cost, "pipe", "pipe", 1000, None, "Two pipes, for scale"),
    case(Cost, "request", "request", 1000, Ratio(1.25), "Request and response, one at a time"),
    case(Cost, "directed", "directed", 1000, Ratio(1.0), "Directed-route Get"),
    case(Cost, "window", "window 64", 3200, Ratio(1.4), "Window of 64"),
    case(Cost, "batch", "batch 64", 3200, None, "Window of 64 in batches; C without").against("window 64"),
    case(Cost, "rmpp", "rmpp", 1, Ratio(2.2), "RMPP, 1 MiB"),
    case(Cost, "request-1k", "request 1000", 500, Ratio(1.0), "Request with 1,000 outstanding"),
    case(Cost, "request-10k", "request 10000", 500, Ratio(4.0), "Request with 10,000 outstanding"),
    case(Cost, "request-100k", "request 100000", 500, Within(1.15, "request-1k"), "Request with 100,000 outstanding").large(),
    case(Cost, "post-1k", "post", 1000, Ratio(1.0), "Posting one of 1,000"),
    case(Cost, "post-10k", "post", 10_000, Ratio(5.0), "Posting one of 10,000"),
    case(Cost, "post-50k", "post", 50_000, None, "Posting one of 50,000").large(),
    case(Cost, "post-100k", "post", 100_000, Within(1.15, "post-1k"), "Posting one of 100,000").large(),
    case(Cost, "cancel-1k", "cancel 1000", 1280, Ratio(1.0), "Kernel post and cancel, 1,000 outstanding"),
    case(Cost, "cancel-10k", "cancel 10000", 1280, Ratio(5.0), "Kernel post and cancel, 10,000 outstanding"),
    case(Cost, "cancel-100k", "cancel 100000", 1280, Within(1.15, "cancel-1k"), "Kernel post and cancel, 100,000 outstanding").large(),
    case(Cost, "close-400", "close 400", 100, None, "Closing one of 400 busy files"),
    case(Cost, "close-4k", "close 4000", 100, Both(&Below(15_000.0), &Within(1.3, "close-400")), "Closing one of 4,000 busy files"),
    case(Cost, "reassembly-1", "reassembly 1", 30, Ratio(1.0), "RMPP, 16 KiB, the only reassembly"),
    case(Cost, "reassembly-1k", "reassembly 1000", 30, Within(1.15, "reassembly-1"), "RMPP, 16 KiB, one of 1,000 reassemblies"),

    case(Time, "smp-idle", "smp-latency 0", 100, None, "Directed-route Get, idle"),
    case(Time, "smp-flood", "smp-latency 1", 100, Within(2.0, "smp-idle"), "Directed-route Get, in a QP1 flood"),
    case(Time, "file-idle", "request-latency 0", 20, None, "QP1 request, idle"),
    case(Time, "file-flood", "request-latency 1", 20, None, "QP1 request, in another file's flood"),
    case(Time, "loss-100ms", "loss 100", 1, Below(10e9), "1 MiB under loss, timeout of 100 ms"),
    case(Time, "loss-untimed", "loss 0", 1, Below(10e9), "1 MiB under loss, no timeout"),

    case(Fabric, "sweep", "sweep", 1, Ratio(1.0), "OpenSM's sweep, while firmware is polled"),
    case(Fabric, "table", "table", 1, Ratio(1.0), "The SA's table of all ports, likewise"),
    case(Fabric, "bring-up", "bring-up", 1, None, "OpenSM, from its start to SUBNET UP"),
    case(Fabric, "paths", "paths", 500, None, "One path record of a storm"),
];
