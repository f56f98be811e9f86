// SPDX-License-Identifier: GPL-2.0

//! Hearing of changes to a port.

use crate::{device::Port, sys};
use kernel::{container_of, prelude::*, types::Opaque};

/// A port's events. After all but the first, the SA may be another one, or have forgotten the port.
const EVENTS: [(sys::ib_event_type, &str); 6] = [
    (sys::IB_EVENT_PORT_ERR, "down"),
    (sys::IB_EVENT_PORT_ACTIVE, "active"),
    (sys::IB_EVENT_LID_CHANGE, "lid_change"),
    (sys::IB_EVENT_PKEY_CHANGE, "pkey_change"),
    (sys::IB_EVENT_SM_CHANGE, "sm_change"),
    (sys::IB_EVENT_CLIENT_REREGISTER, "reregister"),
];

/// What a [`SaWatch`] calls.
pub trait SaObserver: Send + Sync + 'static {
    /// Whatever the port has registered at the SA should be registered again. May sleep.
    fn register_again(&self);

    /// The port has had the event with this name. May sleep.
    fn port_event(&self, _name: &'static str) {}
}

/// Tells an observer of a port's events until it is dropped.
///
/// # Invariants
///
/// `handler` is registered with the port's device.
#[pin_data(PinnedDrop)]
pub struct SaWatch<T: SaObserver> {
    #[pin]
    handler: Opaque<sys::ib_event_handler>,
    port: Port,
    observer: T,
}

// SAFETY: The RDMA core locks the handler itself, and the other fields are `Send`.
unsafe impl<T: SaObserver> Send for SaWatch<T> {}
// SAFETY: A shared watch offers nothing.
unsafe impl<T: SaObserver> Sync for SaWatch<T> {}

impl<T: SaObserver> SaWatch<T> {
    /// Starts watching. May sleep.
    pub fn new(port: &Port, observer: T) -> Result<Pin<KBox<Self>>> {
        let handler = Opaque::new(sys::ib_event_handler {
            device: port.raw_device(),
            handler: Some(Self::on_event),
            ..pin_init::zeroed()
        });
        let place = KBox::new_uninit(GFP_KERNEL)?;
        let this = KBox::into_pin(place.write(Self {
            handler,
            port: port.clone(),
            observer,
        }));
        // SAFETY: The handler is pinned and its device is alive. `drop` unregisters it.
        unsafe { sys::ib_register_event_handler(this.handler.get()) };
        Ok(this)
    }

    /// # Safety
    ///
    /// For the RDMA core alone.
    unsafe extern "C" fn on_event(handler: *mut sys::ib_event_handler, event: *mut sys::ib_event) {
        // SAFETY: The handler is that of a live watch, and the event is valid during the call.
        let (this, event) = unsafe {
            let this = container_of!(Opaque::cast_from(handler), Self, handler);
            (&*this, &*event)
        };
        let Some((kind, name)) = EVENTS.into_iter().find(|own| own.0 == event.event) else {
            return;
        };
        // SAFETY: Each of these events names a port.
        if unsafe { event.element.port_num } == this.port.number() {
            this.observer.port_event(name);
            if kind != sys::IB_EVENT_PORT_ERR {
                this.observer.register_again();
            }
        }
    }
}

#[pinned_drop]
impl<T: SaObserver> PinnedDrop for SaWatch<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the invariant it is registered. This waits for a call that is running.
        unsafe { sys::ib_unregister_event_handler(self.handler.get()) };
    }
}
