// SPDX-License-Identifier: GPL-2.0

//! One check for each item, written against the newest kernel crate, and named like its probe.

use kernel::{
    alloc::{AllocError, VVec},
    bindings,
    bitmap::BitmapVec,
    device::Device,
    fs::{file::flags::O_NONBLOCK, File},
    prelude::*,
    str::CString,
    sync::{
        aref::ARef,
        atomic::{Acquire, Atomic, AtomicFlag, Full, Relaxed, Release},
        new_mutex, new_spinlock_irq,
        poll::{PollCondVarBox, PollTable},
        Arc, Completion, MutexGuard, Refcount, SetOnce,
    },
    task::Task,
    time::{delay, Delta},
    types::Opaque,
    uaccess::UserSlice,
};

#[allow(improper_ctypes)]
unsafe extern "C" {
    safe fn test_interrupts_are_off() -> bool;
    safe fn test_irq_work_size() -> usize;
    safe fn test_references(device: &Device) -> u32;
    safe fn test_poll_table() -> *mut bindings::poll_table;
    safe fn test_poll_events() -> u32;
}

kernel::sync::global_lock! {
    // SAFETY: The module's `init` initialises it.
    pub(crate) unsafe(uninit) static COUNT: SpinLockIrq<u32> = 7;
}

/// With `PREEMPT_RT` a spinlock sleeps, and leaves interrupts on.
const LOCKS_STOP_INTERRUPTS: bool = !cfg!(CONFIG_PREEMPT_RT);

pub(crate) enum Failure {
    Line(u32),
    Error(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<AllocError> for Failure {
    fn from(_: AllocError) -> Self {
        Self::Error(ENOMEM)
    }
}

type Outcome = Result<(), Failure>;

macro_rules! check {
    ($($condition:expr),+ $(,)?) => {{
        $(
            let holds: bool = $condition;
            if !holds {
                return Err(Failure::Line(line!()));
            }
        )+
    }};
}

/// Runs a check. Some give a number, for the caller to judge. `user` is where the name came from.
pub(crate) fn run(
    name: &[u8],
    open: &File,
    device: &Device,
    user: UserPtr,
) -> Result<u64, Failure> {
    macro_rules! named {
        ($($check:ident($($argument:ident)?))*) => {$(
            if name == stringify!($check).as_bytes() {
                return $check($($argument)?).map(|()| 0);
            }
        )*};
    }
    named! {
        arc_as_ptr() aref(device) atomic() bitmap() box_into_pin() box_zeroed() cdev() completion()
        container_of() core_cstr() delta() device_from_raw(device) device_print(device)
        dma_direction() errnos() file(open) fmt() fsleep() global_lock() irq_work()
        module_metadata() mutex_guard() opaque() poll(open) poll_box(open) prelude_basics()
        printk() refcount() set_once() spinlock_irq() task_raw() transmute() user_ptr(user)
        vec_drain() vec_methods() vec_zeroed() vmalloc() zerocopy()
    }
    match name {
        b"ktime_get_real" => Ok(real_time() as u64),
        b"task_tgid" => Ok(current!().tgid() as u64),
        _ => Err(ENOENT.into()),
    }
}

/// Counts its drops.
struct Counted<'a>(u32, &'a Atomic<u32>);

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.1.add(1, Relaxed);
    }
}

fn numbered(len: u32, drops: &Atomic<u32>) -> Result<KVec<Counted<'_>>> {
    let mut all = KVec::new();
    (0..len).try_for_each(|number| all.push(Counted(number, drops), GFP_KERNEL))?;
    Ok(all)
}

fn holds(all: &[Counted<'_>], numbers: &[u32]) -> bool {
    all.iter().map(|item| &item.0).eq(numbers)
}

fn real_time() -> i64 {
    // SAFETY: The clock may be read in any context.
    unsafe { bindings::ktime_get_real() }
}

fn arc_as_ptr() -> Outcome {
    let drops = Atomic::new(0);
    let shared = Arc::new(Counted(1, &drops), GFP_KERNEL)?;
    check!(
        core::ptr::eq(Arc::as_ptr(&shared), &*shared),
        drops.load(Relaxed) == 0
    );
    drop(shared);
    check!(drops.load(Relaxed) == 1);
    Ok(())
}

fn aref(device: &Device) -> Outcome {
    let before = test_references(device);
    let held: ARef<Device> = device.into();
    check!(test_references(device) == before + 1);
    drop(held);
    check!(test_references(device) == before);
    Ok(())
}

fn atomic() -> Outcome {
    let number = Atomic::new(u32::MAX);
    check!(
        number.fetch_add(2, Full) == u32::MAX,
        number.load(Acquire) == 1
    );
    check!(number.fetch_sub(1, Relaxed) == 1, number.xchg(5, Full) == 0);
    check!(
        number.cmpxchg(4, 9, Acquire) == Err(5),
        number.cmpxchg(5, 9, Release) == Ok(5)
    );
    number.add(1, Relaxed);
    check!(number.load(Relaxed) == 10);
    let (wide, flag) = (Atomic::new(0u64), AtomicFlag::new(false));
    wide.store(1 << 40, Release);
    check!(
        wide.load(Relaxed) == 1 << 40,
        !flag.xchg(true, Acquire),
        flag.load(Relaxed)
    );
    let pointer = Atomic::new(core::ptr::null_mut::<u32>());
    check!(pointer.xchg(number.as_ptr(), Relaxed).is_null());
    check!(pointer.load(Relaxed) == number.as_ptr());
    Ok(())
}

fn bitmap() -> Outcome {
    let mut bits = BitmapVec::new(70, GFP_KERNEL)?;
    for index in 0..70 {
        check!(bits.next_zero_bit(0) == Some(index));
        bits.set_bit(index);
    }
    check!(bits.next_zero_bit(0).is_none());
    bits.clear_bit(65);
    check!(
        bits.next_zero_bit(0) == Some(65),
        bits.next_zero_bit(66).is_none()
    );
    Ok(())
}

fn box_into_pin() -> Outcome {
    let bytes = KBox::new([7u8; 200], GFP_KERNEL)?;
    let address = bytes.as_ptr();
    check!(KBox::into_pin(bytes).as_ptr() == address);
    Ok(())
}

fn box_zeroed() -> Outcome {
    drop(KBox::new([0xffu8; 200], GFP_KERNEL)?);
    check!(*KBox::<[u8; 200]>::zeroed(GFP_KERNEL)? == [0; 200]);
    Ok(())
}

/// C and Rust agree on where the fields are.
fn cdev() -> Outcome {
    let operations = pin_init::zeroed::<bindings::file_operations>();
    let mut node = KBox::<bindings::cdev>::zeroed(GFP_KERNEL)?;
    node.count = 1;
    // SAFETY: Both are valid. The node is never added, so it needs no release.
    unsafe { bindings::cdev_init(&raw mut *node, &raw const operations) };
    check!(node.ops == &raw const operations, node.count == 0);
    Ok(())
}

fn completion() -> Outcome {
    let event = Arc::pin_init(Completion::new(), GFP_KERNEL)?;
    let flag = Arc::new(AtomicFlag::new(false), GFP_KERNEL)?;
    let theirs = (event.clone(), flag.clone());
    kernel::workqueue::system_long().try_spawn(GFP_KERNEL, move || {
        delay::fsleep(Delta::from_millis(10));
        theirs.1.store(true, Relaxed);
        theirs.0.complete_all();
    })?;
    event.wait_for_completion();
    event.wait_for_completion();
    check!(flag.load(Relaxed));
    Ok(())
}

fn container_of() -> Outcome {
    let mut pair = (1u64, 2u64);
    let whole = &raw mut pair;
    // SAFETY: The field is the second of `pair`.
    let found = unsafe { kernel::container_of!(&raw mut (*whole).1, (u64, u64), 1) };
    check!(found == whole);
    Ok(())
}

fn delta() -> Outcome {
    check!(
        Delta::from_secs(3).as_millis() == 3000,
        Delta::from_micros(1999).as_millis() == 1
    );
    check!(Delta::from_secs(i64::MAX).as_nanos() == i64::MAX);
    Ok(())
}

fn device_from_raw(device: &Device) -> Outcome {
    let raw = core::ptr::from_ref(device).cast_mut().cast();
    // SAFETY: `Device` is a transparent `struct device`.
    let same: &Device = unsafe { Device::from_raw(raw) };
    check!(core::ptr::eq(same, device));
    Ok(())
}

/// The caller reads the kernel's log, as it does for `printk`.
fn device_print(device: &Device) -> Outcome {
    dev_notice!(device, "100%s of {}\n", 42);
    Ok(())
}

fn dma_direction() -> Outcome {
    use bindings::dma_data_direction as Way;
    check!(
        [
            Way::DMA_BIDIRECTIONAL.0,
            Way::DMA_TO_DEVICE.0,
            Way::DMA_FROM_DEVICE.0
        ] == [0, 1, 2]
    );
    Ok(())
}

fn errnos() -> Outcome {
    check!(
        EOPNOTSUPP.to_errno() == -95,
        ETIMEDOUT == Error::from_errno(-110)
    );
    Ok(())
}

fn fmt() -> Outcome {
    use kernel::fmt::{Display, Formatter, Result};
    struct Lid(u16);
    impl Display for Lid {
        fn fmt(&self, out: &mut Formatter<'_>) -> Result {
            write!(out, "{:#06x}", self.0)
        }
    }
    check!(&*CString::try_from_fmt(fmt!("{}", Lid(42)))? == c"0x002a");
    Ok(())
}

fn fsleep() -> Outcome {
    let start = real_time();
    delay::fsleep(Delta::from_millis(5));
    check!(real_time() - start >= 5_000_000);
    Ok(())
}

fn file(open: &File) -> Outcome {
    check!(open.flags() & O_NONBLOCK != 0);
    Ok(())
}

fn global_lock() -> Outcome {
    let mut count = COUNT.lock();
    let (before, were_off) = (*count, test_interrupts_are_off());
    *count += 1;
    drop(count);
    check!(
        before >= 7,
        *COUNT.lock() == before + 1,
        were_off == LOCKS_STOP_INTERRUPTS
    );
    Ok(())
}

fn irq_work() -> Outcome {
    check!(size_of::<bindings::irq_work>() == test_irq_work_size());
    Ok(())
}

fn module_metadata() -> Outcome {
    // SAFETY: This module is loaded, and its name does not change.
    let name = unsafe { (*kernel::own_module().as_ptr()).name };
    check!(name.starts_with(b"ib_mad_compat\0"));
    Ok(())
}

fn mutex_guard() -> Outcome {
    let mutex = KBox::pin_init(new_mutex!(1), GFP_KERNEL)?;
    let mut guard: MutexGuard<'_, u32> = mutex.lock();
    *guard += 1;
    drop(guard);
    check!(*mutex.lock() == 2);
    Ok(())
}

fn opaque() -> Outcome {
    let zero = Opaque::<u64>::zeroed();
    check!(Opaque::cast_into(&raw const zero) == zero.get());
    check!(core::ptr::eq(Opaque::cast_from(zero.get()), &zero));
    // SAFETY: The value is zeroed, and not shared.
    check!(unsafe { *zero.get() } == 0);
    let failing = Opaque::<u64>::try_ffi_init(|_| Err(EBUSY));
    check!(KBox::try_pin_init(failing, GFP_KERNEL).err() == Some(EBUSY));
    check!(pin_init::zeroed::<rdma_bindings::ib_sge>().length == 0);
    Ok(())
}

/// A condition variable with a poller on it.
fn polled(open: &File) -> Result<PollCondVarBox> {
    let condition = PollCondVarBox::new(c"test", kernel::static_lock_class!())?;
    // SAFETY: The table is static.
    unsafe { PollTable::from_raw(test_poll_table()) }.register_wait(open, &condition);
    Ok(condition)
}

fn poll(open: &File) -> Outcome {
    let condition = polled(open)?;
    check!(test_poll_events() == 0, bindings::POLLRDNORM == 0x40);
    condition.notify_all();
    check!(test_poll_events() == 1);
    Ok(())
}

fn poll_box(open: &File) -> Outcome {
    const POLLFREE: u32 = 0x4000;
    drop(polled(open)?);
    check!(test_poll_events() & POLLFREE != 0);
    Ok(())
}

fn prelude_basics() -> Outcome {
    check!(
        size_of::<c_int>() == 4,
        size_of::<c_ulong>() == 8,
        c_char::MIN == 0
    );
    Ok(())
}

fn printk() -> Outcome {
    pr_info!("100%s of {:#x}\n", 42);
    pr_info!("{:600}\n", "longer than the buffer");
    Ok(())
}

fn refcount() -> Outcome {
    let count = Refcount::new(1);
    count.inc();
    check!(!count.dec_and_test(), count.dec_and_test());
    Ok(())
}

fn set_once() -> Outcome {
    let drops = Atomic::new(0);
    let once = SetOnce::new();
    check!(once.as_ref().is_none(), once.populate(Counted(1, &drops)));
    check!(!once.populate(Counted(2, &drops)), drops.load(Relaxed) == 1);
    check!(once.as_ref().is_some_and(|value| value.0 == 1));
    drop(once);
    check!(drops.load(Relaxed) == 2);
    Ok(())
}

/// Interrupts stay off until the last guard goes, even if that is not the first one taken.
fn spinlock_irq() -> Outcome {
    let outer = KBox::pin_init(new_spinlock_irq!(1), GFP_KERNEL)?;
    let inner = KBox::pin_init(new_spinlock_irq!(2), GFP_KERNEL)?;
    let (first, second) = (outer.lock(), inner.lock());
    check!(*first + *second == 3);
    drop(first);
    check!(test_interrupts_are_off() == LOCKS_STOP_INTERRUPTS);
    drop(second);
    check!(!test_interrupts_are_off());
    Ok(())
}

fn core_cstr() -> Outcome {
    let text = CString::try_from_fmt(fmt!("umad{}", 3))?;
    check!(
        &*text == c"umad3",
        text.as_char_ptr() == text.to_bytes().as_ptr()
    );
    check!(CString::try_from_fmt(fmt!("a\0b")).is_err());
    Ok(())
}

fn task_raw() -> Outcome {
    check!(Task::current_raw() == current!().as_ptr());
    Ok(())
}

/// These are the traits that the kernel's copies ask for, so a copy gets as far as the address.
fn transmute() -> Outcome {
    use kernel::transmute::{AsBytes, FromBytes};
    fn copy<T: AsBytes + FromBytes>(value: T) -> [Option<Error>; 2] {
        let nowhere = UserSlice::new(UserPtr::from_addr(0), size_of::<T>());
        let (mut reader, mut writer) = nowhere.reader_writer();
        [reader.read::<T>().err(), writer.write(&value).err()]
    }
    check!(copy([1u32; 3]) == [Some(EFAULT); 2]);
    Ok(())
}

fn user_ptr(name: UserPtr) -> Outcome {
    let tail = UserPtr::from_ptr(name.as_mut_ptr()).wrapping_byte_add(5);
    check!(tail.as_const_ptr() == name.as_const_ptr().wrapping_byte_add(5));
    let (mut reader, mut writer) = UserSlice::new(tail, 3).reader_writer();
    check!(reader.clone_reader().read::<[u8; 3]>()? == *b"ptr");
    writer.write_slice(b"abc")?;
    check!(
        reader.read::<[u8; 3]>()? == *b"abc",
        reader.read::<u8>().is_err()
    );
    Ok(())
}

/// The worker refills its batch without allocating, so the capacity must stay.
fn vec_drain() -> Outcome {
    let drops = Atomic::new(0);
    let mut all = numbered(5, &drops)?;
    let capacity = all.capacity();
    check!(all.drain_all().take(2).map(|item| item.0).eq([0, 1]));
    check!(
        all.is_empty(),
        all.capacity() == capacity,
        drops.load(Relaxed) == 5
    );
    while all.push_within_capacity(Counted(0, &drops)).is_ok() {}
    check!(all.len() == capacity, drops.load(Relaxed) == 6);
    Ok(())
}

fn vec_methods() -> Outcome {
    let drops = Atomic::new(0);
    let mut all = numbered(8, &drops)?;
    check!(
        all.pop().is_some_and(|item| item.0 == 7),
        all.remove(7).is_err()
    );
    check!(
        all.remove(1).is_ok_and(|item| item.0 == 1),
        holds(&all, &[0, 2, 3, 4, 5, 6])
    );
    all.retain(|item| item.0 % 3 != 0);
    all.truncate(4);
    check!(holds(&all, &[2, 4, 5]), drops.load(Relaxed) == 5);
    all.truncate(2);
    check!(holds(&all, &[2, 4]));
    all.clear();
    check!(
        all.pop().is_none(),
        all.capacity() >= 8,
        drops.load(Relaxed) == 8
    );

    let mut bytes = KVVec::new();
    bytes.resize(3, 1u8, GFP_KERNEL)?;
    bytes.resize(2, 2, GFP_KERNEL)?;
    bytes.resize(4, 3, GFP_KERNEL)?;
    check!(bytes[..] == [1, 1, 3, 3]);
    Ok(())
}

fn vec_zeroed() -> Outcome {
    drop(KVec::from_elem(u32::MAX, 100, GFP_KERNEL)?);
    check!(KVec::<u32>::zeroed(100, GFP_KERNEL)?[..] == [0; 100]);
    check!(KVec::<u32>::zeroed(0, GFP_KERNEL)?.is_empty());
    Ok(())
}

fn vmalloc() -> Outcome {
    let mut numbers = VVec::new();
    (0..10_000u32).try_for_each(|number| numbers.push(number, GFP_KERNEL))?;
    check!(numbers.iter().copied().eq(0..10_000));
    Ok(())
}

fn zerocopy() -> Outcome {
    #[derive(FromBytes, IntoBytes)]
    #[repr(C)]
    struct Pair(u16, u16);
    let mut pair = Pair(0, 0);
    pair.as_mut_bytes().copy_from_slice(&[1, 0, 0, 1]);
    check!(
        (pair.0, pair.1) == (1, 256),
        Pair::read_from_bytes(&[0; 3]).is_err()
    );
    Ok(())
}
