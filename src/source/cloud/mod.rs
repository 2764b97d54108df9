//! Stores behind HTTP: S3, Google Cloud Storage, Azure, the Hub and plain web servers.
//!
//! `object_store` finds credentials, and addresses and signs each request. The answer is judged
//! here, because its own reading drops what the promises rest on: the status and error code that
//! tell an expired token from a busy store, and the final `/` that tells a folder from a sample.

mod account;
mod answer;
mod aws;
mod azure;
mod bucket;
mod call;
mod credentials;
mod google;
mod hub;
mod listing;
mod multipart;
mod page;
mod page_retry;
mod rate_limits;
mod redirects;
mod refusal;
mod sign_in;
mod tls;
mod transport;
mod variables;
mod web;
mod write;
mod xml;

pub(super) use self::{bucket::Bucket, hub::Hub, web::Web};
