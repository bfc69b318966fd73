//! Traffic, recorded as a trace on request. While nothing is recorded, a request pays for one flag.

mod format;
mod outline;
mod structure;
mod tape;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::Record;
use crate::api::Scan;
pub use format::{Header, Line};
use outline::Outline;
use tape::Tape;

#[derive(Default)]
pub struct Recorder {
    /// There is a tape that may take more.
    is_open: AtomicBool,
    tape: Mutex<Option<Tape>>,
}

/// What to record, and when to stop at the latest.
pub struct Bounds {
    pub duration: Duration,
    /// The memory for the trace and for finding what its prompts share.
    pub max_bytes: usize,
    pub pool: Option<String>,
}

#[derive(Debug, serde::Serialize)]
pub struct Progress {
    #[serde(flatten)]
    pub header: Header,
    pub bytes: usize,
    /// Requests that arrived in time and will be added when they end.
    pub unfinished: usize,
}

/// A request's prompt, on its way to the tape that counts it as unfinished.
#[derive(Clone, Debug)]
pub struct RecordedPrompt {
    outline: Outline,
    _unfinished: Arc<()>,
}

impl Recorder {
    /// Replaces the last recording, unless that is still running.
    pub fn start(&self, bounds: Bounds) -> Option<Progress> {
        let mut tape = self.tape.lock();
        if tape.as_ref().is_some_and(|tape| tape.takes(Instant::now())) {
            return None;
        }
        self.is_open.store(true, Relaxed);
        Some(tape.insert(Tape::new(bounds)).progress())
    }

    pub fn stop(&self) -> Option<Progress> {
        self.with(Tape::stop);
        self.progress()
    }

    /// Frees the recording, and says whether there was one.
    pub fn discard(&self) -> bool {
        let discarded = {
            let mut tape = self.tape.lock();
            self.is_open.store(false, Relaxed);
            tape.take()
        };
        discarded.is_some()
    }

    pub fn progress(&self) -> Option<Progress> {
        self.with(|tape| tape.progress())
    }

    /// The trace so far, in pieces.
    pub fn trace(&self) -> Option<Vec<Bytes>> {
        self.with(|tape| tape.trace())
    }

    /// Reads a prompt, if a request that `arrived` then is to be recorded.
    pub fn read_prompt(&self, arrived: Instant, scan: &Scan, scope: u64) -> Option<Box<RecordedPrompt>> {
        if !self.is_open.load(Relaxed) {
            return None;
        }
        let unfinished = self.with(|tape| tape.expect(arrived))??;
        Some(Box::new(RecordedPrompt { outline: Outline::of(scan, scope), _unfinished: unfinished }))
    }

    pub(super) fn add(&self, record: &mut Record) {
        let prompt = record.recorded_prompt.take();
        if self.is_open.load(Relaxed) {
            self.with(move |tape| tape.add(record, prompt.as_ref().map(|prompt| &prompt.outline)));
        }
    }

    fn with<T>(&self, work: impl FnOnce(&mut Tape) -> T) -> Option<T> {
        let mut guard = self.tape.lock();
        let tape = guard.as_mut()?;
        let result = work(tape);
        if let Some(structure) = tape.close_if_done() {
            self.is_open.store(false, Relaxed);
            // Freeing a large one takes a while, which other requests need not wait for.
            drop(guard);
            drop(structure);
        }
        Some(result)
    }
}
