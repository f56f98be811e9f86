// SPDX-License-Identifier: GPL-2.0

//! Presents an HCA to QEMU as a vfio-user PCI device.

use crate::bytes::Fields;
use crate::fabric::Fabric;
use crate::hca::pci::{Layout, CONFIG_SIZE};
use crate::hca::{GuestMemory, Hca};
use crate::machine::Shared;
use std::{fs::File, io, os::unix::net::UnixListener, sync::Arc};
use vfio_bindings::bindings::vfio::*;
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, Server, ServerBackend, ServerRegion};

const CONFIG: u32 = VFIO_PCI_CONFIG_REGION_INDEX;

fn region(layout: &Layout, index: u32) -> ServerRegion {
    let size = match index {
        CONFIG => CONFIG_SIZE as u64,
        _ => (layout.bars.iter().find(|bar| bar.index == index)).map_or(0, |bar| bar.size),
    };
    let flags = if size == 0 {
        0
    } else {
        VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE
    };
    let argsz = size_of::<vfio_region_info>() as u32;
    let region_info = vfio_region_info {
        argsz,
        flags,
        index,
        size,
        ..Default::default()
    };
    ServerRegion {
        region_info,
        sparse_areas: Vec::new(),
        mmap_fd: None,
    }
}

fn irq(layout: &Layout, index: u32) -> IrqInfo {
    let (count, flags) = match index {
        VFIO_PCI_INTX_IRQ_INDEX => (1, VFIO_IRQ_INFO_MASKABLE | VFIO_IRQ_INFO_AUTOMASKED),
        VFIO_PCI_MSIX_IRQ_INDEX => (layout.vectors, 0),
        // It is never raised, but QEMU warns if it is missing.
        VFIO_PCI_ERR_IRQ_INDEX => (1, 0),
        _ => (0, 0),
    };
    IrqInfo {
        index,
        flags: flags | VFIO_IRQ_INFO_EVENTFD,
        count,
    }
}

pub struct Device {
    server: Server,
    backend: Backend,
}

impl Device {
    pub fn new(listener: UnixListener, shared: Arc<Shared>, hca: usize) -> Self {
        let layout = shared.with(|machine| machine.hcas[hca].layout());
        let irqs = (0..VFIO_PCI_NUM_IRQS)
            .map(|index| irq(layout, index))
            .collect();
        let regions = (0..VFIO_PCI_NUM_REGIONS)
            .map(|index| region(layout, index))
            .collect();
        Self {
            server: Server::from_owned_fd(listener.into(), true, irqs, regions),
            backend: Backend { shared, hca },
        }
    }

    /// Waits for a QEMU, and serves it until it has gone.
    pub fn serve(&mut self) {
        match self.server.run(&mut self.backend) {
            // These are how the end of a QEMU that was killed looks from here.
            Ok(()) | Err(vfio_user::Error::ReceiveWithFd(_) | vfio_user::Error::StreamWrite(_)) => {
            }
            Err(error) => eprintln!("tavor: HCA {}: {error}", self.backend.hca),
        }
        self.backend.with(Hca::detach);
    }
}

struct Backend {
    shared: Arc<Shared>,
    hca: usize,
}

impl Backend {
    fn with<T>(&self, action: impl FnOnce(&mut Hca, &mut Fabric) -> T) -> T {
        self.shared
            .with(|machine| action(&mut machine.hcas[self.hca], &mut machine.fabric))
    }
}

/// The addresses of the words of an access to a BAR.
fn words(offset: u64) -> impl Iterator<Item = u64> {
    (offset..u64::MAX).step_by(4)
}

impl ServerBackend for Backend {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        self.with(|hca, _| match region {
            CONFIG => hca.config.read(offset as usize, data),
            bar => {
                for (address, word) in words(offset).zip(data.chunks_exact_mut(4)) {
                    word.put32(0, hca.read(bar, address));
                }
            }
        });
        Ok(())
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        let words = words(offset).zip(data.chunks_exact(4).map(|word| word.be32(0)));
        self.with(|hca, fabric| match region {
            CONFIG => hca.config.write(offset as usize, data),
            bar => words.for_each(|(address, value)| hca.write(fabric, bar, address, value)),
        });
        Ok(())
    }

    fn dma_map(
        &mut self,
        _: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // ROMs come without a file, and the HCA has no business in them.
        file.map_or(Ok(()), |file| {
            self.with(|hca, _| hca.engine.memory.map(address, size, file, offset))
        })
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        self.with(|hca, _| match flags.contains(DmaUnmapFlags::UNMAP_ALL) {
            true => hca.engine.memory = GuestMemory::default(),
            false => hca.engine.memory.unmap(address, size),
        });
        Ok(())
    }

    fn reset(&mut self) -> io::Result<()> {
        self.with(Hca::reset);
        Ok(())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        flags: u32,
        start: u32,
        count: u32,
        files: Vec<File>,
    ) -> io::Result<()> {
        self.with(|hca, _| {
            let interrupts = &mut hca.engine.interrupts;
            let lines = match (index, flags & VFIO_IRQ_SET_ACTION_TYPE_MASK) {
                (VFIO_PCI_INTX_IRQ_INDEX, VFIO_IRQ_SET_ACTION_UNMASK) => {
                    return interrupts.unmask_pin()
                }
                (VFIO_PCI_INTX_IRQ_INDEX, VFIO_IRQ_SET_ACTION_TRIGGER) => {
                    std::slice::from_mut(&mut interrupts.pin)
                }
                (VFIO_PCI_MSIX_IRQ_INDEX, VFIO_IRQ_SET_ACTION_TRIGGER) => {
                    &mut interrupts.vectors[..]
                }
                _ => return,
            };
            // A count of zero turns them all off.
            let count = if count == 0 {
                lines.len()
            } else {
                count as usize
            };
            let mut files = files.into_iter();
            lines
                .iter_mut()
                .skip(start as usize)
                .take(count)
                .for_each(|line| line.connect(files.next()));
        });
        Ok(())
    }
}
