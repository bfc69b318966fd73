//! Whether a request's answer may be cached, and under which key.

use super::headers::RequestOptions;
use crate::api::Scan;
use crate::cache::Key;
use crate::config::{CacheMode, Config};
use crate::fleet::Destination;
use crate::tenant::{QuotaRequest, Tenant};

/// Everything that an answer depends on.
pub struct KeyParts<'a> {
    pub tenant: &'a Tenant,
    pub options: &'a RequestOptions,
    pub path: &'a str,
    pub scan: &'a Scan,
    pub destination: &'a Destination,
    pub quota: &'a QuotaRequest,
}

impl KeyParts<'_> {
    /// `None` if the answer is not to be cached.
    pub fn key(&self, config: &Config) -> Option<Key> {
        self.is_cacheable(config).then(|| self.hash(config))
    }

    fn is_cacheable(&self, config: &Config) -> bool {
        let by_default = || self.tenant.config.cache == CacheMode::Always || self.scan.deterministic();
        config.cache.is_some()
            && self.tenant.config.cache != CacheMode::Never
            && self.options.cache.unwrap_or_else(by_default)
            && !self.scan.stateful()
            && !self.scan.endpoint.is_opaque()
            && !self.scan.endpoint.only_counts()
    }

    fn hash(&self, config: &Config) -> Key {
        let version = |model: &str| config.model(model).map_or("", |(_, model)| &model.version);
        let names: [&str; 7] = [
            &self.tenant.name,
            self.path,
            &self.destination.pool.name,
            &self.destination.model,
            version(&self.quota.model),
            version(&self.destination.model),
            &self.options.removed.join(","),
        ];
        let cap = self.quota.max_output.unwrap_or(0).to_le_bytes();
        let mut prefix = Vec::with_capacity(256);
        for part in names.map(str::as_bytes).into_iter().chain([
            &self.options.credentials[..],
            &self.options.variant,
            self.options.query.as_bytes(),
            &cap,
        ]) {
            prefix.extend_from_slice(&part.len().to_le_bytes());
            prefix.extend_from_slice(part);
        }
        // The body is hashed on its own, because BLAKE3 is fastest on whole aligned chunks.
        blake3::keyed_hash(blake3::hash(&prefix).as_bytes(), self.scan.body()).into()
    }
}
