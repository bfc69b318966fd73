//! The state of the process itself: what it holds and for whom, and whether it is on its way out.

mod budget;
mod held;
mod reclaim;
mod slot;
pub mod system;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

pub use budget::{Budget, Limits, Resource, Share, Shrink};
pub use held::{Held, attach};
pub use slot::{Admission, OpenSlot, Slot};

#[derive(Default)]
pub struct Status {
    /// Connections and memory.
    pub budget: Arc<Budget>,
    /// HTTP/1 connections and HTTP/2 streams with a request on them, up to the last byte of its answer.
    pub busy: Tally,
    /// Requests that have not been settled.
    pub requests: Tally,
    /// `/readyz` fails, and connections are closed after their next answer.
    pub draining: AtomicBool,
    /// The time for draining is over: requests end with an error.
    pub cut_off: AtomicBool,
    /// Why the last reload changed nothing, until one succeeds.
    pub reload_error: Mutex<Option<String>>,
}

/// A count of live guards, so that there is no decrement to forget.
#[derive(Default)]
pub struct Tally(Arc<AtomicUsize>);

/// One in a [`Tally`], until it is dropped.
pub struct Counted(Arc<AtomicUsize>);

impl Tally {
    pub fn get(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub fn count(&self) -> Counted {
        self.0.fetch_add(1, Relaxed);
        Counted(self.0.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests;
