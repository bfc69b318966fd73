//! One answer on its way to several clients. Each reads at its own pace from one buffer, and the
//! call goes on for as long as any of them stays.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use tokio::sync::{Notify, watch};

use super::rules::Variant;
use super::{Cache, Entry, JoinPolicy, Key, Label, ReplyEnd, ReplyHead, SharedStage};
use crate::process::{self, Held, Resource};

pub(super) struct Flight {
    pub label: Label,
    /// Those of the request that made the call.
    policy: JoinPolicy,
    /// Every follower holds a receiver.
    state: watch::Sender<State>,
    taken: Notify,
    closed: Notify,
}

struct State {
    head: Option<ReplyHead>,
    /// The answer from byte `dropped` on, until it has ended.
    body: VecDeque<u8>,
    /// The same from then on.
    finished: Bytes,
    dropped: usize,
    /// How much of the answer is kept: `max_entry`, or less if memory ran short. A longer one is not stored and
    /// cannot be joined; it runs at its fastest reader's pace, and a reader that falls this far behind is cut off.
    room: usize,
    memory: Held,
    /// How far the fastest reader has come.
    furthest: usize,
    end: Option<ReplyEnd>,
    /// The leader is gone.
    is_closed: bool,
}

/// The most that a follower takes at once, which bounds its own buffer.
const MAX_READ: usize = 8 << 10;

/// A flight keeps this much, or `max_entry` if that is less, however short memory is.
const LEAST_ROOM: usize = 16 << 10;

impl Flight {
    /// `memory` is that of the request that makes the call.
    pub fn new(label: Label, policy: JoinPolicy, room: usize, memory: &Held) -> (Arc<Self>, Follower) {
        let (state, updates) = watch::channel(State {
            head: None,
            body: VecDeque::new(),
            finished: Bytes::new(),
            dropped: 0,
            room,
            memory: memory.detached(Resource::Memory),
            furthest: 0,
            end: None,
            is_closed: false,
        });
        let flight = Arc::new(Self { label, policy, state, taken: Notify::new(), closed: Notify::new() });
        (flight.clone(), Follower { flight, updates, position: 0, kept: memory.sibling(Resource::Shared) })
    }

    pub fn join(self: &Arc<Self>, policy: &JoinPolicy, memory: &Held) -> Option<Follower> {
        let state = self.state.borrow();
        let is_open = state.dropped == 0
            && !self.state.is_closed()
            && policy.can_wait_for(&self.policy)
            && state.head.as_ref().is_none_or(|head| self.suits(head, &policy.headers));
        is_open.then(|| Follower {
            flight: self.clone(),
            updates: self.state.subscribe(),
            position: 0,
            kept: memory.sibling(Resource::Shared),
        })
    }

    fn suits(&self, head: &ReplyHead, headers: &[u8]) -> bool {
        Variant::of(&head.headers, headers) == Variant::of(&head.headers, &self.policy.headers)
    }
}

impl State {
    fn append(&mut self, bytes: &[u8]) {
        let wanted = self.body.len() + bytes.len();
        if wanted > self.body.capacity() && self.body.capacity() < self.room {
            let capacity = (2 * self.body.capacity()).max(wanted).min(self.room);
            if capacity <= LEAST_ROOM || self.memory.try_grow(capacity) {
                self.body.reserve_exact(capacity.saturating_sub(self.body.len()));
            } else {
                self.room = self.body.capacity().max(LEAST_ROOM);
            }
        }
        let droppable = wanted.saturating_sub(self.room).min(self.furthest - self.dropped);
        self.body.drain(..droppable);
        self.dropped += droppable;
        self.body.reserve_exact(bytes.len());
        self.body.extend(bytes);
        self.memory.set(self.body.capacity());
    }

    /// Makes the one copy that the cache and every follower share. It has no spare capacity.
    fn finish(&mut self, last: &[u8]) {
        let body = std::mem::take(&mut self.body);
        let (front, back) = body.as_slices();
        self.finished = [front, back, last].concat().into();
        self.memory.set(self.finished.len());
    }

    /// The parts of the buffer in order, of which some are empty.
    fn parts(&self) -> [&[u8]; 3] {
        let (front, back) = self.body.as_slices();
        [front, back, &self.finished]
    }

    fn written(&self) -> usize {
        self.dropped + self.body.len() + self.finished.len()
    }
}

/// The writing side. Dropped before it has begun, it sends its followers off to try for themselves.
pub struct Leader {
    cache: Arc<Cache>,
    key: Key,
    flight: Arc<Flight>,
}

impl Leader {
    pub(super) fn new(cache: Arc<Cache>, key: Key, flight: Arc<Flight>) -> Self {
        Self { cache, key, flight }
    }

    /// Resolves when the last follower has left.
    pub async fn deserted(&self) {
        self.flight.state.closed().await;
    }

    /// Adds to the answer. The first call gives the head, and the last the end.
    pub fn write(&self, head: Option<ReplyHead>, bytes: &[u8], end: Option<ReplyEnd>) {
        let Some(end) = end else {
            return self.flight.state.send_modify(|state| {
                state.append(bytes);
                state.head = state.head.take().or(head);
            });
        };
        // Stored before any client can see the end, so that its next request is a hit.
        let mut stored = None;
        self.flight.state.send_if_modified(|state| {
            state.finish(bytes);
            stored = self
                .entry(state, head.as_ref(), &end)
                .map(|entry| (entry, state.memory.detached(Resource::Cache)));
            false
        });
        self.cache.finish_flight(&self.key, &self.flight, stored);
        self.flight.state.send_modify(|state| {
            state.head = state.head.take().or(head);
            state.end = Some(end);
        });
    }

    /// Waits until the fastest reader has left room for more.
    pub async fn room(&self) {
        let is_full = |state: &State| state.written() - state.furthest > state.room / 2;
        while is_full(&self.flight.state.borrow()) {
            self.flight.taken.notified().await;
        }
    }

    fn entry(&self, state: &State, head: Option<&ReplyHead>, end: &ReplyEnd) -> Option<Entry> {
        let head = head.or(state.head.as_ref())?;
        (state.dropped == 0 && state.finished.len() <= state.room && end.complete).then(|| Entry {
            variant: Variant::of(&head.headers, &self.flight.policy.headers),
            head: head.clone(),
            body: state.finished.clone(),
            end: end.clone(),
            stored: Instant::now(),
            label: self.flight.label.clone(),
            readers: Default::default(),
        })
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.cache.finish_flight(&self.key, &self.flight, None);
        self.flight.state.send_modify(|state| state.is_closed = true);
        self.flight.closed.notify_waiters();
    }
}

/// The reading side.
pub struct Follower {
    flight: Arc<Flight>,
    updates: watch::Receiver<State>,
    position: usize,
    /// The buffer that it keeps alive.
    kept: Held,
}

/// A call that a request has followed. It does not keep the call going.
pub struct Followed(std::sync::Weak<Flight>);

/// A follower fell too far behind, or the call was dropped.
#[derive(Debug, PartialEq, Eq)]
pub struct Lost;

impl Follower {
    /// Where the call stands.
    pub fn stage(&self) -> SharedStage {
        self.flight.policy.stage.clone()
    }

    pub fn followed(&self) -> Followed {
        Followed(Arc::downgrade(&self.flight))
    }

    /// `None` if the leader gave up before the answer began.
    pub async fn head(&mut self) -> Option<ReplyHead> {
        self.updates.wait_for(|state| state.head.is_some() || state.is_closed).await.ok()?.head.clone()
    }

    /// Whether a request with `headers` agrees with the leader's in all that the answer varies with.
    pub fn suits(&self, head: &ReplyHead, headers: &[u8]) -> bool {
        self.flight.suits(head, headers)
    }

    /// The whole answer, if it has ended and nothing has been read.
    pub fn whole(&self) -> Option<(Bytes, ReplyEnd)> {
        let state = self.updates.borrow();
        let end = state.end.clone().filter(|_| state.dropped == 0)?;
        let kept = self.kept.sibling(Resource::Shared).with(state.finished.len());
        Some((process::attach(state.finished.clone(), (self.flight.clone(), kept)), end))
    }

    /// Waits for more of the answer and appends it to `out`. Returns the end with the last of it.
    pub async fn read(&mut self, out: &mut Vec<u8>) -> Result<Option<ReplyEnd>, Lost> {
        let position = self.position;
        let has_news = |state: &State| state.written() > position || state.end.is_some() || state.is_closed;
        let state = self.updates.wait_for(has_news).await.map_err(|_| Lost)?;
        let (mut skipped, mut taken) = (position.checked_sub(state.dropped).ok_or(Lost)?, 0);
        for part in state.parts() {
            let unread = &part[skipped.min(part.len())..];
            let piece = &unread[..unread.len().min(MAX_READ - taken)];
            out.extend_from_slice(piece);
            skipped = skipped.saturating_sub(part.len());
            taken += piece.len();
        }
        if taken == 0 && state.end.is_none() {
            return Err(Lost);
        }
        self.position += taken;
        self.kept.set(state.memory.amount());
        let end = state.end.clone().filter(|_| self.position == state.written());
        drop(state);
        self.flight.state.send_if_modified(|state| {
            state.furthest = state.furthest.max(self.position);
            false
        });
        self.flight.taken.notify_one();
        Ok(end)
    }
}

impl Followed {
    /// If the call has no follower left, waits until it has given back all that it held.
    pub async fn await_end_if_deserted(self) {
        let Some(flight) = self.0.upgrade() else { return };
        let closed = flight.closed.notified();
        if flight.state.is_closed() && !flight.state.borrow().is_closed {
            closed.await;
        }
    }
}
