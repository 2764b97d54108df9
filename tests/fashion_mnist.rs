//! A real dataset from a real S3 server, through the command, with every byte checked.

mod support;

use std::{collections::HashMap, path::Path};

use serde_json::Value;
use support::{
    BUCKET, fashion_mnist,
    minio::Minio,
    proxy::{Faults, Proxy},
};

const ENGINES: &[&str] = if cfg!(feature = "rocksdb") { &["sled", "rocksdb"] } else { &["sled"] };
const IMAGES: usize = 60_000;

fn tailcut(home: &Path, proxy: &Proxy, line: &str) -> Value {
    let output = assert_cmd::Command::new(env!("CARGO_BIN_EXE_tailcut"))
        .args(line.split(' '))
        .arg("--json")
        .current_dir(home)
        .env_clear()
        .envs(std::env::vars().filter(|(name, _)| name == "LD_LIBRARY_PATH"))
        .envs(proxy.variables())
        .env("HOME", home)
        .assert()
        .success();
    serde_json::from_slice(&output.get_output().stdout).unwrap()
}

#[test]
#[ignore = "needs MinIO and Fashion-MNIST; run scripts/test"]
fn fashion_mnist_is_warmed_and_read_for_two_epochs_on_each_engine() {
    let images = fashion_mnist::training_images();
    let originals: HashMap<&str, (u64, String)> = (images.iter())
        .map(|(key, bytes)| (&**key, (bytes.len() as u64, blake3::hash(bytes).to_string())))
        .collect();
    assert_eq!(originals.len(), IMAGES);
    let minio = Minio::start();
    minio.upload(BUCKET, images.iter().map(|(key, bytes)| (format!("train/{key}"), bytes.clone())));
    let proxy = Proxy::start(minio.address(), 0, Faults::default());

    for engine in ENGINES {
        let home = tempfile::tempdir().unwrap();
        let run = |line: &str| tailcut(home.path(), &proxy, line);
        let warmed = run(&format!("warm s3://{BUCKET}/train --engine {engine} --cache-size 1GiB"));
        for field in ["samples", "resident", "fetched"] {
            assert_eq!(warmed[field], IMAGES, "{field} in {warmed}");
        }

        proxy.reset();
        let report = run(&format!(
            "epoch s3://{BUCKET}/train --refresh never --epochs 2 --batch-size 256 --samples served"
        ));
        assert_eq!(proxy.gets(), 0);
        let served = std::fs::read_to_string(home.path().join("served")).unwrap();
        let served: Vec<Value> = served.lines().map(|line| line.parse().unwrap()).collect();
        assert_eq!(served.len(), 2 * IMAGES);
        for (epoch, lines) in served.chunks(IMAGES).enumerate() {
            assert_eq!(report["epochs"][epoch]["hits"], IMAGES);
            let mut due = originals.clone();
            for line in lines {
                let (size, hash) = due.remove(line["key"].as_str().unwrap()).expect("served twice");
                assert!(line["epoch"] == epoch && line["size"] == size && line["blake3"] == hash);
            }
        }
        assert!((0..100).any(|at| served[at]["key"] != served[IMAGES + at]["key"]));

        let (verified, status) = (run("verify"), run("status"));
        assert!(verified["checked"] == IMAGES && verified["damaged"] == 0, "{verified}");
        assert_eq!(status["engine"], *engine);
    }
}
