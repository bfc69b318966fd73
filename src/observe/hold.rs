//! A request's wait for cache space, which is part of its time in the queue.

use std::time::Duration;

use super::Record;

#[derive(Clone, Copy, Debug, Default)]
pub struct Hold {
    /// As it was when the request was last held.
    pub space: Option<CacheSpace>,
    /// The holds that have ended. A retry or a fallback may be held again.
    ended: Duration,
    /// When on the timeline the current one began.
    since: Option<Duration>,
}

/// What a pool's conversations need, against what its caches hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheSpace {
    pub working_set_tokens: u64,
    /// `None` until a replica has reported its own, or it has been learned.
    pub capacity_tokens: Option<u64>,
}

impl Record {
    pub fn begin_hold(&mut self, space: CacheSpace) {
        let hold = self.hold.get_or_insert_default();
        hold.space = Some(space);
        hold.since = Some(self.timeline.elapsed());
    }

    /// Notes that it has left the queue. `took` is the scheduler's own figure for the hold, if it gave one.
    pub fn end_hold(&mut self, took: Option<Duration>) {
        let since = self.hold.as_mut().and_then(|hold| hold.since.take());
        if let Some(took) = took.or_else(|| Some(self.timeline.elapsed().saturating_sub(since?))) {
            self.hold.get_or_insert_default().ended += took;
        }
    }

    /// How long it has been held so far, if at all.
    pub fn held(&self) -> Option<Duration> {
        let hold = self.hold?;
        let now = self.timeline.total.unwrap_or_else(|| self.timeline.elapsed());
        let held = hold.ended + now.saturating_sub(hold.since.unwrap_or(now));
        // The scheduler has a clock of its own, and a part must not outgrow its whole.
        Some(held.min(self.timeline.spent(super::Phase::Queue).unwrap_or(held)))
    }
}
