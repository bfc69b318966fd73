//! Whether a disaggregated pool's engines hand their KV cache over on a route where only some releases do.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// The requests since a prefill's answer last said where its KV cache is.
#[derive(Default)]
pub struct TransferSupport(AtomicU32);

/// One answer may lack it because the model ended at its first token.
const MISSES: u32 = 3;

/// One request in this many tries again, so that an upgrade of the engines is noticed.
const RETRY_EVERY: u32 = 64;

impl TransferSupport {
    pub fn is_worth_trying(&self) -> bool {
        self.0.load(Relaxed) < MISSES || self.0.fetch_add(1, Relaxed).is_multiple_of(RETRY_EVERY)
    }

    pub fn note(&self, has_transferred: bool) {
        if has_transferred {
            self.0.store(0, Relaxed);
        } else {
            self.0.fetch_add(1, Relaxed);
        }
    }
}
