//! Whether a request that has failed on one replica is tried on another. No I/O and no clock.

use super::outcome::Cause;

/// A request that crashes whatever reads it must not take the whole fleet along.
const MAX_DELIVERIES: usize = 3;
const MAX_ATTEMPTS: usize = 8;

/// After this many rejected ranks, a request names none and leaves the choice to the engine.
const MAX_RANK_REJECTIONS: usize = 2;

/// One request's failures so far. `R` names a replica.
pub struct RetryLoop<R> {
    traits: RequestTraits,
    failures: Vec<(R, Cause)>,
    reroutes: usize,
    has_fallen_back: bool,
}

/// What limits the repeating of a request.
#[derive(Clone, Copy, Default)]
pub struct RequestTraits {
    /// Delivering it twice would do something twice.
    pub has_side_effect: bool,
    pub streamed: bool,
    /// Only one replica can serve it.
    pub pinned: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retry {
    /// Any replica will do, even the same.
    Anywhere,
    /// On a replica that has not failed it, if there is one.
    Elsewhere {
        spends_budget: bool,
    },
    Never,
}

impl<R> RetryLoop<R> {
    pub fn new(traits: RequestTraits) -> Self {
        Self { traits, failures: Vec::new(), reroutes: 0, has_fallen_back: false }
    }

    /// Notes a failed attempt, and says what may follow it.
    pub fn after(&mut self, replica: R, cause: Cause) -> Retry {
        self.failures.push((replica, cause));
        let deliveries = self.causes().filter(|cause| cause.is_delivered()).count();
        match cause {
            Cause::RankRejected(_) => Retry::Anywhere,
            Cause::OutOfSockets => Retry::Never,
            // Another replica would need as long again for a whole answer.
            Cause::FirstTokenTimeout if !self.traits.streamed => Retry::Never,
            _ if self.traits.pinned || self.may_have_had_effect() => Retry::Never,
            _ if self.failures.len() >= MAX_ATTEMPTS || deliveries >= MAX_DELIVERIES => Retry::Never,
            _ => Retry::Elsewhere { spends_budget: cause.is_delivered() || cause == Cause::Overloaded },
        }
    }

    pub fn failures(&self) -> &[(R, Cause)] {
        &self.failures
    }

    /// The replicas that it should not go back to.
    pub fn failed_replicas(&self) -> impl Iterator<Item = &R> {
        let failures = self.failures.iter().filter(|(_, cause)| !matches!(cause, Cause::RankRejected(_)));
        failures.map(|(replica, _)| replica)
    }

    pub fn is_retry(&self) -> bool {
        !self.failures.is_empty()
    }

    /// A pooled connection may be closed just as it is used, and then nobody knows whether the request
    /// was read. So a request that must not be repeated gets a new connection, and so does every retry.
    pub fn may_reuse_connection(&self) -> bool {
        !self.traits.has_side_effect && !self.is_retry() && !self.has_fallen_back
    }

    pub fn may_name_rank(&self) -> bool {
        self.causes().filter(|cause| matches!(cause, Cause::RankRejected(_))).count() < MAX_RANK_REJECTIONS
    }

    /// Only once: an engine with one thread is just as silent while it works.
    pub fn may_leave_silent_replica(&self) -> bool {
        self.causes().all(|cause| cause != Cause::Frozen)
    }

    /// Whether sending it again, here or by its client, could do something twice.
    pub fn may_have_had_effect(&self) -> bool {
        self.traits.has_side_effect && self.causes().any(Cause::is_delivered)
    }

    /// A request goes to its fallback once, if its pool refused it or no replica there took it on.
    pub fn may_fall_back(&self, was_refused: bool) -> bool {
        !self.has_fallen_back
            && !self.traits.pinned
            && (was_refused || !self.causes().any(Cause::is_delivered))
    }

    pub fn may_reroute(&self) -> bool {
        !self.has_fallen_back && self.reroutes < MAX_ATTEMPTS
    }

    /// Starts afresh, in a pool that has taken the model over.
    pub fn reroute(&mut self) {
        self.reroutes += 1;
        self.failures.clear();
    }

    pub fn fall_back(&mut self) {
        self.has_fallen_back = true;
        self.failures.clear();
    }

    pub fn has_fallen_back(&self) -> bool {
        self.has_fallen_back
    }

    fn causes(&self) -> impl Iterator<Item = Cause> {
        self.failures.iter().map(|(_, cause)| *cause)
    }
}
