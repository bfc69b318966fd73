//! An engine driven by the real clock, and the jobs that requests hold on it.

use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use slab::Slab;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::engine::{Engine, First, Request, Spec, Token};
use super::error::Refusal;
use super::metrics::{Latencies, Snapshot};

pub struct Replica {
    state: Mutex<State>,
    epoch: Instant,
    max_queue: usize,
    /// Tells `drive` that the next event has moved.
    rescheduled: Notify,
}

/// One request's sequences. Dropping it aborts those that are unfinished.
pub struct Job {
    replica: Arc<Replica>,
    keys: Vec<usize>,
}

#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub generated: u32,
    pub finished: bool,
    pub first: First,
    /// From the first token to the latest.
    pub decode: Duration,
}

struct State {
    engine: Engine,
    /// One for each sequence of a live job, under the id that the engine knows it by.
    watchers: Slab<Watcher>,
    latencies: Latencies,
}

#[derive(Default)]
struct Watcher {
    progress: Progress,
    latest: Duration,
    /// Woken at this many tokens, or at the end.
    wanted: u32,
    waker: Option<Waker>,
}

impl Replica {
    pub fn new(spec: Spec, max_queue: usize) -> Self {
        let state =
            State { engine: Engine::new(spec), watchers: Slab::new(), latencies: Latencies::default() };
        Self { state: Mutex::new(state), epoch: Instant::now(), max_queue, rescheduled: Notify::new() }
    }

    /// Keeps the engine up with the clock, for ever. A timer that fires late delays the tokens
    /// that were due but not those after them, because the engine keeps its own time.
    pub async fn drive(&self) {
        loop {
            let next = {
                let mut state = self.state.lock();
                state.advance(self.epoch.elapsed());
                state.engine.next_event()
            };
            match next {
                Some(at) => drop(timeout_at(self.epoch + at, self.rescheduled.notified()).await),
                None => self.rescheduled.notified().await,
            }
        }
    }

    pub fn submit(self: &Arc<Self>, requests: Vec<Request>) -> Result<Job, Refusal> {
        let mut job = Job { replica: self.clone(), keys: Vec::with_capacity(requests.len()) };
        self.change(|state, now| {
            if state.engine.load().waiting + requests.len() > self.max_queue {
                return Err(Refusal::overloaded());
            }
            for request in requests {
                let key = state.watchers.insert(Watcher::default());
                job.keys.push(key);
                let submitted = state.engine.submit(now, Request { id: key as u64, ..request });
                submitted
                    .map_err(|_| Refusal::invalid("prompt", "The request does not fit in KV memory."))?;
            }
            Ok(())
        })?;
        Ok(job)
    }

    /// How many are running or waiting.
    pub fn sequences(&self) -> usize {
        let load = self.state.lock().engine.load();
        load.running + load.waiting
    }

    pub fn snapshot(&self) -> Snapshot {
        let State { engine, latencies, .. } = &*self.state.lock();
        Snapshot { load: engine.load(), totals: engine.totals(), latencies: *latencies }
    }

    /// Acts on the engine at the present moment. Work that costs nothing is done before returning.
    fn change<T>(&self, act: impl FnOnce(&mut State, Duration) -> T) -> T {
        let mut state = self.state.lock();
        let now = self.epoch.elapsed();
        let planned = state.engine.next_event();
        state.advance(now);
        let result = act(&mut state, now);
        state.advance(now);
        if state.engine.next_event().is_some_and(|next| planned.is_none_or(|planned| next < planned)) {
            self.rescheduled.notify_one();
        }
        result
    }
}

impl Job {
    pub fn sequences(&self) -> usize {
        self.keys.len()
    }

    /// Ready once a sequence has `wanted` tokens or has finished.
    pub fn poll(&self, sequence: usize, wanted: u32, context: &Context) -> Poll<Progress> {
        let watcher = &mut self.replica.state.lock().watchers[self.keys[sequence]];
        if watcher.progress.finished || watcher.progress.generated >= wanted {
            return Poll::Ready(watcher.progress);
        }
        watcher.wanted = wanted;
        watcher.waker = Some(context.waker().clone());
        Poll::Pending
    }

    pub async fn finished(&self) -> Vec<Progress> {
        let mut all = Vec::with_capacity(self.keys.len());
        for sequence in 0..self.keys.len() {
            all.push(std::future::poll_fn(|context| self.poll(sequence, u32::MAX, context)).await);
        }
        all
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.replica.change(|state, now| {
            for &key in &self.keys {
                if !state.watchers.remove(key).progress.finished {
                    state.engine.abort(now, key as u64);
                }
            }
        });
    }
}

impl State {
    fn advance(&mut self, now: Duration) {
        self.engine.advance(now, |token| self.watchers[token.id as usize].record(token, &mut self.latencies));
    }
}

impl Watcher {
    fn record(&mut self, token: Token, latencies: &mut Latencies) {
        if let Some(first) = token.first {
            self.progress.first = first;
            latencies.first_token.observe(first.queued + first.prefill);
        } else {
            self.progress.decode += token.at - self.latest;
            latencies.token_gap.observe(token.at - self.latest);
        }
        self.latest = token.at;
        self.progress.generated += 1;
        if token.last {
            self.progress.finished = true;
            latencies.queue.observe(self.progress.first.queued);
            latencies.prefill.observe(self.progress.first.prefill);
            latencies.decode.observe(self.progress.decode);
        }
        if (token.last || self.progress.generated >= self.wanted)
            && let Some(waker) = self.waker.take()
        {
            waker.wake();
        }
    }
}
