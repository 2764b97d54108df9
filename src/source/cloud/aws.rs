//! S3's settings, from the variables and `~/.aws`.

use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};

use super::{
    account::{CloudAccount, Signature},
    aws_keys::{KeySource, Keys},
    aws_profile::Profile,
    transport::{Transport, no_retries},
    variables::{Variables, endpoint, label},
};
use crate::{Error, Result, source::address::BucketUrl};

pub(super) fn account(
    address: &BucketUrl,
    variables: &Variables,
    transport: &Transport,
) -> Result<CloudAccount> {
    let anonymous = variables.is_on("AWS_SKIP_SIGNATURE");
    let has_keys = anonymous || variables.get("AWS_ACCESS_KEY_ID").is_some();
    let named_endpoint =
        variables.first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]);
    let profile = match Profile::read(variables) {
        // A job that brings all it needs should not depend on the state of a home folder. Any other
        // might go to Amazon, with keys and data that the profile meant for another store.
        Err(_) if has_keys && named_endpoint.is_some() => Profile::default(),
        Err(error) if has_keys => {
            let way_out = "to do without the profile, set AWS_ENDPOINT_URL";
            return Err(Error::new(error.kind(), format_args!("{error}; {way_out}")));
        }
        profile => profile?,
    };
    let mut builder = AmazonS3Builder::new();
    for (key, value) in variables.known::<Key>("AWS_")? {
        // Keys go through `Keys`, which checks them.
        if !matches!(key, Key::AccessKeyId | Key::SecretAccessKey | Key::Token) {
            builder = builder.with_config(key, value);
        }
    }
    let region = variables.first(&["AWS_REGION", "AWS_DEFAULT_REGION"]).or(profile.get("region"));
    let region = label(region.unwrap_or("us-east-1"), "AWS_REGION")?;
    builder = builder
        .with_region(region)
        .with_bucket_name(&address.bucket)
        .with_retry(no_retries())
        .with_http_connector(transport.clone());

    let at = named_endpoint
        .map(|text| endpoint(text, "AWS_ENDPOINT_URL"))
        .or_else(|| Some(endpoint(profile.get("endpoint_url")?, "the AWS profile's endpoint_url")))
        .transpose()?;
    if let Some(at) = &at {
        builder = builder.with_config(Key::S3Endpoint, at);
    }
    if let Some(text) =
        variables.first(&["AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT"])
    {
        builder = builder.with_metadata_endpoint(endpoint(text, "the metadata endpoint")?);
    }

    let own = KeySource::find(variables, &profile).is_some() || !has_role(variables);
    let keys = (own && !anonymous).then(|| Arc::new(Keys::new(variables.clone())));
    if let Some(keys) = &keys {
        builder = builder.with_credentials(keys.clone());
    }
    let signer = builder.build().map_err(|cause| variables.rejected(&address.url, cause))?;
    let signature =
        Signature::Aws { credentials: signer.credentials().clone(), region: region.into() };
    let checksums = (variables.get("AWS_REQUEST_CHECKSUM_CALCULATION"))
        .or(profile.get("request_checksum_calculation"))
        .is_none_or(|when| !when.eq_ignore_ascii_case("when_required"));
    Ok(CloudAccount { signer: Box::new(signer), at, keys, signature, checksums })
}

/// Whether `object_store` has a service to ask for credentials, and may.
fn has_role(variables: &Variables) -> bool {
    let set = |names: &[&str]| names.iter().all(|name| variables.get(name).is_some());
    set(&["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"])
        || set(&["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"])
        || set(&["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"])
        || !variables.is_on("AWS_EC2_METADATA_DISABLED")
}
