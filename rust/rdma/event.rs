// SPDX-License-Identifier: GPL-2.0

//! Hearing of changes to a port.

use crate::{device::Port, sys};
use kernel::{container_of, prelude::*, types::Opaque};

/// A change to a port.
///
/// # Examples
///
/// ```
/// use rdma::event::PortEvent;
///
/// fn outdates_paths(event: PortEvent) -> bool {
///     matches!(event, PortEvent::LidChange | PortEvent::PkeyChange | PortEvent::SmChange)
/// }
/// ```
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum PortEvent {
    /// It is no longer active.
    Down,
    /// It has become active.
    Active,
    /// It has another LID.
    LidChange,
    /// Its partition table has changed.
    PkeyChange,
    /// Its GID table has changed.
    GidChange,
    /// It has another subnet manager.
    SmChange,
    /// The subnet manager has forgotten what the port registered at the SA.
    Reregister,
    /// Its device has failed.
    DeviceFailure,
}

impl PortEvent {
    fn of(event: &sys::ib_event, port: &Port) -> Option<Self> {
        let kind = match event.event {
            sys::IB_EVENT_DEVICE_FATAL => return Some(Self::DeviceFailure),
            sys::IB_EVENT_PORT_ERR => Self::Down,
            sys::IB_EVENT_PORT_ACTIVE => Self::Active,
            sys::IB_EVENT_LID_CHANGE => Self::LidChange,
            sys::IB_EVENT_PKEY_CHANGE => Self::PkeyChange,
            sys::IB_EVENT_GID_CHANGE => Self::GidChange,
            sys::IB_EVENT_SM_CHANGE => Self::SmChange,
            sys::IB_EVENT_CLIENT_REREGISTER => Self::Reregister,
            _ => return None,
        };
        // SAFETY: Each of these events names a port.
        (unsafe { event.element.port_num } == port.number()).then_some(kind)
    }
}

/// What a [`PortWatch`] calls.
///
/// # Examples
///
/// ```
/// use rdma::event::{PortEvent, PortObserver};
///
/// struct Logger;
///
/// impl PortObserver for Logger {
///     fn changed(&self, event: PortEvent) {
///         pr_info!("{:?}\n", event);
///     }
/// }
/// ```
pub trait PortObserver: Send + Sync + 'static {
    /// The port has changed. This may sleep, but holds up the events of every device. It must not
    /// make or drop a [`PortWatch`].
    fn changed(&self, event: PortEvent);
}

/// Tells an observer of a port's events until it is dropped.
///
/// # Invariants
///
/// `handler` is registered with the port's device.
///
/// # Examples
///
/// ```
/// use rdma::device::Port;
/// use rdma::event::{PortObserver, PortWatch};
///
/// /// Starts the watch first, so that no change after the look at the port is missed.
/// fn follow<T: PortObserver>(port: &Port, observer: T) -> Result<Pin<KBox<PortWatch<T>>>> {
///     let watch = PortWatch::new(port, observer)?;
///     pr_info!("at first: {:?}\n", port.status()?);
///     Ok(watch)
/// }
/// ```
#[pin_data(PinnedDrop)]
pub struct PortWatch<T: PortObserver> {
    #[pin]
    handler: Opaque<sys::ib_event_handler>,
    port: Port,
    observer: T,
}

// SAFETY: The RDMA core locks the handler itself, and the other fields are `Send`.
unsafe impl<T: PortObserver> Send for PortWatch<T> {}
// SAFETY: A shared watch offers nothing.
unsafe impl<T: PortObserver> Sync for PortWatch<T> {}

impl<T: PortObserver> PortWatch<T> {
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
        if let Some(event) = PortEvent::of(event, &this.port) {
            this.observer.changed(event);
        }
    }
}

#[pinned_drop]
impl<T: PortObserver> PinnedDrop for PortWatch<T> {
    fn drop(self: Pin<&mut Self>) {
        // SAFETY: By the invariant it is registered. This waits for a call that is running.
        unsafe { sys::ib_unregister_event_handler(self.handler.get()) };
    }
}
