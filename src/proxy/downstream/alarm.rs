//! A waker that remembers having been woken.
//!
//! A stream's task wakes for each token, and almost never for its timer or for a client that has
//! left. Polling those two with an alarm lets it skip them until they have something to say.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};

use futures_util::task::AtomicWaker;

/// It serves one task only.
#[derive(Default)]
pub(super) struct Alarm {
    /// False at first, so that what it watches is polled once and learns whom to wake.
    quiet: AtomicBool,
    task: AtomicWaker,
}

impl Alarm {
    pub fn raise(&self) {
        self.quiet.store(false, Ordering::SeqCst);
    }

    /// If it was raised: lowers it, and gives the waker with which to poll what it watches.
    pub fn take(self: &Arc<Self>, task: &Context<'_>) -> Option<Waker> {
        if self.quiet.load(Ordering::SeqCst) {
            return None;
        }
        self.quiet.store(true, Ordering::SeqCst);
        self.task.register(task.waker());
        Some(self.clone().into())
    }
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.raise();
        self.task.wake();
    }
}
