// SPDX-License-Identifier: GPL-2.0

//! The kinds of machine that a guest can be.

/// A guest's architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    /// x86-64, like the host.
    Amd64,
    /// 64-bit Arm, with a userland of its own.
    Arm64,
}

/// How QEMU emulates an architecture.
pub(crate) struct Machine {
    /// The program, and the options that choose the board and the CPU.
    pub(crate) qemu: &'static str,
    /// The kernel's name for the serial port.
    pub(crate) console: &'static str,
    /// A static busybox that runs there.
    pub(crate) busybox: &'static str,
}

impl Arch {
    pub(crate) fn machine(self) -> Machine {
        match self {
            Self::Amd64 => Machine {
                qemu: "qemu-system-x86_64 -M q35,sata=off,smbus=off",
                console: "ttyS0",
                busybox: "/usr/bin/busybox",
            },
            // This CPU has 16 KiB pages, and lacks pointer authentication, which is slow to emulate.
            Self::Arm64 => Machine {
                qemu: "qemu-system-aarch64 -M virt,gic-version=3 -cpu neoverse-n1",
                console: "ttyAMA0",
                busybox: "/opt/arm64/usr/bin/busybox",
            },
        }
    }
}
