//! Google's application default credentials, and the kinds of them that `object_store` lacks.

use std::{io, path::Path, sync::Arc};

use object_store::gcp::GcpCredential;
use reqsign_core::ProvideCredential;
use reqsign_google::FileCredentialProvider;
use serde::Deserialize;

use super::{
    super::{transport::Transport, variables::Variables},
    Expiry, Found, Renewing,
    context::context,
    denied, fits_a_header,
};
use crate::{Error, Result};

#[derive(Deserialize)]
pub(in crate::source::cloud) struct CredentialsFile {
    #[serde(skip)]
    pub path: String,
    #[serde(rename = "type")]
    kind: String,
    pub quota_project_id: Option<String>,
}

impl CredentialsFile {
    /// The one that is named, or else gcloud's if there is one.
    pub fn find(variables: &Variables) -> Result<Option<Self>> {
        let named = variables.get("GOOGLE_APPLICATION_CREDENTIALS");
        let folder = variables.get("CLOUDSDK_CONFIG").unwrap_or("~/.config/gcloud");
        let usual = format!("{folder}/application_default_credentials.json");
        let Some(path) = variables.in_home(named.unwrap_or(&usual)) else { return Ok(None) };
        // A name that is no file's may be a key.
        let shown = match Path::exists(&path) {
            true => path.display().to_string(),
            false => "$GOOGLE_APPLICATION_CREDENTIALS".to_owned(),
        };
        let wrong = |cause: &dyn std::fmt::Display| {
            Error::invalid(format_args!(
                "cannot use the credentials in {shown}: {cause}; name another file, or run \"gcloud auth application-default login\""
            ))
        };
        let bytes = match std::fs::read(&path) {
            Err(_) if named.is_none() && !path.exists() => return Ok(None),
            read => read.map_err(|cause: io::Error| wrong(&cause))?,
        };
        let file: Self =
            serde_json::from_slice(&bytes).map_err(|_| wrong(&"it is no JSON with a \"type\""))?;
        Ok(Some(Self { path: path.to_string_lossy().into_owned(), ..file }))
    }

    /// The tokens of a federated or an impersonated account.
    pub fn exchanged(
        &self,
        variables: &Variables,
        transport: &Transport,
    ) -> Option<Arc<Renewing<GcpCredential>>> {
        if !matches!(&*self.kind, "external_account" | "impersonated_service_account") {
            return None;
        }
        let (path, context, transport) =
            (self.path.clone(), context(variables, transport), transport.clone());
        Some(Renewing::new(move || {
            let (path, context, transport) = (path.clone(), context.clone(), transport.clone());
            async move {
                let found = FileCredentialProvider::new(&path).provide_credential(&context).await;
                let found = found.ok().flatten();
                let token = found.as_ref().and_then(|found| found.token());
                let token = token.filter(|it| fits_a_header(it.access_token())).ok_or_else(|| {
                    denied(format_args!(
                        "the account in {path} gave no token{}; check it with \"gcloud auth application-default print-access-token\"",
                        transport.credential_failure()
                    ))
                })?;
                let expiry =
                    token.expires_at().map_or(Expiry::Never, |at| Expiry::At(at.as_system_time()));
                Ok(Found(GcpCredential { bearer: token.access_token().to_owned() }.into(), expiry))
            }
        }))
    }
}
