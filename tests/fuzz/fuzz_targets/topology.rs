// SPDX-License-Identifier: GPL-2.0

//! The topology parser: whatever it accepts, it can print and read again.

#![no_main]

use tavor::Topology;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(topology) = Topology::parse(&String::from_utf8_lossy(bytes)) {
        let again = Topology::parse(&topology.to_string()).expect("its own output");
        assert_eq!(again.link_count(), topology.link_count());
        let guids = |topology: &Topology| Vec::from_iter(topology.replaced().iter().map(|ca| ca.0));
        assert_eq!(guids(&again), guids(&topology));
    }
});
