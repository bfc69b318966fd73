//! How to reach the replicas of one pool.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio_rustls::TlsConnector;

use super::trust;
use crate::config::Secret;

pub struct ClientOptions {
    pub(super) api_key: Option<Secret>,
    pub(super) connect_timeout: Duration,
    tls: OnceLock<TlsConnector>,
}

impl ClientOptions {
    /// Fails if `ca_file` cannot be read.
    pub fn new(
        api_key: Option<Secret>,
        connect_timeout: Duration,
        ca_file: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let tls = match ca_file {
            Some(path) => connector(Some(path))?.into(),
            None => OnceLock::new(),
        };
        Ok(Self { api_key, connect_timeout, tls })
    }

    /// Trusts `ca_file`, or else the system's roots, which are read on first use.
    pub(super) fn tls(&self) -> anyhow::Result<&TlsConnector> {
        match self.tls.get() {
            Some(connector) => Ok(connector),
            None => connector(None).map(|connector| self.tls.get_or_init(|| connector)),
        }
    }
}

fn connector(ca_file: Option<&Path>) -> anyhow::Result<TlsConnector> {
    Ok(Arc::new(trust::client_config(trust::roots(ca_file)?)?).into())
}
