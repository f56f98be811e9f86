// SPDX-License-Identifier: GPL-2.0

//! Modules that one test needs. Other tests unload `ib_core`, so none may stay behind.

use std::process::Command;

/// A module of `/modules/tests`, which is loaded until this is dropped.
pub struct TestModule(&'static str);

impl TestModule {
    pub fn load(name: &'static str) -> Self {
        let path = format!("/modules/tests/{name}.ko");
        assert!(Command::new("insmod").arg(path).status().unwrap().success());
        Self(name)
    }
}

impl Drop for TestModule {
    fn drop(&mut self) {
        let status = Command::new("rmmod").arg(self.0).status();
        assert!(status.is_ok_and(|status| status.success()) || std::thread::panicking());
    }
}
