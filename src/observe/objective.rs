//! Whether a request counts for or against its class's objective: it does unless its caller decided how it went.

use std::time::Duration;

use super::{Phase, Record};
use crate::api::Code;

/// A set of deadlines.
#[derive(Clone, Copy, Debug, Default)]
pub struct Targets {
    pub ttft: Option<Duration>,
    pub tpot: Option<Duration>,
    pub timeout: Option<Duration>,
}

/// A caller's deadline that is shorter than this, and is missed, is taken for one that nobody could meet.
pub const SHORTEST_DEADLINE: Duration = Duration::from_millis(20);
const SHORTEST_TOKEN_GAP: Duration = Duration::from_millis(5);

impl Record {
    /// Whether it was on time by its class's targets, or by its own where the class has none.
    pub fn meets_objective(&self) -> Option<bool> {
        let class = self.class_targets;
        let has_class_targets = class.ttft.or(class.tpot).is_some();
        // A caller that allows more time than its class is served accordingly.
        let looser = |class: Option<Duration>, own| class.and(class.max(own));
        let (ttft, tpot) = if has_class_targets {
            (looser(class.ttft, self.ttft_target), looser(class.tpot, self.tpot_target))
        } else {
            (self.ttft_target, self.tpot_target)
        };
        let upload = self.timeline.spent(Phase::Upload).unwrap_or_default();
        if self.meets(ttft, tpot)? {
            return Some(true);
        }
        if self.is_hopeless || self.is(Code::NotCached) || ttft.is_some_and(|ttft| upload > ttft / 2) {
            return None;
        }
        let is_excused =
            if has_class_targets { self.was_cut_short(ttft) } else { self.asked_the_impossible(ttft, tpot) };
        (!is_excused).then_some(false)
    }

    /// The deadline that ended it or sent it to a fallback, if that was its caller's and tighter than its class's.
    pub fn own_deadline(&self) -> Targets {
        let timeout = tighter(self.timeout, self.class_targets.timeout);
        if self.is(Code::Timeout) {
            let has_passed = |timeout: &Duration| self.timeline.total >= Some(*timeout);
            return Targets { timeout: timeout.filter(has_passed), ..Targets::default() };
        }
        if !self.is(Code::DeadlineUnreachable) && !self.overflowed {
            return Targets::default();
        }
        Targets {
            ttft: tighter(self.ttft_target, self.class_targets.ttft),
            tpot: tighter(self.tpot_target, self.class_targets.tpot),
            timeout,
        }
    }

    /// Whether the gateway refused it for want of room, or queued it for much of the time that it had.
    pub fn lacked_room(&self) -> bool {
        let queued = self.timeline.spent(Phase::Queue).unwrap_or_default();
        self.is(Code::QueueFull)
            || self.is(Code::DeadlineUnreachable)
            || self.ttft_target.is_some_and(|ttft| queued > ttft / 4)
    }

    pub fn is(&self, code: Code) -> bool {
        self.outcome.code == code.name()
    }

    /// Whether its caller's tighter targets, and not the class's `ttft`, are why it was not served in time.
    fn was_cut_short(&self, ttft: Option<Duration>) -> bool {
        // A request waits in the queue for a replica that can keep its pace.
        if tighter(self.tpot_target, self.class_targets.tpot).is_some()
            && self.lacked_room()
            && !self.is(Code::QueueFull)
        {
            return true;
        }
        let own = self.own_deadline();
        let first_token = self.timeline.first_token.or(self.timeline.total);
        // Only a stream or the queue shows that a first token was overdue.
        let was_overdue = (self.streamed || self.route.is_none()) && ttft.is_some() && first_token > ttft;
        self.outcome.is_failure() && own.ttft.or(own.timeout).is_some() && !was_overdue
    }

    fn asked_the_impossible(&self, ttft: Option<Duration>, tpot: Option<Duration>) -> bool {
        let trusted = self.route.as_ref().filter(|route| route.calibrated);
        // Half of the prediction, since a replica that has slowed down must not excuse itself at once.
        let soonest = trusted.map_or(Duration::ZERO, |route| route.chosen.prefill / 2).max(SHORTEST_DEADLINE);
        let ttft = ttft.filter(|ttft| *ttft >= soonest);
        let tpot = tpot.filter(|tpot| *tpot >= SHORTEST_TOKEN_GAP);
        let own = self.own_deadline();
        own.timeout.is_some_and(|timeout| timeout < ttft.unwrap_or(soonest))
            || own.ttft.is_some() && ttft.is_none()
            || self.meets(ttft, tpot) != Some(false)
    }
}

fn tighter(own: Option<Duration>, class: Option<Duration>) -> Option<Duration> {
    own.filter(|own| class.is_none_or(|class| *own < class))
}
