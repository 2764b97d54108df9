//! The Prometheus endpoint.

#[cfg(feature = "prometheus")]
mod listener;
#[cfg(feature = "prometheus")]
mod recorder;

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use crate::{Error, Result};

/// Serves this process's metrics to Prometheus at `/metrics` until it ends, and returns where.
///
/// `address` is a port, which is bound on loopback, or `HOST:PORT`. If the port is taken, as by
/// another rank of the node, the first free one of the next 63 is used. Once the endpoint is up,
/// another call only returns its address. A forked child neither serves nor counts unless it calls
/// this itself.
///
/// This installs the global recorder of the `metrics` crate, and fails if there is one: a program
/// with a recorder of its own gets tailcut's metrics through that. It needs the cargo feature
/// `prometheus`.
pub fn serve_metrics(address: &str) -> Result<SocketAddr> {
    let address = parse(address)?;
    #[cfg(feature = "prometheus")]
    return listener::serve(address);
    #[cfg(not(feature = "prometheus"))]
    Err(Error::invalid(format_args!(
        "cannot serve metrics at {address}; build tailcut with the cargo feature \"prometheus\""
    )))
}

fn parse(text: &str) -> Result<SocketAddr> {
    let text = text.trim();
    if let Ok(port) = text.strip_prefix(':').unwrap_or(text).parse::<u16>() {
        return Ok((Ipv4Addr::LOCALHOST, port).into());
    }
    // `localhost` may have two addresses, and scrapers try the older kind.
    let found = text.to_socket_addrs().ok().and_then(|all| all.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| {
        Error::invalid(
            "the address for metrics is not one; give a port, such as 9464 for this node alone, or HOST:PORT, such as 0.0.0.0:9464",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn an_address_is_on_loopback_unless_it_names_a_host() {
        for (text, address) in [
            ("9464", "127.0.0.1:9464"),
            (" :9464\r", "127.0.0.1:9464"),
            ("0.0.0.0:80", "0.0.0.0:80"),
            ("[::]:80", "[::]:80"),
        ] {
            assert_eq!(parse(text).unwrap().to_string(), address);
        }
        assert!(["", "65536", "on", "127.0.0.1", "-1"].iter().all(|text| parse(text).is_err()));
    }
}
