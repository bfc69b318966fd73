//! The models that a pool serves, gathered from its replicas, and those that it served lately.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::listings::{Listing, Listings};
use super::membership::FIRST_PROBE;
use super::model_list::{Model, Names};

#[derive(Default)]
pub struct Catalog {
    /// Of the replicas that answer, and of those that only prefill.
    pub(super) listed: Listings,
    pub(super) prefill: Listings,
    /// Names that a replica has stopped listing. Beyond [`MAX_FORMER`], the oldest are forgotten.
    former: HashMap<Arc<str>, Former>,
    /// What a pool that scales to zero says that it serves while no replica does.
    standby: Standby,
    scales_to_zero: bool,
    /// It could serve when its members began to change.
    pub(super) was_ready: bool,
    /// A disaggregated pool has no prefill replica.
    pub(super) stalled: bool,
    /// Until when replicas are about to join, and until when some may be loading models that are not listed.
    pub(super) changing_until: Option<Instant>,
    pub(super) starting_until: Option<Instant>,
}

/// What a catalog knows, for a pool that may take over from its own.
pub(super) struct Legacy {
    names: Vec<(Arc<str>, Former)>,
    was_ready: bool,
}

#[derive(Default)]
struct Standby {
    /// What its last replicas listed. It is kept for as long as no other lists anything.
    last_seen: HashMap<Arc<str>, Former>,
    configured: HashMap<Arc<str>, Model>,
}

#[derive(Clone)]
struct Former {
    listing: Listing,
    since: Instant,
}

/// About 1 KiB each, with its entry.
const MAX_FORMER: usize = 4096;
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);

impl Catalog {
    /// The first catalog of a new pool, which may be about to serve whatever others did.
    pub(super) fn succeeding<'a>(others: impl IntoIterator<Item = &'a Legacy>) -> Self {
        let mut catalog = Self { changing_until: Some(Instant::now() + FIRST_PROBE), ..Self::default() };
        for legacy in others {
            catalog.inherit(legacy);
        }
        catalog
    }

    pub(super) fn legacy(&self) -> Legacy {
        let since = Instant::now();
        let listed = self
            .listed
            .iter()
            .map(|(name, listing)| (name.clone(), Former { listing: listing.clone(), since }));
        Legacy { names: listed.chain(self.former.clone()).collect(), was_ready: self.is_ready() }
    }

    pub(super) fn inherit(&mut self, legacy: &Legacy) {
        self.was_ready |= legacy.was_ready;
        self.keep(legacy.names.iter().cloned(), Instant::now());
    }

    /// Notes names that are not listed any longer.
    pub(super) fn remember(&mut self, gone: Vec<(Arc<str>, Listing)>, now: Instant) {
        if !gone.is_empty() {
            // The last replicas seldom leave at the same instant.
            let last_seen = &mut self.standby.last_seen;
            last_seen.retain(|_, former| now < former.since + FIRST_PROBE);
            let room = MAX_FORMER.saturating_sub(last_seen.len());
            let latest = gone.iter().take(room).cloned();
            last_seen.extend(latest.map(|(name, listing)| (name, Former { listing, since: now })));
            self.keep(gone.into_iter().map(|(name, listing)| (name, Former { listing, since: now })), now);
        }
    }

    /// Takes the models that the config names, if the pool scales to zero.
    pub(super) fn stand_by(&mut self, configured: Option<&[String]>) {
        self.scales_to_zero = configured.is_some();
        let names = configured.into_iter().flatten();
        self.standby.configured = names.map(|name| (name.as_str().into(), Model::named(name))).collect();
    }

    /// Whether a replica that is started for the pool may be expected to serve `model`.
    pub fn may_come_to_serve(&self, model: &str) -> bool {
        let Standby { last_seen, configured } = &self.standby;
        let has_no_idea = self.is_blank() && last_seen.is_empty() && configured.is_empty();
        self.lists(model)
            || self.remembers(model)
            || configured.contains_key(model)
            || self.takes_any_model()
            || has_no_idea
    }

    fn keep(&mut self, names: impl Iterator<Item = (Arc<str>, Former)>, now: Instant) {
        for (name, former) in names {
            if self.former.get(&name).is_none_or(|known| known.since <= former.since) {
                self.former.insert(name, former);
            }
        }
        self.former
            .retain(|name, former| now < former.since + REMEMBERED_FOR && self.listed.get(name).is_none());
        if self.former.len() > MAX_FORMER {
            let mut all: Vec<_> = self.former.drain().collect();
            all.select_nth_unstable_by_key(MAX_FORMER, |(_, former)| std::cmp::Reverse(former.since));
            self.former = all.into_iter().take(MAX_FORMER).collect();
        }
    }

    pub fn lists(&self, model: &str) -> bool {
        self.listed.get(model).is_some()
    }

    /// When `model` stopped being listed, if that was lately.
    pub(super) fn unlisted_since(&self, model: &str) -> Option<Instant> {
        self.former(model).map(|former| former.since)
    }

    /// Whether `model` is not listed, and was lately.
    pub(super) fn remembers(&self, model: &str) -> bool {
        self.former(model).is_some()
    }

    /// Whether `model` went with the change that is under way or with the last replica, and so is likely to come back.
    pub(super) fn awaits(&self, model: &str) -> bool {
        self.former(model).is_some_and(|former| self.is_awaited(former)) || self.stands_by_for(model)
    }

    pub(super) fn listed_names(&self, model: &str) -> Option<&Names> {
        self.listed.get(model).map(|listing| &listing.names)
    }

    pub(super) fn former_names(&self, model: &str) -> Option<&Names> {
        self.former(model).map(|former| &former.listing.names)
    }

    pub fn takes_any_model(&self) -> bool {
        self.listed.has_unlisted()
    }

    /// How many replicas could take a request for `model` now.
    pub fn replicas(&self, model: &str) -> u32 {
        if self.stalled { 0 } else { self.listed.replicas(model) }
    }

    /// Whether it can serve, or could until a change of members that is still under way, or waits for replicas.
    pub fn is_ready(&self) -> bool {
        self.listed.has_replica() && !self.stalled
            || self.was_ready && self.is_changing()
            || self.scales_to_zero
    }

    /// No replica lists a model.
    pub fn is_blank(&self) -> bool {
        self.listed.iter().len() == 0 && !self.takes_any_model()
    }

    pub(super) fn is_changing(&self) -> bool {
        self.changing_until.is_some_and(|until| Instant::now() < until)
    }

    pub(super) fn is_starting(&self) -> bool {
        self.starting_until.is_some_and(|until| Instant::now() < until)
    }

    /// The model that is listed or awaited under `name`, unless that is only a second name.
    pub(super) fn model(&self, name: &str) -> Option<&Model> {
        let awaited = || Some(&self.former(name).filter(|former| self.is_awaited(former))?.listing);
        let last_seen = || Some(&self.standby()?.last_seen.get(name)?.listing);
        match self.listed.get(name).or_else(awaited).or_else(last_seen) {
            Some(listing) => listing.model(name),
            None => self.standby()?.configured.get(name),
        }
    }

    /// The names under which models are listed or awaited.
    pub(super) fn ids(&self) -> impl Iterator<Item = &Arc<str>> {
        let former = self.is_changing().then_some(self.former.keys()).into_iter().flatten();
        let former = former.filter(|name| !self.lists(name) && !self.stands_by_for(name));
        let standby = self.standby().into_iter().flat_map(|Standby { last_seen, configured }| {
            last_seen.keys().chain(configured.keys().filter(|name| !last_seen.contains_key(*name)))
        });
        let names = self.listed.iter().map(|(name, _)| name).chain(former).chain(standby);
        names.filter(|name| self.model(name).is_some())
    }

    pub fn sole_model(&self) -> Option<Arc<str>> {
        let mut ids = self.ids();
        ids.next().filter(|_| ids.next().is_none()).cloned()
    }

    fn former(&self, model: &str) -> Option<&Former> {
        let recent = self.former.get(model).filter(|former| former.since.elapsed() < REMEMBERED_FOR);
        recent.filter(|_| !self.lists(model)).or_else(|| self.standby()?.last_seen.get(model))
    }

    fn standby(&self) -> Option<&Standby> {
        (self.scales_to_zero && self.is_blank()).then_some(&self.standby)
    }

    fn stands_by_for(&self, model: &str) -> bool {
        self.standby().is_some_and(|standby| {
            standby.last_seen.contains_key(model) || standby.configured.contains_key(model)
        })
    }

    fn is_awaited(&self, former: &Former) -> bool {
        self.is_changing() && former.since.elapsed() < FIRST_PROBE
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::engine::GENERIC;
    use crate::fleet::listings::{Fitness, Offer};
    use crate::fleet::model_list::ModelLists;

    /// Makes the replicas those given, each with the entries that it lists.
    fn set(catalog: &mut Catalog, replicas: &[(Value, Fitness)], now: Instant) {
        let offer = |(place, (entries, fitness)): (usize, &(Value, Fitness))| {
            let list = ModelLists::default().read(json!({"data": entries}).to_string().as_bytes(), &GENERIC);
            (place.to_string().into(), Offer { list, fitness: *fitness })
        };
        let gone = catalog.listed.update(replicas.iter().enumerate().map(offer).collect());
        catalog.remember(gone, now);
    }

    #[test]
    fn names_are_remembered_for_a_bounded_time_and_count() {
        let (mut catalog, now) = (Catalog::default(), Instant::now());
        let many: Value = (0..MAX_FORMER).map(|number| json!({"id": number.to_string()})).collect();
        set(&mut catalog, &[(json!([{"id": "old"}]), Fitness::Healthy)], now);
        set(&mut catalog, &[(many, Fitness::Healthy)], now);
        assert!(catalog.remembers("old") && !catalog.lists("old") && !catalog.awaits("old"));
        set(&mut catalog, &[(json!([{"id": "new"}]), Fitness::Healthy)], now + Duration::from_secs(1));
        assert!(catalog.former.len() == MAX_FORMER && !catalog.remembers("old"));
        set(&mut catalog, &[], now + 2 * REMEMBERED_FOR);
        assert!(catalog.former.len() == 1 && catalog.is_blank());
    }

    #[test]
    fn a_pool_that_scales_to_zero_lists_its_last_models_until_others_come() {
        let (mut catalog, now) = (Catalog::default(), Instant::now());
        catalog.stand_by(Some(&[]));
        set(&mut catalog, &[(json!([{"id": "older"}]), Fitness::Healthy)], now);
        set(&mut catalog, &[(json!([{"id": "last"}]), Fitness::Healthy)], now);
        set(&mut catalog, &[], now + 2 * FIRST_PROBE);
        // As after an hour.
        catalog.former.clear();
        assert_eq!(catalog.sole_model().as_deref(), Some("last"));
        assert!(
            catalog.awaits("last") && catalog.may_come_to_serve("last") && !catalog.may_come_to_serve("x")
        );
        set(&mut catalog, &[(json!([{"id": "next"}]), Fitness::Healthy)], now + 3 * FIRST_PROBE);
        assert_eq!(catalog.sole_model().as_deref(), Some("next"));
    }

    #[test]
    fn what_a_replica_added_goes_with_it() {
        let (mut catalog, now) = (Catalog::default(), Instant::now());
        let first = (json!([{"id": "a", "aliases": ["x"]}]), Fitness::Healthy);
        let second = (json!([{"id": "b", "aliases": ["x"]}, {"id": "a"}]), Fitness::Doubtful);
        set(&mut catalog, &[first.clone(), second.clone(), second], now);
        assert_eq!(["a", "b", "x"].map(|name| catalog.replicas(name)), [1, 2, 1]);
        assert!(catalog.listed_names("x").unwrap().is_empty(), "two models have that name");
        set(&mut catalog, &[first], now);
        assert_eq!(["a", "b", "x"].map(|name| catalog.replicas(name)), [1, 0, 1]);
        assert_eq!(catalog.listed_names("x").unwrap().join(" "), "a x");
        assert_eq!(catalog.sole_model().as_deref(), Some("a"));
    }
}
