//! From an API key or a bearer token to the tenant that it stands for.

mod provider;
mod saved;
mod tokens;

use std::sync::Arc;

use jiff::Timestamp;
use rustc_hash::FxHashMap;
use subtle::ConstantTimeEq;

use super::Tenant;
use crate::config::{Config, Key, Secret};
pub use provider::ProviderStatus;
use tokens::Tokens;

/// Every way to be recognised, under one config.
#[derive(Default)]
pub(super) struct Credentials {
    /// By the first half of a key's digest. The whole digest is then compared in constant time.
    keys: FxHashMap<u128, (Key, Arc<Tenant>)>,
    tokens: Option<Tokens>,
}

pub struct Caller {
    pub tenant: Arc<Tenant>,
    /// The label of its key. `None` where no key is needed.
    pub key: Option<Arc<str>>,
}

/// Why a caller is not let in. The words are for the caller, and repeat nothing that it sent.
#[derive(Debug, thiserror::Error)]
pub enum Denied {
    #[error("An API key is needed: send it as `Authorization: Bearer KEY` or `x-api-key: KEY`.")]
    NoKey,
    #[error("This API key is not known. Ask the gateway's operator for one.")]
    UnknownKey,
    #[error("This API key expired at {at}. Ask the gateway's operator for a new one.")]
    ExpiredKey { label: Arc<str>, at: Timestamp },
    #[error("This token is not accepted: {0}.")]
    Token(&'static str),
}

impl Credentials {
    pub fn new(config: &Config, tenants: &[Arc<Tenant>], old: &Self) -> Self {
        let mut keys = FxHashMap::default();
        for tenant in tenants {
            for key in &tenant.config.known_keys {
                keys.insert(first_half(&key.digest), (key.clone(), tenant.clone()));
            }
        }
        let state_dir = config.server.state_dir.as_deref();
        let tokens = config
            .identity
            .as_ref()
            .map(|identity| Tokens::new(identity, state_dir, tenants, old.tokens.as_ref()));
        Self { keys, tokens }
    }

    /// The owner of any of `offered`. API keys are tried first, so they never wait for the provider.
    pub async fn check(&self, offered: &[Option<&str>]) -> Result<Caller, Denied> {
        let mut denied = Denied::NoKey;
        for text in offered.iter().flatten() {
            match self.check_key(text) {
                Ok(caller) => return Ok(caller),
                Err(_) if matches!(denied, Denied::ExpiredKey { .. }) => (),
                Err(why) => denied = why,
            }
        }
        let token = offered.iter().flatten().find(|text| tokens::looks_like_one(text));
        match self.tokens.as_ref().zip(token) {
            // Boxed, so that requests with keys do not carry its state.
            Some((tokens, token)) => Box::pin(tokens.check(token)).await,
            None => Err(denied),
        }
    }

    fn check_key(&self, text: &str) -> Result<Caller, Denied> {
        let digest = Secret::digest(text.as_bytes());
        let known = self.keys.get(&first_half(&digest)).filter(|(key, _)| key.digest.ct_eq(&digest).into());
        let (key, tenant) = known.ok_or(Denied::UnknownKey)?;
        match key.expires {
            Some(at) if at <= Timestamp::now() => Err(Denied::ExpiredKey { label: key.label.clone(), at }),
            _ => Ok(Caller { tenant: tenant.clone(), key: Some(key.label.clone()) }),
        }
    }

    pub fn provider_status(&self) -> Option<ProviderStatus> {
        self.tokens.as_ref()?.provider.status()
    }
}

fn first_half(digest: &[u8; 32]) -> u128 {
    digest.first_chunk().map_or(0, |half| u128::from_le_bytes(*half))
}
