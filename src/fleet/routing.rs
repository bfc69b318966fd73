//! From the model that a client names to a pool, and the name that its replicas know.

use std::sync::Arc;

use super::catalog::Catalog;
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

/// How well a pool suits a model. The fields are compared in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Fit {
    /// Its replicas list the model, or did until a change that is still under way.
    lists: bool,
    /// It lists the model, or has not said what it serves.
    may_serve: bool,
    /// A pool that is kept for canaries or overflow gets nothing else that another pool serves.
    is_unreserved: bool,
    has_replicas: bool,
    is_changing: bool,
    /// It may serve the model later. Being refused there, and not with a 404, lets a request overflow.
    is_awaited: bool,
}

/// Which pools will do.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    /// Those that may serve the model now.
    Serving,
    /// Also those that may serve it later.
    Awaiting,
    /// Any: the config names the model, so it is never unknown.
    Any,
}

/// A misspelt name is compared with no more names than this, so that a 404 costs little.
const MAX_COMPARED: usize = 256;

impl Fleet {
    /// `conversation` gives a number that is the same for every turn of one conversation.
    pub fn route(&self, name: &str, conversation: &dyn Fn() -> u64) -> Option<Destination> {
        let layout = self.layout.load();
        let (key, configured) = layout.configured(name).unzip();
        let pool = configured.and_then(|model| model.pool.as_deref());
        let model = configured.and_then(|model| model.model.as_deref()).unwrap_or(name);
        // A pattern that renames nothing also fits misspelt names.
        let is_named = key.is_some_and(|key| key == name) && !layout.is_only_private(name) || model != name;
        let reach = if is_named { Reach::Any } else { Reach::Awaiting };
        let baseline = layout
            .find_first(configured, pool, model, reach, conversation)
            .or_else(|| layout.find(pool, model, reach, conversation));
        let Some(rollout) = key.and_then(|key| layout.rollouts.get(key)) else { return baseline };
        if rollout.takes(conversation()) {
            let canary = &rollout.config;
            let candidate = layout.find(
                canary.pool.as_deref().or(pool),
                canary.model.as_deref().unwrap_or(model),
                Reach::Serving,
                conversation,
            );
            if let Some(route) = candidate
                .filter(|route| baseline.is_none() || route.pool.catalog().replicas(&route.model) > 0)
            {
                return Some(Destination { side: Some(rollout.side(true, conversation())), ..route });
            }
        }
        Some(Destination { side: Some(rollout.side(false, conversation())), ..baseline? })
    }

    /// The pool that has taken over from the one in which a request for `name` found no replica.
    pub fn reroute(&self, name: &str, refused: &Destination) -> Option<Destination> {
        let layout = self.layout.load();
        let configured = layout.configured(name).map(|(_, model)| model);
        let is_candidate = refused.side.as_ref().is_some_and(Side::is_candidate);
        let canary = configured.and_then(|model| model.canary.as_ref()).filter(|_| is_candidate);
        let pool = canary.and_then(|canary| canary.pool.as_deref()).or_else(|| configured?.pool.as_deref());
        let found =
            layout.find_first(configured, pool, &refused.model, Reach::Awaiting, &|| fastrand::u64(..))?;
        let is_hopeful = found.pool.is_changing() || found.pool.catalog().replicas(&found.model) > 0;
        let has_moved = refused.only.is_none() && !Arc::ptr_eq(&found.pool, &refused.pool);
        (has_moved && is_hopeful).then(|| Destination { side: refused.side.clone(), ..found })
    }

    /// Whether a replica could take a request for the candidate of the canary under `key` now.
    pub fn is_candidate_ready(&self, key: &str) -> bool {
        let layout = self.layout.load();
        let Some(configured) = layout.config.models.get(key) else { return false };
        let Some(canary) = &configured.canary else { return false };
        let named = canary.pool.as_deref().or(configured.pool.as_deref());
        let model = canary.model.as_deref().or(configured.model.as_deref()).unwrap_or(key);
        let mut pools = layout.pools.values().filter(|pool| named.is_none_or(|name| *name == *pool.name));
        pools.any(|pool| {
            let serves = |replica: &Arc<Replica>| {
                let profile = replica.profile();
                let fits = profile.serves(model) || profile.names().any(|name| config::matches(model, name));
                fits && replica.is_available() && replica.state().reason().is_none()
            };
            let is_stalled = pool.catalog().stalled;
            !is_stalled && pool.replicas().iter().any(serves)
        })
    }

    /// Whether replicas know either side of `name`'s canary as `model`.
    pub fn is_side_of(&self, name: &str, model: &str) -> bool {
        self.layout.load().configured(name).is_some_and(|(_, configured)| {
            configured.model.as_deref().unwrap_or(name) == model
                || configured.canary.as_ref().is_some_and(|canary| canary.model.as_deref() == Some(model))
        })
    }

    /// The ordered fallback of the model that a client calls `name`.
    pub fn fallback_of(&self, name: &str) -> Vec<Target> {
        let layout = self.layout.load();
        let own =
            |name: &str| Some(layout.configured(name)?.1.fallback.clone()).filter(|list| !list.is_empty());
        let by_any_name =
            |name: &str| own(name).or_else(|| self.names_of(name).iter().find_map(|name| own(name)));
        // An alias that has none takes that of its model, as it does the price.
        by_any_name(name)
            .or_else(|| by_any_name(layout.configured(name)?.1.model.as_deref()?))
            .unwrap_or_default()
    }

    /// Where `target` leads a request for `model` that `refused` has not served.
    pub fn fallback(&self, target: &Target, model: &str, refused: &Destination) -> Option<Destination> {
        let layout = self.layout.load();
        let alias = target.model.as_ref().and_then(|name| Some(layout.configured(name)?.1));
        let pool = target.pool.as_deref().or(alias.and_then(|alias| alias.pool.as_deref()));
        let stated = alias.and_then(|alias| alias.model.as_deref()).or(target.model.as_deref());
        let model = stated.unwrap_or(model);
        let lists_privately =
            |other: &Pool| pool.is_none() && other.settings().config.private && other.catalog().lists(model);
        let found = layout
            .find(pool, model, Reach::Serving, &|| fastrand::u64(..))
            .filter(|found| pool.is_some() || found.pool.catalog().lists(model))
            .or_else(|| {
                layout.find_among(&lists_privately, false, model, Reach::Serving, &|| fastrand::u64(..))
            })
            .or_else(|| layout.find(pool, model, Reach::Serving, &|| fastrand::u64(..)))
            .or_else(|| {
                // A fallback pool that serves just one other model can only be meant for that model.
                let sole = layout.pools.get(pool.filter(|_| stated.is_none())?)?.catalog().sole_model()?;
                layout.find(pool, &sole, Reach::Serving, &|| 0)
            });
        found.filter(|route| !Arc::ptr_eq(&route.pool, &refused.pool) || route.model != refused.model)
    }

    /// Why there is no route to `name`, naming only the models that the caller is `allowed`.
    pub fn no_route(&self, name: &str, allowed: Option<&[String]>) -> ApiError {
        let layout = self.layout.load();
        let is_awaited =
            |pool: &Arc<Pool>| layout.may_list_anything(pool) || knows(pool, &pool.catalog(), name);
        let is_passing = layout.config.models.contains_key(name) && !layout.is_only_private(name)
            || layout.public_pools().any(is_awaited);
        let name: String = name.chars().take(128).collect();
        if is_passing {
            let message = format!(
                "No replica that serves {name:?} is ready. Some are starting or unreachable: try again shortly."
            );
            return Code::NoReplica.because(message);
        }
        let models = self.model_names(allowed, MAX_COMPARED);
        let visible: Vec<&str> = models.iter().map(|model| &**model).collect();
        let hint = match config::closest(&name, visible.iter().copied()) {
            Some(meant) => format!("Did you mean {meant:?}?"),
            None if (1..=8).contains(&visible.len()) => format!("Use one of: {}.", visible.join(", ")),
            None => "GET /v1/models lists the models.".into(),
        };
        Code::ModelNotFound.because(format!("No replica serves the model {name:?}. {hint}"))
    }
}

impl Layout {
    pub(super) fn public_pools(&self) -> impl Iterator<Item = &Arc<Pool>> {
        self.pools.values().filter(|pool| !self.is_private(&pool.name))
    }

    pub(super) fn is_private(&self, pool: &str) -> bool {
        self.config.pools.get(pool).is_some_and(|pool| pool.private)
    }

    /// Whether the table for `name` is there only to describe a private pool's model, as with a price.
    fn is_only_private(&self, name: &str) -> bool {
        let models = &self.config.models;
        let leads_nowhere = models.get(name).is_some_and(|model| {
            model.pool.is_none()
                && model.model.is_none()
                && model.canary.is_none()
                && model.fallback.is_empty()
        });
        let is_its_target = |target: &Target| {
            target.model.as_deref() == Some(name)
                && target.pool.as_deref().is_some_and(|pool| self.is_private(pool))
        };
        leads_nowhere
            && (self.pools.values().any(|pool| self.is_private(&pool.name) && pool.catalog().lists(name))
                || models.values().flat_map(|model| &model.fallback).any(is_its_target))
    }

    /// As `find`, less the pools that `configured` keeps as fallbacks for the same model.
    fn find_first(
        &self,
        configured: Option<&config::Model>,
        named: Option<&str>,
        model: &str,
        reach: Reach,
        conversation: &dyn Fn() -> u64,
    ) -> Option<Destination> {
        let fallback = configured.map_or(&[][..], |configured| &configured.fallback);
        if named.is_some() || fallback.is_empty() {
            return self.find(named, model, reach, conversation);
        }
        let is_first = |pool: &Pool| {
            let keeps = |target: &Target| {
                target.pool.as_deref() == Some(&*pool.name)
                    && target.model.as_deref().is_none_or(|name| name == model)
            };
            !self.is_private(&pool.name) && !fallback.iter().any(keeps)
        };
        self.find_among(&is_first, false, model, reach, conversation)
    }

    /// The named pool, or else a public one.
    fn find(
        &self,
        named: Option<&str>,
        model: &str,
        reach: Reach,
        conversation: &dyn Fn() -> u64,
    ) -> Option<Destination> {
        let is_open =
            |pool: &Pool| named.map_or_else(|| !self.is_private(&pool.name), |name| *name == *pool.name);
        self.find_among(&is_open, named.is_some(), model, reach, conversation)
    }

    /// One of the open pools that suit `model` best, by their share of its replicas.
    fn find_among(
        &self,
        is_open: &dyn Fn(&Pool) -> bool,
        is_named: bool,
        model: &str,
        reach: Reach,
        conversation: &dyn Fn() -> u64,
    ) -> Option<Destination> {
        let mut best = None;
        let mut shares = Vec::new();
        for pool in self.pools.values().filter(|pool| is_open(pool)) {
            let is_blank = pool.catalog().is_blank();
            let is_unknown = is_blank && (is_named || self.may_list_anything(pool));
            let catalog = pool.catalog();
            let replicas = catalog.replicas(model);
            let lists = catalog.lists(model) || reach != Reach::Serving && catalog.awaits(model);
            let fit = Fit {
                lists,
                may_serve: lists || catalog.takes_any_model() || is_unknown,
                is_unreserved: !pool.settings().reserved,
                has_replicas: replicas > 0,
                is_changing: replicas == 0 && catalog.is_changing(),
                is_awaited: replicas == 0 && (catalog.is_starting() || knows(pool, &catalog, model)),
            };
            let will_do = match reach {
                Reach::Serving => fit.may_serve,
                Reach::Awaiting => fit.may_serve || fit.is_awaited,
                Reach::Any => true,
            };
            if !will_do || Some(fit) < best {
                continue;
            }
            if best.replace(fit) != Some(fit) {
                shares.clear();
            }
            shares.push((pool, u64::from(replicas.max(1))));
        }
        let total: u64 = shares.iter().map(|(_, share)| share).sum();
        let mut ticket = if shares.len() > 1 { conversation() % total } else { 0 };
        for (pool, share) in shares {
            if ticket < share {
                return Some(Destination { pool: pool.clone(), model: model.into(), only: None, side: None });
            }
            ticket -= share;
        }
        None
    }

    /// Whether a pool lists nothing, and may yet serve any name. Once it has had time to start, that
    /// holds only while no other pool can say which names are right.
    fn may_list_anything(&self, pool: &Pool) -> bool {
        let is_starting = pool.catalog().is_starting();
        let is_blank = pool.catalog().is_blank();
        is_blank
            && (is_starting
                || self.pools.values().all(|pool| pool.settings().reserved || pool.catalog().is_blank()))
    }
}

/// Whether `model` is a name that the pool had lately, or that its config gives it.
pub(super) fn knows(pool: &Pool, catalog: &Catalog, model: &str) -> bool {
    catalog.remembers(model) || pool.settings().config.models.iter().any(|name| name == model)
}
