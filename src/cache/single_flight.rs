//! One answer on its way to several clients. Each reads at its own pace from one buffer, and the
//! call goes on for as long as any of them stays.

use std::sync::Arc;
use std::time::Instant;

use bytes::{Buf, Bytes, BytesMut};
use tokio::sync::{Notify, watch};

use super::{Cache, Entry, JoinPolicy, Key, Label, ReplyEnd, ReplyHead, SharedStage};

pub(super) struct Flight {
    pub label: Label,
    /// Those of the request that made the call.
    policy: JoinPolicy,
    /// How much of the answer is kept. A longer one is not stored and cannot be joined; it runs at
    /// its fastest reader's pace, and a reader that falls this far behind is cut off.
    room: usize,
    /// Every follower holds a receiver.
    state: watch::Sender<State>,
    taken: Notify,
}

#[derive(Default)]
struct State {
    head: Option<ReplyHead>,
    /// The answer from byte `dropped` on.
    body: BytesMut,
    dropped: usize,
    /// How far the fastest reader has come.
    furthest: usize,
    end: Option<ReplyEnd>,
    /// The leader is gone.
    closed: bool,
}

/// The most that a follower takes at once, which bounds its own buffer.
const MAX_READ: usize = 64 << 10;

impl Flight {
    pub fn new(label: Label, policy: JoinPolicy, room: usize) -> (Arc<Self>, Follower) {
        let (state, updates) = watch::channel(State::default());
        let flight = Arc::new(Self { label, policy, room, state, taken: Notify::new() });
        (flight.clone(), Follower { flight, updates, position: 0 })
    }

    pub fn join(self: &Arc<Self>, policy: &JoinPolicy) -> Option<Follower> {
        let state = self.state.borrow();
        let open = state.dropped == 0 && !self.state.is_closed() && policy.can_wait_for(&self.policy);
        open.then(|| Follower { flight: self.clone(), updates: self.state.subscribe(), position: 0 })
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
        if let Some(end) = &end {
            // Stored before any client can see the end, so that its next request is a hit.
            let entry = self.entry(head.as_ref(), bytes, end);
            self.cache.finish_flight(&self.key, &self.flight, entry);
        }
        self.flight.state.send_modify(|state| {
            let excess = (state.body.len() + bytes.len()).saturating_sub(self.flight.room);
            let droppable = excess.min(state.furthest - state.dropped);
            state.body.advance(droppable);
            state.dropped += droppable;
            state.body.extend_from_slice(bytes);
            state.head = state.head.take().or(head);
            state.end = end;
        });
    }

    /// Waits until the fastest reader has left room for more.
    pub async fn room(&self) {
        let unread = |state: &State| state.dropped + state.body.len() - state.furthest;
        while unread(&self.flight.state.borrow()) > self.flight.room / 2 {
            self.flight.taken.notified().await;
        }
    }

    fn entry(&self, head: Option<&ReplyHead>, last: &[u8], end: &ReplyEnd) -> Option<Entry> {
        let state = self.flight.state.borrow();
        let head = head.or(state.head.as_ref())?.clone();
        let fits = state.dropped == 0 && state.body.len() + last.len() <= self.flight.room;
        (fits && end.complete).then(|| Entry {
            head,
            body: [&state.body[..], last].concat().into(),
            end: end.clone(),
            stored: Instant::now(),
            label: self.flight.label.clone(),
        })
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        self.cache.finish_flight(&self.key, &self.flight, None);
        self.flight.state.send_modify(|state| state.closed = true);
    }
}

/// The reading side.
pub struct Follower {
    flight: Arc<Flight>,
    updates: watch::Receiver<State>,
    position: usize,
}

/// A follower fell too far behind, or the call was dropped.
#[derive(Debug, PartialEq, Eq)]
pub struct Lost;

impl Follower {
    /// Where the call stands.
    pub fn stage(&self) -> SharedStage {
        self.flight.policy.stage.clone()
    }

    /// `None` if the leader gave up before the answer began.
    pub async fn head(&mut self) -> Option<ReplyHead> {
        self.updates.wait_for(|state| state.head.is_some() || state.closed).await.ok()?.head.clone()
    }

    /// The whole answer, if it has ended and nothing has been read.
    pub fn whole(&self) -> Option<(Bytes, ReplyEnd)> {
        let state = self.updates.borrow();
        let end = state.end.clone().filter(|_| state.dropped == 0)?;
        Some((Bytes::copy_from_slice(&state.body), end))
    }

    /// Waits for more of the answer and appends it to `out`. Returns the end with the last of it.
    pub async fn read(&mut self, out: &mut Vec<u8>) -> Result<Option<ReplyEnd>, Lost> {
        let position = self.position;
        let has_news = |state: &State| {
            state.dropped + state.body.len() > position || state.end.is_some() || state.closed
        };
        let state = self.updates.wait_for(has_news).await.map_err(|_| Lost)?;
        let unread = &state.body[position.checked_sub(state.dropped).ok_or(Lost)?..];
        if unread.is_empty() && state.end.is_none() {
            return Err(Lost);
        }
        let taken = unread.len().min(MAX_READ);
        out.extend_from_slice(&unread[..taken]);
        let end = state.end.clone().filter(|_| taken == unread.len());
        drop(state);
        self.position += taken;
        self.flight.state.send_if_modified(|state| {
            state.furthest = state.furthest.max(self.position);
            false
        });
        self.flight.taken.notify_one();
        Ok(end)
    }
}
