//! What differs between the clouds: the endpoint, the credentials and the way of signing.

use std::sync::Arc;

use http::HeaderValue;
use object_store::{
    ObjectStore,
    aws::{AwsAuthorizer, AwsCredentialProvider},
    azure::{AzureAuthorizer, AzureCredentialProvider},
    client::HttpRequest,
    list::PaginatedListStore,
};

use super::{credentials::Renewable, transport::Transport};

pub(super) trait Signer: ObjectStore + PaginatedListStore {}

impl<T: ObjectStore + PaginatedListStore> Signer for T {}

pub(super) struct CloudAccount {
    pub(super) signer: Box<dyn Signer>,
    /// The endpoint or account, where the URL alone does not say which store is meant.
    pub(super) at: Option<String>,
    pub(super) transport: Transport,
    /// `None` if requests go without credentials.
    pub(super) credentials: Option<Arc<dyn Renewable>>,
    pub(super) signature: Signature,
    /// Whether bodies are sent with their CRC-32C.
    pub(super) checksums: bool,
    /// Whether the user has named the bucket's region.
    pub(super) has_a_region: bool,
}

/// How a changed draft is signed.
pub(super) enum Signature {
    Aws {
        credentials: AwsCredentialProvider,
        region: String,
    },
    Azure {
        credentials: AzureCredentialProvider,
        account: String,
    },
    /// The draft's token serves for any request. The project is the one that pays for it.
    Bearer {
        project: Option<HeaderValue>,
    },
}

impl Signature {
    pub(super) async fn sign(
        &self,
        request: &mut HttpRequest,
        express: bool,
    ) -> object_store::Result<()> {
        match self {
            Self::Aws { credentials, region } => {
                let credential = credentials.get_credential().await?;
                // SHA-256 would cost more than all the rest of an upload. A CRC guards the bytes.
                AwsAuthorizer::new(&credential, if express { "s3express" } else { "s3" }, region)
                    .with_sign_payload(false)
                    .try_authorize(request, None)
            }
            Self::Azure { credentials, account } => {
                let credential = credentials.get_credential().await?;
                AzureAuthorizer::new(&credential, account).try_authorize(request)
            }
            Self::Bearer { .. } => Ok(()),
        }
    }
}
