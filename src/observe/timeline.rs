//! The phases of a request up to its first token. It is always in exactly one, so they add up.

use std::time::{Duration, Instant, SystemTime};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Upload,
    Gateway,
    Queue,
    Retry,
    Connect,
    Tls,
    Send,
    Replica,
}

impl Phase {
    pub const ALL: [Self; 8] = [
        Self::Upload,
        Self::Gateway,
        Self::Queue,
        Self::Retry,
        Self::Connect,
        Self::Tls,
        Self::Send,
        Self::Replica,
    ];

    pub fn name(self) -> &'static str {
        ["upload", "gateway", "queue", "retry", "connect", "tls", "send", "replica"][self as usize]
    }
}

/// Times are whole microseconds since the first byte came, so that printed phases sum exactly.
#[derive(Clone, Debug)]
pub struct Timeline {
    pub start: Instant,
    /// The wall clock at `start`, in microseconds. It is read once; all else is monotonic.
    pub epoch: u64,
    /// When the last attempt left the queue, when it had been sent, and when the first token came.
    pub dispatched: Option<Duration>,
    pub sent: Option<Duration>,
    pub first_token: Option<Duration>,
    /// Set when the request has ended.
    pub total: Option<Duration>,
    phase: Phase,
    since: Duration,
    spent: [Option<Duration>; 8],
}

impl Default for Timeline {
    fn default() -> Self {
        Self::starting(Instant::now())
    }
}

impl Timeline {
    pub fn starting(start: Instant) -> Self {
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(start.elapsed());
        Self {
            start,
            epoch: wall.as_micros() as u64,
            dispatched: None,
            sent: None,
            first_token: None,
            total: None,
            phase: Phase::Upload,
            since: Duration::ZERO,
            spent: [None; 8],
        }
    }

    pub fn elapsed(&self) -> Duration {
        Duration::from_micros(self.start.elapsed().as_micros() as u64)
    }

    /// The phase that the request is in, or was in at its first token or its end.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Ends the current phase and begins `next`. Does nothing after the first token or the end.
    pub fn enter(&mut self, next: Phase) {
        if self.first_token.or(self.total).is_some() {
            return;
        }
        let now = self.elapsed();
        *self.spent[self.phase as usize].get_or_insert_default() += now - self.since;
        match (self.phase, next) {
            (Phase::Queue, Phase::Connect | Phase::Send) => self.dispatched = Some(now),
            (Phase::Send, Phase::Replica) => self.sent = Some(now),
            _ => (),
        }
        (self.phase, self.since) = (next, now);
    }

    /// Books the time that the current phase has taken so far.
    pub fn catch_up(&mut self) {
        self.enter(self.phase);
    }

    /// Books the attempt that just failed as `retry`, and returns how long it took.
    pub fn fail_attempt(&mut self) -> Duration {
        self.enter(self.phase);
        let lost: Duration = self.spent[Phase::Connect as usize..].iter_mut().filter_map(Option::take).sum();
        *self.spent[Phase::Retry as usize].get_or_insert_default() += lost;
        self.phase = Phase::Retry;
        lost
    }

    pub fn mark_first_token(&mut self) {
        self.enter(self.phase);
        if self.total.is_none() {
            self.first_token.get_or_insert(self.since);
        }
    }

    pub fn end(&mut self) {
        self.enter(self.phase);
        let total = if self.first_token.is_some() { self.elapsed() } else { self.since };
        self.total.get_or_insert(total);
    }

    /// A finished timeline with these phases, and `rest` after its first token.
    #[cfg(test)]
    pub fn of(phases: &[(Phase, Duration)], rest: Duration) -> Self {
        let mut timeline = Self::default();
        phases.iter().for_each(|(phase, time)| timeline.spent[*phase as usize] = Some(*time));
        let first_token = timeline.spent.iter().flatten().sum();
        Self { first_token: Some(first_token), total: Some(first_token + rest), ..timeline }
    }

    /// `None` for a phase that did not happen.
    pub fn spent(&self, phase: Phase) -> Option<Duration> {
        self.spent[phase as usize]
    }
}
