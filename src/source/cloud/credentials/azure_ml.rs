//! The managed identity of an Azure Machine Learning compute, whose protocol no crate speaks.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use object_store::azure::AzureCredential;
use serde_json::Value;
use url::Url;

use super::{
    super::{transport::Transport, variables::Variables},
    Expiry, Found, Renewing, denied, fits_a_header,
};

/// For a token whose expiry is written as a date.
const SURELY_VALID: Duration = Duration::from_secs(300);

pub(in crate::source::cloud) fn identity(
    variables: &Variables,
    transport: &Transport,
) -> Option<Arc<Renewing<AzureCredential>>> {
    let mut url = Url::parse(variables.get("MSI_ENDPOINT")?).ok()?;
    let (secret, transport) = (variables.get("MSI_SECRET")?.to_owned(), transport.clone());
    let client = variables.first(&["AZURE_CLIENT_ID", "DEFAULT_IDENTITY_CLIENT_ID"]);
    url.query_pairs_mut()
        .extend_pairs([("api-version", "2017-09-01"), ("resource", "https://storage.azure.com")])
        .extend_pairs(client.map(|id| ("clientid", id)));
    Some(Renewing::new(move || {
        let request = http::Request::get(url.as_str()).header("secret", &secret).body(Bytes::new());
        let transport = transport.clone();
        async move {
            let answer = async { transport.ask_for_credentials(request.ok()?).await.ok() }.await;
            answer.and_then(|answer| token(answer.body())).ok_or_else(|| {
                denied(format_args!(
                    "Azure Machine Learning gave no token{}; give the compute a managed identity, and name a user-assigned one in AZURE_CLIENT_ID",
                    transport.credential_failure()
                ))
            })
        }
    }))
}

fn token(body: &[u8]) -> Option<Found<AzureCredential>> {
    let answer: Value = serde_json::from_slice(body).ok()?;
    let token = answer.get("access_token")?.as_str().filter(|token| fits_a_header(token))?;
    let expires =
        answer.get("expires_on").and_then(|at| at.as_u64().or_else(|| at.as_str()?.parse().ok()));
    let expires =
        expires.and_then(|at| SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(at)));
    let expiry = Expiry::At(expires.unwrap_or_else(|| SystemTime::now() + SURELY_VALID));
    Some(Found(AzureCredential::BearerToken(token.to_owned()).into(), expiry))
}
