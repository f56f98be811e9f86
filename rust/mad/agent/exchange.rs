// SPDX-License-Identifier: GPL-2.0

//! Where the layer waits for the answer to a request of its own.

use crate::buffer::SharedPacket;
use kernel::{
    new_condvar, new_mutex,
    prelude::*,
    sync::{Arc, CondVar, Mutex},
};

#[derive(Default)]
struct Progress {
    response: Option<SharedPacket>,
    has_ended: bool,
    is_cancelled: bool,
}

/// Serves one request at a time.
#[pin_data]
pub(crate) struct Exchange {
    #[pin]
    progress: Mutex<Progress>,
    #[pin]
    changed: CondVar,
}

impl Exchange {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            progress <- new_mutex!(Progress::default()),
            changed <- new_condvar!(),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Waits for the end of the request, and gives its response.
    pub(crate) fn wait(&self) -> Result<SharedPacket> {
        let mut progress = self.progress.lock();
        while !progress.has_ended && !progress.is_cancelled {
            self.changed.wait(&mut progress);
        }
        progress.has_ended = false;
        progress.response.take().ok_or(ETIMEDOUT)
    }

    /// Ends this wait and all later ones.
    pub(crate) fn cancel(&self) {
        self.progress.lock().is_cancelled = true;
        self.changed.notify_all();
    }

    pub(super) fn received(&self, response: SharedPacket) {
        self.progress.lock().response = Some(response);
    }

    pub(super) fn ended(&self) {
        self.progress.lock().has_ended = true;
        self.changed.notify_all();
    }
}
