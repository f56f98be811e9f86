// SPDX-License-Identifier: GPL-2.0

//! `/dev/infiniband/madctl`, which `rdma/ib_mad_ctl.h` describes.
//!
//! A file holds no device between calls, nor while it touches user memory. So it never delays a
//! removal.

mod limit;
mod list;

use crate::{observe::capture::Tap, sys};
use kernel::{
    fs::File,
    new_mutex,
    prelude::*,
    sync::{poll::PollTable, Arc, Mutex},
    uaccess::{UserSlice, UserSliceWriter},
};
use mad_proto::ctl;
use rdma::os::{
    fops::{poll, Ioctl, Operations},
    misc::Misc,
    user::read_sized,
};

/// The node. Anyone may open it, and each ioctl checks a capability.
pub(crate) fn create() -> Result<Misc<ControlFile>> {
    let nothing = Arc::new((), GFP_KERNEL)?;
    Misc::new(c"ib_madctl", c"infiniband/madctl", 0o666, nothing)
}

#[pin_data]
pub(crate) struct ControlFile {
    #[pin]
    tap: Mutex<Option<Arc<Tap>>>,
}

impl ControlFile {
    fn tap(&self) -> Result<Arc<Tap>> {
        self.tap.lock().clone().ok_or(EINVAL)
    }
}

#[vtable]
impl Operations for ControlFile {
    type Node = ();

    fn open(_node: &Arc<()>, _may_block: bool) -> Result<Arc<Self>> {
        let file = pin_init!(Self { tap <- new_mutex!(None) });
        Arc::pin_init(file, GFP_KERNEL_ACCOUNT)
    }

    fn release(&self) {
        if let Ok(tap) = self.tap() {
            tap.stop();
        }
    }

    fn read(&self, to: UserSliceWriter, may_block: bool) -> Result<usize> {
        self.tap()?.read(to, may_block)
    }

    fn poll(&self, file: &File, table: PollTable<'_>) -> u32 {
        self.tap().map_or(poll::ERROR, |tap| tap.poll(file, table))
    }

    fn ioctl(&self, ioctl: Ioctl) -> Result<usize> {
        let argument = ioctl.argument;
        match ioctl.command {
            ctl::LIST => return list::page(argument),
            ctl::SET_LIMIT => limit::set(argument)?,
            ctl::DEL_LIMIT => limit::delete(argument)?,
            ctl::CAPTURE => {
                let wanted =
                    read_sized(argument, core::mem::offset_of!(ctl::Capture, device_name))?;
                match &mut *self.tap.lock() {
                    Some(_) => return Err(EBUSY),
                    tap => *tap = Some(Tap::start(wanted)?),
                }
            }
            ctl::TOTALS => {
                let mut totals: ctl::Totals = read_sized(argument, size_of::<ctl::Totals>())?;
                if totals.reserved != 0 {
                    return Err(EINVAL);
                }
                (totals.captured, totals.lost) = self.tap()?.totals();
                write(argument, totals.as_bytes())?;
            }
            _ => return Err(ENOTTY),
        }
        Ok(0)
    }
}

fn write(to: UserPtr, bytes: &[u8]) -> Result {
    UserSlice::new(to, bytes.len()).writer().write_slice(bytes)
}

/// Checks the shared structs against the header: the size, and the place of some fields.
macro_rules! same_layout {
    ($($ours:ident = $theirs:ident: $($field:ident),*;)*) => {$(
        static_assert!(size_of::<ctl::$ours>() == size_of::<sys::$theirs>());
        $(static_assert!(
            core::mem::offset_of!(ctl::$ours, $field) == core::mem::offset_of!(sys::$theirs, $field)
        );)*
    )*};
}

same_layout! {
    List = ib_mad_ctl_list: kind, cursor, records, count, record_size, place;
    Qp = ib_mad_ctl_qp: outstanding, in_flight, device_name;
    Agent = ib_mad_ctl_agent: flags, pid, name, unread, oldest_ms, method_mask, mgmt_class, attrs;
    Counter = ib_mad_ctl_counter: agent, name;
    Request = ib_mad_ctl_request: state, header, peer, age_ms, retries_used, acked, idle_ms, path;
    Reassembly = ib_mad_ctl_reassembly: age_ms, header, peer, segments, received, early, window;
    Peer = ib_mad_ctl_peer: peer, mgmt_class;
    Subscription = ib_mad_ctl_subscription: state, clients, trap, device_name;
    Subject = ib_mad_ctl_subject: flags, attr_id, mgmt_class, method, hops, path;
    Entry = ib_mad_ctl_entry: first_ns, last_ns, count, subject, event, reason, name, pid, values;
    Latency = ib_mad_ctl_latency: stage, sum_us, buckets;
    Slow = ib_mad_ctl_slow: subject, micros;
    Limit = ib_mad_ctl_limit: flags, place, mgmt_class, peer, rate, burst, passed, dropped;
    Capture = ib_mad_ctl_capture: flags, buffer_size, device, port, attr_id, classes, methods;
    Totals = ib_mad_ctl_totals: captured, lost;
    Packet = ib_mad_ctl_packet: length, lost, time_ns, place, flags, agent, peer, local_gid, sl;
}
