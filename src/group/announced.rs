//! A cluster with TLS whose nodes announce IP addresses, while their certificates have only the
//! name in the group's URL. Each node is reached at its address, and checked against that name.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use redis::{
    Client, ConnectionAddr, ConnectionInfo, RedisFuture, TlsCertificates, Value,
    cluster::{ClusterClientBuilder, NodeAddress},
    io::AsyncDNSResolver,
};

const PROBE_LIMIT: Duration = Duration::from_secs(1);
/// A node may be down, so as many are tried.
const PROBES: usize = 3;

/// The client takes a certificate's name from a node's host, and tells nodes apart by host and
/// port. So each is given the cluster's name and a made-up port, which this resolves.
pub(super) struct AnnouncedNodes {
    name: String,
    /// Each with its made-up port.
    nodes: Vec<(u16, SocketAddr)>,
}

impl AnnouncedNodes {
    /// `None` unless the URL has a name, and some node an address.
    pub fn of(slots: &[Value], first: &ConnectionAddr) -> Option<Self> {
        let ConnectionAddr::TcpTls { host: name, port, .. } = first else { return None };
        let address = |node: &Value| match node.as_sequence()? {
            [Value::BulkString(host), Value::Int(port), ..] => {
                let host: IpAddr = str::from_utf8(host).ok()?.parse().ok()?;
                Some(SocketAddr::new(host, u16::try_from(*port).ok()?))
                    .filter(|_| !host.is_unspecified())
            }
            _ => None,
        };
        let found: BTreeSet<_> =
            slots.iter().filter_map(Value::as_sequence).flatten().filter_map(address).collect();
        let nodes: Vec<_> = (1..=u16::MAX).filter(|made_up| made_up != port).zip(found).collect();
        (name.parse::<IpAddr>().is_err() && !nodes.is_empty())
            .then(|| Self { name: name.clone(), nodes })
    }

    /// Whether a node's certificate is refused for its address.
    pub async fn lack_their_addresses(
        &self,
        first: &ConnectionInfo,
        certificates: &TlsCertificates,
    ) -> bool {
        let is_refused = |&(_, node): &(u16, SocketAddr)| async move {
            let (host, port) = (node.ip().to_string(), node.port());
            let place = ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None };
            let client =
                Client::build_with_tls(first.clone().set_addr(place), certificates.clone());
            let connect = async { client?.get_multiplexed_async_connection().await };
            let outcome = tokio::time::timeout(PROBE_LIMIT, connect).await;
            matches!(outcome, Ok(Err(error)) if error.to_string().contains("invalid peer certificate"))
        };
        let probes: Vec<_> = self.nodes.iter().take(PROBES).map(is_refused).collect();
        futures::future::join_all(probes).await.contains(&true)
    }

    pub fn apply(self, builder: ClusterClientBuilder) -> ClusterClientBuilder {
        let renamed = self.nodes.iter().map(|&(made_up, node)| {
            (
                NodeAddress::new(node.ip().to_string(), node.port()),
                NodeAddress::new(&*self.name, made_up),
            )
        });
        builder.node_address_map(renamed.collect()).async_dns_resolver(self)
    }
}

impl AsyncDNSResolver for AnnouncedNodes {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        host: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move {
            let known =
                self.nodes.iter().find(|&&(made_up, _)| host == self.name && port == made_up);
            let found: Vec<_> = match known {
                Some(&(_, node)) => vec![node],
                None => tokio::net::lookup_host((host, port)).await?.collect(),
            };
            Ok(Box::new(found.into_iter()) as _)
        })
    }
}
