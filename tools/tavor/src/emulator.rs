// SPDX-License-Identifier: GPL-2.0

//! The running emulator: its sockets, its threads, and the handle that controls it.

use crate::machine::{Machine, Shared};
use crate::{
    control, vfio, Card, Counts, Error, Fault, Injection, PortId, Record, Result, Snapshot,
    Topology, Trap,
};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io, sync::Arc, thread, time::Duration};

/// How often timers are looked at while nothing else happens.
const TICK: Duration = Duration::from_millis(20);

/// The sockets and threads of an emulator, which end when this is dropped.
#[derive(Default)]
struct Services {
    sockets: Vec<PathBuf>,
    stopped: Arc<AtomicBool>,
}

impl Services {
    fn listen(&mut self, path: PathBuf) -> Result<UnixListener> {
        // An emulator that was killed leaves its sockets behind.
        let is_socket = fs::symlink_metadata(&path).is_ok_and(|file| file.file_type().is_socket());
        if is_socket
            && UnixStream::connect(&path)
                .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            fs::remove_file(&path).map_err(|error| Error::at_path(&path, error))?;
        }
        let listener = UnixListener::bind(&path).map_err(|error| Error::at_path(&path, error))?;
        self.sockets.push(path);
        Ok(listener)
    }

    /// Runs `step` over and over on a thread of its own.
    fn repeat(&self, name: &str, mut step: impl FnMut() + Send + 'static) -> Result<()> {
        let stopped = self.stopped.clone();
        let run = move || {
            while !stopped.load(Ordering::SeqCst) {
                step();
            }
        };
        thread::Builder::new()
            .name(name.into())
            .spawn(run)
            .map(drop)
            .map_err(Error::new)
    }
}

impl Drop for Services {
    fn drop(&mut self) {
        self.stopped.store(true, Ordering::SeqCst);
        for path in &self.sockets {
            // This wakes a thread that waits for a client. If the socket has gone there is nothing to clean up.
            let _ = UnixStream::connect(path);
            let _ = fs::remove_file(path);
        }
    }
}

/// HCAs and their fabric, running on threads of their own.
///
/// Drop it after QEMU has gone. Methods that take an `hca` and return no [`Result`] panic unless it is below [`Emulator::hcas`].
pub struct Emulator {
    shared: Arc<Shared>,
    dir: PathBuf,
    /// `None` in the handles that serve the control socket.
    _services: Option<Services>,
}

impl Emulator {
    /// Powers the fabric on, and listens on `control.sock`, `hca0.sock`, `hca1.sock` and so on in `dir`.
    pub fn start(topology: &Topology, dir: &Path) -> Result<Self> {
        fs::create_dir_all(dir).map_err(|error| Error::at_path(dir, error))?;
        let emulator = Self {
            shared: Arc::new(Shared::new(topology)),
            dir: dir.into(),
            _services: None,
        };
        let mut services = Services::default();

        let (listener, handle) = (
            services.listen(control::socket(dir))?,
            Arc::new(emulator.handle()),
        );
        services.repeat("tavor-control", move || control::accept(&listener, &handle))?;
        for hca in 0..emulator.hcas() {
            let mut device = vfio::Device::new(
                services.listen(emulator.socket(hca))?,
                emulator.shared.clone(),
                hca,
            );
            services.repeat("tavor-hca", move || device.serve())?;
        }
        let shared = emulator.shared.clone();
        services.repeat("tavor-clock", move || {
            thread::sleep(TICK);
            shared.with(|_| ());
        })?;
        Ok(Self {
            _services: Some(services),
            ..emulator
        })
    }

    fn handle(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            dir: self.dir.clone(),
            _services: None,
        }
    }

    fn with_hca<T>(&self, hca: usize, action: impl FnOnce(&mut Machine) -> T) -> Result<T> {
        let last = self.hcas() - 1;
        if hca > last {
            return Err(Error::new(format!(
                "there is no HCA {hca}: the last is {last}"
            )));
        }
        Ok(self.shared.with(action))
    }

    /// How many HCAs there are.
    pub fn hcas(&self) -> usize {
        self.shared.with(|machine| machine.hcas.len())
    }

    /// An HCA's vfio-user socket. It takes another QEMU once the last has gone.
    pub fn socket(&self, hca: usize) -> PathBuf {
        self.dir.join(format!("hca{hca}.sock"))
    }

    /// The value of QEMU's `-device` option for an HCA. The guest's RAM must be shared memory.
    pub fn qemu_device(&self, hca: usize) -> String {
        let path = self.socket(hca).display().to_string();
        serde_json::json!({ "driver": "vfio-user-pci", "socket": { "type": "unix", "path": path } })
            .to_string()
    }

    /// An HCA's first port.
    pub fn tavor(&self, hca: usize) -> PortId {
        self.shared
            .with(|machine| machine.fabric.id(machine.fabric.tavor(hca)))
    }

    /// An HCA's model and options.
    pub fn card(&self, hca: usize) -> Card {
        self.shared.with(|machine| machine.hcas[hca].card)
    }

    /// What the drivers have asked for since the last call that a card would not do, a line for each.
    pub fn take_refusals(&self) -> Vec<String> {
        self.shared.with(Machine::take_refusals)
    }

    /// Stops a QP's send queue, or lets it go on. In these controls, QP 1 is every QP that works for QP1.
    pub fn hold_sends(&self, hca: usize, qp: u32, held: bool) -> Result<()> {
        self.with_hca(hca, |machine| {
            let controls = &mut machine.hcas[hca].engine.controls;
            match held {
                true => controls.held.insert(qp),
                false => controls.held.remove(&qp),
            };
        })
    }

    /// Makes a QP's next send fail, which halts its send queue until the driver restarts it.
    pub fn fail_send(&self, hca: usize, qp: u32) -> Result<()> {
        self.with_hca(hca, |machine| {
            machine.hcas[hca].engine.controls.failing.insert(qp);
        })
    }

    /// Puts a QP in the error state, and tells the driver with an event.
    pub fn fail_qp(&self, hca: usize, qp: u32) -> Result<()> {
        self.with_hca(hca, |machine| machine.hcas[hca].engine.break_qp(qp))?
            .then_some(())
            .ok_or_else(|| Error::new(format!("HCA {hca} has no QP {qp} in use")))
    }

    /// Reports the completion of each later send of a QP so long after its packet has left.
    pub fn delay_completions(&self, hca: usize, qp: u32, millis: u32) -> Result<()> {
        let delay = Duration::from_millis(millis.into());
        self.with_hca(hca, |machine| {
            machine.hcas[hca].engine.controls.delays.insert(qp, delay);
        })
    }

    /// Makes the next firmware command that carries a MAD of this class take so long.
    pub fn slow_command(&self, hca: usize, class: u8, millis: u32) -> Result<()> {
        let time = Duration::from_millis(millis.into());
        self.with_hca(hca, |machine| {
            (machine.hcas[hca].engine.controls.slow_classes).insert(class, time);
        })
    }

    /// Carries out a [`Command`](crate::Command) such as `link down leaf-1 7`, quoted as in a shell, and returns its output.
    pub fn command(&self, line: &str) -> Result<String> {
        self.command_words(&shlex::split(line).ok_or_else(|| Error::new("a quote is not closed"))?)
    }

    pub(crate) fn command_words(&self, words: &[String]) -> Result<String> {
        self.shared.with(|machine| machine.fabric.command(words))
    }

    /// Pulls the cable at a port.
    pub fn pull(&self, port: PortId) -> Result<()> {
        self.shared
            .with(|machine| machine.fabric.set_plugged(port, false))
    }

    /// Puts a pulled cable back.
    pub fn plug(&self, port: PortId) -> Result<()> {
        self.shared
            .with(|machine| machine.fabric.set_plugged(port, true))
    }

    /// Makes an HCA's firmware hand its driver a trap with source LID 0, and returns the TID.
    pub fn raise_trap(&self, hca: usize, trap: Trap) -> Result<u64> {
        self.with_hca(hca, |machine| {
            machine.fabric.raise(machine.fabric.tavor(hca), trap)
        })
    }

    /// Changes the SM LID in an HCA's PortInfo without an SMP.
    ///
    /// `ib_mthca` learns the SM's address only from the SMPs that pass through it, so a trap that goes to the new LID
    /// was not forwarded by the driver.
    pub fn set_sm_lid(&self, hca: usize, lid: u16) -> Result<()> {
        self.with_hca(hca, |machine| {
            machine
                .fabric
                .port_mut(machine.fabric.tavor(hca))
                .set_sm_lid(lid)
        })
    }

    /// Starts to disturb MADs, and returns the fault's number.
    pub fn add_fault(&self, fault: Fault) -> Result<usize> {
        self.shared.with(|machine| {
            for port in [fault.filter.from, fault.filter.to].into_iter().flatten() {
                if machine.fabric.agent_id(machine.fabric.find(port)?) != port {
                    return Err(Error::new(format!(
                        "{port} sends and takes no MADs: name the switch's port 0"
                    )));
                }
            }
            machine.fabric.add_rule(fault)
        })
    }

    /// How many MADs a fault has acted on. It can be read after [`Emulator::clear_faults`] too.
    pub fn fault_hits(&self, fault: usize) -> Result<u32> {
        self.shared
            .with(|machine| machine.fabric.faults.hits(fault))
    }

    /// Ends all faults, and all that the controls of the HCAs have set.
    pub fn clear_faults(&self) {
        self.shared.with(|machine| {
            machine.fabric.end_faults(None);
            for hca in &mut machine.hcas {
                hca.engine.controls = Default::default();
            }
        });
    }

    /// Puts a datagram into an HCA. It is an error if the HCA drops it, as it does one too long for the buffer.
    pub fn inject(&self, hca: usize, injection: Injection) -> Result<()> {
        self.with_hca(hca, |machine| machine.inject(hca, &injection))?
    }

    /// Starts a new recording of the MADs that nodes send. Local traps and injections are not on the wire.
    pub fn start_recording(&self) {
        self.shared
            .with(|machine| machine.fabric.wire.start_recording());
    }

    /// The recording so far.
    pub fn recorded(&self) -> Vec<Record> {
        self.shared.with(|machine| machine.fabric.wire.recorded())
    }

    /// Ends the recording, and returns it.
    pub fn stop_recording(&self) -> Vec<Record> {
        self.shared
            .with(|machine| machine.fabric.wire.stop_recording())
    }

    pub fn counts(&self, hca: usize) -> Result<Counts> {
        self.with_hca(hca, |machine| machine.counts(hca))
    }

    /// The nodes, links and forwarding tables as they are now.
    pub fn snapshot(&self) -> Snapshot {
        self.shared.with(|machine| machine.fabric.snapshot())
    }

    /// The port to which the forwarding tables lead a packet for `dlid`.
    pub fn route(&self, from: PortId, dlid: u16) -> Option<PortId> {
        self.shared.with(|Machine { fabric, .. }| {
            let end = fabric.trace(fabric.find(from).ok()?, dlid)?;
            Some(fabric.agent_id(end))
        })
    }
}
