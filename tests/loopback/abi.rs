// SPDX-License-Identifier: GPL-2.0

//! The interface of `/dev/ib_loopback`, shared by the module and its userspace library.
//!
//! Each open file is a network of its own, whose devices go when it closes. Ports are numbered
//! across the network from 0; a switch takes one number for its management port, then one for
//! each external port.

use super::{FromBytes, IntoBytes};

/// Adds a device, given a [`Shape`].
pub const ADD_DEVICE: u32 = 0x4c01;
/// Removes the device of a [`Shape`]. Returns how many verbs objects its users left behind.
pub const REMOVE_DEVICE: u32 = 0x4c02;
/// Reads a register, given an [`Access`].
pub const READ: u32 = 0x4c03;
/// Writes a register, given an [`Access`].
pub const WRITE: u32 = 0x4c04;
/// Receives a [`Packet`] as if from the wire. `ENOBUFS` if no receive is posted.
pub const INJECT: u32 = 0x4c05;
/// Takes the oldest [`Packet`] that a port sent. `EAGAIN` if none comes in time.
pub const NEXT_SENT: u32 = 0x4c06;
/// Takes the oldest [`Packet`] that `process_mad` saw. `EAGAIN` if none comes in time.
pub const NEXT_PROCESSED: u32 = 0x4c07;
/// Fills in a [`QpInfo`].
pub const QUERY_QP: u32 = 0x4c08;

/// The size of the largest MAD, an OPA one.
pub const MAX_MAD: usize = 2048;
/// The size of the global route header that starts each receive buffer.
pub const GRH_LEN: usize = 40;
/// The length of a port's P_Key table.
pub const PKEYS: usize = 4;
/// An attribute that the SMA leaves to the agents, though a MAD layer cannot know that it will.
pub const DECLINED: u16 = 0xff7f;

/// Bits of [`Shape::flags`]. With none, a device is a channel adapter with QP0 and QP1.
pub mod shape {
    /// A switch: one management port 0, and external ports that only carry packets.
    pub const SWITCH: u32 = 1 << 0;
    /// Omni-Path, with MADs of up to 2 KiB.
    pub const OPA: u32 = 1 << 1;
    /// No QP0.
    pub const NO_QP0: u32 = 1 << 2;
    /// No QP1.
    pub const NO_QP1: u32 = 1 << 3;
    /// The driver has no `process_mad`.
    pub const NO_PROCESS_MAD: u32 = 1 << 4;
    /// The driver has no `query_ah`.
    pub const NO_QUERY_AH: u32 = 1 << 5;
    /// Address handles need a GRH.
    pub const GRH_REQUIRED: u32 = 1 << 6;
    /// The kernel's SA client attaches. It sends queries of its own after port events.
    pub const SA: u32 = 1 << 7;
    /// The last port has no MAD service.
    pub const LAST_PORT_MUTE: u32 = 1 << 8;
    /// The driver identifies itself as mlx5. It copies a send's address in the post, and no change
    /// of state reaches the sending side of its QP1.
    pub const MLX5: u32 = 1 << 9;
    /// The P_Key table starts with 0x7fff, and has 0xffff at index 2, as on Omni-Path.
    pub const LIMITED_FIRST: u32 = 1 << 10;
    /// The driver has an agent on its first port. Whenever `process_mad` gives
    /// [`super::Reg::ForcedResult`], it first sleeps and sends a trap to the SM. One per network.
    pub const TRAPPING: u32 = 1 << 11;
    /// Creating QP1 fails on the last port.
    pub const LAST_QP_FAILS: u32 = 1 << 12;
    /// The driver identifies itself as mlx4. It copies a send's address in the post, and its QPs
    /// can be reset.
    pub const MLX4: u32 = 1 << 13;
    /// A receive's byte count leaves out the GRH, as on qedr.
    pub const SHORT_COUNT: u32 = 1 << 14;
}

/// What a device looks like.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Shape {
    /// Bits from [`shape`].
    pub flags: u32,
    /// The number of physical ports.
    pub ports: u32,
    /// The LID mask control of each port.
    pub lmc: u32,
    /// Returned: the network's number for the device's first port.
    pub first_port: u32,
    /// Returned: the device's name, padded with zeros.
    pub name: [u8; 64],
}

/// A port's registers: its settings, then its counters.
#[derive(Clone, Copy, Debug)]
#[repr(u32)]
pub enum Reg {
    /// The base LID.
    Lid,
    /// The SM's LID; 0 at first.
    SmLid,
    /// The SL towards the SM.
    SmSl,
    /// PortInfo's capability mask.
    CapMask,
    /// The P_Key table: 0xffff, 0x8001, 0x8002 and 0x8003 at first.
    Pkey0,
    /// See [`Reg::Pkey0`].
    Pkey1,
    /// See [`Reg::Pkey0`].
    Pkey2,
    /// See [`Reg::Pkey0`].
    Pkey3,
    /// One more than the number of the port that this one's cable leads to; 0 for no cable.
    Peer,
    /// If not 0, sent packets and calls of `process_mad` are recorded.
    Capture,
    /// If not 0, every so many packets one is lost on the cable.
    DropEvery,
    /// If not 0, every so many packets one arrives twice.
    DoubleEvery,
    /// While not 0, packets leave but their completions are held back.
    Stall,
    /// Counts sends down. The one that brings it to 0 fails, and its QP enters SQE.
    FailSend,
    /// Counts work requests down. The one that brings it to 0 is refused with `EIO`.
    FailPost,
    /// While not 0, every send is refused with `EIO`.
    RefuseSends,
    /// If not 0, `process_mad` gives [`Reg::ForcedResult`] for MADs with this attribute.
    ForcedAttr,
    /// The forced result. A forced reply echoes the request as a GetResp.
    ForcedResult,
    /// For how many milliseconds `process_mad` sleeps before it gives the forced result. Writing 0
    /// ends a long sleep early.
    ForcedDelay,
    /// If not 0, the output size that `process_mad` reports.
    ReplyLen,
    /// The output P_Key index that `process_mad` reports.
    ReplyPkeyIndex,
    /// Writing 0 or 1 puts that QP in the error state, and raises `IB_EVENT_QP_FATAL`.
    BreakQp,
    /// Writing 0 or 1 makes that QP's CQ take no more completions, and raises `IB_EVENT_CQ_ERR`.
    BreakCq,
    /// While not 0, creating or modifying a QP fails with `EIO`, as on a dead adapter.
    FailCommands,
    /// While not 0, destroying a QP fails with `EIO`.
    FailDestroy,
    /// Writing an `enum ib_event_type` raises that port event.
    Event,
    /// Packets sent, lost ones included.
    Sent,
    /// Packets received.
    Received,
    /// Packets that found no receive posted.
    NoBuffer,
    /// Work requests or completions that found their queue full.
    Overruns,
    /// Sends with no address handle, a wrong key or too many bytes.
    BadSends,
    /// Calls that asked more of the driver than the C MAD layer does. The first is logged.
    Violations,
    /// Commands that [`Reg::FailCommands`] has failed.
    FailedCommands,
    /// Moves of a QP to the reset state. For QP0 of a real adapter, each takes the link down.
    Resets,
    /// QPs created.
    QpsCreated,
    /// Address handles created.
    AhsCreated,
    /// Calls of `process_mad` from a context that cannot sleep.
    AtomicCalls,
    /// The CPUs on which `process_mad` has run while [`Reg::Capture`] was on, as a mask.
    Cpus,
    /// Sends that [`Reg::RefuseSends`] has refused since the poster last had interrupts on.
    RefusedInOneGo,
    /// The highest value of [`Reg::RefusedInOneGo`].
    MostRefusedInOneGo,
    /// Packets that the capture had no room for.
    CaptureLost,
}

/// The number of registers.
pub const REGS: usize = Reg::CaptureLost as usize + 1;

/// One register of one port.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Access {
    /// The network's number for the port.
    pub port: u32,
    /// A [`Reg`].
    pub reg: u32,
    /// What to write, or what was read.
    pub value: u32,
}

/// Bits of [`Meta::marks`].
pub mod mark {
    /// `process_mad` was given no GRH.
    pub const NULL_GRH: u32 = 1 << 0;
    /// `process_mad` was given flags, or an output that is not zeroed.
    pub const ODD_ARGUMENTS: u32 = 1 << 1;
}

/// `IB_WC_GRH`, in [`Meta::wc_flags`].
pub const WITH_GRH: u32 = 1;

/// What a work request or a work completion says about a packet.
#[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Meta {
    /// The sending QP.
    pub src_qp: u32,
    /// The receiving QP.
    pub dest_qp: u32,
    /// The source LID.
    pub slid: u32,
    /// The destination LID of a sent packet.
    pub dlid: u32,
    /// The service level.
    pub sl: u32,
    /// The path bits of the local port.
    pub path_bits: u32,
    /// The index in the local port's P_Key table.
    pub pkey_index: u32,
    /// The Q_Key of a sent packet.
    pub qkey: u32,
    /// The port by which the packet arrives at or leaves a switch.
    pub port_num: u32,
    /// `enum ib_wc_flags`.
    pub wc_flags: u32,
    /// The VLAN of a received packet.
    pub vlan_id: u32,
    /// `enum ib_wc_status` of a received packet.
    pub status: u32,
    /// The length of the MAD.
    pub len: u32,
    /// The output size that `process_mad` was given.
    pub out_size: u32,
    /// Bits from [`mark`].
    pub marks: u32,
}

/// A packet to inject, or a captured one.
#[derive(Clone, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Packet {
    /// The network's number for the port.
    pub port: u32,
    /// How long to wait for a captured packet.
    pub wait_ms: u32,
    /// How many more copies to inject. Returned: how many of those found no receive posted.
    pub repeats: u32,
    /// Addresses and length.
    pub meta: Meta,
    /// The global route header, if [`WITH_GRH`] is set.
    pub grh: [u8; GRH_LEN],
    /// The MAD.
    pub data: [u8; MAX_MAD],
}

/// How the MAD layer has set up a QP, and how full it is.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub struct QpInfo {
    /// The network's number for the port.
    pub port: u32,
    /// 0 or 1.
    pub qpn: u32,
    /// `enum ib_qp_state`.
    pub state: u32,
    /// The Q_Key.
    pub qkey: u32,
    /// The P_Key index.
    pub pkey_index: u32,
    /// The size of the send queue.
    pub send_depth: u32,
    /// The size of the receive queue.
    pub recv_depth: u32,
    /// Sends whose slots are not yet free.
    pub sends: u32,
    /// Receives that wait for a packet.
    pub receives: u32,
    /// Identifies the CQ of the receive queue.
    pub recv_cq: u32,
}
