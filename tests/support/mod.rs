//! Servers for tests and benchmarks. All of them listen on loopback and stop when dropped.

// Each test and benchmark uses its own part of this.
#![allow(dead_code)]

pub mod certificates;
pub mod fashion_mnist;
pub mod hub;
#[cfg(feature = "cloud")]
pub mod minio;
#[cfg(feature = "cloud")]
pub mod programs;
pub mod proxy;
pub mod service;
pub mod store;
#[cfg(feature = "group")]
pub mod valkey;
pub mod web;
mod wire;

use std::collections::BTreeMap;

/// The bucket that [`store::Store`] has and [`minio::Minio`] starts with.
pub const BUCKET: &str = "bucket";
pub const ACCESS_KEY: &str = "dummy";
pub const SECRET_KEY: &str = "dummy-secret-key";
pub const GOOGLE_TOKEN: &str = "dummy-bearer-token";
pub const AZURE_KEY: &str = "ZHVtbXktYXp1cmUta2V5";

/// Points S3, GCS and Azure clients at `endpoint` with made-up credentials, and away from the
/// user's own settings and any metadata service. It serves as `Settings::options` and as the
/// argument of `Command::envs`; an empty value hides a variable.
pub fn variables(endpoint: &str) -> BTreeMap<String, String> {
    [
        ("AWS_ENDPOINT_URL", endpoint),
        ("AWS_ENDPOINT_URL_S3", ""),
        ("AWS_ACCESS_KEY_ID", ACCESS_KEY),
        ("AWS_SECRET_ACCESS_KEY", SECRET_KEY),
        ("AWS_SESSION_TOKEN", ""),
        ("AWS_REGION", "us-east-1"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
        ("AWS_PROFILE", ""),
        ("AWS_DEFAULT_PROFILE", ""),
        ("AWS_CONFIG_FILE", "/dev/null"),
        ("AWS_SHARED_CREDENTIALS_FILE", "/dev/null"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", ""),
        ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", ""),
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", ""),
        ("AWS_SKIP_SIGNATURE", ""),
        ("AWS_CA_BUNDLE", ""),
        ("AWS_USE_FIPS_ENDPOINT", ""),
        ("GOOGLE_BASE_URL", endpoint),
        ("GOOGLE_BEARER_TOKEN", GOOGLE_TOKEN),
        ("AZURE_STORAGE_ENDPOINT", endpoint),
        ("AZURE_STORAGE_ACCOUNT_NAME", "dummy"),
        ("AZURE_STORAGE_ACCOUNT_KEY", AZURE_KEY),
    ]
    .into_iter()
    .map(|(name, value)| (name.to_owned(), value.to_owned()))
    .collect()
}

/// `length` bytes that depend on `key` alone, so that a test can check what it reads.
pub fn bytes_of(key: &str, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    blake3::Hasher::new().update(key.as_bytes()).finalize_xof().fill(&mut bytes);
    bytes
}
