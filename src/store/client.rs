//! How the store is reached: over TCP, TLS or a Unix socket.

use anyhow::{Context, Result};
use redis::{Client, IntoConnectionInfo, TlsCertificates};

use crate::config;
use crate::upstream::trust;

pub fn open(config: &config::Store) -> Result<Client> {
    // A claim must not wait behind an unacknowledged notice.
    let tcp = redis::io::tcp::TcpSettings::default().set_nodelay(true);
    let target = config.url.expose().into_connection_info()?.set_tcp_settings(tcp);
    trust::crypto()?;
    let Some(path) = &config.ca_file else { return Ok(Client::open(target)?) };
    // The client would take a file with no certificate in it, and then trust nobody.
    trust::roots(Some(path)).context("store.ca_file")?;
    let root_cert = Some(std::fs::read(path).context("store.ca_file")?);
    Ok(Client::build_with_tls(target, TlsCertificates { client_tls: None, root_cert })?)
}
