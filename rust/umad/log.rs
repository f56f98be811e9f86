// SPDX-License-Identifier: GPL-2.0

//! The kernel log's lines about registrations. They keep the words of the C module's.

use crate::{abi::RegisterExt, file::OpenFile};
use kernel::{fmt::Arguments, prelude::*, str::BStr};
use rdma::os::task;

impl OpenFile {
    /// Logs what the calling process has done wrong, unless this file has had too many lines.
    pub(crate) fn complain(&self, what: Arguments<'_>) {
        if !self.log_limit.allows() {
            return;
        }
        let (pid, name) = task::identity();
        let name = BStr::from_bytes(name.split(|&byte| byte == 0).next().unwrap_or(&[]));
        match self.port() {
            Some(port) => {
                let (log, number) = (port.log(), port.number());
                dev_notice!(
                    log,
                    "port {}: process {} (pid {}): {}\n",
                    number,
                    name,
                    pid,
                    what
                );
            }
            None => pr_notice!("process {} (pid {}): {}\n", name, pid, what),
        }
    }

    /// Logs the first field of a refused request that can never be valid, if it has one.
    pub(crate) fn explain_refusal(&self, request: &RegisterExt, known_flags: u32) {
        let say = |what: Arguments<'_>| self.complain(what);
        if request.qp > 1 {
            say(fmt!("invalid QPN {} specified", request.qp));
        } else if request.flags & !known_flags != 0 {
            say(fmt!(
                "invalid registration flags specified {:#x}",
                request.flags
            ));
        } else if request.oui >> 24 != 0 {
            say(fmt!("oui invalid {:#010x}", request.oui));
        }
    }
}
