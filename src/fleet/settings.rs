//! A pool's config, with what follows from the rest of the file.

use anyhow::Context;

use super::Role;
use crate::config::{self, Config, Provider};
use crate::engine::{Dialect, Engine};
use crate::schedule::{Limits, Stage};
use crate::upstream::ClientOptions;

pub struct Settings {
    pub config: config::Pool,
    pub client: ClientOptions,
    /// For DCGM exporters, which get none of the pool's credentials.
    pub(super) exporter_client: ClientOptions,
    pub(super) kubernetes: config::Kubernetes,
    /// It is private, or the target of a canary or of overflow.
    pub(super) reserved: bool,
    /// Tenants must be kept apart on it.
    pub has_tenants: bool,
    /// The models that the config says that it serves, if it scales to zero.
    pub(super) expected_models: Option<Vec<String>>,
    shared: bool,
    provider: Option<Provider>,
}

impl Settings {
    pub(super) fn new(name: &str, pool: &config::Pool, config: &Config) -> anyhow::Result<Self> {
        let mut client =
            ClientOptions::new(pool.api_key.clone(), pool.connect_timeout.0, pool.ca_file.as_deref())
                .with_context(|| format!("pools.{name}.ca_file"))?;
        let provider = pool.provider.clone().or_else(|| pool.private.then(Provider::default));
        if let Some(provider) = &provider {
            client = client.for_provider(provider);
        }
        let canaries = config.models.values().filter_map(|model| model.canary.as_ref()?.pool.as_deref());
        let fallbacks = config.classes.values().filter_map(|class| class.overflow.as_ref()?.pool.as_deref());
        let reserved = pool.private || canaries.chain(fallbacks).any(|target| target == name);
        let routed = config.models.iter().filter(|(_, model)| model.pool.as_deref() == Some(name));
        let routed = routed.map(|(key, model)| model.model.as_ref().unwrap_or(key));
        let expected = pool.models.iter().chain(routed).filter(|model| !config::is_pattern(model));
        Ok(Self {
            expected_models: pool.scales_to_zero().then(|| expected.cloned().collect()),
            config: pool.clone(),
            reserved,
            has_tenants: config.has_tenants(),
            shared: config.store.is_some(),
            client,
            exporter_client: ClientOptions::new(None, pool.connect_timeout.0, pool.ca_file.as_deref())?,
            kubernetes: config.kubernetes.clone(),
            provider,
        })
    }

    /// How to call a replica that speaks `dialect`, if it is a hosted API: the config says so, or its pool is
    /// private and it is no engine that the gateway knows.
    pub fn provider(&self, dialect: &Dialect) -> Option<&Provider> {
        let is_unknown = dialect.engine == Engine::Generic && self.config.engine.is_none();
        self.provider.as_ref().filter(|_| self.config.provider.is_some() || is_unknown)
    }

    pub fn is_disaggregated(&self) -> bool {
        !self.config.prefill.is_empty()
    }

    pub(super) fn limits(&self, role: Role) -> Limits {
        Limits {
            max_queue: self.config.max_queue,
            max_queue_bytes: self.config.max_queue_size.0,
            max_in_flight: self.config.max_in_flight.map(Into::into),
            index_bytes: self.config.max_index_size.0,
            max_wait: self.config.max_wait.map(|time| time.0),
            wait_for_replica: self.config.wait_for_replica.0,
            stage: match role {
                Role::Prefill => Stage::Prefill,
                Role::Main if self.is_disaggregated() => Stage::Decode,
                Role::Main => Stage::Mixed,
            },
            startup: self.config.replica_startup.0,
            share: self.shared && (role == Role::Main || self.is_disaggregated()),
            ..Limits::default()
        }
    }
}
