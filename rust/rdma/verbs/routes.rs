// SPDX-License-Identifier: GPL-2.0

//! The address handles that a send queue keeps for datagrams, whose senders have none.

use super::PdAh;
use crate::{address::Address, sys};
use kernel::prelude::*;

/// A LID has one place among so many.
const PLACES: usize = 32;

/// Why a datagram has no route.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum NoRoute {
    /// [`super::SendQueue::add_route`] can give it one.
    Missing,
    /// The device is using the route that has its place.
    Taken,
}

struct Route {
    key: u32,
    /// How many packets the device has that use it.
    packets: u16,
    ah: PdAh,
}

#[inline]
fn key_of(address: &Address) -> u32 {
    let [low, high] = address.lid.to_le_bytes();
    u32::from_le_bytes([low, high, address.sl, address.path_bits])
}

/// The latest routes within the subnet. Dropping them may sleep.
#[derive(Default)]
pub(super) struct Routes(KVec<Option<Route>>);

impl Routes {
    pub(super) fn new() -> Result<Self> {
        let mut places = KVec::with_capacity(PLACES, GFP_KERNEL)?;
        for _ in 0..PLACES {
            places.push(None, GFP_KERNEL)?;
        }
        Ok(Self(places))
    }

    /// The place and the handle of the route to `address`, which stays until it is released.
    #[inline]
    pub(super) fn hold(&mut self, address: &Address) -> Result<(u8, *mut sys::ib_ah), NoRoute> {
        let place = usize::from(address.lid) % PLACES;
        match self.0.get_mut(place) {
            Some(Some(route)) if route.key == key_of(address) => {
                route.packets = route.packets.wrapping_add(1);
                Ok((place as u8, route.ah.as_raw()))
            }
            Some(Some(route)) if route.packets != 0 => Err(NoRoute::Taken),
            _ => Err(NoRoute::Missing),
        }
    }

    #[inline]
    pub(super) fn release(&mut self, place: u8) {
        if let Some(Some(route)) = self.0.get_mut(usize::from(place)) {
            route.packets = route.packets.wrapping_sub(1);
        }
    }

    /// Keeps `ah` unless its place is held, and gives back whichever handle is left over.
    pub(super) fn add(&mut self, address: &Address, ah: PdAh) -> Option<PdAh> {
        match self.0.get_mut(usize::from(address.lid) % PLACES) {
            Some(place) if place.as_ref().is_none_or(|route| route.packets == 0) => {
                let (key, packets) = (key_of(address), 0);
                Some(place.replace(Route { key, packets, ah })?.ah)
            }
            _ => Some(ah),
        }
    }
}
