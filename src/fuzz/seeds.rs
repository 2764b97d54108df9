//! The inputs that the fuzz targets start from are made by tests.

use std::{env, fs, path::Path};

/// Puts each seed through `harness`. With `TAILCUT_WRITE_SEEDS` set, it is also saved for `target`.
pub(crate) fn try_seeds(
    target: &str,
    seeds: impl IntoIterator<Item = Vec<u8>>,
    harness: impl Fn(&[u8]),
) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("fuzz/seeds").join(target);
    for (nth, seed) in seeds.into_iter().enumerate() {
        harness(&seed);
        if env::var_os("TAILCUT_WRITE_SEEDS").is_some() {
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join(format!("{nth:02}")), seed).unwrap();
        }
    }
}
