//! What a replica says of itself.

use std::sync::Arc;

use super::model_list::ModelList;
use crate::engine::{Dialect, Endpoint, Isolation, Version};

#[derive(Clone, Debug)]
pub struct Profile {
    pub dialect: &'static Dialect,
    pub version: Option<Version>,
    /// What it serves. `None` if it would not say, and the config does not either.
    pub models: Option<Arc<ModelList>>,
    /// What it lists itself, which the config may overrule.
    pub(super) reported: Option<Arc<ModelList>>,
    pub slots: Option<u32>,
}

impl Profile {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.models.iter().flat_map(|list| list.names().map(|name| &**name))
    }

    pub fn serves(&self, model: &str) -> bool {
        self.models.as_ref().is_none_or(|list| list.has(model))
    }

    pub fn context_tokens(&self) -> Option<u32> {
        self.reported.as_ref()?.context_tokens
    }

    /// Such as `vllm 0.32.0`.
    pub fn engine(&self) -> String {
        match &self.version {
            Some(version) => format!("{} {version}", self.dialect.name),
            None => self.dialect.name.into(),
        }
    }

    /// What its engine and version are known to do with a salt, route by route.
    pub fn isolation(&self) -> Vec<(Endpoint, Isolation)> {
        let has_model = |part: &str| self.names().any(|name| name.to_ascii_lowercase().contains(part));
        self.dialect.isolation(self.version.as_ref(), has_model)
    }

    /// The names of the routes that have this isolation, if any do.
    pub(super) fn routes_with(&self, wanted: Isolation) -> Option<String> {
        let routes = self.isolation().into_iter().filter(|(_, isolation)| *isolation == wanted);
        let names: Vec<_> = routes.map(|(endpoint, _)| endpoint.name()).collect();
        (!names.is_empty()).then(|| names.join(", "))
    }

    /// Says where tenants share its prefix cache, in a sentence for each reason.
    pub(super) fn sharing(&self) -> Vec<String> {
        if self.dialect.salted.is_empty() {
            return vec![
                "it has no cache salt, so tenants share its prefix cache: give each tenant that must not a pool".into(),
            ];
        }
        let unsalted =
            self.routes_with(Isolation::NoSalt).map(|routes| format!("it has no cache salt for {routes}"));
        let ignored = self
            .routes_with(Isolation::SaltIgnored)
            .map(|routes| format!("it accepts the cache salt and ignores it for {routes}"));
        let reasons = unsalted.into_iter().chain(ignored);
        reasons.map(|reason| format!("{reason}, so there tenants share its prefix cache")).collect()
    }

    /// Equal lists are shared, so none is gone through.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        std::ptr::eq(self.dialect, other.dialect)
            && self.version == other.version
            && self.slots == other.slots
            && is_same_list(&self.models, &other.models)
            && is_same_list(&self.reported, &other.reported)
    }
}

pub(super) fn is_same_list(one: &Option<Arc<ModelList>>, other: &Option<Arc<ModelList>>) -> bool {
    one.as_ref().map(Arc::as_ptr) == other.as_ref().map(Arc::as_ptr)
}
