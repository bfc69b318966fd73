//! The models that a pool serves, gathered from its replicas.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::replica::Profile;

#[derive(Default)]
pub struct Catalog {
    /// By every name that reaches a model. A replica that is down still lists its models.
    models: HashMap<Arc<str>, Listing>,
    /// Replicas that would not say what they serve, and so are tried for anything: all, and the available.
    unlisted: (u32, u32),
    /// A disaggregated pool has no prefill replica.
    pub(super) stalled: bool,
}

#[derive(Default)]
struct Listing {
    available: u32,
    entry: Option<Value>,
}

impl Catalog {
    pub(super) fn add(&mut self, profile: &Profile, available: bool) {
        let Some(models) = &profile.models else {
            self.unlisted = (self.unlisted.0 + 1, self.unlisted.1 + u32::from(available));
            return;
        };
        for model in models {
            let listing = self.models.entry(model.name.clone()).or_default();
            listing.available += u32::from(available);
            listing.entry = listing.entry.take().or_else(|| model.entry.clone());
        }
    }

    pub fn lists(&self, model: &str) -> bool {
        self.models.contains_key(model)
    }

    pub fn takes_any_model(&self) -> bool {
        self.unlisted.0 > 0
    }

    /// How many replicas could take a request for `model` now.
    pub fn replicas(&self, model: &str) -> u32 {
        if self.stalled {
            0
        } else {
            self.models.get(model).map_or(0, |listing| listing.available) + self.unlisted.1
        }
    }

    pub fn is_ready(&self) -> bool {
        !self.stalled && (self.unlisted.1 > 0 || self.models.values().any(|listing| listing.available > 0))
    }

    /// No replica has answered yet, so what the pool serves is not known.
    pub fn is_blank(&self) -> bool {
        self.models.is_empty() && self.unlisted.0 == 0
    }

    pub fn entries(&self) -> Vec<(Arc<str>, Value)> {
        self.models
            .iter()
            .filter_map(|(name, listing)| Some((name.clone(), listing.entry.clone()?)))
            .collect()
    }

    pub fn sole_model(&self) -> Option<Arc<str>> {
        <[_; 1]>::try_from(self.entries()).ok().map(|[(name, _)]| name)
    }
}
