//! Configuration: TOML text in, valid types out. docs/configuration.md describes every key.

mod budget;
mod dcgm;
mod identity;
mod jwks;
mod keys;
mod kubernetes;
mod pattern;
mod policy;
mod pool;
mod problem;
mod provider;
mod resolve;
mod server;
mod tenants_dir;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub use crate::input::closest;
pub use budget::{Budget, BudgetUnit, Period};
pub use dcgm::Dcgm;
pub use identity::Identity;
pub use jwks::Jwks;
pub use keys::Key;
pub use kubernetes::{Kubernetes, Service, ServicePort};
pub use pattern::{is_pattern, matches};
pub use policy::{Cache, CacheMode, Canary, Class, Model, Pin, Price, Target, Tenant};
pub use pool::{Pool, ReplicaUrl};
pub use problem::ConfigError;
pub use provider::Provider;
pub use resolve::is_name;
pub use server::{Certificate, Server, Store, Tls, Tracing};
pub use values::{Secret, Size, Time};

use problem::Problem;

/// The newest format that this release reads. A file that names none is version 1.
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: Option<u32>,
    pub server: Server,
    pub tls: Option<Tls>,
    pub pools: BTreeMap<String, Pool>,
    pub models: BTreeMap<String, Model>,
    pub classes: BTreeMap<String, Class>,
    pub tenants: BTreeMap<String, Tenant>,
    pub identity: Option<Identity>,
    pub cache: Option<Cache>,
    pub store: Option<Store>,
    pub kubernetes: Kubernetes,
    pub tracing: Option<Tracing>,
    /// Every file that went into this config. A change to any of them calls for a reload.
    #[serde(skip)]
    pub files: Vec<PathBuf>,
    /// The keys of `models` that are patterns, longest first.
    #[serde(skip)]
    patterns: Vec<String>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let mut config = Self::parse(&read(path)?, path)?;
        config.files.push(path.to_owned());
        Ok(config)
    }

    /// Reads `text` as if it were the file at `path`, beside which relative paths are looked for.
    pub fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        let text = text.trim_start_matches('\u{feff}');
        let locate = |problem: Problem| problem.locate(text, path);
        let mut config: Self =
            toml::from_str(text).map_err(|error| locate(Problem::from_toml(&error, text)))?;
        let folder = path.parent().unwrap_or(Path::new(""));
        config.server.tenants_dir = config.server.tenants_dir.map(|dir| folder.join(dir));
        let listed =
            config.server.tenants_dir.as_deref().map(tenants_dir::list).transpose().map_err(locate)?;
        let more = tenants_dir::merge(&mut config, path, listed.unwrap_or_default())?;
        let mut config = resolve::finish(config, folder).map_err(|problem| {
            match tenants_dir::source(&more, &problem) {
                Some(file) => problem.locate(&file.text, &file.path),
                None => locate(problem),
            }
        })?;
        // The folder itself changes when a file comes or goes.
        config.files.extend(config.server.tenants_dir.clone());
        config.files.extend(more.into_iter().map(|file| file.path));
        Ok(config)
    }

    /// Whether callers must say who they are. A folder of tenants that is empty lets nobody in.
    pub fn has_tenants(&self) -> bool {
        !self.tenants.is_empty() || self.server.tenants_dir.is_some() || self.identity.is_some()
    }

    /// One pool called `main`, and defaults for all else.
    pub fn with_replicas(replicas: Vec<ReplicaUrl>) -> Self {
        Self { pools: [("main".to_owned(), Pool { replicas, ..Pool::default() })].into(), ..Self::default() }
    }

    /// What is legal but probably not meant.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let listen = self.server.listen;
        if !self.has_tenants() && !listen.ip().is_loopback() {
            warnings.push(format!(
                "{listen} is not a loopback address and there are no tenants: anyone who can reach it may use the replicas"
            ));
        }
        if self.has_tenants() && self.tenants.is_empty() {
            warnings.push("no tenant is defined yet, so every request is refused".into());
        }
        let now = jiff::Timestamp::now();
        for (name, tenant) in &self.tenants {
            warnings.extend(tenant.known_keys.iter().filter_map(|key| key.warning(name, now)));
        }
        warnings.extend(budget::warnings(self));
        warnings.extend(self.identity.as_ref().and_then(Identity::warning));
        if self.has_tenants() && self.server.secret.is_none() {
            warnings.push(
                "server.secret is not set, so cache salts come from tenant names: \
                 that is safe only while replicas can be reached through the gateway alone"
                    .into(),
            );
        }
        warnings
    }

    /// Refuses an admin port that other hosts could use without a token.
    pub fn check_admin(&self) -> Result<(), String> {
        let address = self.server.admin_listen;
        if address.ip().is_loopback() || self.server.admin_token.is_some() {
            return Ok(());
        }
        Err(format!("{address} is not a loopback address, so server.admin_token must be set"))
    }
}

fn read(path: &Path) -> Result<String, ConfigError> {
    let bytes = std::fs::read(path)
        .map_err(|error| ConfigError::in_file(path, format!("cannot be read: {error}")))?;
    String::from_utf8(bytes).map_err(|_| ConfigError::in_file(path, "is not UTF-8 text".into()))
}

#[cfg(test)]
mod tests;
