//! What disks and people do to a cache folder while it is in use.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::FileExt,
    path::Path,
};

use super::{Site, values};
use crate::user::{eventually, walk};

/// Does the `nth` harm, and says what it was. Each kind comes within twenty.
pub fn strike(site: &mut Site, nth: u64, ballast: Option<&Path>) -> &'static str {
    match (nth % 20, ballast) {
        (10, _) => {
            values::allow_old_ones(site);
            site.saves.rescue(&site.user);
            // It fails when a process has made a new file meanwhile.
            eventually("the folder is gone", || fs::remove_dir_all(&site.cache).is_ok());
            "folder deleted"
        }
        (14, Some(ballast)) => {
            let mut zeroes = io::repeat(0).take(1 << 30);
            let filled = File::create(ballast).and_then(|mut it| io::copy(&mut zeroes, &mut it));
            assert_eq!(filled.unwrap_err().kind(), io::ErrorKind::StorageFull);
            "disk filled"
        }
        (18, Some(ballast)) => {
            let _ = fs::remove_file(ballast);
            "disk emptied"
        }
        _ => harm_a_file(site, nth).unwrap_or("file gone first"),
    }
}

fn harm_a_file(site: &mut Site, nth: u64) -> Option<&'static str> {
    let part = if site.random.below(3) == 0 { "catalogue" } else { "data" };
    let mut paths = walk(&site.cache);
    paths.retain(|path| {
        path.strip_prefix(&site.cache).unwrap().to_str().unwrap().starts_with(part)
            && path.metadata().is_ok_and(|found| found.is_file() && found.len() > 0)
    });
    let path = paths.get(site.random.below(paths.len().max(1) as u64) as usize)?;
    if part == "catalogue" {
        values::allow_old_ones(site);
    }
    let file = File::options().read(true).write(true).open(path).ok()?;
    let len = file.metadata().ok()?.len();
    // Headers are small, and matter most.
    let within = if site.random.below(4) == 0 { len.min(80) } else { len };
    let at = site.random.below(within.max(1));
    match nth % 3 {
        0 => file.set_len(at).ok().map(|()| "files cut short"),
        1 => {
            let zeroes = vec![0; (len - at).min(4096) as usize];
            file.write_all_at(&zeroes, at).ok().map(|()| "torn writes")
        }
        _ => {
            let mut byte = [0];
            file.read_exact_at(&mut byte, at).ok()?;
            file.write_all_at(&[byte[0] ^ 1 << site.random.below(8)], at)
                .ok()
                .map(|()| "flipped bits")
        }
    }
}
