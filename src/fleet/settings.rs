//! A pool's config, with what follows from the rest of the file.

use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use tokio_rustls::TlsConnector;

use super::{Role, trust};
use crate::config::{self, Config};
use crate::schedule::{Limits, Stage};

pub struct Settings {
    pub config: config::Pool,
    /// It is the target of a canary or of overflow.
    pub(super) reserved: bool,
    /// Tenants must be kept apart on it.
    pub(super) has_tenants: bool,
    shared: bool,
    tls: OnceLock<TlsConnector>,
}

impl Settings {
    pub(super) fn new(name: &str, pool: &config::Pool, config: &Config) -> anyhow::Result<Self> {
        let tls = OnceLock::new();
        if let Some(path) = &pool.ca_file {
            let trusting = connector(Some(path)).with_context(|| format!("pools.{name}.ca_file"))?;
            tls.get_or_init(|| trusting);
        }
        let canaries = config.models.values().filter_map(|model| model.canary.as_ref()?.pool.as_deref());
        let fallbacks = config.classes.values().filter_map(|class| class.overflow.as_ref()?.pool.as_deref());
        let reserved = canaries.chain(fallbacks).any(|target| target == name);
        Ok(Self {
            config: pool.clone(),
            reserved,
            has_tenants: !config.tenants.is_empty(),
            shared: config.store.is_some(),
            tls,
        })
    }

    pub fn is_disaggregated(&self) -> bool {
        !self.config.prefill.is_empty()
    }

    /// Trusts `ca_file`, or else the system's roots, which are read on first use.
    pub(super) fn tls(&self) -> anyhow::Result<&TlsConnector> {
        match self.tls.get() {
            Some(connector) => Ok(connector),
            None => connector(None).map(|connector| self.tls.get_or_init(|| connector)),
        }
    }

    pub(super) fn limits(&self, role: Role) -> Limits {
        Limits {
            max_queue: self.config.max_queue,
            max_queue_bytes: self.config.max_queue_size.0,
            max_in_flight: self.config.max_in_flight.map(Into::into),
            index_bytes: self.config.max_index_size.0,
            max_wait: self.config.max_wait.map(|time| time.0),
            stage: match role {
                Role::Prefill => Stage::Prefill,
                Role::Main if self.is_disaggregated() => Stage::Decode,
                Role::Main => Stage::Mixed,
            },
            share: self.shared && (role == Role::Main || self.is_disaggregated()),
            ..Limits::default()
        }
    }
}

fn connector(ca_file: Option<&Path>) -> anyhow::Result<TlsConnector> {
    Ok(Arc::new(trust::client_config(trust::roots(ca_file)?)?).into())
}
