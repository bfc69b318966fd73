//! The tables that say who gets what: `[classes]`, `[tenants]`, `[models]` and `[cache]`.

use std::num::{NonZeroU32, NonZeroU64};
use std::path::PathBuf;

use serde::Deserialize;

use super::{Key, Size, Time, keys};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Class {
    pub ttft: Option<Time>,
    pub tpot: Option<Time>,
    pub timeout: Option<Time>,
    pub priority: i32,
    pub objective: Option<f64>,
    /// Where requests go that would otherwise be refused.
    pub overflow: Option<Target>,
}

/// A pool, a model, or a model in a pool.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Target {
    pub pool: Option<String>,
    pub model: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tenant {
    pub(super) keys: Vec<keys::Entry>,
    /// Loading fills it from `keys`.
    #[serde(skip)]
    pub known_keys: Vec<Key>,
    /// The values of a token's tenant claim that stand for it; its name if unset.
    pub(super) claim_values: Option<Vec<String>>,
    /// Where its relative paths start, if it has a file of its own.
    #[serde(skip)]
    pub(super) folder: Option<PathBuf>,
    pub requests_per_minute: Option<NonZeroU32>,
    pub request_burst: Option<NonZeroU32>,
    pub tokens_per_minute: Option<NonZeroU64>,
    pub token_burst: Option<NonZeroU64>,
    pub max_concurrent: Option<NonZeroU32>,
    pub max_output_tokens: Option<NonZeroU32>,
    pub budget: Option<super::Budget>,
    pub weight: Option<f32>,
    /// The models that it may use; all if unset.
    pub models: Option<Vec<String>>,
    /// The classes that it may ask for; all if unset.
    pub classes: Option<Vec<String>>,
    pub default_class: Option<String>,
    pub cache: CacheMode,
    /// Tenants of one group share cached prefixes.
    pub prefix_group: Option<String>,
    pub hide_timing: bool,
    pub pinned: Vec<Pin>,
}

impl Tenant {
    /// The values of a token's tenant claim that stand for the tenant called `name`.
    pub fn claimed_by<'a>(&'a self, name: &'a str) -> Vec<&'a str> {
        self.claim_values.as_ref().map_or(vec![name], |values| values.iter().map(String::as_str).collect())
    }
}

/// Which of a tenant's answers are cached.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum CacheMode {
    #[default]
    Deterministic,
    Always,
    Never,
}

/// A system prompt that is kept warm on every replica of a model.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pin {
    pub model: String,
    /// The prompt. Loading fills it from `file`.
    #[serde(default)]
    pub text: String,
    pub(super) file: Option<PathBuf>,
    pub every: Option<Time>,
}

/// What a model name that clients use stands for.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Model {
    /// The name that replicas know it by, if this one is an alias.
    pub model: Option<String>,
    pub pool: Option<String>,
    /// Part of the cache key: change it when the weights change.
    pub version: String,
    pub price: Option<Price>,
    pub canary: Option<Canary>,
    /// Where its requests go, in order, when they are refused or fail before any output.
    pub fallback: Vec<Target>,
}

/// The price of a million tokens.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Price {
    pub prompt: f64,
    pub cached: Option<f64>,
    pub output: f64,
}

/// A share of a model's conversations sent elsewhere, and the limits beyond which that stops.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Canary {
    pub pool: Option<String>,
    pub model: Option<String>,
    pub weight: f64,
    pub min_samples: Option<NonZeroU32>,
    pub max_ttft_ratio: Option<f64>,
    pub max_tpot_ratio: Option<f64>,
    pub max_total_ratio: Option<f64>,
    pub max_error_rate: Option<f64>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Cache {
    pub ttl: Time,
    pub max_size: Size,
    pub max_entry: Size,
}

impl Default for Cache {
    fn default() -> Self {
        Self { ttl: Time::seconds(300), max_size: Size::mebibytes(256), max_entry: Size::mebibytes(4) }
    }
}
