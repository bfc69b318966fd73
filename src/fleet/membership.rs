//! Replicas joining and leaving a pool, and the rule for which of them may get work.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use super::catalog::Catalog;
use super::health::State;
use super::profile::Profile;
use super::replica::Member;
use super::{Pool, Replica, Role, clock, model_key, monitor};
use crate::schedule::ReplicaFacts;

pub(super) struct Members {
    /// By name.
    pub replicas: BTreeMap<Arc<str>, Arc<Replica>>,
    /// Since when a file or a DNS name has waited to be read for the first time.
    searching_since: Option<Instant>,
    /// When replicas last left with none to take their place.
    shrank_at: Option<Instant>,
    created_at: Instant,
}

/// One replica, as a refresh finds it.
struct MemberState<'a> {
    replica: &'a Replica,
    state: State,
    profile: Arc<Profile>,
}

/// The longest that requests wait for a newcomer to be found and probed.
pub(super) const FIRST_PROBE: Duration = monitor::PATIENCE;
/// How long they wait after a removal, since the admin API adds the successor in a call of its own.
const SUCCESSION: Duration = Duration::from_secs(1);
/// For this long, a replica that has never answered is taken to be loading a model that may have any name.
const FIRST_START: Duration = Duration::from_secs(600);

impl Members {
    pub fn new(now: Instant) -> Self {
        Self { replicas: BTreeMap::new(), searching_since: None, shrank_at: None, created_at: now }
    }

    /// Until when requests that no replica serves should wait for one.
    fn changing_until(&self, states: &[MemberState]) -> Option<Instant> {
        let unprobed = states.iter().filter(|member| member.state == State::Unknown);
        let newcomers = unprobed.map(|member| member.replica.joined_at).chain(self.searching_since);
        newcomers.map(|since| since + FIRST_PROBE).chain(self.shrank_at.map(|at| at + SUCCESSION)).max()
    }

    /// Until when the pool may turn out to serve models that it does not list.
    fn starting_until(&self, states: &[MemberState]) -> Option<Instant> {
        let starting = states.iter().filter(|member| match member.state {
            State::Unknown => true,
            State::Starting(_) => member.profile.names().next().is_none(),
            _ => false,
        });
        let empty_since = states.is_empty().then_some(self.created_at);
        let since =
            starting.map(|member| member.replica.joined_at).chain(self.searching_since).chain(empty_since);
        since.max().map(|since| since + FIRST_START)
    }
}

impl MemberState<'_> {
    fn is_willing(&self) -> bool {
        let serves_any = self.profile.models.as_ref().is_none_or(|models| !models.is_empty());
        serves_any && !self.replica.is_draining() && !self.replica.is_asleep()
    }

    /// The empty name stands for the pool's role as a whole.
    fn duties(&self) -> impl Iterator<Item = (Role, &str)> {
        self.profile.names().chain([""]).map(|name| (self.replica.role, name))
    }
}

impl Pool {
    /// Makes the replicas those of `wanted`. Requests on one that goes run to their end.
    pub(super) fn set_members(self: &Arc<Self>, wanted: BTreeMap<String, Member>, is_searching: bool) {
        let now = Instant::now();
        let mut members = self.members.lock();
        members.searching_since = is_searching.then(|| members.searching_since.unwrap_or(now));
        let leavers: Vec<_> = members
            .replicas
            .extract_if(.., |name, replica| wanted.get(&**name) != Some(&replica.member))
            .map(|(_, replica)| replica)
            .collect();
        if !leavers.is_empty() {
            members.shrank_at = Some(now);
        }
        let is_running = members.replicas.values().any(|replica| replica.up_since().is_some());
        for (name, member) in wanted {
            if !members.replicas.contains_key(&*name) {
                let replica = self.join(&name, member, is_running);
                members.replicas.insert(replica.name.clone(), replica);
                members.shrank_at = None;
            }
        }
        // The schedulers must expect the newcomers before they lose the others.
        self.refresh_with(&members);
        for replica in leavers {
            self.leave(&replica);
        }
    }

    /// Works out anew which replicas may get work.
    pub(super) fn refresh(&self) {
        self.refresh_with(&self.members.lock());
    }

    /// Remembers the models of pools that have gone.
    pub(super) fn inherit(&self, departed: &[Arc<Catalog>]) {
        if departed.is_empty() {
            return;
        }
        let members = self.members.lock();
        let own = self.catalog();
        self.catalog
            .store(Arc::new(Catalog::clone(&own).remembering(departed.iter().map(|catalog| &**catalog))));
        drop(members);
    }

    /// Whether every replica has been found and tried once.
    pub(super) fn is_settled(&self) -> bool {
        let members = self.members.lock();
        members.searching_since.is_none()
            && members.replicas.values().all(|replica| replica.state() != State::Unknown)
    }

    fn join(self: &Arc<Self>, name: &str, member: Member, joined_late: bool) -> Arc<Replica> {
        let replica = self.scheduler(member.role).with(|state, now| {
            let facts = ReplicaFacts { identity: model_key(name), ..ReplicaFacts::default() };
            let replica =
                Arc::new(Replica::new(member, state.scheduler.add_replica(now, facts), joined_late));
            state.replicas.insert(replica.id, replica.clone());
            replica
        });
        self.spawn(monitor::watch(Arc::downgrade(self), replica.clone()));
        replica
    }

    fn leave(&self, replica: &Replica) {
        tracing::info!("replica {} has left pool {}", replica.name, self.name);
        self.scheduler(replica.role).with(|state, now| {
            state.scheduler.remove_replica(now, replica.id);
            state.replicas.remove(&replica.id);
            state.outliers.forget(replica.id);
        });
        replica.available.store(false, Relaxed);
        replica.removed.store(true, Release);
    }

    /// A replica that is out on suspicion alone is a last resort for the models that no healthy one has:
    /// a doubtful answer is better than none.
    fn refresh_with(&self, members: &Members) {
        let states: Vec<_> = members
            .replicas
            .values()
            .map(|replica| MemberState { replica, state: replica.state(), profile: replica.profile() })
            .collect();
        let healthy = states.iter().filter(|member| member.state == State::Up && member.is_willing());
        let covered: HashSet<_> = healthy.flat_map(MemberState::duties).collect();

        let mut catalog = Catalog::default();
        catalog.stalled = self.settings().is_disaggregated();
        catalog.changing_until = members.changing_until(&states);
        catalog.starting_until = members.starting_until(&states);
        let mut changed = Vec::new();
        for member in &states {
            let replica = member.replica;
            let is_healthy = member.state == State::Up && member.is_willing();
            let is_last_resort = member.state.is_doubtful()
                && member.is_willing()
                && member.duties().any(|duty| !covered.contains(&duty));
            let is_available = is_healthy || is_last_resort;
            match replica.role {
                Role::Main => catalog.add(&member.profile, |name| {
                    is_healthy || is_last_resort && !covered.contains(&(Role::Main, name))
                }),
                Role::Prefill => catalog.stalled &= !is_available,
            }
            let was_available = replica.available.swap(is_available, Relaxed);
            let was_last_resort = replica.last_resort.swap(is_last_resort, Relaxed);
            if was_available != is_available || was_last_resort != is_last_resort {
                changed.push(replica);
            }
        }

        // Whatever adds room goes first, so that no request sees an empty pool in between. The catalog
        // goes before any refusal, so that a request that is refused can be routed again by it.
        let until = catalog.changing_until.map(clock);
        if catalog.is_changing() {
            self.expect_replicas(until);
        }
        let (coming, going): (Vec<_>, Vec<_>) =
            changed.into_iter().partition(|replica| replica.is_available());
        for replica in coming {
            self.scheduler(replica.role).update_standing(replica);
        }
        self.catalog.store(Arc::new(catalog.remembering([&*self.catalog()])));
        for replica in going {
            self.scheduler(replica.role).update_standing(replica);
        }
        self.expect_replicas(until);
    }

    fn expect_replicas(&self, until: Option<Duration>) {
        for role in [Role::Main, Role::Prefill] {
            self.scheduler(role).with(|state, now| state.scheduler.expect_replicas(now, until));
        }
    }
}
