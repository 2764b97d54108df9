//! A real dataset from a real S3 server, through the command, with every byte checked.

mod support;

use std::{collections::HashMap, path::Path};

use serde_json::Value;
use support::{BUCKET, fashion_mnist, minio::Minio};

/// Each engine with the folder that it reads. No sample passes through an engine, so the second
/// takes one class of the ten.
const RUNS: [(&str, &str); 2] = [("sled", ""), ("rocksdb", "bag/")];

/// Every fifth image. All of them take MinIO minutes, and `TAILCUT_TEST_ALL_IMAGES` asks for that.
fn images() -> Vec<(String, Vec<u8>)> {
    let images = fashion_mnist::training_images();
    assert_eq!(images.len(), 60_000);
    let step = if std::env::var_os("TAILCUT_TEST_ALL_IMAGES").is_some() { 1 } else { 5 };
    images.into_iter().step_by(step).collect()
}

fn tailcut(home: &Path, minio: &Minio, line: &str) -> Value {
    let output = assert_cmd::Command::new(env!("CARGO_BIN_EXE_tailcut"))
        .args(line.split(' '))
        .arg("--json")
        .current_dir(home)
        .env_clear()
        .envs(std::env::vars().filter(|(name, _)| name == "LD_LIBRARY_PATH"))
        .envs(minio.variables())
        .env("HOME", home)
        .assert()
        .success();
    serde_json::from_slice(&output.get_output().stdout).unwrap()
}

#[test]
#[ignore = "needs MinIO and Fashion-MNIST; run scripts/test"]
fn fashion_mnist_is_warmed_and_read_for_two_epochs_on_each_engine() {
    let (images, minio) = (images(), Minio::start());
    minio.upload(BUCKET, images.iter().map(|(key, bytes)| (format!("train/{key}"), bytes.clone())));

    for (engine, folder) in RUNS.into_iter().take(1 + cfg!(feature = "rocksdb") as usize) {
        let originals: HashMap<&str, (u64, String)> = (images.iter())
            .filter_map(|(key, bytes)| Some((key.strip_prefix(folder)?, bytes)))
            .map(|(key, bytes)| (key, (bytes.len() as u64, blake3::hash(bytes).to_string())))
            .collect();
        let (dataset, count) = (format!("s3://{BUCKET}/train/{folder}"), originals.len());
        let home = tempfile::tempdir().unwrap();
        let run = |line: &str| tailcut(home.path(), &minio, line);
        let warmed = run(&format!("warm {dataset} --engine {engine} --cache-size 1GiB"));
        for field in ["samples", "resident", "fetched"] {
            assert_eq!(warmed[field], count, "{field} in {warmed}");
        }

        let report = run(&format!(
            "epoch {dataset} --refresh never --epochs 2 --batch-size 256 --samples served"
        ));
        let served = std::fs::read_to_string(home.path().join("served")).unwrap();
        let served: Vec<Value> = served.lines().map(|line| line.parse().unwrap()).collect();
        assert_eq!(served.len(), 2 * count);
        for (epoch, lines) in served.chunks(count).enumerate() {
            assert_eq!(report["epochs"][epoch]["hits"], count);
            let mut due = originals.clone();
            for line in lines {
                let (size, hash) = due.remove(line["key"].as_str().unwrap()).expect("served twice");
                assert!(line["epoch"] == epoch && line["size"] == size && line["blake3"] == hash);
            }
        }
        assert!((0..100).any(|at| served[at]["key"] != served[count + at]["key"]));

        let (verified, status) = (run("verify"), run("status"));
        assert!(verified["checked"] == count && verified["damaged"] == 0, "{verified}");
        assert_eq!(status["engine"], engine);
    }
}
