//! The models that a pool serves, gathered from its replicas, and those that it served lately.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::membership::FIRST_PROBE;
use super::profile::{Names, Profile};

#[derive(Clone, Default)]
pub struct Catalog {
    /// By every name that reaches a model. A replica that is down still lists its models.
    listed: HashMap<Arc<str>, Listing>,
    /// Names that no replica lists any longer. Beyond [`MAX_FORMER`], the oldest are forgotten.
    former: HashMap<Arc<str>, Former>,
    /// Replicas that would not say what they serve, and so are tried for anything.
    unlisted: u32,
    unlisted_available: u32,
    /// It could serve when its members began to change.
    was_ready: bool,
    /// A disaggregated pool has no prefill replica.
    pub(super) stalled: bool,
    /// Until when replicas are about to join, and until when some may be loading models that are not listed.
    pub(super) changing_until: Option<Instant>,
    pub(super) starting_until: Option<Instant>,
}

#[derive(Clone)]
struct Listing {
    available: u32,
    /// As [`merge_names`] leaves them.
    names: Names,
    /// `None` under a second name.
    entry: Option<Arc<Value>>,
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
    /// The first catalog of a new pool, which may be about to serve whatever `others` do.
    pub(super) fn succeeding(others: &[Arc<Self>]) -> Self {
        let catalog = Self { changing_until: Some(Instant::now() + FIRST_PROBE), ..Self::default() };
        catalog.remembering(others.iter().map(|other| &**other))
    }

    /// `takes` says whether the replica would be sent a request for a name. The empty name stands for any.
    pub(super) fn add(&mut self, profile: &Profile, takes: impl Fn(&str) -> bool) {
        let Some(models) = &profile.models else {
            self.unlisted += 1;
            self.unlisted_available += u32::from(takes(""));
            return;
        };
        for model in models {
            for (place, name) in model.names.iter().enumerate() {
                let blank = || Listing { available: 0, names: model.names.clone(), entry: None };
                let listing = self.listed.entry(name.clone()).or_insert_with(blank);
                listing.available += u32::from(takes(name));
                listing.names = merge_names(name, &listing.names, &model.names);
                if place == 0 {
                    listing.entry.get_or_insert_with(|| model.entry.clone());
                }
            }
        }
    }

    /// Adds what `earlier` catalogs knew and this one does not list.
    pub(super) fn remembering<'a>(self, earlier: impl IntoIterator<Item = &'a Self>) -> Self {
        self.remembering_at(Instant::now(), earlier)
    }

    fn remembering_at<'a>(mut self, now: Instant, earlier: impl IntoIterator<Item = &'a Self>) -> Self {
        for catalog in earlier {
            self.was_ready |= catalog.is_ready();
            let listed = catalog.listed.iter().map(|(name, listing)| (name, listing, now));
            let former = catalog.former.iter().map(|(name, former)| (name, &former.listing, former.since));
            for (name, listing, since) in listed.chain(former) {
                if !self.lists(name)
                    && now < since + REMEMBERED_FOR
                    && self.former.get(name).is_none_or(|known| known.since < since)
                {
                    self.former.insert(name.clone(), Former { listing: listing.clone(), since });
                }
            }
        }
        if self.former.len() > MAX_FORMER {
            let mut all: Vec<_> = self.former.drain().collect();
            all.select_nth_unstable_by_key(MAX_FORMER, |(_, former)| std::cmp::Reverse(former.since));
            self.former = all.into_iter().take(MAX_FORMER).collect();
        }
        self
    }

    pub fn lists(&self, model: &str) -> bool {
        self.listed.contains_key(model)
    }

    /// Whether `model` is not listed, and was lately.
    pub(super) fn remembers(&self, model: &str) -> bool {
        self.former.get(model).is_some_and(|former| former.since.elapsed() < REMEMBERED_FOR)
    }

    /// Whether `model` went with the change that is under way, and so is likely to come back with it.
    pub(super) fn awaits(&self, model: &str) -> bool {
        self.former.get(model).is_some_and(|former| self.is_awaited(former))
    }

    pub(super) fn listed_names(&self, model: &str) -> Option<&Names> {
        self.listed.get(model).map(|listing| &listing.names)
    }

    pub(super) fn former_names(&self, model: &str) -> Option<&Names> {
        self.former.get(model).filter(|_| self.remembers(model)).map(|former| &former.listing.names)
    }

    pub fn takes_any_model(&self) -> bool {
        self.unlisted > 0
    }

    /// How many replicas could take a request for `model` now.
    pub fn replicas(&self, model: &str) -> u32 {
        if self.stalled {
            0
        } else {
            self.listed.get(model).map_or(0, |listing| listing.available) + self.unlisted_available
        }
    }

    /// Whether it can serve, or could until a change of members that is still under way.
    pub fn is_ready(&self) -> bool {
        let has_replica =
            self.unlisted_available > 0 || self.listed.values().any(|listing| listing.available > 0);
        has_replica && !self.stalled || self.was_ready && self.is_changing()
    }

    /// No replica lists a model.
    pub fn is_blank(&self) -> bool {
        self.listed.is_empty() && self.unlisted == 0
    }

    pub(super) fn is_changing(&self) -> bool {
        self.changing_until.is_some_and(|until| Instant::now() < until)
    }

    pub(super) fn is_starting(&self) -> bool {
        self.starting_until.is_some_and(|until| Instant::now() < until)
    }

    /// The models that are listed or awaited, each under the name that it is listed by.
    pub(super) fn entries(&self) -> impl Iterator<Item = (&Arc<str>, &Value)> {
        let awaited = self.former.iter().filter(|(_, former)| self.is_awaited(former));
        let all = awaited.map(|(name, former)| (name, &former.listing)).chain(&self.listed);
        all.filter_map(|(name, listing)| Some((name, listing.entry.as_deref()?)))
    }

    pub fn sole_model(&self) -> Option<Arc<str>> {
        <[_; 1]>::try_from(self.entries().collect::<Vec<_>>()).ok().map(|[(name, _)]| name.clone())
    }

    fn is_awaited(&self, former: &Former) -> bool {
        self.is_changing() && former.since.elapsed() < FIRST_PROBE
    }
}

/// What two replicas' accounts of the model called `name` come to. The result is empty if they give that
/// name to different models, so that it cannot lead from a model that a tenant may use to one that it may not.
pub(super) fn merge_names(name: &str, one: &Names, other: &Names) -> Names {
    let (Some(first), Some(second)) = (one.first(), other.first()) else { return Names::default() };
    if first == second {
        if other.iter().all(|name| one.contains(name)) {
            return one.clone();
        }
        let more = other.iter().filter(|name| !one.contains(name));
        one.iter().chain(more).take(MAX_NAMES).cloned().collect()
    } else if **first == *name {
        other.clone()
    } else if **second == *name {
        one.clone()
    } else {
        Names::default()
    }
}

/// Further names that replicas give one model are not taken for the same model.
const MAX_NAMES: usize = 32;

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::engine::GENERIC;

    fn listing(names: impl Iterator<Item = String>) -> Catalog {
        let list = json!({"data": names.map(|id| json!({"id": id})).collect::<Vec<_>>()});
        let mut catalog = Catalog::default();
        catalog.add(&Profile::from_list(&list, &GENERIC), |_| true);
        catalog
    }

    #[test]
    fn names_are_remembered_for_a_bounded_time_and_count() {
        let now = Instant::now();
        let old = Catalog::default().remembering_at(now, [&listing(["old".into()].into_iter())]);
        assert!(old.remembers("old") && !old.lists("old") && !old.awaits("old"));
        assert!(Catalog::default().remembering_at(now + REMEMBERED_FOR, [&old]).former.is_empty());

        let many = listing((0..MAX_FORMER).map(|number| number.to_string()));
        let full = Catalog::default().remembering_at(now + Duration::from_secs(1), [&old, &many]);
        assert!(full.former.len() == MAX_FORMER && !full.remembers("old"));
    }
}
