//! Speaks to Valkey or Redis, single or cluster.

use std::{path::PathBuf, time::Duration};

use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, Cmd, ConnectionAddr, IntoConnectionInfo,
    Pipeline, RedisConnectionInfo, RedisError, RedisResult, TlsCertificates, Value,
    aio::{ConnectionLike, MultiplexedConnection},
    cluster::{ClusterClient, ClusterClientBuilder},
    cluster_async::ClusterConnection,
    io::tcp::TcpSettings,
};

use super::{
    address::Address,
    announced::AnnouncedNodes,
    command::{Command, Failure, Reply, Verb},
};
use crate::{Error, Result, format::stored::segment::push_record, policy::request::group::LEASE};

/// Enough to follow a slot that is moving. Anything longer is the store's to cover.
const CLUSTER_RETRIES: u32 = 3;
const CLUSTER_RETRY_MILLIS: u64 = 20;
/// For what the cluster's client asks by itself. Requests have shorter limits of their own.
const CLUSTER_TIMEOUT: Duration = Duration::from_secs(60);
const CLUSTER_CONNECTING: Duration = Duration::from_secs(3);
const MAX_CAUSE: usize = 200;
const LOGIN: &str = "it refused the login; check the user, and the password in the URL or in \
                     TAILCUT_GROUP_PASSWORD";

pub(super) struct Server {
    single: Client,
    /// Makes the client for a cluster.
    cluster: Box<dyn Fn() -> ClusterClientBuilder + Send + Sync>,
    tls: Option<TlsCertificates>,
    password: Option<String>,
}

pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Server {
    /// Checks the settings, and sends nothing.
    pub fn new(address: &Address) -> Result<Self> {
        let unusable = |cause: RedisError| {
            let name = &address.name;
            Error::invalid(format_args!("cannot use the group {name}: {cause}; check its URL"))
        };
        let (host, port) = (address.host.clone(), address.port);
        let place = match address.tls {
            true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
            false => ConnectionAddr::Tcp(host, port),
        };
        let mut login =
            RedisConnectionInfo::default().set_db(address.database.into()).set_skip_set_lib_name();
        if let Some(user) = &address.user {
            login = login.set_username(user);
        }
        if let Some(password) = &address.password {
            login = login.set_password(password);
        }
        let tcp = TcpSettings::default().set_nodelay(true);
        let info = (place.into_connection_info().map_err(unusable)?)
            .set_redis_settings(login)
            .set_tcp_settings(tcp.clone());
        let first = info.clone();
        let cluster = Box::new(move || {
            ClusterClient::builder([first.clone()])
                .tcp_settings(tcp.clone())
                .retries(CLUSTER_RETRIES)
                .min_retry_wait(1)
                .max_retry_wait(CLUSTER_RETRY_MILLIS)
                .connection_timeout(CLUSTER_CONNECTING)
                .response_timeout(CLUSTER_TIMEOUT)
        });
        let (single, tls) = if address.tls {
            // The same provider as the stores use, unless the program has chosen one.
            #[allow(deprecated)]
            let _ = rustls::crypto::ring::default_provider().install_default();
            let ours = pem(&address.cert)?.zip(pem(&address.key)?);
            let certificates = TlsCertificates {
                client_tls: ours
                    .map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key }),
                root_cert: pem(&address.ca)?,
            };
            (Client::build_with_tls(info, certificates.clone()), Some(certificates))
        } else {
            (Client::open(info), None)
        };
        Ok(Self {
            single: single.map_err(unusable)?,
            cluster,
            tls,
            password: address.password.clone(),
        })
    }

    /// Connects, to the whole cluster if the server says that it is part of one.
    pub async fn connect(&self) -> Result<Connection, Failure> {
        let connect = async {
            let config = AsyncConnectionConfig::new()
                .set_connection_timeout(None)
                .set_response_timeout(None);
            let mut single =
                self.single.get_multiplexed_async_connection_with_config(&config).await?;
            match single.req_packed_command(redis::cmd("CLUSTER").arg("SLOTS")).await? {
                Value::Array(slots) if !slots.is_empty() => {
                    let cluster = self.cluster_of(&slots).await.build()?;
                    cluster.get_async_connection().await.map(Connection::Cluster)
                }
                _ => Ok(Connection::Single(single)),
            }
        };
        connect.await.map_err(|error: RedisError| self.explain(&error))
    }

    /// `slots` is the answer to `CLUSTER SLOTS`.
    async fn cluster_of(&self, slots: &[Value]) -> ClusterClientBuilder {
        let (builder, first) = ((self.cluster)(), self.single.get_connection_info());
        let Some(certificates) = &self.tls else { return builder };
        let builder = builder.certs(certificates.clone());
        match AnnouncedNodes::of(slots, first.addr()) {
            Some(nodes) if nodes.lack_their_addresses(first, certificates).await => {
                nodes.apply(builder)
            }
            _ => builder,
        }
    }

    /// One reply for each command, after one round trip. Commands with one hash tag run in order.
    pub async fn run(
        &self,
        connection: &Connection,
        commands: &[Command],
    ) -> Result<Vec<Reply>, Failure> {
        let values = match connection {
            Connection::Single(single) => send(single.clone(), commands).await,
            Connection::Cluster(cluster) => {
                let slots = commands.chunk_by(|a, b| tag(&a.key) == tag(&b.key));
                let sent: Vec<_> = slots.map(|slot| send(cluster.clone(), slot)).collect();
                (futures::future::try_join_all(sent).await)
                    .map(|values| values.into_iter().flatten().collect())
            }
        };
        let reply = |value| match value {
            Value::Nil | Value::Int(0) => Reply::No,
            Value::BulkString(bytes) => Reply::Value(bytes.into()),
            // Something else under one of our keys is a wrong value like any other.
            Value::ServerError(error) if error.code() != "WRONGTYPE" => {
                Reply::Refused(self.explain(&error.into()))
            }
            _ => Reply::Yes,
        };
        Ok(values.map_err(|error| self.explain(&error))?.into_iter().map(reply).collect())
    }

    fn explain(&self, error: &RedisError) -> Failure {
        let mut cause = error.to_string();
        // A server repeats the arguments of a command that it does not know.
        if let Some(password) = &self.password {
            cause = cause.replace(password, "...");
        }
        let cause: String = cause.chars().take(MAX_CAUSE).collect();
        let why = match error.code() {
            _ if error.kind() == redis::ErrorKind::AuthenticationFailed => LOGIN.to_owned(),
            Some("NOAUTH" | "WRONGPASS") => LOGIN.to_owned(),
            Some("OOM") => "it is full; give it more memory, or the policy allkeys-lru".to_owned(),
            Some("NOPERM") => format!("{cause}; check the user's ACL"),
            Some("MOVED") => "it is a cluster; allow the user the command cluster|slots".to_owned(),
            _ if cause.contains("invalid peer certificate") => {
                format!("{cause}; name its authority with ?ca=FILE in the URL")
            }
            _ => format!("{cause}; check the server and the URL"),
        };
        Failure { dropped: error.is_connection_dropped(), why }
    }
}

impl Connection {
    pub fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }
}

async fn send(mut line: impl ConnectionLike, commands: &[Command]) -> RedisResult<Vec<Value>> {
    let mut pipeline = Pipeline::with_capacity(commands.len());
    for command in commands {
        pipeline.add_command(encode(command));
    }
    line.req_packed_commands(&pipeline, 0, commands.len()).await
}

fn encode(Command { key, verb }: &Command) -> Cmd {
    let (mut cmd, lease) = (Cmd::new(), LEASE.as_millis() as u64);
    match verb {
        Verb::Get => cmd.arg("GET").arg(key),
        Verb::Set(identity, payload, ttl) => {
            let mut record = Vec::new();
            push_record(&mut record, identity, payload);
            cmd.arg("SET").arg(key).arg(&record[..]).arg("EX").arg(ttl.as_secs())
        }
        Verb::Lease => cmd.arg("SET").arg(key).arg("1").arg("NX").arg("PX").arg(lease),
        Verb::Renew => cmd.arg("PEXPIRE").arg(key).arg(lease),
        Verb::Delete => cmd.arg("DEL").arg(key),
        Verb::Exists => cmd.arg("EXISTS").arg(key),
    };
    cmd
}

/// A key up to the end of what picks its slot.
fn tag(key: &str) -> &str {
    key.split_once('}').map_or(key, |(tag, _)| tag)
}

fn pem(path: &Option<PathBuf>) -> Result<Option<Vec<u8>>> {
    let Some(path) = path else { return Ok(None) };
    let wrong = |cause: &dyn std::fmt::Display| {
        Error::invalid(format_args!(
            "cannot use {}, which the group's URL names: {cause}; give a PEM file",
            path.display()
        ))
    };
    if !std::fs::metadata(path).map_err(|cause| wrong(&cause))?.is_file() {
        return Err(wrong(&"it is not a file"));
    }
    let bytes = std::fs::read(path).map_err(|cause| wrong(&cause))?;
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    match text.contains("-----BEGIN ") {
        true => Ok(Some(text.as_bytes().to_vec())),
        false => Err(wrong(&"it holds no certificate or key")),
    }
}
