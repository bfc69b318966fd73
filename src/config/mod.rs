//! Configuration: TOML text in, valid types out. docs/configuration.md describes every key.

mod pattern;
mod policy;
mod pool;
mod problem;
mod provider;
mod resolve;
mod server;
mod values;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub use pattern::{is_pattern, matches};
pub use policy::{Cache, CacheMode, Canary, Class, Model, Pin, Price, Target, Tenant};
pub use pool::{Pool, ReplicaUrl};
pub use problem::ConfigError;
pub use provider::Provider;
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
    pub cache: Option<Cache>,
    pub store: Option<Store>,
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
        let bytes = std::fs::read(path)
            .map_err(|error| ConfigError::in_file(path, format!("cannot be read: {error}")))?;
        let text =
            String::from_utf8(bytes).map_err(|_| ConfigError::in_file(path, "is not UTF-8 text".into()))?;
        let mut config = Self::parse(&text, path)?;
        config.files.push(path.to_owned());
        Ok(config)
    }

    /// Reads `text` as if it were the file at `path`, beside which relative paths are looked for.
    pub fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        let text = text.trim_start_matches('\u{feff}');
        let parsed = toml::from_str(text).map_err(|error| Problem::from_toml(&error, text));
        let folder = path.parent().unwrap_or(Path::new(""));
        parsed
            .and_then(|config| resolve::finish(config, folder))
            .map_err(|problem| problem.locate(text, path))
    }

    /// One pool called `main`, and defaults for all else.
    pub fn with_replicas(replicas: Vec<ReplicaUrl>) -> Self {
        Self { pools: [("main".to_owned(), Pool { replicas, ..Pool::default() })].into(), ..Self::default() }
    }

    /// What is legal but probably not meant.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let listen = self.server.listen;
        if self.tenants.is_empty() && !listen.ip().is_loopback() {
            warnings.push(format!(
                "{listen} is not a loopback address and there are no tenants: anyone who can reach it may use the replicas"
            ));
        }
        if !self.tenants.is_empty() && self.server.secret.is_none() {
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

/// The known name that `name` was most likely meant to be.
pub fn closest<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let name = name.to_lowercase();
    let scored = known.into_iter().map(|known| (strsim::jaro_winkler(&name, &known.to_lowercase()), known));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, known)| known)
}

#[cfg(test)]
mod tests;
