//! What differs between the clouds: the endpoint, the credentials and the way of signing.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, Weak},
    time::{Duration, Instant},
};

use http::HeaderValue;
use object_store::{
    ObjectStore,
    aws::{AwsAuthorizer, AwsCredentialProvider},
    azure::{AzureAuthorizer, AzureCredentialProvider},
    client::HttpRequest,
    list::PaginatedListStore,
};

use super::{credentials::Renewable, transport::Transport, variables::Variables};
use crate::{
    Result,
    format::stored::codec,
    source::address::BucketUrl,
    sys::{Lock, PerProcess},
};

/// After this long an account is made anew, since the files that it was read from may have changed.
const TOGETHER: Duration = Duration::from_secs(2);

/// By their settings, each with when it was made.
type Accounts = Mutex<HashMap<blake3::Hash, (Instant, Weak<CloudAccount>)>>;

static RECENT: PerProcess<Accounts> = PerProcess::new();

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

/// The datasets of one bucket that are opened together, as a mixture's are, share an account: its
/// connections, and its credentials, which a thousand would otherwise each ask a service for.
pub(super) fn shared(
    (address, variables, idle_connections): (&BucketUrl, &Variables, usize),
    make: fn(&BucketUrl, &Variables, usize) -> Result<CloudAccount>,
) -> Result<Arc<CloudAccount>> {
    let BucketUrl { cloud, bucket, account, sas, .. } = address;
    let account = account.as_ref().map(|account| (&account.name, account.domain));
    let settings = (cloud.to_string(), bucket, account, sas, &variables.0, idle_connections);
    let key = blake3::hash(&codec::encode(&settings));
    let mut recent = RECENT.get().locked();
    recent.retain(|_, (made, account)| made.elapsed() < TOGETHER && account.strong_count() > 0);
    if let Some(account) = recent.get(&key).and_then(|(_, account)| account.upgrade()) {
        return Ok(account);
    }
    drop(recent);
    let account = Arc::new(make(address, variables, idle_connections)?);
    RECENT.get().locked().insert(key, (Instant::now(), Arc::downgrade(&account)));
    Ok(account)
}
