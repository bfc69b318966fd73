//! An engine's own cap on the sequences that it runs at once, which most do not state.
//!
//! Work past that cap waits in the engine, where it cannot be reordered. The sign of one is a request
//! that starts only when another ends, again and again with the same number running.

use serde::{Deserialize, Serialize};

use crate::schedule::tuning::*;

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(in crate::schedule) struct SequenceCap {
    /// The most that it has run at once, and the signs that this is its cap.
    peak: u32,
    signs: u32,
    /// The least text that was running at any of them. With much less, memory may have been the limit.
    context_bytes: f64,
    /// Jobs sent since one last went past the cap to test it.
    sent: u32,
}

impl SequenceCap {
    pub fn peak(&self) -> u32 {
        self.peak
    }

    pub fn known(&self) -> Option<u32> {
        (self.signs >= CAP_SIGNS).then_some(self.peak)
    }

    /// The most jobs to send, with this much text in flight. Now and then it is one more, in case the cap was never there or has gone.
    pub fn allowed(&self, context_bytes: f64) -> Option<u32> {
        self.known()
            .filter(|_| context_bytes >= CAP_MEMORY * self.context_bytes)
            .map(|cap| cap + u32::from(self.sent >= CAP_RETEST))
    }

    /// Whether the test has been due for several turns of its slots, as it is when some of them are kept free.
    pub fn is_test_overdue(&self) -> bool {
        self.known()
            .is_some_and(|cap| self.sent >= CAP_RETEST.saturating_add(cap.saturating_mul(CAP_OVERDUE_TURNS)))
    }

    /// Notes a dispatch that brought the worker to `in_flight` jobs, and says whether that job tests the cap.
    pub fn sent(&mut self, in_flight: u32) -> bool {
        let is_test = in_flight > self.peak && self.sent >= CAP_RETEST;
        self.sent = if in_flight > self.peak { 0 } else { self.sent.saturating_add(1) };
        is_test
    }

    /// Takes back a dispatch that the engine never ran.
    pub fn unsend(&mut self, was_test: bool) {
        self.sent = if was_test { CAP_RETEST } else { self.sent.saturating_sub(1) };
    }

    /// Notes that work waited in the engine while exactly `running` sequences ran, of this mean length.
    pub fn waited(&mut self, running: u32, mean_bytes: f64) {
        if running == self.peak && running > 0 {
            let bytes = f64::from(running) * mean_bytes;
            self.context_bytes = if self.signs == 0 { bytes } else { self.context_bytes.min(bytes) };
            self.signs = self.signs.saturating_add(1);
        }
    }

    /// Notes that `running` sequences ran at once.
    pub fn ran(&mut self, running: u32) {
        if running > self.peak {
            *self = Self { peak: running, ..Self::default() };
        }
    }
}
