// SPDX-License-Identifier: GPL-2.0

//! File operations with `read`, `write` and `poll`, which `kernel::miscdevice` lacks.

use core::{marker::PhantomData, mem::ManuallyDrop};
use kernel::{
    bindings,
    error::{from_result, VTABLE_DEFAULT_ERROR},
    fs::{file::flags::O_NONBLOCK, File},
    prelude::*,
    sync::{poll::PollTable, Arc},
    uaccess::{UserSlice, UserSliceReader, UserSliceWriter},
};

/// Bits for [`Operations::poll`].
pub mod poll {
    use kernel::bindings;

    /// A read would not block.
    pub const READABLE: u32 = bindings::POLLIN | bindings::POLLRDNORM;
    /// A write would not block.
    pub const WRITABLE: u32 = bindings::POLLOUT | bindings::POLLWRNORM;
    /// The device has gone.
    pub const ERROR: u32 = bindings::POLLERR;
}

/// An ioctl.
#[derive(Clone, Copy)]
pub struct Ioctl {
    /// Its number.
    pub command: u32,
    /// Its argument.
    pub argument: UserPtr,
    /// A 32-bit program made it on a 64-bit kernel.
    pub is_compat: bool,
    /// The file is in blocking mode.
    pub may_block: bool,
}

/// An open file that is a stream: it has no position.
#[vtable]
pub trait Operations: Sized + Send + Sync + 'static {
    /// What all files of one device node share.
    type Node: Send + Sync + 'static;

    /// Opens the node.
    fn open(node: &Arc<Self::Node>, may_block: bool) -> Result<Arc<Self>>;

    /// The last descriptor has been closed.
    fn release(&self);

    /// Reads, and gives the number of bytes.
    fn read(&self, _to: UserSliceWriter, _may_block: bool) -> Result<usize> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Writes, and gives the number of bytes.
    fn write(&self, _from: UserSliceReader) -> Result<usize> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Registers for wake-ups, and gives the [`poll`] bits.
    fn poll(&self, _file: &File, _table: PollTable<'_>) -> u32 {
        build_error!(VTABLE_DEFAULT_ERROR)
    }

    /// Handles an ioctl.
    fn ioctl(&self, _ioctl: Ioctl) -> Result<usize> {
        build_error!(VTABLE_DEFAULT_ERROR)
    }
}

/// The C entry points for `T`. Each requires a file that [`Self::open`] has opened.
pub(super) struct Vtable<T>(PhantomData<T>);

/// `Some($function)` if `$condition` holds.
macro_rules! only_if {
    ($condition:expr, $function:expr) => {
        if $condition {
            Some($function)
        } else {
            None
        }
    };
}

impl<T: Operations> Vtable<T> {
    /// Every operation but `open`, which has to find its node.
    pub(super) const WITHOUT_OPEN: bindings::file_operations = bindings::file_operations {
        owner: kernel::own_module().as_ptr(),
        release: Some(Self::release),
        read: only_if!(T::HAS_READ, Self::read),
        write: only_if!(T::HAS_WRITE, Self::write),
        poll: only_if!(T::HAS_POLL, Self::poll),
        unlocked_ioctl: only_if!(T::HAS_IOCTL, Self::ioctl::<false>),
        compat_ioctl: only_if!(T::HAS_IOCTL, Self::ioctl::<true>),
        ..pin_init::zeroed()
    };

    /// # Safety
    ///
    /// The arguments must be those of an `open` call on a file with these operations.
    pub(super) unsafe fn open(
        node: &Arc<T::Node>,
        inode: *mut bindings::inode,
        file: *mut bindings::file,
    ) -> c_int {
        // SAFETY: The file is being opened, so nothing else uses it.
        from_result(|| unsafe {
            let state = T::open(node, Self::may_block(file))?;
            (*file).private_data = state.into_raw().cast_mut().cast();
            Ok(bindings::stream_open(inode, file))
        })
    }

    /// # Safety
    ///
    /// `file` must be valid.
    unsafe fn may_block(file: *mut bindings::file) -> bool {
        // SAFETY: The caller promises a valid file, and only its flags are read.
        unsafe { File::from_raw_file(file) }.flags() & O_NONBLOCK == 0
    }

    /// # Safety
    ///
    /// `file` must be open with these operations while the result is used.
    unsafe fn state(file: *mut bindings::file) -> ManuallyDrop<Arc<T>> {
        // SAFETY: `open` stored this `Arc`, and only `release` drops it.
        ManuallyDrop::new(unsafe { Arc::from_raw((*file).private_data.cast()) })
    }

    /// # Safety
    ///
    /// For the VFS alone, like the functions below.
    unsafe extern "C" fn release(_inode: *mut bindings::inode, file: *mut bindings::file) -> c_int {
        // SAFETY: The file was open, and this is its last operation.
        ManuallyDrop::into_inner(unsafe { Self::state(file) }).release();
        0
    }

    /// # Safety
    ///
    /// See [`Self::release`].
    unsafe extern "C" fn read(
        file: *mut bindings::file,
        buffer: *mut c_char,
        len: usize,
        _position: *mut bindings::loff_t,
    ) -> isize {
        // SAFETY: The VFS holds the file open during the call.
        let (state, may_block) = unsafe { (Self::state(file), Self::may_block(file)) };
        let to = UserSlice::new(UserPtr::from_ptr(buffer.cast()), len).writer();
        count(state.read(to, may_block))
    }

    /// # Safety
    ///
    /// See [`Self::release`].
    unsafe extern "C" fn write(
        file: *mut bindings::file,
        buffer: *const c_char,
        len: usize,
        _position: *mut bindings::loff_t,
    ) -> isize {
        let from = UserSlice::new(UserPtr::from_ptr(buffer.cast_mut().cast()), len).reader();
        // SAFETY: The VFS holds the file open during the call.
        count(unsafe { Self::state(file) }.write(from))
    }

    /// # Safety
    ///
    /// See [`Self::release`].
    unsafe extern "C" fn poll(file: *mut bindings::file, table: *mut bindings::poll_table) -> u32 {
        // SAFETY: The VFS holds the file open and the table valid during the call. A stream has no
        // position for `fdget_pos` to guard.
        unsafe { Self::state(file).poll(File::from_raw_file(file), PollTable::from_raw(table)) }
    }

    /// # Safety
    ///
    /// See [`Self::release`].
    unsafe extern "C" fn ioctl<const COMPAT: bool>(
        file: *mut bindings::file,
        command: c_uint,
        argument: c_ulong,
    ) -> c_long {
        // SAFETY: The VFS holds the file open during the call.
        let (state, may_block) = unsafe { (Self::state(file), Self::may_block(file)) };
        let address = if COMPAT {
            argument as u32 as usize
        } else {
            argument
        };
        count(state.ioctl(Ioctl {
            command,
            argument: UserPtr::from_addr(address),
            is_compat: COMPAT,
            may_block,
        }))
    }
}

#[inline]
fn count(result: Result<usize>) -> isize {
    result.map_or_else(|error| error.to_errno() as isize, |count| count as isize)
}
