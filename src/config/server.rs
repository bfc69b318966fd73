//! The tables that describe the process: `[server]`, `[tls]`, `[store]` and `[tracing]`.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::{Secret, Size, Time};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Server {
    #[serde(deserialize_with = "super::values::address")]
    pub listen: SocketAddr,
    #[serde(deserialize_with = "super::values::address")]
    pub admin_listen: SocketAddr,
    pub admin_token: Option<Secret>,
    pub secret: Option<Secret>,
    /// This gateway's name among the hops of a request.
    pub name: String,
    pub threads: Option<NonZeroUsize>,
    /// `stdout`, `off` or a file's path.
    pub access_log: String,
    pub max_body: Size,
    pub max_body_memory: Size,
    /// By default it follows from the limit that the system sets.
    pub max_memory: Option<Size>,
    pub max_connections: Option<NonZeroUsize>,
    pub idle_timeout: Time,
    pub header_timeout: Time,
    pub body_timeout: Time,
    pub write_timeout: Time,
    pub keepalive_after: Time,
    pub drain_delay: Time,
    pub drain_timeout: Time,
    pub upgrade_dir: Option<PathBuf>,
    /// Where the usage ledger is kept.
    pub state_dir: Option<PathBuf>,
    pub usage_retention_days: u32,
    pub cors_origins: Vec<String>,
    pub allow_fields: Vec<String>,
    pub allow_headers: Vec<String>,
    /// Further paths that take a POST, and are placed by its `model`.
    pub extra_routes: Vec<String>,
    /// A folder of files that define more tenants.
    pub tenants_dir: Option<PathBuf>,
}

impl Default for Server {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8700).into(),
            admin_listen: (Ipv4Addr::LOCALHOST, 8701).into(),
            admin_token: None,
            secret: None,
            name: "hopwise".into(),
            threads: None,
            access_log: "stdout".into(),
            max_body: Size::mebibytes(32),
            max_body_memory: Size::mebibytes(512),
            max_memory: None,
            max_connections: None,
            // Longer than the 60 s of common balancers, so that they close first.
            idle_timeout: Time::seconds(75),
            header_timeout: Time::seconds(10),
            body_timeout: Time::seconds(10),
            write_timeout: Time::seconds(30),
            keepalive_after: Time::seconds(50),
            drain_delay: Time::seconds(0),
            drain_timeout: Time::seconds(300),
            upgrade_dir: None,
            state_dir: None,
            // Enough to compare a month with the same month of the year before.
            usage_retention_days: 400,
            cors_origins: Vec::new(),
            allow_fields: Vec::new(),
            allow_headers: Vec::new(),
            extra_routes: Vec::new(),
            tenants_dir: None,
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tls {
    /// The first that is valid for the name a client asks for is used, or else the first of all.
    pub certificates: Vec<Certificate>,
    pub client_ca: Option<PathBuf>,
    #[serde(default)]
    pub allow_anonymous: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Certificate {
    pub cert: PathBuf,
    pub key: PathBuf,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Store {
    pub url: Secret,
    /// Who issues the certificate of a `rediss://` store, in place of the system's roots.
    pub ca_file: Option<PathBuf>,
    #[serde(default = "Store::default_timeout")]
    pub timeout: Time,
    #[serde(default = "Store::default_namespace")]
    pub namespace: String,
}

impl Store {
    fn default_timeout() -> Time {
        Time(Duration::from_millis(100))
    }

    fn default_namespace() -> String {
        "hopwise".into()
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Tracing {
    /// The base URL of an OTLP/HTTP collector.
    pub endpoint: String,
    /// The share of new traces to keep. A caller's `traceparent` decides for its own.
    pub sample: Option<f64>,
    #[serde(default)]
    pub headers: BTreeMap<String, Secret>,
}
