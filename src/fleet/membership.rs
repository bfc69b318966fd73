//! Replicas joining and leaving a pool, and the rule for which of them may get work.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

use super::health::State;
use super::listings::{Fitness, Offer};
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
    fitness: Fitness,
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

impl<'a> MemberState<'a> {
    fn of(replica: &'a Replica) -> Self {
        let (state, profile) = (replica.state(), replica.profile());
        let serves_any = profile.models.as_ref().is_none_or(|list| !list.models.is_empty());
        let is_drained = replica.is_draining() && !replica.is_handing_over();
        let fitness = if !serves_any || is_drained || replica.is_asleep() {
            Fitness::Out
        } else if state == State::Up {
            Fitness::Healthy
        } else if state.is_doubtful() {
            Fitness::Doubtful
        } else {
            Fitness::Out
        };
        Self { replica, state, profile, fitness }
    }

    fn offer(&self) -> (Arc<str>, Offer) {
        (self.replica.name.clone(), Offer { list: self.profile.models.clone(), fitness: self.fitness })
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
        self.spawn(monitor::watch(Arc::downgrade(self), replica.clone(), self.lists.clone()));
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
        let states: Vec<_> = members.replicas.values().map(|replica| MemberState::of(replica)).collect();
        let changing_until = members.changing_until(&states);

        // Whatever adds room goes first, so that no request sees an empty pool in between. The catalog
        // goes before any refusal, so that a request that is refused can be routed again by it.
        if changing_until.is_some_and(|until| Instant::now() < until) {
            self.expect_replicas(changing_until.map(clock));
        }
        let with = |fitness| states.iter().filter(move |member| member.fitness == fitness);
        for member in with(Fitness::Healthy) {
            self.set_standing(member.replica, true, false);
        }
        let [main, prefill] = [Role::Main, Role::Prefill].map(|role| {
            states.iter().filter(|member| member.replica.role == role).map(MemberState::offer).collect()
        });
        let mut catalog = self.catalog.write();
        catalog.was_ready = catalog.is_ready();
        let gone = catalog.listed.update(main);
        catalog.remember(gone, Instant::now());
        catalog.stand_by(self.settings().expected_models.as_deref());
        catalog.prefill.update(prefill);
        catalog.stalled = self.settings().is_disaggregated() && !catalog.prefill.has_replica();
        catalog.changing_until = changing_until;
        catalog.starting_until = members.starting_until(&states);
        let (needed, spare): (Vec<_>, Vec<_>) = with(Fitness::Doubtful).partition(|member| {
            let listings = if member.replica.role == Role::Main { &catalog.listed } else { &catalog.prefill };
            listings.needs(member.profile.models.as_deref())
        });
        drop(catalog);
        for member in needed {
            self.set_standing(member.replica, true, true);
        }
        for member in spare.into_iter().chain(with(Fitness::Out)) {
            self.set_standing(member.replica, false, false);
        }
        self.expect_replicas(changing_until.map(clock));
    }

    fn set_standing(&self, replica: &Replica, is_available: bool, is_last_resort: bool) {
        let was_available = replica.available.swap(is_available, Relaxed);
        let was_last_resort = replica.last_resort.swap(is_last_resort, Relaxed);
        if was_available != is_available || was_last_resort != is_last_resort {
            self.scheduler(replica.role).update_standing(replica);
        }
    }

    fn expect_replicas(&self, until: Option<Duration>) {
        for role in [Role::Main, Role::Prefill] {
            self.scheduler(role).with(|state, now| state.scheduler.expect_replicas(now, until));
        }
    }
}
