// SPDX-License-Identifier: GPL-2.0

//! Copies to and from a process: page faults that never end, and the kernel's hardening.

use crate::{flood::*, rig::*};
use conformance::umad::HEADER_LEN;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, thread};

/// The largest page that a guest has.
const PAGE: usize = 16384;

/// Maps zeroed memory that has no pages yet, for the rest of the process.
fn untouched(len: usize) -> &'static mut [u8] {
    let (access, flags) = (
        libc::PROT_READ | libc::PROT_WRITE,
        libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE,
    );
    // SAFETY: The mapping is new, zeroed and never unmapped.
    unsafe {
        let memory = libc::mmap(std::ptr::null_mut(), len, access, flags, -1, 0);
        assert_ne!(memory, libc::MAP_FAILED);
        std::slice::from_raw_parts_mut(memory.cast(), len)
    }
}

/// A userfaultfd. A fault on a page that is missing waits until this is dropped.
struct Trap(OwnedFd);

impl Trap {
    fn on(pages: &[u8]) -> Self {
        const API: libc::c_ulong = 0xc018_aa3f;
        const REGISTER: libc::c_ulong = 0xc020_aa00;
        let (mut api, mut range) = (
            [0xaa_u64, 0, 0],
            [pages.as_ptr() as u64, pages.len() as u64, 1, 0],
        );
        // SAFETY: The arrays have the layouts of `uffdio_api` and `uffdio_register`, and the
        // descriptor is new.
        unsafe {
            let fd = libc::syscall(libc::SYS_userfaultfd, libc::O_NONBLOCK) as i32;
            assert_eq!(
                [
                    libc::ioctl(fd, API, &mut api),
                    libc::ioctl(fd, REGISTER, &mut range)
                ],
                [0, 0]
            );
            Self(OwnedFd::from_raw_fd(fd))
        }
    }

    /// Removes the device while `call` is stuck in a fault, and gives the call's error number.
    fn remove_under(self, rig: &Rig, call: impl FnOnce() -> i32 + Send) -> i32 {
        self.run_under(|| rig.remove(), call)
    }

    /// The same for any `action`, which must end while the call is stuck.
    fn run_under(self, action: impl FnOnce() + Send, call: impl FnOnce() -> i32 + Send) -> i32 {
        let mut waiting = libc::pollfd {
            fd: self.0.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        thread::scope(|scope| {
            let trap = self;
            let stuck = scope.spawn(call);
            wait_until(
                "the call faults",
                // SAFETY: The call writes to the one `pollfd`.
                || unsafe { libc::poll(&mut waiting, 1, 0) } == 1,
            );
            let action = scope.spawn(action);
            wait_until("the action has ended", || action.is_finished());
            assert!(!stuck.is_finished());
            drop(trap);
            stuck.join().unwrap()
        })
    }
}

/// The record of an RMPP message in `len` bytes, of which only the first page is in memory.
pub fn long_record(header: Header, len: usize) -> &'static [u8] {
    let start = header.record(&Mad::new(class::SA, method::SET).with_rmpp_data(0));
    let record = untouched(len);
    record[..start.len()].copy_from_slice(&start);
    record
}

fn a_write_stuck_in_a_page_fault_does_not_hold_up_removal() {
    let rig = Rig::new();
    let (umad, id) = open_with(&rig, Registration::client(1).with_rmpp());
    let record = long_record(id.to(PEER, 1), 4 * PAGE);
    let trap = Trap::on(&record[PAGE..]);
    assert_eq!(trap.remove_under(&rig, || errno(umad.write(record))), EIO);
}

fn v16_a_read_stuck_in_a_page_fault_holds_up_neither_delivery_nor_removal() {
    let rig = Rig::new();
    let ((umad, _), page) = (open_with(&rig, get_server()), untouched(PAGE));
    let trap = Trap::on(page);
    rig.answers_to(&get(1));
    let action = || {
        rig.inject(&get(2));
        assert_eq!(umad.receive().mad, get(2));
        rig.remove();
    };
    assert_eq!(trap.run_under(action, || errno(umad.read(page))), 0);
}

fn a_write_brings_in_its_pages() {
    let [a, b] = Rig::pair(0, 0);
    let (server, _) = open_with(&b, sa_server());
    for len in [PAGE + 1, 9 * PAGE] {
        let (client, id) = open_with(&a, Registration::client(1).with_rmpp());
        let record = long_record(id.to(b.lid(), 1).waiting(0, 10), len);
        client.write(record).unwrap();
        assert_eq!(server.receive().mad.data(), &record[HEADER_LEN + 56..]);
    }
}

fn v22_a_registration_stuck_in_a_page_fault_does_not_hold_up_removal() {
    let rig = Rig::new();
    let (umad, page) = (Umad::open(&rig), untouched(PAGE));
    let trap = Trap::on(page);
    let (fd, address) = (umad.0.as_raw_fd(), page.as_mut_ptr() as usize);
    let register = || {
        // SAFETY: The address is that of a page, whose zeros are a valid request.
        unsafe { libc::ioctl(fd, umad::REGISTER_AGENT2.into(), address) };
        std::io::Error::last_os_error().raw_os_error().unwrap()
    };
    assert_eq!(trap.remove_under(&rig, register), libc::EPIPE);
}

fn v22_the_first_request_can_be_answered_before_registration_returns() {
    let (rig, is_done) = (unrecorded(0), AtomicBool::new(false));
    let answer = |umad: &Umad| {
        let Record { header, mad } = umad.receive();
        errno(umad.try_send(header, &mad.response()))
    };
    let errors = thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                rig.inject(&get(1));
                thread::yield_now();
            }
        });
        let errors = [(); 50].map(|()| {
            let umad = Umad::open(&rig);
            thread::scope(|scope| {
                let server = scope.spawn(|| answer(&umad));
                umad.agent(get_server());
                server.join().ok()
            })
        });
        is_done.store(true, Ordering::Relaxed);
        errors
    });
    assert_eq!(errors, [Some(0); 50]);
}

/// The slab allocator spares a cache with a constructor the zeroing of `init_on_alloc`.
fn v23_no_cache_escapes_zeroing_or_opens_its_pointers_to_usercopy() {
    let slab = |cache: &str, file: &str| format!("/sys/kernel/slab/ib_mad_{cache}/{file}");
    for cache in ["packet", "opa_packet", "segments", "send_buf"] {
        assert_eq!(text(slab(cache, "ctor")), "", "{cache}");
    }
    for (cache, bytes) in [
        ("packet", MAD_LEN),
        ("opa_packet", OPA_MAD_LEN),
        ("send_buf", MAD_LEN),
    ] {
        // The file exists only in a kernel with hardened usercopy.
        if let Ok(size) = fs::read_to_string(slab(cache, "usersize")) {
            assert_eq!(size.trim_end(), bytes.to_string(), "{cache}");
        }
    }
}

cases![
    a_write_stuck_in_a_page_fault_does_not_hold_up_removal,
    v16_a_read_stuck_in_a_page_fault_holds_up_neither_delivery_nor_removal,
    a_write_brings_in_its_pages,
    v22_a_registration_stuck_in_a_page_fault_does_not_hold_up_removal,
    v22_the_first_request_can_be_answered_before_registration_returns,
    v23_no_cache_escapes_zeroing_or_opens_its_pointers_to_usercopy,
];
