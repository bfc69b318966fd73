//! The state of the process itself: what it holds, and whether it is on its way out.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

#[derive(Default)]
pub struct Status {
    /// Open HTTP/1 connections and HTTP/2 streams.
    pub connections: Tally,
    /// Those of them with a request on them, up to the last byte of its answer.
    pub busy: Tally,
    /// Requests that have not been settled.
    pub requests: Tally,
    pub body_bytes: Tally,
    /// `/readyz` fails, and connections are closed after their next answer.
    pub draining: AtomicBool,
    /// The time for draining is over: requests end with an error.
    pub cut_off: AtomicBool,
    /// Why the last reload changed nothing, until one succeeds.
    pub reload_error: Mutex<Option<String>>,
}

/// A count that is the sum of its live guards, so that there is no decrement to forget.
#[derive(Default)]
pub struct Tally(Arc<AtomicUsize>);

/// A share of a [`Tally`], given back on drop.
pub struct Held {
    tally: Arc<AtomicUsize>,
    amount: usize,
}

impl Tally {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn hold(&self, amount: usize) -> Held {
        self.0.fetch_add(amount, Relaxed);
        Held { tally: self.0.clone(), amount }
    }
}

impl Held {
    /// Grows to `amount`, unless that would take the tally over `limit`.
    pub fn grow_to(&mut self, amount: usize, limit: usize) -> bool {
        let more = amount.saturating_sub(self.amount);
        let fits = |total: usize| total.checked_add(more).filter(|total| *total <= limit);
        let grown = self.tally.fetch_update(Relaxed, Relaxed, fits).is_ok();
        self.amount += if grown { more } else { 0 };
        grown
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.tally.fetch_sub(self.amount, Relaxed);
    }
}
