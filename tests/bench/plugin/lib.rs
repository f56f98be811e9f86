// SPDX-License-Identifier: GPL-2.0

//! A QEMU plugin that counts how often each instruction runs between two marks.
//!
//! Unlike sampling in the guest, it sees code that runs with interrupts off, and costs the guest
//! nothing. At each stop mark it appends lines of `ADDRESS RUNS` to the file `out=PATH`.

mod marks;

use std::{
    ffi::{c_char, c_int, c_uint, c_void, CStr},
    fs::File,
    io::{self, BufWriter, Write},
    ptr,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    sync::{Mutex, OnceLock},
};

type Opaque = *const c_void;
type OnRun = unsafe extern "C" fn(c_uint, Opaque);
type OnTranslation = unsafe extern "C" fn(Opaque, Opaque);

extern "C" {
    fn qemu_plugin_register_vcpu_tb_trans_cb(id: u64, call: OnTranslation, data: Opaque);
    fn qemu_plugin_register_vcpu_tb_exec_cb(tb: Opaque, call: OnRun, flags: c_int, data: Opaque);
    fn qemu_plugin_tb_n_insns(tb: Opaque) -> usize;
    fn qemu_plugin_tb_get_insn(tb: Opaque, index: usize) -> Opaque;
    fn qemu_plugin_insn_vaddr(insn: Opaque) -> u64;
    fn qemu_plugin_insn_data(insn: Opaque, to: *mut u8, len: usize) -> usize;
}

/// The version of the interface above, which is that of QEMU 11.1.
#[export_name = "qemu_plugin_version"]
pub static VERSION: c_int = 7;

struct Block {
    /// Those of its instructions.
    addresses: Vec<u64>,
    runs: AtomicU64,
}

static BLOCKS: Mutex<Vec<&Block>> = Mutex::new(Vec::new());
static COUNTING: AtomicBool = AtomicBool::new(false);
static OUTPUT: OnceLock<String> = OnceLock::new();

/// # Safety
///
/// `argv` holds `argc` C strings.
#[no_mangle]
pub unsafe extern "C" fn qemu_plugin_install(
    id: u64,
    _info: Opaque,
    argc: c_int,
    argv: *const *const c_char,
) -> c_int {
    // SAFETY: The caller promises a string if `argc` is 1.
    let argument = (argc == 1).then(|| unsafe { CStr::from_ptr(*argv) }.to_string_lossy());
    let Some(path) = argument.as_ref().and_then(|text| text.strip_prefix("out=")) else {
        eprintln!("the plugin takes one argument, out=PATH");
        return 1;
    };
    OUTPUT.get_or_init(|| path.into());
    // SAFETY: `id` is the one that QEMU gave, and the callback ignores its data.
    unsafe { qemu_plugin_register_vcpu_tb_trans_cb(id, translated, ptr::null()) };
    0
}

unsafe extern "C" fn translated(tb: Opaque, _: Opaque) {
    // SAFETY: QEMU keeps `tb` valid during this callback.
    let len = unsafe { qemu_plugin_tb_n_insns(tb) };
    // SAFETY: As above, and each index is below the block's length.
    let address = |index| unsafe { qemu_plugin_insn_vaddr(qemu_plugin_tb_get_insn(tb, index)) };
    let block: &Block = Box::leak(Box::new(Block {
        addresses: (0..len).map(address).collect(),
        runs: AtomicU64::new(0),
    }));
    BLOCKS.lock().unwrap().push(block);
    // SAFETY: As above, and the block that each callback gets is never freed.
    let on_run = |call: OnRun| unsafe {
        qemu_plugin_register_vcpu_tb_exec_cb(tb, call, 0, ptr::from_ref(block).cast());
    };
    on_run(count);
    for index in 0..len {
        let mut code = [0; 10];
        // SAFETY: The index is below the block's length, and `code` has the stated room.
        unsafe { qemu_plugin_insn_data(qemu_plugin_tb_get_insn(tb, index), code.as_mut_ptr(), 10) };
        // This is `movabs $constant, %rax`.
        if let [0x48, 0xb8, constant @ ..] = code {
            match u64::from_le_bytes(constant) {
                marks::START => on_run(start),
                marks::STOP => on_run(stop),
                _ => (),
            }
        }
    }
}

unsafe extern "C" fn count(_cpu: c_uint, block: Opaque) {
    if COUNTING.load(Relaxed) {
        // SAFETY: `translated` registered this callback with a leaked `Block`.
        unsafe { &*block.cast::<Block>() }
            .runs
            .fetch_add(1, Relaxed);
    }
}

extern "C" fn start(_cpu: c_uint, _: Opaque) {
    COUNTING.store(true, Relaxed);
}

extern "C" fn stop(_cpu: c_uint, _: Opaque) {
    COUNTING.store(false, Relaxed);
    write_counts().expect("writing the profile");
}

fn write_counts() -> io::Result<()> {
    let path = OUTPUT.get().expect("the plugin is installed");
    let mut file = BufWriter::new(File::options().append(true).create(true).open(path)?);
    for block in BLOCKS.lock().unwrap().iter() {
        let runs = block.runs.swap(0, Relaxed);
        for address in block.addresses.iter().filter(|_| runs != 0) {
            writeln!(file, "{address:x} {runs}")?;
        }
    }
    file.flush()
}
