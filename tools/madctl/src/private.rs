// SPDX-License-Identifier: GPL-2.0

//! Output files that only their user can read.

use std::{
    fs::{self, File, Permissions},
    io::{stdout, Result},
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::{fchown, OpenOptionsExt, PermissionsExt},
    },
    path::Path,
};

const MODE: u32 = 0o600;

/// Whether a file name stands for the standard output.
pub fn is_stdout(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// The standard output, without a buffer.
pub fn raw_stdout() -> Result<File> {
    Ok(stdout().as_fd().try_clone_to_owned()?.into())
}

fn create_new(path: &Path) -> Result<File> {
    File::options()
        .write(true)
        .create_new(true)
        .mode(MODE)
        .open(path)
}

fn make_private(file: &File) -> Result<()> {
    fchown(file, Some(nix::unistd::geteuid().as_raw()), None)?;
    file.set_permissions(Permissions::from_mode(MODE))
}

/// Opens an empty file, a pipe or a device, or with `-` the standard output.
///
/// An earlier file is replaced by a new one, because others may have it open or have links to it.
pub fn create(path: &Path) -> Result<File> {
    if is_stdout(path) {
        let file = raw_stdout()?;
        if file.metadata()?.is_file() {
            // The caller has chosen and opened this file, which may be another user's.
            _ = file.set_permissions(Permissions::from_mode(MODE));
        }
        return Ok(file);
    } else if let Ok(file) = create_new(path) {
        return Ok(file);
    }
    // The kernel follows any symbolic links, and so applies its own rules to them.
    let mut options = File::options();
    let old = options.write(true).create(true).mode(MODE).open(path)?;
    if !old.metadata()?.is_file() {
        return Ok(old);
    }
    let real = fs::read_link(format!("/proc/self/fd/{}", old.as_raw_fd()));
    match real.and_then(|real| fs::remove_file(&real).map(|()| real)) {
        Ok(real) => create_new(&real),
        // It is a mount point, or its folder is not ours to change.
        Err(_) => make_private(&old)
            .and_then(|()| old.set_len(0))
            .map(|()| old),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Read, Write};

    #[test]
    fn f50_those_who_could_read_an_earlier_file_cannot_read_the_new_one() {
        let dir = tempfile::tempdir().unwrap();
        let [path, link, symlink] = ["a", "b", "c"].map(|name| dir.path().join(name));
        std::os::unix::fs::symlink(&path, &symlink).unwrap();
        for name in [&path, &symlink] {
            fs::write(&path, "old").unwrap();
            fs::set_permissions(&path, Permissions::from_mode(0o666)).unwrap();
            fs::hard_link(&path, &link).unwrap();
            let (mut spy, mut seen) = (File::open(&path).unwrap(), String::new());

            create(name).unwrap().write_all(b"secret").unwrap();
            assert_eq!(fs::read(name).unwrap(), b"secret");
            assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, MODE);
            spy.read_to_string(&mut seen).unwrap();
            assert_eq!([seen, fs::read_to_string(&link).unwrap()], ["old"; 2]);
            fs::remove_file(&link).unwrap();
        }
        assert!(symlink.is_symlink());
    }
}
