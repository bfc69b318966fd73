//! One model may have several names, such as `smol` and `smol:latest`. They count as one.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::Value;

use super::catalog::Catalog;
use super::listings::merge_names;
use super::model_list::{Model, Names};
use super::routing::knows;
use super::{Fleet, Layout};
use crate::config::{self, Price};

impl Fleet {
    /// Every name of the model called `name`, that one included. The first is canonical.
    ///
    /// An alias in the config is a model of its own, with its own price and its own users. So is a pattern that
    /// renames: it is the canonical name of all that it matches, which keeps clients from making up metric labels.
    pub fn names_of(&self, name: &str) -> Arc<[Arc<str>]> {
        self.layout.load().names_of(name)
    }

    /// What the model is charged at: nothing, if it has no price.
    pub fn price_of(&self, name: &str) -> Price {
        self.stated_price(name).unwrap_or_default()
    }

    /// The price that the config gives any name of the model, or else of the model that it is an alias for.
    pub fn stated_price(&self, name: &str) -> Option<Price> {
        let layout = self.layout.load();
        let models = &layout.config.models;
        if models.is_empty() {
            return None;
        }
        let own = |name: &str| {
            let names = layout.names_of(name);
            let exact = names.iter().find_map(|name| models.get(&**name)?.price);
            exact.or_else(|| names.iter().find_map(|name| layout.configured(name)?.1.price))
        };
        own(name).or_else(|| own(layout.configured(name)?.1.model.as_deref()?))
    }

    /// The price of a call to `name` that `model` serves. A canary's candidate has its own price, if it states one.
    pub fn served_price(&self, name: &str, model: &str) -> Option<Price> {
        let layout = self.layout.load();
        let is_candidate = layout.configured(name).is_some_and(|(_, configured)| {
            configured.canary.as_ref().is_some_and(|canary| canary.model.as_deref() == Some(model))
        });
        is_candidate.then(|| self.stated_price(model)).flatten().or_else(|| self.stated_price(name))
    }

    /// The canonical names of the models that clients can name, or of those of them that are `allowed`.
    /// It stops at about `most`, so that its cost need not grow with the fleet's lists.
    pub fn model_names(&self, allowed: Option<&[String]>, most: usize) -> BTreeSet<Arc<str>> {
        let layout = self.layout.load();
        let canonical = |name: &str| {
            Some(layout.listed_name(name))
                .filter(|name| !config::is_pattern(name) && layout.model(name).is_some())
        };
        if let Some(allowed) = allowed {
            // A pattern is no name, so it stands for the names that fit it.
            let fits = |name: &Arc<str>| {
                let names = layout.names_of(name);
                allowed.iter().any(|pattern| names.iter().any(|name| config::matches(pattern, name)))
            };
            let mut names = BTreeSet::new();
            if allowed.iter().any(|name| config::is_pattern(name)) {
                names.extend(self.model_names(None, usize::MAX).into_iter().filter(fits).take(most));
            }
            for name in allowed.iter().filter_map(|name| canonical(name)) {
                names.insert(name);
                if names.len() >= most {
                    break;
                }
            }
            return names;
        }
        let mut names: BTreeSet<_> =
            layout.config.models.keys().filter_map(|name| canonical(name)).take(most).collect();
        for pool in layout.public_pools() {
            // A model may be listed under several of its names.
            let ids: Vec<_> = pool.catalog().ids().take(most.saturating_mul(4)).cloned().collect();
            names.extend(ids.iter().filter_map(|id| canonical(id)));
        }
        names
    }

    /// The entry in `/v1/models` of a model, by any of its names.
    pub fn model_entry(&self, name: &str) -> Option<Value> {
        let layout = self.layout.load();
        let name = layout.listed_name(name);
        layout.model(&name).map(|model| model.entry(&name))
    }

    /// Whether a model is configured or may be served, or has been since the last reload.
    pub fn has_model(&self, name: &str) -> bool {
        let layout = self.layout.load();
        layout.config.models.contains_key(name)
            || layout.pools.values().any(|pool| {
                let catalog = pool.catalog();
                catalog.lists(name)
                    || catalog.takes_any_model()
                    || catalog.unlisted_since(name) > layout.applied_at
            })
    }
}

impl Layout {
    /// The table under `[models]` for `name`, and its key. A pattern does not rename a model that is served as it is.
    pub(super) fn configured(&self, name: &str) -> Option<(&String, &config::Model)> {
        self.config.model(name).filter(|(key, model)| {
            *key == name || model.model.as_deref().is_none_or(|real| real != name && !self.serves(name))
        })
    }

    fn serves(&self, name: &str) -> bool {
        self.pools.values().filter(|pool| !pool.settings().reserved).any(|pool| {
            let catalog = pool.catalog();
            catalog.lists(name) || knows(pool, &catalog, name)
        })
    }

    /// The canonical name, unless that is a pattern.
    fn listed_name(&self, name: &str) -> Arc<str> {
        Some(self.names_of(name)[0].clone())
            .filter(|name| !config::is_pattern(name))
            .unwrap_or_else(|| name.into())
    }

    /// The model that is listed under `name`, or that `name` is an alias for.
    fn model(&self, name: &str) -> Option<Model> {
        let listed = |name: &str| self.public_pools().find_map(|pool| pool.catalog().model(name).cloned());
        let real = self.configured(name).and_then(|(_, model)| model.model.as_deref());
        real.and_then(|real| listed(&self.names_of(real)[0])).or_else(|| listed(name)).or_else(|| {
            // These are served although no public pool lists them.
            let model = self.config.models.get(name)?;
            let is_private = model.pool.as_deref().is_some_and(|pool| self.is_private(pool));
            (is_private || !model.fallback.is_empty()).then(|| Model::named(name))
        })
    }

    fn names_of(&self, name: &str) -> Names {
        if let Some((pattern, _)) =
            self.configured(name).filter(|(key, model)| *key != name && model.model.is_some())
        {
            return [pattern.as_str().into(), name.into()].into();
        }
        let found =
            self.gather(name, Catalog::listed_names).or_else(|| self.gather(name, Catalog::former_names));
        let Some(names) = found.filter(|names| names.iter().any(|known| **known == *name)) else {
            return [name.into()].into();
        };
        let leads_elsewhere = |alias: &str| {
            let real = self.config.models.get(alias).and_then(|model| model.model.as_deref());
            real.is_some_and(|real| names.iter().all(|known| **known != *real))
        };
        if names.len() == 1 || !names.iter().any(|known| leads_elsewhere(known)) {
            names
        } else if leads_elsewhere(name) {
            [name.into()].into()
        } else {
            names.iter().filter(|known| !leads_elsewhere(known)).cloned().collect()
        }
    }

    fn gather(&self, name: &str, read: for<'a> fn(&'a Catalog, &str) -> Option<&'a Names>) -> Option<Names> {
        let accounts = self.pools.values().filter_map(|pool| read(&pool.catalog(), name).cloned());
        accounts.reduce(|one, other| merge_names(name, &one, &other))
    }
}
