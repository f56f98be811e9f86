// SPDX-License-Identifier: GPL-2.0

//! Builds the 32-bit program that the suite carries.

use std::{env, path::PathBuf, process::Command};

fn main() {
    const SOURCE: &str = "suite/echo32.c";
    println!("cargo::rerun-if-changed={SOURCE}");
    let program = PathBuf::from(env::var_os("OUT_DIR").unwrap()).join("echo32");
    let gcc = Command::new("gcc")
        .args(["-m32", "-O", "-Wall", "-Werror", SOURCE, "-o"])
        .arg(program)
        .status();
    assert!(
        gcc.is_ok_and(|status| status.success()),
        "gcc -m32 failed: install gcc-14-multilib"
    );
}
