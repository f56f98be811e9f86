// SPDX-License-Identifier: GPL-2.0

//! The subnet management interface: moves directed SMPs along their paths (IBA 14.2.2).

use crate::wire::{status, Mad, OPA_VERSION, PERMISSIVE_LID};
use zerocopy::IntoBytes;

/// A path has this many entries, of which the first is unused.
const PATH_LEN: u8 = 64;

/// The node that an SMP is passing.
#[derive(Clone, Copy, Debug)]
pub struct Node {
    /// Only a switch passes SMPs on.
    pub is_switch: bool,
    /// The number of its last physical port.
    pub last_port: u32,
    /// Whether its driver takes SMPs.
    pub has_sma: bool,
    /// Whether it knows Omni-Path SMPs.
    pub is_opa: bool,
}

/// The route cannot be followed from here.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct BadRoute;

/// Where an SMP that is being sent goes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Outbound {
    /// Out of the port.
    Wire,
    /// To this node's own driver and agents.
    Local {
        /// The DrSLID, which stands in for the source LID.
        slid: u16,
    },
}

/// Where a received SMP goes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Inbound {
    /// To the driver and the agents.
    Deliver,
    /// Out of this port of the switch.
    Forward(u8),
}

/// The routing fields of a directed SMP.
struct SmpRoute<'a> {
    mad: &'a mut Mad,
    pointer: u8,
    count: u8,
    returning: bool,
    /// The DrSLID and the DrDLID. `None` is permissive: no LID-routed part lies at that end.
    source: Option<u32>,
    destination: Option<u32>,
    /// Where the initial path starts. The return path follows it.
    paths: usize,
}

impl<'a> SmpRoute<'a> {
    #[inline]
    fn new(mad: &'a mut Mad, node: &Node) -> Self {
        let [.., s0, s1, s2, s3]: [u8; 12] = zerocopy::transmute!(mad.rmpp);
        let [d0, d1, d2, d3, ..] = mad.rest;
        let short = |lid| Some(u16::from_be_bytes(lid)).filter(|&lid| lid != PERMISSIVE_LID);
        let long = |lid| Some(u32::from_be_bytes(lid)).filter(|&lid| lid != u32::MAX);
        let (source, destination, paths) = if node.is_opa && mad.header.class_version == OPA_VERSION
        {
            (long([s0, s1, s2, s3]), long([d0, d1, d2, d3]), 40)
        } else {
            let widen = |lid| short(lid).map(u32::from);
            (widen([s0, s1]), widen([s2, s3]), 128)
        };
        let [pointer, count] = mad.header.class_specific;
        Self {
            returning: mad.header.status.get() & status::RETURNING != 0,
            mad,
            pointer,
            count,
            source,
            destination,
            paths,
        }
    }

    /// Entry `hop` of the return path if `back`, and otherwise of the initial path.
    #[inline]
    fn entry(&mut self, back: bool, hop: u8) -> Result<&mut u8, BadRoute> {
        require(hop < PATH_LEN)?;
        let within = if back { hop | PATH_LEN } else { hop };
        let offset = self.paths.wrapping_add(within.into());
        self.mad.as_mut_bytes().get_mut(offset).ok_or(BadRoute)
    }

    /// The hop pointer after one more step in the SMP's direction.
    #[inline]
    fn next(&self) -> u8 {
        match self.returning {
            true => self.pointer.wrapping_sub(1),
            false => self.pointer.wrapping_add(1),
        }
    }

    #[inline]
    fn step(&mut self) {
        self.pointer = self.next();
        self.mad.header.class_specific = [self.pointer, self.count];
    }

    /// Takes a step that must lead through `port`.
    #[inline]
    fn step_through(&mut self, port: u32) -> Result<(), BadRoute> {
        self.step();
        require(u32::from(*self.entry(self.returning, self.pointer)?) == port)
    }

    /// The port by which a switch passes the SMP on.
    #[inline]
    fn forward(&mut self, node: &Node) -> Result<Inbound, BadRoute> {
        let port = *self.entry(self.returning, self.next())?;
        require(node.is_switch && u32::from(port) <= node.last_port)?;
        Ok(Inbound::Forward(port))
    }

    #[inline]
    fn place(&self) -> Result<Hop, BadRoute> {
        require(self.count < PATH_LEN)?;
        let (first, last, end) = match self.returning {
            true => (self.count.wrapping_add(1), 1, 0),
            false => (0, self.count, self.count.wrapping_add(1)),
        };
        match self.pointer {
            pointer if pointer > self.count.wrapping_add(1) => Err(BadRoute),
            pointer if pointer == end => Ok(Hop::Arrived),
            pointer if pointer == last => Ok(Hop::Last),
            pointer if pointer == first => Ok(Hop::Start),
            _ => Ok(Hop::Between),
        }
    }

    /// Whether the directed part reaches the end that the SMP is heading for.
    #[inline]
    fn ends_directed(&self) -> bool {
        match self.returning {
            true => self.source.is_none(),
            false => self.destination.is_none(),
        }
    }

    /// Whether the directed part begins where the SMP set out.
    #[inline]
    fn starts_directed(&self) -> bool {
        match self.returning {
            true => self.destination.is_none(),
            false => self.source.is_none(),
        }
    }
}

/// How far along its path an SMP is, in either direction.
enum Hop {
    /// C14-9:1 and C14-13:1.
    Start,
    /// C14-9:2 and C14-13:2.
    Between,
    /// C14-9:3 and C14-13:3.
    Last,
    /// C14-9:4 and C14-13:4.
    Arrived,
}

fn require(condition: bool) -> Result<(), BadRoute> {
    condition.then_some(()).ok_or(BadRoute)
}

/// Advances an SMP that is to leave by `port`.
pub fn outbound(mad: &mut Mad, node: &Node, port: u32) -> Result<Outbound, BadRoute> {
    let mut route = SmpRoute::new(mad, node);
    if route.starts_directed() {
        match route.place()? {
            Hop::Start => route.step_through(port)?,
            Hop::Between => {
                require(node.is_switch)?;
                route.step_through(port)?;
            }
            Hop::Last => {
                route.step();
                require(node.is_switch || route.ends_directed())?;
            }
            Hop::Arrived => {}
        }
    }
    let slid = route.source.map_or(Ok(PERMISSIVE_LID), u16::try_from);
    let slid = slid.map_err(|_| BadRoute)?;
    Ok(match route.place() {
        Ok(Hop::Arrived) if node.has_sma => Outbound::Local { slid },
        _ => Outbound::Wire,
    })
}

/// Advances an SMP that arrived by `port`.
pub fn inbound(mad: &mut Mad, node: &Node, port: u32) -> Result<Inbound, BadRoute> {
    let mut route = SmpRoute::new(mad, node);
    if route.returning {
        if let Hop::Start = route.place()? {
            route.step_through(port)?;
        }
    } else if (1..=route.count).contains(&route.pointer) {
        *route.entry(true, route.pointer)? = port as u8;
    }
    match route.place()? {
        Hop::Start => Err(BadRoute),
        Hop::Between => route.forward(node),
        Hop::Last if !route.ends_directed() => {
            // The switch's own SMA sends a request on by LID.
            require(node.is_switch && !route.returning).map(|()| Inbound::Deliver)
        }
        place @ (Hop::Last | Hop::Arrived) => {
            if let Hop::Last = place {
                route.step();
            }
            require(route.returning || node.has_sma).map(|()| Inbound::Deliver)
        }
    }
}
