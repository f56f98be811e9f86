// SPDX-License-Identifier: GPL-2.0

//! The protocol's state machines: the input is the script of the simulation.

#![no_main]

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    mad_sim::chaos::run(script);
});
