//! Where a call stands, for the requests that wait on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stage {
    #[default]
    Queued,
    /// It is queued for cache space, perhaps for minutes.
    Held,
    /// It is queued until a replica has been started, perhaps for minutes.
    AwaitingReplica,
    Dispatched,
}

/// A [`Stage`] that a call sets, and that its own request and those that joined it read.
#[derive(Clone, Debug, Default)]
pub struct SharedStage(Arc<AtomicU8>);

impl SharedStage {
    pub fn get(&self) -> Stage {
        [Stage::Queued, Stage::Held, Stage::AwaitingReplica, Stage::Dispatched]
            [usize::from(self.0.load(Relaxed))]
    }

    pub fn set(&self, stage: Stage) {
        self.0.store(stage as u8, Relaxed);
    }
}
