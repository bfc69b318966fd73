//! Who is calling, and what they may spend. One identity scopes limits, fair share and both caches.

mod account;
mod bucket;
mod budget;
mod estimate;
mod identity;
mod permit;
mod request_rate;
mod seat;

use std::collections::HashMap;
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use crate::config::{self, Config, Secret};
use crate::process::Share;
use crate::store::Store;
use account::TenantAccount;
pub use account::{TokenUsage, Totals};
pub use budget::{BudgetKeeper, BudgetStatus};
pub use estimate::PromptSize;
use identity::Credentials;
pub use identity::{Caller, Denied, ProviderStatus};
pub use permit::{Permit, QuotaRequest, RateLimitStatus};
pub use seat::{Intent, Seat};

/// Every tenant, by key.
pub struct Tenants {
    table: ArcSwap<Table>,
    store: Option<Arc<Store>>,
}

#[derive(Default)]
struct Table {
    all: Vec<Arc<Tenant>>,
    credentials: Credentials,
    /// The tenant that every caller is when none is configured.
    anyone: Option<Arc<Tenant>>,
}

pub struct Tenant {
    pub name: Arc<str>,
    /// Equal across gateways.
    pub id: u64,
    pub config: config::Tenant,
    /// No tenants are configured, so this one stands for every caller.
    pub anonymous: bool,
    /// The connections and memory that it holds. It outlives a reload.
    pub share: Arc<Share>,
    /// Derived from the secret and the tenant's name or group.
    scope: [u8; 32],
    /// Outlives a reload, so that counts carry over.
    account: Arc<Mutex<TenantAccount>>,
    store: Option<Arc<Store>>,
}

impl Tenants {
    pub fn new(store: Option<Arc<Store>>) -> Self {
        Self { table: ArcSwap::default(), store }
    }

    /// Takes on `config`. A tenant that keeps its name keeps what it has spent.
    pub fn apply(&self, config: &Config) {
        let old = self.table.load();
        let known: HashMap<&str, _> = old.all.iter().map(|tenant| (&*tenant.name, tenant)).collect();
        let secret = config.server.secret.as_ref().map_or("", Secret::expose);
        let root = blake3::derive_key("hopwise 2026-12 prefix scopes", secret.as_bytes());
        let make = |name: &str, settings: &config::Tenant| {
            let (account, share) = known
                .get(name)
                .map(|tenant| (tenant.account.clone(), tenant.share.clone()))
                .unwrap_or_default();
            share.set_weight(settings.weight.unwrap_or(1.0));
            account.lock().configure(settings, std::time::Instant::now());
            let scope = settings
                .prefix_group
                .as_ref()
                .map_or(format!("tenant {name}"), |group| format!("group {group}"));
            Arc::new(Tenant {
                name: name.into(),
                id: xxhash_rust::xxh3::xxh3_64(name.as_bytes()),
                config: settings.clone(),
                anonymous: !config.has_tenants(),
                scope: blake3::keyed_hash(&root, scope.as_bytes()).into(),
                account,
                share,
                store: self.store.clone(),
            })
        };
        let anyone = (!config.has_tenants()).then(|| make("default", &config::Tenant::default()));
        let all: Vec<_> = config
            .tenants
            .iter()
            .map(|(name, settings)| make(name, settings))
            .chain(anyone.clone())
            .collect();
        let credentials = Credentials::new(config, &all, &old.credentials);
        self.table.store(Arc::new(Table { all, credentials, anyone }));
    }

    /// The caller that any of `offered` stands for. Only a token whose key is not known has to wait.
    pub async fn authenticate(&self, offered: &[Option<&str>]) -> Result<Caller, Denied> {
        let table = self.table.load_full();
        match &table.anyone {
            Some(anyone) => Ok(Caller { tenant: anyone.clone(), key: None }),
            None => table.credentials.check(offered).await,
        }
    }

    /// As `authenticate`, for tests that have no runtime.
    #[cfg(test)]
    pub fn identify<'a>(&self, keys: impl IntoIterator<Item = &'a [u8]>) -> Option<Arc<Tenant>> {
        let keys: Vec<_> = keys.into_iter().map(|key| std::str::from_utf8(key).ok()).collect();
        Some(futures_util::FutureExt::now_or_never(self.authenticate(&keys))?.ok()?.tenant)
    }

    /// How the last fetch of the identity provider's keys went, if there was one.
    pub fn provider_status(&self) -> Option<ProviderStatus> {
        self.table.load().credentials.provider_status()
    }

    pub fn all(&self) -> Vec<Arc<Tenant>> {
        self.table.load().all.clone()
    }

    pub fn with_pins(&self) -> Vec<Arc<Tenant>> {
        self.table.load().all.iter().filter(|tenant| !tenant.config.pinned.is_empty()).cloned().collect()
    }
}

impl Tenant {
    /// The scope of this tenant's prefixes. A caller's own salt can only subdivide it.
    pub fn prefix_scope(&self, caller_salt: Option<&[u8]>) -> [u8; 32] {
        caller_salt.map_or(self.scope, |salt| blake3::keyed_hash(&self.scope, salt).into())
    }

    pub fn may_use_model(&self, model: &str) -> bool {
        self.config
            .models
            .as_ref()
            .is_none_or(|models| models.iter().any(|allowed| crate::config::matches(allowed, model)))
    }

    pub fn may_use_class(&self, class: &str) -> bool {
        self.config.default_class.as_deref() == Some(class)
            || self
                .config
                .classes
                .as_ref()
                .is_none_or(|classes| classes.iter().any(|allowed| allowed == class))
    }

    /// Requests in flight, and the tokens that they have reserved.
    pub fn in_flight(&self) -> (u32, u64) {
        let account = self.account.lock();
        (account.active, account.reserved)
    }

    /// What it has used since the process started, by model.
    pub fn usage(&self) -> Vec<(Arc<str>, Totals)> {
        self.account.lock().ledger.clone()
    }
}

#[cfg(test)]
mod tests;
