//! Which models the replicas of one role list, and how many of those replicas can serve each.
//!
//! A change to one replica costs as much as that replica's list is long, whatever the size of the pool.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::model_list::{Model, ModelList, Names};
use super::profile::is_same_list;

#[derive(Default)]
pub(super) struct Listings {
    /// By every name that reaches a model. A replica that is down still lists its models.
    by_name: FxHashMap<Arc<str>, Listing>,
    /// The names that only doubtful replicas can serve.
    uncovered: FxHashSet<Arc<str>>,
    /// By the replicas' names.
    offers: FxHashMap<Arc<str>, Offer>,
    all: Counts,
    /// Replicas that would not say what they serve, and so are tried for anything.
    unlisted: Counts,
}

/// What one replica adds.
#[derive(Clone)]
pub(super) struct Offer {
    pub list: Option<Arc<ModelList>>,
    pub fitness: Fitness,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fitness {
    Healthy,
    /// It is out on suspicion alone.
    Doubtful,
    Out,
}

#[derive(Clone)]
pub(super) struct Listing {
    counts: Counts,
    /// As [`merge_names`] leaves them.
    pub names: Names,
    /// Each different account of the model, with the number of replicas that give it.
    accounts: Vec<(Model, i32)>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    replicas: i32,
    healthy: i32,
    doubtful: i32,
}

/// Further names that replicas give one model are not taken for the same model.
const MAX_NAMES: usize = 32;

impl Listings {
    /// Makes the offers those of `replicas`, and returns the names that none of them lists any longer.
    pub fn update(&mut self, replicas: FxHashMap<Arc<str>, Offer>) -> Vec<(Arc<str>, Listing)> {
        let is_in = |offers: &FxHashMap<Arc<str>, Offer>, replica: &str, offer: &Offer| {
            offers
                .get(replica)
                .is_some_and(|known| known.fitness == offer.fitness && is_same_list(&known.list, &offer.list))
        };
        let (before, mut gone) = (std::mem::take(&mut self.offers), Vec::new());
        for (_, offer) in replicas.iter().filter(|(replica, offer)| !is_in(&before, replica, offer)) {
            self.count(offer, 1, &mut gone);
        }
        for (_, offer) in before.iter().filter(|(replica, offer)| !is_in(&replicas, replica, offer)) {
            self.count(offer, -1, &mut gone);
        }
        self.offers = replicas;
        gone
    }

    pub fn get(&self, name: &str) -> Option<&Listing> {
        self.by_name.get(name)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&Arc<str>, &Listing)> {
        self.by_name.iter()
    }

    pub fn has_unlisted(&self) -> bool {
        self.unlisted.replicas > 0
    }

    /// Whether any replica may get work.
    pub fn has_replica(&self) -> bool {
        self.all.available() > 0
    }

    /// How many replicas would be sent a request for `name`.
    pub fn replicas(&self, name: &str) -> u32 {
        let unlisted = if self.all.healthy > 0 { self.unlisted.healthy } else { self.unlisted.doubtful };
        (self.get(name).map_or(0, |listing| listing.counts.available()) + unlisted) as u32
    }

    /// Whether a doubtful replica with this list has something that no healthy one has.
    pub fn needs(&self, list: Option<&ModelList>) -> bool {
        let has_uncovered = |list: &ModelList| {
            if self.uncovered.len() < list.models.len() {
                self.uncovered.iter().any(|name| list.has(name))
            } else {
                list.names().any(|name| self.uncovered.contains(name))
            }
        };
        self.all.healthy == 0 || list.is_some_and(has_uncovered)
    }

    /// Adds an offer with a `change` of 1, and takes it away with -1.
    fn count(&mut self, offer: &Offer, change: i32, gone: &mut Vec<(Arc<str>, Listing)>) {
        self.all.add(offer.fitness, change);
        let Some(list) = &offer.list else { return self.unlisted.add(offer.fitness, change) };
        for model in &list.models {
            for name in model.names.iter() {
                let blank = || Listing {
                    counts: Counts::default(),
                    names: model.names.clone(),
                    accounts: Vec::new(),
                };
                let listing = self.by_name.entry(name.clone()).or_insert_with(blank);
                let was_uncovered = listing.counts.is_uncovered();
                listing.counts.add(offer.fitness, change);
                if listing.counts.is_uncovered() {
                    self.uncovered.insert(name.clone());
                } else if was_uncovered {
                    self.uncovered.remove(name);
                }
                if listing.counts.replicas == 0 {
                    gone.extend(self.by_name.remove_entry(name));
                } else {
                    listing.count_account(name, model, change);
                }
            }
        }
    }
}

impl Listing {
    /// The model that is listed under `name`, unless that is only a second name.
    pub fn model(&self, name: &str) -> Option<&Model> {
        self.accounts.iter().map(|(model, _)| model).find(|model| *model.names[0] == *name)
    }

    fn count_account(&mut self, name: &str, model: &Model, change: i32) {
        if let Some((known, count)) = self.accounts.iter_mut().find(|(known, _)| known.names == model.names) {
            *count += change;
            if change > 0 {
                known.clone_from(model);
            }
            if *count > 0 {
                return;
            }
            self.accounts.retain(|(_, count)| *count > 0);
        } else {
            self.accounts.push((model.clone(), change));
        }
        let names = self.accounts.iter().map(|(model, _)| model.names.clone());
        self.names = names.reduce(|one, other| merge_names(name, &one, &other)).unwrap_or_default();
    }
}

impl Counts {
    fn add(&mut self, fitness: Fitness, change: i32) {
        self.replicas += change;
        match fitness {
            Fitness::Healthy => self.healthy += change,
            Fitness::Doubtful => self.doubtful += change,
            Fitness::Out => (),
        }
    }

    fn available(self) -> i32 {
        if self.healthy > 0 { self.healthy } else { self.doubtful }
    }

    fn is_uncovered(self) -> bool {
        self.healthy == 0 && self.doubtful > 0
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
