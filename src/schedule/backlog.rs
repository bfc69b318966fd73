//! The prefill that one replica has been sent and has not finished, first come first served.

use std::collections::VecDeque;

use super::prefill::{Curve, Sample, Span};

#[derive(Debug, Default)]
pub(super) struct Backlog {
    /// One for each job in flight at most, and up to [`MAX_UNSEEN`] whose end will not be seen.
    entries: VecDeque<Entry>,
    /// The sum of the entries' work, in seconds.
    work: f64,
    /// When the last first token came.
    seen_at: f64,
    /// When the last prefill ended, whether that was seen or only inferred.
    freed_at: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub key: u64,
    pub sent_at: f64,
    pub span: Span,
    /// Whether its first token is sure to be reported. If not, it is taken to end when predicted.
    pub watched: bool,
}

/// Unwatched work beyond this many entries goes uncounted.
const MAX_UNSEEN: usize = 1024;

impl Backlog {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// How long a job sent now would wait behind the others.
    pub fn wait(&self, now: f64, curve: &Curve) -> f64 {
        let Some(head) = self.entries.front() else { return 0.0 };
        let elapsed = now - self.head_start(head, curve);
        let left = self.work - elapsed - curve.latency;
        if !head.watched {
            return left.max(0.0);
        }
        // A first token that is long overdue means a stalled engine, which must not look idle.
        let patience = 1.5 * curve.work(head.span) + 2.0 * curve.latency + 4.0 * curve.linear;
        (left + 2.0 * (elapsed - patience).max(0.0)).max(0.0)
    }

    pub fn push(&mut self, entry: Entry, curve: &Curve) {
        self.settle(entry.sent_at, curve);
        if entry.watched || self.entries.len() < MAX_UNSEEN {
            self.entries.push_back(entry);
            self.work += curve.work(entry.span);
        }
    }

    /// Notes a first token, and returns how long it took unless unseen work muddled the timing.
    pub fn first_token(&mut self, now: f64, entry: Entry, curve: &Curve) -> Option<Sample> {
        let ready = entry.sent_at + curve.latency;
        let mut clear = self.freed_at <= self.seen_at.max(ready);
        // Whatever it overtook is not waiting for prefill either.
        for passed in self.entries.drain(..self.position(entry.key).map_or(0, |at| at + 1)) {
            self.work -= curve.work(passed.span);
            clear &= passed.watched;
        }
        let from_dispatch = ready >= self.seen_at;
        let seconds = now - if from_dispatch { entry.sent_at } else { self.seen_at };
        (self.seen_at, self.freed_at) = (now, now);
        clear.then_some(Sample { span: entry.span, seconds, from_dispatch })
    }

    /// Drops a job that ended with no first token seen.
    pub fn remove(&mut self, now: f64, key: u64, curve: &Curve) {
        self.settle(now, curve);
        let Some(at) = self.position(key) else { return };
        self.work -= self.entries.remove(at).map_or(0.0, |entry| curve.work(entry.span));
        if at == 0 {
            self.freed_at = now;
        }
    }

    /// Must follow every change of the curve.
    pub fn reprice(&mut self, curve: &Curve) {
        self.work = self.entries.iter().map(|entry| curve.work(entry.span)).sum();
    }

    /// Drops the unwatched work that should be over by now.
    pub fn settle(&mut self, now: f64, curve: &Curve) {
        while let Some(head) = self.entries.front().filter(|head| !head.watched) {
            let work = curve.work(head.span);
            let end = self.head_start(head, curve) + work;
            if end > now {
                break;
            }
            self.freed_at = end;
            self.work -= work;
            self.entries.pop_front();
        }
    }

    fn head_start(&self, head: &Entry, curve: &Curve) -> f64 {
        self.freed_at.max(head.sent_at + curve.latency)
    }

    fn position(&self, key: u64) -> Option<usize> {
        self.entries.iter().position(|entry| entry.key == key)
    }
}
