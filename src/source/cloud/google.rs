//! Google Cloud Storage's settings.

use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as Key};

use super::{
    account::{CloudAccount, Signature},
    transport::{Transport, no_retries},
    variables::{Variables, endpoint},
};
use crate::{Result, source::address::BucketUrl};

pub(super) const SOURCES: &str = "set GOOGLE_APPLICATION_CREDENTIALS, run \"gcloud auth application-default \
    login\", use the instance's service account, or set GOOGLE_SKIP_SIGNATURE=true for a public \
    bucket";

pub(super) fn account(
    address: &BucketUrl,
    variables: &Variables,
    transport: &Transport,
) -> Result<CloudAccount> {
    let mut builder = GoogleCloudStorageBuilder::new();
    for (key, value) in variables.known::<Key>("GOOGLE_")? {
        builder = builder.with_config(key, value);
    }
    let at = if let Some(text) = variables.get("GOOGLE_BASE_URL") {
        Some(endpoint(text, "GOOGLE_BASE_URL")?)
    } else if let Some(host) = variables.get("STORAGE_EMULATOR_HOST") {
        // As in Google's own libraries, an emulator gets no credentials.
        builder = builder.with_skip_signature(true);
        let scheme = if host.contains("://") { "" } else { "http://" };
        Some(endpoint(&format!("{scheme}{host}"), "STORAGE_EMULATOR_HOST")?)
    } else {
        endpoint_in_key(variables).map(|text| endpoint(&text, "gcs_base_url")).transpose()?
    };
    if let Some(at) = &at {
        builder = builder.with_config(Key::BaseUrl, at);
    }
    let signer = builder
        .with_bucket_name(&address.bucket)
        .with_retry(no_retries())
        .with_http_connector(transport.clone())
        .build()
        .map_err(|cause| variables.rejected(&address.url, cause))?;
    let signature = Signature::Bearer;
    Ok(CloudAccount { signer: Box::new(signer), at, keys: None, signature, checksums: false })
}

/// `object_store` lets a service account's key name an endpoint, which the store's name must show.
fn endpoint_in_key(variables: &Variables) -> Option<String> {
    let key = match variables.first(&["GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH"]) {
        Some(path) => std::fs::read_to_string(path).ok()?,
        None => variables.get("GOOGLE_SERVICE_ACCOUNT_KEY")?.to_owned(),
    };
    let key: serde_json::Value = serde_json::from_str(&key).ok()?;
    Some(key.get("gcs_base_url")?.as_str()?.to_owned())
}
