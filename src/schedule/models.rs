//! The models that a replica serves, which may be thousands of adapters.

use std::sync::Arc;

/// Hashes of model and LoRA names. With none, the replica takes any model. A copy costs nothing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Models {
    first: Option<u64>,
    sorted: Arc<[u64]>,
}

impl Models {
    /// The one that the replica lists first, which is its base model.
    pub fn first(&self) -> Option<u64> {
        self.first
    }

    pub fn takes(&self, model: u64) -> bool {
        self.sorted.is_empty() || self.sorted.binary_search(&model).is_ok()
    }

    pub fn listed(&self) -> &[u64] {
        &self.sorted
    }
}

impl From<Vec<u64>> for Models {
    fn from(mut models: Vec<u64>) -> Self {
        let first = models.first().copied();
        models.sort_unstable();
        Self { first, sorted: models.into() }
    }
}
