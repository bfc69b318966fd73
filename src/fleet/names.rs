//! One model may have several names, such as `smol` and `smol:latest`. They count as one.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::catalog::{Catalog, merge_names};
use super::profile::Names;
use super::{Fleet, Layout};
use crate::config::Price;

impl Fleet {
    /// Every name of the model called `name`, that one included. The first is canonical.
    ///
    /// An alias in the config is a model of its own, with its own price and its own users.
    pub fn names_of(&self, name: &str) -> Arc<[Arc<str>]> {
        self.layout.load().names_of(name)
    }

    /// The price that the config gives any name of the model, or else of the model that it is an alias for.
    pub fn price_of(&self, name: &str) -> Price {
        let layout = self.layout.load();
        let models = &layout.config.models;
        if models.is_empty() {
            return Price::default();
        }
        let own = |name: &str| layout.names_of(name).iter().find_map(|name| models.get(&**name)?.price);
        own(name).or_else(|| own(models.get(name)?.model.as_deref()?)).unwrap_or_default()
    }

    /// Every model that clients can name, by its canonical name, with its entry for `/v1/models`.
    pub fn models(&self) -> BTreeMap<Arc<str>, Value> {
        let layout = self.layout.load();
        let mut models = BTreeMap::new();
        for pool in layout.pools.values() {
            for (name, entry) in pool.catalog().entries() {
                if layout.names_of(name)[0] == *name {
                    models.insert(name.clone(), entry.clone());
                }
            }
        }
        for (alias, model) in &layout.config.models {
            let real = model.model.as_deref().and_then(|real| models.get(&layout.names_of(real)[0]));
            if let Some(mut entry) = real.filter(|_| *layout.names_of(alias)[0] == **alias).cloned() {
                entry["id"] = alias.as_str().into();
                models.insert(alias.as_str().into(), entry);
            }
        }
        models
    }
}

impl Layout {
    fn names_of(&self, name: &str) -> Names {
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
        let accounts = self.pools.values().filter_map(|pool| read(&pool.catalog.load(), name).cloned());
        accounts.reduce(|one, other| merge_names(name, &one, &other))
    }
}
