//! Connections, and the seam through which `object_store` uses them.

use std::{
    fmt, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{HeaderMap, Method};
use object_store::{
    ClientOptions, RetryConfig,
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
        HttpResponse, HttpService,
    },
};
use reqwest::{
    Client, Response,
    dns::{Name, Resolve, Resolving},
};
use url::{Host, Url};

use super::{
    rate_limits::RateLimits,
    tls::{self, Certificates},
    variables::Variables,
};
use crate::{
    Error, ErrorKind, Result,
    source::Progress,
    sys::{
        self, Lock,
        sockets::{LOOK_EVERY, SendQueues},
        unblock,
    },
};

const CONNECT: Duration = Duration::from_secs(10);
/// A metadata service is on the same link, or absent. Off the cloud, this is the wait to find out.
const CONNECT_TO_METADATA: Duration = Duration::from_secs(1);
const CREDENTIALS: Duration = Duration::from_secs(5);
/// Reads queue for credentials one at a time, so each must not wait out the same failure.
const REMEMBER_FAILURE: Duration = Duration::from_secs(2);
/// S3 closes an idle connection after about twenty seconds.
const IDLE: Duration = Duration::from_secs(15);

const PROXIES: [&str; 6] =
    ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"];

/// Retries and hedges are decided above the source, within their budgets.
pub(super) fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

/// As an extension of a request, this has its URL and headers kept here and nothing sent.
pub(super) type Capture = Arc<Mutex<Option<(Url, HeaderMap)>>>;

#[derive(Clone, Copy)]
enum Route {
    /// Through `HTTPS_PROXY` or the like, if set.
    Remote,
    Loopback,
    Metadata,
}

impl Route {
    fn to(url: &Url) -> Self {
        match url.host() {
            Some(Host::Ipv4(address)) if address.is_loopback() => Self::Loopback,
            Some(Host::Ipv6(address)) if address.is_loopback() => Self::Loopback,
            Some(Host::Domain(name)) if name.rsplit('.').next() == Some("localhost") => {
                Self::Loopback
            }
            _ => Self::Remote,
        }
    }
}

/// Any name under `localhost` is loopback, as a bucket's is at such an endpoint. Not every system knows.
struct Localhost;

impl Resolve for Localhost {
    fn resolve(&self, _: Name) -> Resolving {
        let addresses =
            [SocketAddr::from((Ipv4Addr::LOCALHOST, 0)), (Ipv6Addr::LOCALHOST, 0).into()];
        Box::pin(async move { Ok(Box::new(addresses.into_iter()) as _) })
    }
}

#[derive(Debug, Clone)]
pub(super) struct Transport(Arc<Clients>);

#[derive(Debug)]
struct Clients {
    /// By route, then by TLS. Each is built when first used, since loading the system's
    /// certificates takes longer than many reads.
    built: [[OnceLock<Result<Client>>; 2]; 3],
    authorities: Certificates,
    idle_connections: usize,
    failure: Mutex<Option<CredentialFailure>>,
    rate_limits: RateLimits,
    proxy_ports: Vec<u16>,
    send_queues: Mutex<SendQueues>,
}

#[derive(Debug)]
struct CredentialFailure {
    retry_at: Instant,
    origin: String,
    cause: String,
}

impl Transport {
    pub(super) fn new(idle_connections: usize, variables: &Variables) -> Result<Self> {
        let bundle = variables.get("AWS_CA_BUNDLE").map(|path| ("AWS_CA_BUNDLE", path));
        Self::with_bundle(idle_connections, variables, bundle)
    }

    /// `bundle` is a setting, and the file of further authorities that it names.
    pub(super) fn with_bundle(
        idle_connections: usize,
        variables: &Variables,
        bundle: Option<(&str, &str)>,
    ) -> Result<Self> {
        let read = |(setting, path)| {
            tls::read_bundle(setting, &variables.in_home(path).unwrap_or(path.into()))
        };
        let port = |name| Url::parse(variables.get(name)?).ok()?.port_or_known_default();
        Ok(Self(Arc::new(Clients {
            built: Default::default(),
            authorities: bundle.map(read).transpose()?.unwrap_or_default(),
            idle_connections,
            failure: Mutex::default(),
            rate_limits: RateLimits::new(),
            proxy_ports: PROXIES.into_iter().filter_map(port).collect(),
            send_queues: Mutex::default(),
        })))
    }

    /// One GET, with no time limit: the caller watches its progress. The error is only a cause,
    /// for the caller to put a name to.
    pub(super) async fn get(&self, url: Url, headers: HeaderMap) -> Result<Response> {
        self.ask(Method::GET, url, headers).await
    }

    /// The same for any request without a body.
    pub(super) async fn ask(
        &self,
        method: Method,
        url: Url,
        headers: HeaderMap,
    ) -> Result<Response> {
        let request = self.client(Route::to(&url), &url)?.request(method, url).headers(headers);
        self.execute(request.build().map_err(broken)?).await
    }

    /// The same for one whose body reports to `progress` as the connection takes it. What leaves
    /// the kernel's buffers after that is reported here.
    pub(super) async fn send(
        &self,
        request: reqwest::Request,
        progress: &Progress,
    ) -> Result<Response> {
        let port = request.url().port_or_known_default();
        let draining = async {
            loop {
                let before = progress.moved();
                tokio::time::sleep(LOOK_EVERY).await;
                if before == 0 || progress.moved() > before {
                    continue;
                }
                let clients = self.0.clone();
                let look = move || {
                    let ports: Vec<_> = clients.proxy_ports.iter().copied().chain(port).collect();
                    clients.send_queues.locked().are_moving(&ports, sys::now())
                };
                progress.advance(unblock(look).await.unwrap_or(false).into());
            }
        };
        tokio::select! {
            answer = self.execute(request) => answer,
            never = draining => never,
        }
    }

    async fn execute(&self, request: reqwest::Request) -> Result<Response> {
        self.0.rate_limits.check(request.url())?;
        let client = self.client(Route::to(request.url()), request.url())?;
        let answer = client.execute(request).await.map_err(broken)?;
        self.0.rate_limits.note(answer.url(), answer.status().as_u16(), answer.headers());
        Ok(answer)
    }

    /// Why the last search for credentials failed, in parentheses after a space, if that is known.
    pub(super) fn credential_failure(&self) -> String {
        let failure = self.0.failure.locked();
        failure.as_ref().map(|it| format!(" ({}: {})", it.origin, it.cause)).unwrap_or_default()
    }

    pub(super) fn note_credential_failure(&self, origin: &str, cause: &dyn fmt::Display) {
        let (origin, cause) = (origin.to_owned(), cause.to_string());
        *self.0.failure.locked() =
            Some(CredentialFailure { retry_at: Instant::now(), origin, cause });
    }

    fn client(&self, route: Route, url: &Url) -> Result<&Client> {
        let tls = url.scheme() == "https";
        let unusable = |cause: &dyn std::error::Error| {
            Error::invalid(root_cause(cause) + "; install ca-certificates or set SSL_CERT_FILE")
        };
        let client = self.0.built[route as usize][usize::from(tls)].get_or_init(|| {
            // It fails if the program has chosen a provider already, which serves as well.
            // ring is deprecated for lack of post-quantum key exchange; signing uses it anyway.
            #[allow(deprecated)]
            let _ = rustls::crypto::ring::default_provider().install_default();
            let mut builder = Client::builder()
                .user_agent(concat!("tailcut/", env!("CARGO_PKG_VERSION")))
                // On HTTP/2 a hedge would share the connection that stalled.
                .http1_only()
                .redirect(reqwest::redirect::Policy::none())
                // Another crate in the program may turn these on, and they would alter the bytes.
                .no_gzip()
                .no_brotli()
                .no_deflate()
                .no_zstd()
                .connect_timeout(CONNECT)
                .pool_idle_timeout(IDLE)
                .pool_max_idle_per_host(self.0.idle_connections);
            builder = match route {
                Route::Remote => builder,
                Route::Loopback => builder.no_proxy().dns_resolver(Localhost),
                Route::Metadata => builder.no_proxy().connect_timeout(CONNECT_TO_METADATA),
            };
            builder = match tls {
                true => builder.tls_backend_preconfigured(
                    tls::config(&self.0.authorities).map_err(|cause| unusable(&cause))?,
                ),
                false => builder.tls_certs_only([]),
            };
            builder.build().map_err(|cause| unusable(&cause))
        });
        client.as_ref().map_err(Clone::clone)
    }

    /// A request to a token or metadata service.
    pub(super) async fn ask_for_credentials(
        &self,
        request: http::Request<impl Into<HttpRequestBody>>,
    ) -> Result<http::Response<Bytes>, String> {
        let url = Url::parse(&request.uri().to_string()).map_err(|cause| cause.to_string())?;
        let origin = url.origin().ascii_serialization();
        if let Some(last) = &*self.0.failure.locked()
            && last.origin == origin
            && Instant::now() < last.retry_at
        {
            return Err(last.cause.clone());
        }
        let route = if url.scheme() == "http" { Route::Metadata } else { Route::to(&url) };
        let client = self.client(route, &url).map_err(|cause| cause.to_string())?;
        let ask = async {
            let (head, body) = client.call(request.map(Into::into)).await?.into_parts();
            Ok::<_, HttpError>(http::Response::from_parts(head, body.bytes().await?))
        };
        let outcome = match tokio::time::timeout(CREDENTIALS, ask).await {
            Ok(outcome) => outcome.map_err(|cause| root_cause(&cause)),
            Err(_) => Err("no answer".to_owned()),
        };
        let failure = |retry_at, cause| Some(CredentialFailure { retry_at, origin, cause });
        *self.0.failure.locked() = match &outcome {
            Ok(answer) if answer.status().is_success() => None,
            // A refusal came promptly, and may lead `object_store` to ask in another way.
            Ok(answer) => failure(Instant::now(), answer.status().to_string()),
            Err(cause) => failure(Instant::now() + REMEMBER_FAILURE, cause.clone()),
        };
        outcome
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let end = |cause: String| HttpError::new(HttpErrorKind::Unknown, io::Error::other(cause));
        let url = Url::parse(&request.uri().to_string()).map_err(|cause| end(cause.to_string()))?;
        let Some(capture) = request.extensions_mut().remove::<Capture>() else {
            return Ok(self.ask_for_credentials(request).await.map_err(end)?.map(Into::into));
        };
        *capture.locked() = Some((url, request.into_parts().0.headers));
        Err(end("the request was kept".into()))
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

/// Appends the body of `answer` to `body`, and stops once that is longer than `limit`.
/// `arrived` is told the length of each chunk.
pub(super) async fn read_body(
    answer: &mut Response,
    body: &mut Vec<u8>,
    limit: usize,
    mut arrived: impl FnMut(usize),
) -> Result<()> {
    while body.len() <= limit
        && let Some(chunk) = answer.chunk().await.map_err(broken)?
    {
        arrived(chunk.len());
        body.extend_from_slice(&chunk);
    }
    Ok(())
}

/// A failure below HTTP.
pub(super) fn broken(error: reqwest::Error) -> Error {
    // The URL's query may hold a token.
    let cause = root_cause(&error.without_url());
    // rustls's own error is wrapped where it cannot be reached by type.
    if cause.contains("invalid peer certificate") {
        let remedy = "name the server's authority in AWS_CA_BUNDLE or SSL_CERT_FILE";
        return Error::invalid(format_args!("{cause}; {remedy}"));
    }
    Error::new(ErrorKind::Unavailable, format_args!("{cause}; check the address and the network"))
}

fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}
