//! A program that embeds the cache and replaces local values. It is this test program, run again.

use std::{env, fs, path::Path, process::Command};

use tailcut::blocking::Cache;

use super::{CAPACITY, Site};
use crate::support::bytes_of;

/// Names the cache folder. The program keeps its own notes in its working directory.
pub const FOLDER: &str = "TAILCUT_TEST_VALUES";
/// Present once the catalogue has been damaged, after which its engine may go back in time.
const OLD_ONES: &str = "old-values-allowed";
const KEYS: u8 = 6;
const PUTS: u8 = 30;

pub fn command(site: &Site) -> Command {
    let mut command = site.user.command_of(&env::current_exe().unwrap(), "--nocapture");
    command.arg("kills_and_damage_cost_no_byte_and_need_no_repair_on_sled");
    command.env(FOLDER, &site.cache);
    command
}

pub fn allow_old_ones(site: &Site) {
    site.user.write(OLD_ONES, "");
}

fn value(key: u8, version: u64) -> Vec<u8> {
    [&version.to_le_bytes()[..], &bytes_of(&format!("{key} {version}"), 3000)].concat()
}

/// A value is missing, or whole and no older than the last that was confirmed.
pub fn work(folder: &Path) {
    let engine = env::var("TAILCUT_ENGINE").unwrap().parse().unwrap();
    let cache = Cache::builder(folder).engine(engine).capacity(CAPACITY).open().unwrap();
    for key in (0..PUTS).map(|nth| nth % KEYS) {
        // The version is the note's length, which changes in one step.
        let note = fs::File::options().create(true).append(true).open(format!("value-{key}"));
        let note = note.unwrap();
        let confirmed = note.metadata().unwrap().len();
        if let Some(found) = cache.get([key]).unwrap() {
            let version = u64::from_le_bytes(*found.first_chunk().unwrap());
            assert!(found == value(key, version), "value {key} has wrong bytes");
            assert!(version >= confirmed || Path::new(OLD_ONES).exists(), "value {key} is old");
        }
        if cache.put([key], value(key, confirmed + 1)).is_ok() {
            note.set_len(confirmed + 1).unwrap();
        }
    }
    cache.close();
}
