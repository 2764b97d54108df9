//! Azure Blob Storage's settings.

use object_store::azure::{AzureConfigKey as Key, MicrosoftAzureBuilder};

use super::{
    account::{CloudAccount, Signature},
    transport::{Transport, no_retries},
    variables::{Variables, endpoint, label},
};
use crate::{Error, Result, source::address::BucketUrl};

/// The account that Azurite has.
const EMULATOR: &str = "devstoreaccount1";

pub(super) const SOURCES: &str = "set AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN, \
    AZURE_STORAGE_CONNECTION_STRING, a service principal's variables or AZURE_USE_AZURE_CLI=true, \
    use a managed identity, or set AZURE_SKIP_SIGNATURE=true for a public container";

pub(super) fn account(
    address: &BucketUrl,
    variables: &Variables,
    transport: &Transport,
) -> Result<CloudAccount> {
    let connection = variables.get("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let part = |name: &str| {
        let mut parts = connection.split(';').filter_map(|part| part.trim().split_once('='));
        parts.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    };
    // Names that the `az` program takes and `object_store` does not.
    let aliases = [
        (Key::AccountName, part("AccountName").or(variables.get("AZURE_STORAGE_ACCOUNT"))),
        (Key::AccessKey, part("AccountKey").or(variables.get("AZURE_STORAGE_KEY"))),
        (Key::SasKey, part("SharedAccessSignature")),
        (Key::Endpoint, part("BlobEndpoint")),
        (Key::MsiEndpoint, variables.get("IDENTITY_ENDPOINT")),
    ];
    let aliases = aliases.into_iter().filter_map(|(key, value)| Some((key, value?)));
    let mut builder = MicrosoftAzureBuilder::new();
    for (key, value) in aliases.chain(variables.known("AZURE_")?) {
        builder = builder.with_config(key, value);
    }
    if let Some(sas) = &address.sas {
        builder =
            builder.with_config(Key::SasKey, sas).with_config(Key::CredentialType, "sas_token");
    }

    // A container's name is unique only within its account, so the name always has one of these.
    let name = builder.get_config_value(&Key::AccountName);
    let name = name.as_deref().map(|name| label(name, "AZURE_STORAGE_ACCOUNT_NAME")).transpose()?;
    let at = if variables.is_on("AZURE_STORAGE_USE_EMULATOR") {
        // `object_store` reads this one from the process alone.
        let url = std::env::var("AZURITE_BLOB_STORAGE_URL");
        let url = endpoint(url.as_deref().unwrap_or("http://127.0.0.1:10000"), "Azurite's URL")?;
        format!("{url}/{}", name.unwrap_or(EMULATOR))
    } else {
        let name = name.ok_or_else(|| {
            Error::invalid(format_args!(
                "{} names no storage account; set AZURE_STORAGE_ACCOUNT_NAME",
                address.url
            ))
        })?;
        let suffix = part("EndpointSuffix").filter(|suffix| *suffix != "core.windows.net");
        let national = suffix.map(|suffix| format!("https://{name}.blob.{suffix}"));
        match builder.get_config_value(&Key::Endpoint).or(national) {
            Some(text) => {
                let url = endpoint(&text, "AZURE_STORAGE_ENDPOINT")?;
                builder = builder.with_endpoint(url.clone());
                url
            }
            None => name.to_owned(),
        }
    };
    let signer = builder
        .with_container_name(&address.bucket)
        .with_retry(no_retries())
        .with_http_connector(transport.clone())
        .build()
        .map_err(|cause| variables.rejected(&address.url, cause))?;
    let signature = Signature::Azure {
        credentials: signer.credentials().clone(),
        account: name.unwrap_or(EMULATOR).into(),
    };
    let (signer, at) = (Box::new(signer), Some(at));
    Ok(CloudAccount { signer, at, keys: None, signature, checksums: false })
}
