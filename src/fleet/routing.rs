//! From the model that a client names to a pool, and the name that its replicas know.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::{Fleet, Layout, Pool, Replica, Side};
use crate::api::{ApiError, Code};
use crate::config::{self, Target};

#[derive(Clone)]
pub struct Destination {
    pub pool: Arc<Pool>,
    pub model: Arc<str>,
    /// The one replica that can take the request.
    pub only: Option<Arc<Replica>>,
    /// The side of a canary whose score the request counts towards.
    pub side: Option<Side>,
}

impl Fleet {
    /// `conversation` gives a number that is the same for every turn of one conversation.
    pub fn route(&self, name: &str, conversation: &dyn Fn() -> u64) -> Option<Destination> {
        let layout = self.layout.load();
        let configured = layout.config.models.get(name);
        let pool = configured.and_then(|model| model.pool.as_deref());
        let model = configured.and_then(|model| model.model.as_deref()).unwrap_or(name);
        let baseline = layout.find(pool, model, conversation);
        let Some(rollout) = layout.rollouts.get(name) else { return baseline };
        if rollout.takes(conversation()) {
            let canary = &rollout.config;
            let candidate = layout.find(
                canary.pool.as_deref().or(pool),
                canary.model.as_deref().unwrap_or(model),
                conversation,
            );
            if let Some(route) = candidate
                .filter(|route| baseline.is_none() || route.pool.catalog().replicas(&route.model) > 0)
            {
                return Some(Destination { side: Some(rollout.side(true)), ..route });
            }
        }
        Some(Destination { side: Some(rollout.side(false)), ..baseline? })
    }

    /// Whether replicas know either side of `name`'s canary as `model`.
    pub fn is_side_of(&self, name: &str, model: &str) -> bool {
        self.layout.load().config.models.get(name).is_some_and(|configured| {
            configured.model.as_deref().unwrap_or(name) == model
                || configured.canary.as_ref().is_some_and(|canary| canary.model.as_deref() == Some(model))
        })
    }

    /// Where a request goes that `refused` would not take.
    pub fn overflow(&self, target: &Target, refused: &Destination) -> Option<Destination> {
        let layout = self.layout.load();
        let alias = target.model.as_ref().and_then(|name| layout.config.models.get(name));
        let pool = target.pool.as_deref().or(alias.and_then(|alias| alias.pool.as_deref()));
        let stated = alias.and_then(|alias| alias.model.as_deref()).or(target.model.as_deref());
        let found =
            layout.find(pool, stated.unwrap_or(&refused.model), &|| fastrand::u64(..)).or_else(|| {
                // A fallback pool that serves just one other model can only be meant for that model.
                let sole = layout.pools.get(pool.filter(|_| stated.is_none())?)?.catalog().sole_model()?;
                layout.find(pool, &sole, &|| 0)
            });
        found.filter(|route| !Arc::ptr_eq(&route.pool, &refused.pool) || route.model != refused.model)
    }

    /// Every model that clients can name, with its entry for `/v1/models`.
    pub fn models(&self) -> BTreeMap<Arc<str>, Value> {
        let layout = self.layout.load();
        let mut models = BTreeMap::new();
        for pool in layout.pools.values() {
            models.extend(pool.catalog().entries());
        }
        for (alias, model) in &layout.config.models {
            if let Some(mut entry) = model.model.as_deref().and_then(|real| models.get(real)).cloned() {
                entry["id"] = alias.as_str().into();
                models.insert(alias.as_str().into(), entry);
            }
        }
        models
    }

    /// Why there is no route to `name`, naming only the models that the caller may `see`.
    pub fn no_route(&self, name: &str, see: impl Fn(&str) -> bool) -> ApiError {
        let name: String = name.chars().take(128).collect();
        if self.pools().iter().any(|pool| pool.catalog().is_blank()) {
            let message = format!(
                "No replica that serves {name:?} is ready. Some are starting or unreachable: try again shortly."
            );
            return Code::NoReplica.because(message);
        }
        let models = self.models();
        let visible: Vec<&str> = models.keys().map(|model| &**model).filter(|model| see(model)).collect();
        let hint = match config::closest(&name, visible.iter().copied()) {
            Some(meant) => format!("Did you mean {meant:?}?"),
            None if (1..=8).contains(&visible.len()) => format!("Use one of: {}.", visible.join(", ")),
            None => "GET /v1/models lists the models.".into(),
        };
        Code::ModelNotFound.because(format!("No replica serves the model {name:?}. {hint}"))
    }
}

impl Layout {
    /// The named pool, or else one of those that serve `model`, by their share of its replicas.
    fn find(&self, named: Option<&str>, model: &str, conversation: &dyn Fn() -> u64) -> Option<Destination> {
        let pools = self.pools.values().filter(|pool| named.is_none_or(|name| *name == *pool.name));
        let candidates = pools.filter_map(|pool| {
            let catalog = pool.catalog();
            let (listed, replicas) = (catalog.lists(model), catalog.replicas(model));
            // A pool that is kept for canaries or overflow gets nothing else that another pool serves.
            let rank = (listed, !pool.settings().reserved, replicas > 0);
            // One that has never been up may well serve it, and refusing there lets the request overflow.
            (listed || catalog.takes_any_model() || catalog.is_blank()).then_some((
                rank,
                replicas.max(1),
                pool,
            ))
        });
        let mut candidates: Vec<_> = candidates.collect();
        let best = candidates.iter().map(|(rank, ..)| *rank).max()?;
        candidates.retain(|(rank, ..)| *rank == best);
        let total: u64 = candidates.iter().map(|(_, replicas, _)| u64::from(*replicas)).sum();
        let mut ticket = if candidates.len() > 1 { conversation() % total } else { 0 };
        let (.., pool) = candidates.into_iter().find(|(_, replicas, _)| {
            ticket.checked_sub((*replicas).into()).map(|rest| ticket = rest).is_none()
        })?;
        Some(Destination { pool: pool.clone(), model: model.into(), only: None, side: None })
    }
}
