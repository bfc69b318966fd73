//! Whether a request that has failed on one replica is tried on another. No I/O and no clock.

use super::outcome::Cause;

/// A request that crashes whatever reads it must not take the whole fleet along.
const MAX_DELIVERIES: usize = 3;
const MAX_ATTEMPTS: usize = 8;
const MAX_BREAKS: usize = 3;

/// After this many rejected ranks, a request names none and leaves the choice to the engine.
const MAX_RANK_REJECTIONS: usize = 2;

/// One request's failures since its client last had output. `R` names a replica.
pub struct RetryLoop<R> {
    traits: RequestTraits,
    failures: Vec<(R, Cause)>,
    /// The times that its stream has had to move, and how many of those were not a drain.
    moves: usize,
    breaks: usize,
    reroutes: usize,
    has_fallen_back: bool,
}

/// What limits the repeating of a request.
#[derive(Clone, Copy, Default)]
pub struct RequestTraits {
    /// Delivering it twice would do something twice.
    pub has_side_effect: bool,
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
        Self { traits, failures: Vec::new(), moves: 0, breaks: 0, reroutes: 0, has_fallen_back: false }
    }

    /// What may follow if the present attempt fails, for this cause, before any output.
    pub fn after(&self, cause: Cause) -> Retry {
        let count =
            |matches: fn(Cause) -> bool| self.causes().chain([cause]).filter(|cause| matches(*cause)).count();
        match cause {
            Cause::RankRejected(_) if self.failures.len() < MAX_ATTEMPTS => Retry::Anywhere,
            Cause::OutOfSockets => Retry::Never,
            _ if self.traits.pinned || (self.traits.has_side_effect && may_have_effect(cause)) => {
                Retry::Never
            }
            _ if self.failures.len() + 1 >= MAX_ATTEMPTS || count(Cause::is_delivered) >= MAX_DELIVERIES => {
                Retry::Never
            }
            // A long answer is as silent as a dead replica, and would be just as long on a third.
            _ if is_silence(cause) && count(is_silence) > 1 => Retry::Never,
            // Those cost a replica nothing, and a client's bad requests must not use the budget up.
            Cause::Rejected => Retry::Elsewhere { spends_budget: false },
            _ => Retry::Elsewhere { spends_budget: cause.is_delivered() || cause == Cause::Overloaded },
        }
    }

    pub fn note(&mut self, replica: R, cause: Cause) {
        self.failures.push((replica, cause));
    }

    /// Whether a stream that must leave its replica, for this cause, may go on elsewhere.
    pub fn may_resume(&self, cause: Cause) -> bool {
        !self.traits.pinned
            && self.moves < MAX_ATTEMPTS
            && (cause == Cause::Drained || self.breaks < MAX_BREAKS)
    }

    /// Starts afresh for the rest of a stream. Replicas that failed it earlier may have recovered since.
    pub fn resume(&mut self, replica: R, cause: Cause) {
        self.moves += 1;
        self.breaks += usize::from(cause != Cause::Drained);
        self.failures.clear();
        self.note(replica, cause);
    }

    /// Takes back the latest `resume`, for a stream that stays where it was.
    pub fn stay(&mut self, cause: Cause) {
        self.moves = self.moves.saturating_sub(1);
        self.breaks = self.breaks.saturating_sub(usize::from(cause != Cause::Drained));
    }

    /// The client has had output since, and the replicas that failed it may have recovered.
    pub fn forget_failures(&mut self) {
        self.failures.clear();
    }

    pub fn failures(&self) -> &[(R, Cause)] {
        &self.failures
    }

    /// The replicas that it should not go back to.
    pub fn failed_replicas(&self) -> impl Iterator<Item = &R> {
        let failures = self.failures.iter().filter(|(_, cause)| !matches!(cause, Cause::RankRejected(_)));
        failures.map(|(replica, _)| replica)
    }

    /// The replicas that are blamed for a failure which the request itself may have caused.
    pub fn blamed_replicas(&self) -> impl Iterator<Item = &R> {
        let failures = self.failures.iter().filter(|(_, cause)| cause.is_delivered() && cause.is_sickness());
        failures.map(|(replica, _)| replica)
    }

    pub fn is_retry(&self) -> bool {
        !self.failures.is_empty() || self.moves > 0
    }

    /// A pooled connection may be closed just as it is used, and then nobody knows whether the request
    /// was read. So a request that must not be repeated gets a new connection, and so does every retry.
    pub fn may_reuse_connection(&self) -> bool {
        !self.traits.has_side_effect && !self.is_retry()
    }

    pub fn may_name_rank(&self) -> bool {
        self.causes().filter(|cause| matches!(cause, Cause::RankRejected(_))).count() < MAX_RANK_REJECTIONS
    }

    /// Whether sending it again, as an SDK would, could do something twice.
    pub fn may_have_had_effect(&self) -> bool {
        self.traits.has_side_effect && self.causes().any(may_have_effect)
    }

    pub fn may_reroute(&self) -> bool {
        !self.has_fallen_back && self.reroutes < MAX_ATTEMPTS
    }

    /// Starts afresh, in a pool that has taken the model over.
    pub fn reroute(&mut self) {
        self.reroutes += 1;
        self.failures.clear();
    }

    /// Whether another pool may begin the request afresh.
    pub fn may_fall_back(&self) -> bool {
        !self.traits.pinned && self.moves == 0 && !self.may_have_had_effect()
    }

    /// A class's overflow takes only what a pool refused, or what no replica there took on.
    pub fn may_overflow(&self, was_refused: bool) -> bool {
        self.may_fall_back() && (was_refused || !self.causes().any(Cause::is_delivered))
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

fn may_have_effect(cause: Cause) -> bool {
    cause == Cause::Drained || (cause.is_delivered() && cause != Cause::Rejected)
}

fn is_silence(cause: Cause) -> bool {
    matches!(cause, Cause::Frozen | Cause::Silent | Cause::FirstTokenTimeout | Cause::Stalled)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many attempts a request gets if each fails for the next of `causes`, in a fleet without end.
    fn attempts(traits: RequestTraits, causes: &[Cause]) -> usize {
        let mut retries = RetryLoop::new(traits);
        for (cause, count) in causes.iter().cycle().zip(1..) {
            if retries.after(*cause) == Retry::Never {
                return count;
            }
            retries.note(count, *cause);
        }
        0
    }

    #[test]
    fn attempts_are_bounded_by_what_each_may_have_cost() {
        use Cause::*;
        for (causes, expected) in [
            (&[ServerError][..], 3),
            (&[Rejected], 3),
            (&[InvalidAnswer, Aborted], 3),
            (&[ConnectionRefused], 8),
            (&[Overloaded], 8),
            (&[Overloaded, ConnectionClosed], 6),
            (&[FirstTokenTimeout], 2),
            (&[Frozen, Silent], 2),
            (&[OutOfSockets], 1),
            (&[RankRejected(super::super::rank::Rejection::Unclear)], 9),
        ] {
            assert_eq!(attempts(RequestTraits::default(), causes), expected, "{causes:?}");
        }
    }

    #[test]
    fn a_side_effect_is_repeated_only_where_it_cannot_have_happened() {
        let traits = RequestTraits { has_side_effect: true, pinned: false };
        for (cause, expected) in [
            (Cause::ServerError, 1),
            (Cause::Drained, 1),
            (Cause::Rejected, 3),
            (Cause::ConnectionRefused, 8),
        ] {
            assert_eq!(attempts(traits, &[cause]), expected, "{cause:?}");
        }
        assert_eq!(attempts(RequestTraits { pinned: true, ..traits }, &[Cause::ConnectionRefused]), 1);
    }

    #[test]
    fn a_stream_is_resumed_three_times_and_never_falls_back() {
        let mut retries = RetryLoop::new(RequestTraits::default());
        for replica in 0..3 {
            assert!(retries.may_resume(Cause::ConnectionClosed));
            retries.resume(replica, Cause::ConnectionClosed);
        }
        assert!(!retries.may_resume(Cause::ConnectionClosed) && retries.may_resume(Cause::Drained));
        assert!(retries.failed_replicas().eq([&2]) && !retries.may_fall_back());
    }
}
