//! How to reach the replicas of one pool.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tokio_rustls::TlsConnector;

use super::trust;
use crate::config::{Provider, Secret};

/// What stays as it is in a query.
const UNRESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub struct ClientOptions {
    pub(super) api_key: Option<Secret>,
    pub(super) connect_timeout: Duration,
    /// What stands in place of the URL's path and `/v1`.
    pub(super) base_path: Option<String>,
    /// Encoded, with no `?`. It may hold secrets, as may `header_lines`.
    pub(super) query: String,
    pub(super) header_lines: String,
    /// Whether a caller's own credentials may stand in for the pool's.
    pub(super) takes_callers_key: bool,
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
        Ok(Self {
            api_key,
            connect_timeout,
            base_path: None,
            query: String::new(),
            header_lines: String::new(),
            takes_callers_key: true,
            tls,
        })
    }

    /// Adds what every call to `provider` has. No caller's key is sent there.
    pub fn for_provider(self, provider: &Provider) -> Self {
        let encode = |text| utf8_percent_encode(text, UNRESERVED);
        let pairs =
            provider.query.iter().map(|(name, value)| format!("{}={}", encode(name), encode(value.expose())));
        let lines =
            provider.headers.iter().map(|(name, value)| [name, ": ", value.expose(), "\r\n"].concat());
        Self {
            base_path: provider.base_path.clone(),
            query: pairs.collect::<Vec<_>>().join("&"),
            header_lines: lines.collect(),
            takes_callers_key: false,
            ..self
        }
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
