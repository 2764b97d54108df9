//! Azure Blob Storage's settings.

use std::sync::Arc;

use object_store::azure::{AzureConfigKey as Key, MicrosoftAzureBuilder};
use url::{Host, Url};

use super::{
    account::{CloudAccount, Signature},
    credentials::{Renewable, Renewing, azure_ml},
    transport::{Transport, no_retries},
    variables::{AZURE_ENDPOINTS, AZURE_SECRETS, Variables, endpoint, label},
};
use crate::{Error, Result, source::address::BucketUrl};

/// The account that Azurite has.
const EMULATOR: &str = "devstoreaccount1";
const USUAL_DOMAIN: &str = "core.windows.net";
const CONNECTION_STRING: &str = "AZURE_STORAGE_CONNECTION_STRING";
const NAMES: [&str; 2] = ["AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT"];

pub(super) const SOURCES: &str = "set AZURE_STORAGE_ACCOUNT_KEY, AZURE_STORAGE_SAS_TOKEN, \
    AZURE_STORAGE_CONNECTION_STRING, a service principal's variables or AZURE_USE_AZURE_CLI=true, \
    use a managed identity, or set AZURE_SKIP_SIGNATURE=true for a public container";

pub(super) fn account(
    address: &BucketUrl,
    variables: &Variables,
    idle_connections: usize,
) -> Result<CloudAccount> {
    let variables = &for_the_account_of(address, variables)?;
    let transport = Transport::new(idle_connections, variables)?;
    let part = |name| part(variables, name);
    // Names that the `az` program takes and `object_store` does not.
    let aliases = [
        (Key::AccessKey, part("AccountKey").or(variables.get("AZURE_STORAGE_KEY"))),
        (Key::SasKey, part("SharedAccessSignature")),
        (Key::Endpoint, part("BlobEndpoint")),
        (Key::UseEmulator, part("UseDevelopmentStorage")),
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
    let name = address.account.as_ref().map(|it| it.name.clone()).or_else(|| named(variables));
    let name = name.as_deref().map(|name| label(name, NAMES[0])).transpose()?;
    let is_emulator = variables.is_on("AZURE_STORAGE_USE_EMULATOR")
        || part("UseDevelopmentStorage").is_some_and(|it| it.eq_ignore_ascii_case("true"));
    let at = if is_emulator {
        // `object_store` reads this one from the process alone.
        let url = std::env::var("AZURITE_BLOB_STORAGE_URL");
        let url = endpoint(url.as_deref().unwrap_or("http://127.0.0.1:10000"), "Azurite's URL")?;
        format!("{url}/{}", name.unwrap_or(EMULATOR))
    } else {
        // Only a key's signature has the account's name in it.
        let is_set = |key| builder.get_config_value(&key).is_some();
        let name = name.or((is_set(Key::Endpoint) && !is_set(Key::AccessKey)).then_some(EMULATOR));
        let name = name.ok_or_else(|| {
            Error::invalid(format_args!(
                "{} names no storage account; set AZURE_STORAGE_ACCOUNT_NAME",
                address.url
            ))
        })?;
        let domain = address.account.as_ref().map(|it| it.domain).or(part("EndpointSuffix"));
        let national = (domain.filter(|domain| *domain != USUAL_DOMAIN))
            .map(|domain| format!("https://{name}.blob.{domain}"));
        match builder.get_config_value(&Key::Endpoint).or(national) {
            Some(text) => {
                let url = endpoint(&text, "AZURE_STORAGE_ENDPOINT")?;
                builder = builder.with_endpoint(url.clone());
                url
            }
            None => name.to_owned(),
        }
    };
    let account = name.unwrap_or(EMULATOR);
    let builder = builder
        .with_account(account)
        .with_container_name(&address.bucket)
        .with_retry(no_retries())
        .with_http_connector(transport.clone());
    let build = |builder: MicrosoftAzureBuilder| {
        builder.build().map_err(|cause| variables.rejected(&address.url, cause))
    };
    let others = [
        Key::AccessKey,
        Key::SasKey,
        Key::Token,
        Key::ClientSecret,
        Key::FederatedTokenFile,
        Key::MsiEndpoint,
    ];
    let has_others = is_emulator
        || variables.is_on("AZURE_USE_AZURE_CLI")
        || others.iter().any(|key| builder.get_config_value(key).is_some());
    let credentials = match azure_ml::identity(variables, &transport).filter(|_| !has_others) {
        Some(identity) => identity,
        None => {
            Renewing::around(build(builder.clone())?.credentials().clone(), &transport, SOURCES)
        }
    };
    Ok(CloudAccount {
        signer: Box::new(build(builder.with_credentials(credentials.clone()))?),
        at: Some(at),
        transport,
        signature: Signature::Azure { credentials: credentials.clone(), account: account.into() },
        credentials: (!variables.is_on("AZURE_SKIP_SIGNATURE"))
            .then_some(credentials as Arc<dyn Renewable>),
        checksums: false,
        has_a_region: true,
    })
}

/// Of the connection string.
fn part<'a>(variables: &'a Variables, name: &str) -> Option<&'a str> {
    let connection = variables.get(CONNECTION_STRING)?;
    let mut parts = connection.split(';').filter_map(|part| part.trim().split_once('='));
    parts.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

/// The account that the variables are for.
fn named(variables: &Variables) -> Option<String> {
    let in_endpoint = || of_endpoint(variables.first(&AZURE_ENDPOINTS[..2])?);
    (variables.get(NAMES[0]).map(str::to_owned))
        .or_else(|| of_connection_string(variables))
        .or(variables.get(NAMES[1]).map(str::to_owned))
        .or_else(in_endpoint)
}

/// The portal's connection string for a SAS has it only in the endpoint.
fn of_connection_string(variables: &Variables) -> Option<String> {
    let name = part(variables, "AccountName").map(str::to_owned);
    name.or_else(|| of_endpoint(part(variables, "BlobEndpoint")?))
}

/// A proxy's or a custom domain's names none.
fn of_endpoint(url: &str) -> Option<String> {
    let url = Url::parse(url).ok()?;
    let name = match url.host()? {
        Host::Domain(host) if host != "localhost" => {
            host.split_once(".blob.").or(host.split_once(".dfs."))?.0.split('.').next()
        }
        _ => url.path_segments()?.next(),
    };
    name.filter(|name| !name.is_empty()).map(str::to_owned)
}

/// Without the secrets and the endpoint of another account than the URL's.
fn for_the_account_of(address: &BucketUrl, variables: &Variables) -> Result<Variables> {
    let differ = |ours: &str, theirs: &String| !ours.eq_ignore_ascii_case(theirs);
    let mut variables = variables.clone();
    let ours = address.account.as_ref().map(|account| account.name.as_str());
    let strings = of_connection_string(&variables);
    if let (Some(name), Some(strings)) = (variables.get(NAMES[0]), &strings)
        && differ(name, strings)
    {
        let Some(ours) = ours else {
            return Err(Error::invalid(format_args!(
                "{} and {CONNECTION_STRING} are for different accounts; unset one, or write abfss://CONTAINER@ACCOUNT.dfs.core.windows.net",
                NAMES[0]
            )));
        };
        match differ(ours, strings) {
            true => _ = variables.0.remove(CONNECTION_STRING),
            false => variables.0.retain(|name, _| {
                name == CONNECTION_STRING || !(name == NAMES[0] || is_for_one_account(name))
            }),
        }
    }
    if ours.zip(named(&variables)).is_some_and(|(ours, theirs)| differ(ours, &theirs)) {
        variables.0.retain(|name, _| !is_for_one_account(name));
    }
    Ok(variables)
}

fn is_for_one_account(variable: &str) -> bool {
    variable != "AZURE_STORAGE_TOKEN"
        && (AZURE_SECRETS.contains(&variable) || AZURE_ENDPOINTS.contains(&variable))
}
