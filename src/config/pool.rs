//! `[pools.NAME]`: a set of replicas behind one queue.

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::str::FromStr;

use base64::Engine as _;
use serde::Deserialize;

use super::{Dcgm, Provider, Secret, Service, Size, Time};
use crate::engine::{Engine, Protocol};
use crate::input;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    /// The replicas; in a disaggregated pool, those that decode.
    pub replicas: Vec<ReplicaUrl>,
    /// A watched file that lists more replicas, one URL a line.
    pub replicas_file: Option<PathBuf>,
    /// Prefill replicas. With any, the pool is disaggregated.
    pub prefill: Vec<ReplicaUrl>,
    pub protocol: Option<Protocol>,
    pub bootstrap_port: u16,
    pub engine: Option<Engine>,
    /// The models served, where replicas cannot be asked.
    pub models: Vec<String>,
    pub api_key: Option<Secret>,
    pub ca_file: Option<PathBuf>,
    pub max_in_flight: Option<NonZeroU32>,
    pub max_queue: usize,
    pub max_queue_size: Size,
    /// Unset, the scheduler has one limit for the queue and a longer one for cache space.
    pub max_wait: Option<Time>,
    /// How long a request that no replica serves waits for one to be started.
    pub wait_for_replica: Time,
    /// The time over which a draining replica's conversations move to others.
    pub handover: Time,
    pub max_index_size: Size,
    pub connect_timeout: Time,
    /// How long a new replica takes to become ready, which is how far `hopwise_replicas_wanted` looks ahead.
    pub replica_startup: Time,
    pub first_token_timeout: Time,
    /// Unset, it depends on the request.
    pub stall_timeout: Option<Time>,
    /// Continue a broken stream on another replica.
    pub resume: bool,
    /// Only a fallback, an alias or a canary that names it leads here.
    pub private: bool,
    pub provider: Option<Provider>,
    pub dcgm: Vec<Dcgm>,
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            replicas: Vec::new(),
            replicas_file: None,
            prefill: Vec::new(),
            protocol: None,
            bootstrap_port: 8998,
            engine: None,
            models: Vec::new(),
            api_key: None,
            ca_file: None,
            max_in_flight: None,
            max_queue: 1024,
            max_queue_size: Size::mebibytes(256),
            max_wait: None,
            wait_for_replica: Time::seconds(0),
            handover: Time::seconds(0),
            max_index_size: Size::mebibytes(64),
            connect_timeout: Time::seconds(2),
            replica_startup: Time::seconds(300),
            first_token_timeout: Time::seconds(600),
            stall_timeout: None,
            resume: false,
            private: false,
            provider: None,
            dcgm: Vec::new(),
        }
    }
}

impl Pool {
    /// Whether having no replica is one of its normal states.
    pub fn scales_to_zero(&self) -> bool {
        !self.wait_for_replica.0.is_zero()
    }

    /// An engine that holds a tool call back until it is whole may be silent for as long as a file takes to write.
    pub fn stall_timeout(&self, may_hold_output: bool) -> Time {
        self.stall_timeout.unwrap_or(Time::seconds(if may_hold_output { 600 } else { 120 }))
    }
}

/// Where a replica is.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq)]
#[serde(try_from = "String")]
pub struct ReplicaUrl {
    pub tls: bool,
    /// Written `dns+http://`: every address of `host` is a replica of its own.
    pub each_address: bool,
    /// Written `k8s://`: every endpoint of this Service is a replica, on a port that its slice gives.
    pub service: Option<Service>,
    /// An IPv6 address keeps its brackets.
    pub host: String,
    pub port: u16,
    /// What comes before `/v1`: empty, or a path without a trailing slash.
    pub prefix: String,
    /// The `Authorization` value for credentials in the URL.
    pub authorization: Option<Secret>,
}

impl ReplicaUrl {
    /// The name in headers, logs and metrics. It never has credentials.
    pub fn name(&self) -> String {
        match &self.service {
            Some(service) => format!("{service}{}", self.prefix),
            None => format!("{}:{}{}", self.host, self.port, self.prefix),
        }
    }

    /// The host as DNS and TLS want it.
    pub fn bare_host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    /// Reads a list with one URL a line, blank lines and `#` comments.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, String> {
        let lines = text
            .trim_start_matches('\u{feff}')
            .lines()
            .map(|line| line.split('#').next().unwrap_or("").trim());
        let lines = lines.zip(1..).filter(|(line, _)| !line.is_empty());
        lines
            .map(|(line, number)| {
                line.parse().map_err(|error| format!("line {number}: {error}{}", input::hint(line)))
            })
            .collect()
    }
}

impl FromStr for ReplicaUrl {
    type Err = String;

    /// Errors do not repeat the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, String> {
        let bad = |what: &str| format!("{what}; a replica URL looks like http://127.0.0.1:8000");
        let text = text.trim();
        if let Some((scheme @ ("k8s" | "k8s+http" | "k8s+https"), rest)) = text.split_once("://") {
            return super::kubernetes::parse_url(rest, scheme == "k8s+https");
        }
        let uri: http::Uri = text.trim_start_matches("dns+").parse().map_err(|_| bad("not a URL"))?;
        let (Some(scheme @ ("http" | "https")), Some(authority)) = (uri.scheme_str(), uri.authority()) else {
            return Err(bad("the URL must start with http:// or https://"));
        };
        if uri.query().is_some() || authority.host().is_empty() {
            return Err(bad("the URL needs a host, and may have no query"));
        }
        let tls = scheme == "https";
        let port = match authority.port_u16() {
            Some(port @ 1..) => port,
            None if authority.as_str().ends_with(authority.host()) => {
                if tls {
                    443
                } else {
                    80
                }
            }
            _ => return Err(bad("the port must be from 1 to 65535")),
        };
        let authorization = authority.as_str().rsplit_once('@').map(|(credentials, _)| {
            let credentials: Vec<u8> = percent_encoding::percent_decode_str(credentials).collect();
            Secret(format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(credentials)))
        });
        let path = uri.path().trim_end_matches('/');
        let prefix = path.strip_suffix("/v1").unwrap_or(path).to_owned();
        let host = authority.host().to_ascii_lowercase();
        Ok(Self {
            tls,
            each_address: text.starts_with("dns+"),
            service: None,
            host,
            port,
            prefix,
            authorization,
        })
    }
}

impl TryFrom<String> for ReplicaUrl {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}
