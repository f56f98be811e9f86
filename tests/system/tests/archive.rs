// SPDX-License-Identifier: GPL-2.0

//! The commands go on when a series of kernels leaves Debian's archive.

use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Output},
};
use tempfile::TempDir;

/// Answers `madison NAME...` from the file `archive`.
const APT_CACHE: &str = r#"#!/bin/sh
for name; do grep -F -e "${name%:*} |" "${0%/*}/archive"; done
exit 0
"#;
const APT_GET: &str = "#!/bin/sh\ntest -f \"${0%/*}/archive\"\n";

/// An empty cache, and stand-ins for apt.
struct Machine(TempDir);

impl Machine {
    /// The archive has the source of every series, and the binary packages of these.
    fn with(complete: &[&str]) -> Self {
        let mut archive = String::new();
        for series in ["6.12", "7.2", "7.3"] {
            let mut names = vec![format!("linux-source-{series}")];
            if complete.contains(&series) {
                names.push(format!("linux-image-{series}.1+deb13-amd64-unsigned"));
                names.push(format!("linux-headers-{series}.1+deb13-amd64"));
            }
            archive.extend(
                names
                    .iter()
                    .map(|name| format!("{name} | {series}.1-1 | main\n")),
            );
        }
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("archive"), archive).unwrap();
        for (name, text) in [("apt-cache", APT_CACHE), ("apt-get", APT_GET)] {
            let file = folder.path().join(name);
            fs::write(&file, text).unwrap();
            fs::set_permissions(file, fs::Permissions::from_mode(0o755)).unwrap();
        }
        Self(folder)
    }

    fn run(&self, kernel: &str, arguments: &[&str]) -> Output {
        let folder = self.0.path().display();
        Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../scripts/env/kernel"))
            .args(arguments)
            .env("PATH", format!("{folder}:{}", env::var("PATH").unwrap()))
            .env("IB_MAD_KERNELS", self.0.path())
            .envs([("KERNEL", kernel), ("ARCH", ""), ("FLAVOUR", "")])
            .output()
            .unwrap()
    }

    fn lines(&self, kernel: &str, option: &str) -> Vec<String> {
        let output = self.run(kernel, &[option]);
        assert!(output.status.success(), "{output:?}");
        let text = String::from_utf8(output.stdout).unwrap();
        text.lines().map(Into::into).collect()
    }

    /// Where our modules for `KERNEL=newest` are built.
    fn newest(&self) -> String {
        self.lines("newest", "--where").remove(1)
    }

    fn cache(&self, series: &str) {
        let folder = self.0.path().join(series);
        fs::create_dir(&folder).unwrap();
        fs::write(folder.join("release"), series).unwrap();
    }
}

/// One test, because a script cannot be run while another thread's child has it open for writing.
#[test]
fn commands_go_on_with_the_series_that_remain() {
    for (series, newest) in [
        (&["6.12", "7.2", "7.3"][..], "build/7.3"),
        (&["6.12", "7.3"], "build/7.3"),
        (&["6.12", "7.2"], "build/7.2"),
        (&["6.12"], "build"),
    ] {
        let machine = Machine::with(series);
        assert_eq!(machine.newest(), newest);
        assert_eq!(machine.lines("", "--series"), series);
    }

    let machine = Machine::with(&["6.12", "7.2"]);
    let refusal = machine.run("7.3", &[]);
    let message = String::from_utf8_lossy(&refusal.stderr);
    assert!(!refusal.status.success());
    assert!(message.ends_with("remain: 6.12 7.2\n"), "{message}");

    // What is in the cache needs no archive.
    machine.cache("7.2");
    fs::remove_file(machine.0.path().join("archive")).unwrap();
    assert_eq!(machine.newest(), "build/7.2");
    machine.cache("7.3");
    assert_eq!(machine.newest(), "build/7.3");
}
