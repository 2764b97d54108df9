//! Google Cloud Storage's settings.

use std::sync::Arc;

use http::HeaderValue;
use object_store::{
    StaticCredentialProvider,
    gcp::{GcpCredential, GoogleCloudStorageBuilder, GoogleConfigKey as Key},
};

use super::{
    account::{CloudAccount, Signature},
    credentials::{Renewable, Renewing, google::CredentialsFile},
    transport::{Transport, no_retries},
    variables::{Variables, endpoint},
};
use crate::{Error, Result, source::address::BucketUrl};

/// These go before the application default credentials.
const OWN: [&str; 4] = [
    "GOOGLE_SERVICE_ACCOUNT",
    "GOOGLE_SERVICE_ACCOUNT_PATH",
    "GOOGLE_SERVICE_ACCOUNT_KEY",
    "GOOGLE_BEARER_TOKEN",
];

pub(super) const SOURCES: &str = "set GOOGLE_APPLICATION_CREDENTIALS, run \"gcloud auth application-default \
    login\", use the instance's service account, or set GOOGLE_SKIP_SIGNATURE=true for a public \
    bucket";

pub(super) fn account(
    address: &BucketUrl,
    variables: &Variables,
    idle_connections: usize,
) -> Result<CloudAccount> {
    let transport = Transport::new(idle_connections, variables)?;
    let mut is_anonymous = variables.is_on("GOOGLE_SKIP_SIGNATURE");
    let mut builder = GoogleCloudStorageBuilder::new();
    for (key, value) in variables.known::<Key>("GOOGLE_")? {
        builder = builder.with_config(key, value);
    }
    let at = if let Some(text) = variables.get("GOOGLE_BASE_URL") {
        Some(endpoint(text, "GOOGLE_BASE_URL")?)
    } else if let Some(host) = variables.get("STORAGE_EMULATOR_HOST") {
        // As in Google's own libraries, an emulator gets no credentials.
        (builder, is_anonymous) = (builder.with_skip_signature(true), true);
        let scheme = if host.contains("://") { "" } else { "http://" };
        Some(endpoint(&format!("{scheme}{host}"), "STORAGE_EMULATOR_HOST")?)
    } else {
        endpoint_in_key(variables).map(|text| endpoint(&text, "gcs_base_url")).transpose()?
    };
    if let Some(at) = &at {
        builder = builder.with_config(Key::BaseUrl, at);
    }
    builder = builder
        .with_bucket_name(&address.bucket)
        .with_retry(no_retries())
        .with_http_connector(transport.clone());
    let file = match is_anonymous || variables.first(&OWN).is_some() {
        true => None,
        false => CredentialsFile::find(variables)?,
    };
    if let Some(file) = &file {
        builder = builder.with_application_credentials(&file.path);
    } else if is_anonymous {
        // Or it would read gcloud's file, and refuse the kinds that it does not know.
        let none = StaticCredentialProvider::new(GcpCredential { bearer: String::new() });
        builder = builder.with_credentials(Arc::new(none));
    }
    let build = |builder: GoogleCloudStorageBuilder| {
        builder.build().map_err(|cause| variables.rejected(&address.url, cause))
    };
    let credentials = match file.as_ref().and_then(|file| file.exchanged(variables, &transport)) {
        Some(tokens) => tokens,
        None => {
            Renewing::around(build(builder.clone())?.credentials().clone(), &transport, SOURCES)
        }
    };
    let project = (variables
        .first(&["GOOGLE_CLOUD_QUOTA_PROJECT", "CLOUDSDK_BILLING_QUOTA_PROJECT"]))
    .or(file.as_ref().and_then(|file| file.quota_project_id.as_deref()))
    .filter(|project| !is_anonymous && !project.is_empty());
    let project = project.map(HeaderValue::from_str).transpose().map_err(|_| {
        Error::invalid(
            "GOOGLE_CLOUD_QUOTA_PROJECT, or quota_project_id, is no project's id; set it again",
        )
    })?;
    Ok(CloudAccount {
        signer: Box::new(build(builder.with_credentials(credentials.clone()))?),
        at,
        transport,
        credentials: (!is_anonymous).then_some(credentials as Arc<dyn Renewable>),
        signature: Signature::Bearer { project },
        checksums: false,
        has_a_region: true,
    })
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
