//! Which replicas serve Ollama's own API. Other engines may serve the same model, in the same pool or in another.

use std::sync::Arc;

use super::{Destination, Fleet, Pool, Replica, Role};
use crate::api::{ApiError, Code};
use crate::engine::Engine;

impl Replica {
    pub fn is_ollama(&self) -> bool {
        self.dialect().engine == Engine::Ollama
    }
}

impl Destination {
    /// The replicas that serve its model on Ollama's API, whether or not they are up.
    pub fn ollama_replicas(&self) -> impl Iterator<Item = Arc<Replica>> {
        self.serving().filter(|replica| replica.is_ollama())
    }

    fn serving(&self) -> impl Iterator<Item = Arc<Replica>> {
        let replicas = self.pool.replicas().into_iter();
        replicas.filter(|replica| replica.role == Role::Main && replica.profile().serves(&self.model))
    }
}

impl Fleet {
    /// Where a request for `name` goes on Ollama's API, given where it would go on any other.
    pub fn route_to_ollama(
        &self,
        name: &str,
        usual: Destination,
        conversation: &dyn Fn() -> u64,
    ) -> Result<Destination, ApiError> {
        if usual.ollama_replicas().next().is_some() {
            return Ok(usual);
        }
        let layout = self.layout.load();
        let configured = layout.config.models.get(name);
        let named = configured.and_then(|model| model.pool.as_deref());
        let model: Arc<str> = configured.and_then(|model| model.model.as_deref()).unwrap_or(name).into();
        let mut others: Vec<_> = layout
            .pools
            .values()
            .filter(|pool| named.map_or(!pool.settings().reserved, |named| *named == *pool.name))
            .map(|pool| Destination { pool: pool.clone(), model: model.clone(), only: None, side: None })
            .filter(|other| other.ollama_replicas().next().is_some())
            .collect();
        if !others.is_empty() {
            return Ok(others.swap_remove(conversation() as usize % others.len()));
        }
        // With no replica at all, the request is refused or kept waiting like any other.
        if usual.serving().next().is_none() {
            return Ok(usual);
        }
        Err(Code::NotFound.because(format!(
            "No replica serves {name:?} on Ollama's API. Use the routes under /v1, such as /v1/chat/completions."
        )))
    }

    /// Every replica that is an Ollama, whether or not it is up.
    pub fn ollama_replicas(&self) -> Vec<(Arc<Pool>, Arc<Replica>)> {
        let mut found = Vec::new();
        for pool in self.layout.load().public_pools() {
            let replicas = pool.replicas().into_iter().filter(|replica| replica.is_ollama());
            found.extend(replicas.map(|replica| (pool.clone(), replica)));
        }
        found
    }
}
