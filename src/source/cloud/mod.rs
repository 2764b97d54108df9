//! Stores behind HTTP: S3, Google Cloud Storage, Azure and plain web servers.
//!
//! `object_store` finds credentials, and addresses and signs each request. The answer is judged
//! here, because its own reading drops what the promises rest on: the status and error code that
//! tell an expired token from a busy store, and the final `/` that tells a folder from a sample.

mod account;
mod answer;
mod aws;
mod aws_keys;
mod aws_profile;
mod azure;
mod bucket;
mod call;
mod google;
mod listing;
mod multipart;
mod page;
mod refusal;
mod sign_in;
mod transport;
mod variables;
mod web;
mod write;
mod xml;

pub(super) use self::{bucket::Bucket, web::Web};
