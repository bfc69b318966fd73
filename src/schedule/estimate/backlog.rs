//! The prefill that one replica has been sent and has not finished, first come first served.

use std::collections::VecDeque;

use super::prefill::{Curve, PrefillSample, Span};
use crate::schedule::tuning::*;

#[derive(Debug, Default)]
pub(in crate::schedule) struct Backlog {
    /// One for each job in flight at most, and up to [`MAX_INFERRED`] whose end will not be seen.
    entries: VecDeque<Entry>,
    /// The sum of the entries' work, in seconds.
    work: f64,
    /// When the last first token came.
    seen_at: f64,
    /// When the last prefill ended, whether that was seen or only inferred.
    freed_at: f64,
    /// Everything that it was ever sent.
    sent: Span,
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    key: u64,
    sent_at: f64,
    span: Span,
    first_token: FirstToken,
    /// Nothing was ahead of it.
    alone: bool,
}

/// Whether a job's first token will be reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::schedule) enum FirstToken {
    Observed,
    /// As `Observed`, for a prompt whose time says nothing of text.
    Opaque,
    /// By another gateway, unless its event is lost. It is taken to be over once well overdue.
    PeerReported,
    /// It is taken to end when predicted.
    Inferred,
}

impl FirstToken {
    fn is_observed(self) -> bool {
        matches!(self, Self::Observed | Self::Opaque)
    }
}

/// Unwatched work beyond this many entries goes uncounted.
const MAX_INFERRED: usize = 1024;

/// No job has this key.
const RESUMED: u64 = 0;

impl Backlog {
    pub fn seen_at(&self) -> f64 {
        self.seen_at
    }

    pub fn freed_at(&self) -> f64 {
        self.freed_at
    }

    /// A mark for [`Backlog::since`], which then counts the work that is left now as well.
    pub fn mark(&self, now: f64, curve: &Curve) -> Span {
        let left = self.entries.iter().fold(Span::default(), |sum, entry| sum.plus(entry.span));
        self.sent.plus(left.times(-(self.left(now, curve) / self.work.max(1e-9)).clamp(0.0, 1.0)))
    }

    /// The work done since `mark`.
    pub fn since(&self, mark: Span, now: f64, curve: &Curve) -> Span {
        self.mark(now, curve).plus(mark.times(-1.0))
    }

    /// Whether the replica has done no prefill from `since` until now.
    pub fn quiet_since(&self, since: f64, now: f64, curve: &Curve) -> bool {
        let over = || self.overdue(now, curve) == 0.0 && self.left(now, curve) <= since - now;
        self.freed_at <= since && (self.entries.is_empty() || over())
    }

    pub fn has_opaque(&self) -> bool {
        self.entries.iter().any(|entry| entry.first_token == FirstToken::Opaque)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// How long a job sent now would wait behind the others.
    pub fn wait(&self, now: f64, curve: &Curve) -> f64 {
        self.left(now, curve).max(0.0)
    }

    /// How long the next first token has been overdue. A stalled engine must not look idle.
    pub fn overdue(&self, now: f64, curve: &Curve) -> f64 {
        let head = self.entries.front().filter(|head| head.first_token.is_observed());
        head.map_or(0.0, |head| (now - self.head_start(head, curve) - patience(head, curve)).max(0.0))
    }

    /// The wait if everything runs as predicted. Negative once all of it should be over.
    pub fn left(&self, now: f64, curve: &Curve) -> f64 {
        self.entries
            .front()
            .map_or(0.0, |head| self.head_start(head, curve) + self.work - now - curve.overlap)
    }

    pub fn push(&mut self, now: f64, key: u64, span: Span, first_token: FirstToken, curve: &Curve) {
        self.settle(now, curve);
        self.sent = self.sent.plus(span);
        if first_token.is_observed() || self.entries.len() < MAX_INFERRED {
            self.entries.push_back(Entry {
                key,
                sent_at: now,
                span,
                first_token,
                alone: self.entries.is_empty(),
            });
            self.work += curve.work(span);
        }
    }

    /// Takes work that was never done out of [`Backlog::since`].
    pub fn uncount(&mut self, span: Span) {
        self.sent = self.sent.plus(span.times(-1.0));
    }

    /// Puts back work that was taken to be over, unless that has been done already.
    pub fn resume(&mut self, now: f64, span: Span, curve: &Curve) {
        self.remove(now, RESUMED, curve);
        self.entries.push_front(Entry {
            key: RESUMED,
            sent_at: now,
            span,
            first_token: FirstToken::Inferred,
            alone: false,
        });
        self.work += curve.work(span);
    }

    /// When a job's work should have been done, if nothing is ahead of it.
    pub fn head_due(&self, key: u64, curve: &Curve) -> Option<f64> {
        let head = self.entries.front().filter(|head| head.key == key)?;
        Some(head.sent_at.max(self.freed_at) + curve.work(head.span))
    }

    /// Notes that the engine could not start the first job until `at`.
    pub fn restart_head(&mut self, at: f64) {
        if let Some(head) = self.entries.front_mut() {
            head.sent_at = at;
            head.alone = true;
        }
    }

    /// Notes a first token, and returns how long it took unless unseen work muddled the timing.
    pub fn first_token(&mut self, now: f64, key: u64, curve: &Curve) -> Option<PrefillSample> {
        let (at, head) = (self.position(key)?, *self.entries.front()?);
        let ready = head.sent_at + curve.overlap;
        let from_dispatch = head.alone || ready >= self.seen_at;
        let seconds = now - if from_dispatch { head.sent_at } else { self.seen_at };
        let mut clear = self.freed_at <= self.seen_at.max(ready);
        // First tokens from one step arrive in any order, so whatever this one overtook is done too.
        let (mut span, mut is_opaque) = (Span::default(), false);
        for done in self.entries.drain(..=at) {
            span = span.plus(done.span);
            is_opaque |= done.first_token == FirstToken::Opaque;
            clear &= done.first_token != FirstToken::Inferred;
        }
        self.work -= curve.work(span);
        self.seen_at = now;
        self.freed_at = now;
        // Unless that would have been impossibly quick, in which case the engine reorders its work.
        clear &= at == 0 || seconds > IMPOSSIBLY_QUICK * curve.work(span);
        clear.then_some(PrefillSample {
            span,
            seconds,
            from_dispatch,
            alone: head.alone && at == 0,
            output: 0.0,
            is_opaque,
        })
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
        while let Some(head) = self.entries.front().filter(|head| !head.first_token.is_observed()) {
            let work = curve.work(head.span);
            let end = self.head_start(head, curve) + work;
            let grace =
                if head.first_token == FirstToken::PeerReported { patience(head, curve) } else { 0.0 };
            if end + grace > now {
                break;
            }
            self.freed_at = end;
            self.work -= work;
            self.entries.pop_front();
        }
    }

    fn head_start(&self, head: &Entry, curve: &Curve) -> f64 {
        self.freed_at.max(head.sent_at + curve.overlap)
    }

    fn position(&self, key: u64) -> Option<usize> {
        self.entries.iter().position(|entry| entry.key == key)
    }
}

/// How long after its start a job is overdue.
fn patience(entry: &Entry, curve: &Curve) -> f64 {
    OVERDUE_AFTER * (curve.work(entry.span) + curve.latency) + OVERDUE_UNITS * curve.unit() + HOST_NOISE
}
