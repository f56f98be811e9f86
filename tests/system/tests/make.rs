// SPDX-License-Identifier: GPL-2.0

//! `make KDIR=DIR` refuses a kernel that cannot take the modules, in one sentence.

use std::{
    fs,
    path::Path,
    process::{Command, Output},
};

const CONFIG: &str = "include/config/auto.conf";
const VERSION: &str = "include/generated/uapi/linux/version.h";
const SOURCE: &str = "source/drivers/infiniband/core/device.c";
const METADATA: &str = "rust/libkernel.rmeta";
const SYMBOL: &str =
    "0x00000e12\tib_modify_mad\tdrivers/infiniband/core/ib_core\tEXPORT_SYMBOL\t\n";
const KBUILD: &str = "modules:\n\t@echo reached Kbuild; touch $(MO)/modules.order; \
    mkdir -p $(MO)/rust/mad; touch $(MO)/rust/mad/.glue.o.cmd; \
    cp built.symvers $(MO)/Module.symvers\n";

fn version(major: u32, minor: u32) -> String {
    format!("#define LINUX_VERSION_MAJOR {major}\n#define LINUX_VERSION_PATCHLEVEL {minor}\n")
}

fn version_line(compiler: &str) -> String {
    let output = Command::new(compiler).arg("--version").output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    text.lines().next().unwrap().into()
}

fn config() -> String {
    format!(
        "CONFIG_X86_64=y\nCONFIG_RUST=y\nCONFIG_INFINIBAND=m\n\
         CONFIG_CC_VERSION_TEXT={}\nCONFIG_RUSTC_VERSION_TEXT={}\n",
        version_line("gcc"),
        version_line("rustc")
    )
}

/// Runs make on a kernel folder that is good but for one file, which is changed or missing.
fn make_with(changed: &str, text: Option<&str>) -> Output {
    make_on((7, 3), changed, text)
}

fn make_on((major, minor): (u32, u32), changed: &str, text: Option<&str>) -> Output {
    let kernel = tempfile::tempdir().unwrap();
    let config = config();
    let good = [
        (CONFIG, &*config),
        (VERSION, &version(major, minor)),
        (SOURCE, ""),
        (METADATA, ""),
        ("Module.symvers", SYMBOL),
        ("built.symvers", SYMBOL),
        ("scripts/Makefile.build", "srcroot"),
        ("Makefile", KBUILD),
    ];
    for (name, usual) in good {
        if let Some(text) = if name == changed { text } else { Some(usual) } {
            let file = kernel.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
    }
    let kernel = kernel.path().display();
    Command::new("make")
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../.."))
        .env_remove("MAKEFLAGS")
        .args([format!("KDIR={kernel}"), format!("BUILD={kernel}/out")])
        .output()
        .unwrap()
}

fn assert_refused(changed: &str, text: Option<&str>, cause: &str) {
    assert_refusal(make_with(changed, text), cause);
}

fn assert_refusal(output: Output, cause: &str) {
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && output.stdout.is_empty());
    assert_eq!(message.lines().count(), 1, "{message}");
    assert!(message.contains(cause), "{message}");
}

#[test]
fn a_good_kernel_is_built_against() {
    let output = make_with("", None);
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("reached Kbuild"));
}

#[test]
fn a_kernel_without_rust_is_refused() {
    let config = config().replace("CONFIG_RUST=y\n", "");
    assert_refused(CONFIG, Some(&config), "needs CONFIG_RUST=y");
    assert_refused(METADATA, None, "lacks its Rust metadata");
}

#[test]
fn a_kernel_without_ib_core_as_a_module_is_refused() {
    for (option, cause) in [("BAND=y", "built in"), ("BAND=n", "no InfiniBand support")] {
        assert_refused(CONFIG, Some(&config().replace("BAND=m", option)), cause);
    }
}

#[test]
fn a_kernel_without_sources_is_refused() {
    assert_refused(SOURCE, None, "lacks its sources");
}

#[test]
fn another_version_is_refused() {
    for (major, minor) in [(6, 3), (6, 1), (7, 1), (7, 30)] {
        let cause = format!("is Linux {major}.{minor}, and");
        assert_refused(VERSION, Some(&version(major, minor)), &cause);
    }
}

#[test]
fn an_unprepared_folder_is_refused() {
    assert_refused(CONFIG, None, "not a prepared kernel build folder");
    assert_refused("Module.symvers", None, "lacks Module.symvers");
}

#[test]
fn another_architecture_is_refused() {
    let config = config().replace("X86_64", "PPC64");
    assert_refused(CONFIG, Some(&config), "neither x86-64 nor");
}

#[test]
fn a_missing_symbol_or_another_crc_fails_the_build() {
    for built in [String::new(), SYMBOL.replace("e12", "e13")] {
        let output = make_with("built.symvers", Some(&built));
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success());
        assert!(message.contains("such as ib_modify_mad,"), "{message}");
    }
}

#[test]
fn a_kernel_that_cannot_take_the_crates_is_refused() {
    for (option, cause) in [
        ("RANDSTRUCT", "CONFIG_RANDSTRUCT=y"),
        ("CFI_CLANG", "CONFIG_CFI_CLANG=y"),
        ("KASAN", "CONFIG_KASAN=y"),
        ("OBJTOOL", "CONFIG_X86_KERNEL_IBT=y"),
    ] {
        let config = config().replace("CONFIG_RUST=", &format!("CONFIG_{option}="));
        assert_refusal(make_on((6, 12), CONFIG, Some(&config)), cause);
    }
}

#[test]
fn another_compiler_is_refused() {
    for (option, compiler) in [("CC", "gcc"), ("RUSTC", "rustc")] {
        let text = format!("{option}_VERSION_TEXT={}", version_line(compiler));
        let config = config().replace(&text, &format!("{option}_VERSION_TEXT={compiler} 1.0"));
        let cause = format!("was built with \"{compiler} 1.0\"");
        assert_refused(CONFIG, Some(&config), &cause);
    }
}
