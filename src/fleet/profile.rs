//! What a replica says of itself.

use std::sync::Arc;

use super::model_list::ModelList;
use crate::engine::Dialect;

#[derive(Clone, Debug)]
pub struct Profile {
    pub dialect: &'static Dialect,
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

    /// Equal lists are shared, so none is gone through.
    pub(super) fn is_same_as(&self, other: &Self) -> bool {
        std::ptr::eq(self.dialect, other.dialect)
            && self.slots == other.slots
            && is_same_list(&self.models, &other.models)
            && is_same_list(&self.reported, &other.reported)
    }
}

pub(super) fn is_same_list(one: &Option<Arc<ModelList>>, other: &Option<Arc<ModelList>>) -> bool {
    one.as_ref().map(Arc::as_ptr) == other.as_ref().map(Arc::as_ptr)
}
