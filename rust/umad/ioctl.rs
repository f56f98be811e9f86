// SPDX-License-Identifier: GPL-2.0

//! The ioctls of `umadN`.

use crate::{
    abi::{self, Batch, Bits, RegisterExt, Vector},
    file::OpenFile,
    register::{read_register, read_register2, register, unregister},
    sys,
};
use core::mem::offset_of;
use kernel::{prelude::*, sync::Arc, uaccess::UserSlice};
use rdma::{
    agent,
    os::{fops::Ioctl, task},
};

pub(crate) fn handle(file: &Arc<OpenFile>, ioctl: Ioctl) -> Result<usize> {
    let argument = ioctl.argument;
    match ioctl.command {
        abi::SEND_BATCH => return each_of_batch(argument, |buffer, _| file.write(buffer.reader())),
        abi::RECV_BATCH => {
            return each_of_batch(argument, |buffer, is_first| {
                file.read(buffer.writer(), is_first && ioctl.may_block)
            });
        }
        abi::REGISTER_AGENT => register(file, argument, false, || read_register(ioctl))?,
        abi::REGISTER_AGENT2 => register(file, argument, true, || read_register2(argument))?,
        abi::REGISTER_AGENT_EXT => {
            let id_field = argument.wrapping_byte_add(offset_of!(RegisterExt, id));
            let read = || abi::read_sized(argument, offset_of!(RegisterExt, num_attrs));
            register(file, id_field, true, read)?;
        }
        abi::UNREGISTER_AGENT => unregister(file, abi::read::<u32, 4>(argument)?)?,
        abi::ENABLE_PKEY => {
            let has_had_agents = file.registering.lock();
            if *has_had_agents {
                return Err(EINVAL);
            }
            file.use_long_headers(true);
        }
        abi::QUERY_FEATURES => {
            abi::read_sized::<Bits>(argument, size_of::<Bits>())?;
            let own = sys::IB_MAD_FEATURE_BATCH | sys::IB_MAD_FEATURE_SEND_ERRORS;
            abi::write_field(argument, offset_of!(Bits, bits), own | agent::features())?;
        }
        abi::SET_FLAGS => match abi::read_sized::<Bits>(argument, size_of::<Bits>())?.bits {
            flags @ (0 | sys::IB_USER_MAD_SEND_ERRORS) => {
                file.with_state(|state| state.reports_send_errors = flags != 0);
            }
            _ => return Err(EINVAL),
        },
        _ => return Err(ENOTTY),
    }
    Ok(0)
}

/// Calls `transfer` on each buffer of a batch, with whether it is the first, until it fails or the
/// array of buffers cannot be read. Gives the number that succeeded, or the error if none did.
fn each_of_batch(
    argument: UserPtr,
    mut transfer: impl FnMut(UserSlice, bool) -> Result<usize>,
) -> Result<usize> {
    let batch: Batch = abi::read_sized(argument, size_of::<Batch>())?;
    if batch.count > sys::IB_USER_MAD_MAX_BATCH {
        return Err(E2BIG);
    }
    let mut next = UserPtr::from_addr(batch.vectors.try_into()?);
    for done in 0..batch.count as usize {
        let vector = abi::read::<Vector, { size_of::<Vector>() }>(next);
        let buffer = vector.and_then(|vector| abi::buffer(&vector));
        if let Err(error) =
            buffer.and_then(|(at, len)| transfer(UserSlice::new(at, len), done == 0))
        {
            return if done == 0 { Err(error) } else { Ok(done) };
        }
        next = next.wrapping_byte_add(size_of::<Vector>());
        task::yield_if_needed();
    }
    Ok(batch.count as usize)
}
