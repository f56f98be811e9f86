// SPDX-License-Identifier: GPL-2.0

//! What the layer does on a QP by itself, or does for an agent beyond sending its packets.

pub(crate) mod firmware;
pub(crate) mod history;
pub(crate) mod listeners;
mod local;
pub(crate) mod overhear;
pub(crate) mod post;
pub(crate) mod redirect;
pub(crate) mod reply;
mod sa;
pub(crate) mod subscription;
