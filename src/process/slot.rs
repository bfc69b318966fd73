//! Every open connection and HTTP/2 stream: whose request it carries, and the means to end it.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use parking_lot::Mutex;
use slab::Slab;

use super::budget::{Amounts, Budget, Resource, Share};
use super::held::Held;
use super::{Counted, Tally};
use crate::api::ApiError;

/// A connection or a stream. It is idle, and nobody's, unless it carries a request that has been admitted.
pub struct Slot {
    /// What its request holds.
    pub(super) held: Amounts,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    /// The tenant that pays for it. An HTTP/2 connection is paid for by the one that ended its idleness.
    pub owner: Option<Arc<Share>>,
    /// Its own request, or those on its streams.
    requests: usize,
    /// It is an HTTP/2 connection, which is not ended while it has requests: they are, one by one.
    pub is_carrier: bool,
    /// When it became idle, or busy.
    pub since: Instant,
    /// What it was told to give back.
    pub evicted: Option<Resource>,
    waker: Option<Waker>,
    /// Its buffers.
    pub memory: Held,
    place: Option<Held>,
    pub leaving: Option<Held>,
}

/// Keeps a slot counted and listed.
pub struct OpenSlot {
    pub slot: Arc<Slot>,
    /// It came when the gateway was full, and no idle connection gave way.
    pub is_over_limit: bool,
    budget: Arc<Budget>,
    /// The HTTP/2 connection of a stream.
    carrier: Option<Arc<Slot>>,
    shard: usize,
    key: usize,
    _open: Counted,
}

/// A request's hold on its connection, and on the memory that any request needs.
pub struct Admission {
    pub memory: Held,
    _slots: [Option<Occupied>; 2],
}

struct Occupied {
    budget: Arc<Budget>,
    slot: Arc<Slot>,
}

#[derive(Default)]
pub(super) struct Slots {
    pub open: Tally,
    /// In shards, because every HTTP/2 stream is listed and struck off.
    listed: [Mutex<Slab<Arc<Slot>>>; 16],
    /// Those that were idle at the last search, and since when. The last has been idle for longest.
    pub idle: Mutex<Vec<(Instant, Weak<Slot>)>>,
}

impl Slots {
    pub fn for_each(&self, mut visit: impl FnMut(&Arc<Slot>, &State)) {
        for shard in &self.listed {
            for (_, slot) in shard.lock().iter() {
                visit(slot, &slot.state.lock());
            }
        }
    }
}

impl Budget {
    /// Counts a new connection, or a stream of `carrier`, whose buffers take `bytes`.
    pub fn open(self: &Arc<Self>, bytes: usize, carrier: Option<Arc<Slot>>) -> OpenSlot {
        let state = State {
            owner: None,
            requests: 0,
            is_carrier: false,
            since: Instant::now(),
            evicted: None,
            waker: None,
            memory: Held::new(self, &self.nobody, Resource::Memory).with(bytes),
            place: None,
            leaving: None,
        };
        let slot = Arc::new(Slot { held: Amounts::default(), state: Mutex::new(state) });
        let open = self.slots.open.count();
        let is_over_limit = !self.make_room_for_connection();
        let shard = fastrand::usize(..self.slots.listed.len());
        let key = self.slots.listed[shard].lock().insert(slot.clone());
        OpenSlot { slot, is_over_limit, budget: self.clone(), carrier, shard, key, _open: open }
    }
}

impl OpenSlot {
    pub fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    /// What its buffers take.
    pub fn bytes(&self) -> usize {
        self.slot.state.lock().memory.amount()
    }

    /// Says that its buffers now take `bytes`.
    pub fn resize(&self, bytes: usize) {
        let mut state = self.slot.state.lock();
        let has_grown = bytes > state.memory.amount();
        state.memory.set(bytes);
        drop(state);
        if has_grown {
            self.budget.make_room_for_buffers();
        }
    }

    /// Says that it is an HTTP/2 connection, and has just been used.
    pub fn mark_used(&self) {
        let mut state = self.slot.state.lock();
        state.is_carrier = true;
        state.since = Instant::now();
    }

    /// Gives the slot and `bytes` of memory to a tenant's request, if there is room or room can be made.
    pub async fn admit(&self, share: &Arc<Share>, bytes: usize) -> Result<Admission, ApiError> {
        let slots = [Some(&self.slot), self.carrier.as_ref()];
        let admission = Admission {
            _slots: slots.map(|slot| slot.map(|slot| Occupied::new(&self.budget, slot, share))),
            memory: Held::new(&self.budget, share, Resource::Memory).on(Some(self.slot.clone())).with(bytes),
        };
        self.budget.await_room(Resource::Connections, share).await?;
        self.budget.await_room(Resource::Memory, share).await?;
        Ok(admission)
    }
}

impl Drop for OpenSlot {
    fn drop(&mut self) {
        self.budget.slots.listed[self.shard].lock().try_remove(self.key);
        let mut state = self.slot.state.lock();
        state.memory.set(0);
        state.leaving = None;
        state.waker = None;
    }
}

impl Slot {
    /// Resolves, with what is lacking, when it must end. It wakes only the task that asked last.
    pub async fn evicted(&self) -> Resource {
        poll_fn(|task| self.poll_evicted(task)).await
    }

    pub fn poll_evicted(&self, task: &Context<'_>) -> Poll<Resource> {
        let mut state = self.state.lock();
        if let Some(resource) = state.evicted {
            return Poll::Ready(resource);
        }
        if !state.waker.as_ref().is_some_and(|waker| waker.will_wake(task.waker())) {
            state.waker = Some(task.waker().clone());
        }
        Poll::Pending
    }

    /// `None` while it carries a request.
    pub fn idle_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        state.owner.is_none().then_some(state.since)
    }
}

impl State {
    pub fn evict(&mut self, resource: Resource) {
        self.evicted = Some(resource);
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    fn hand_to(&mut self, budget: &Arc<Budget>, owner: Option<&Arc<Share>>) {
        let bytes = self.memory.amount();
        self.memory.set(0);
        self.memory = Held::new(budget, owner.unwrap_or(&budget.nobody), Resource::Memory).with(bytes);
        self.place = owner.map(|owner| Held::new(budget, owner, Resource::Connections).with(1));
        self.owner = owner.cloned();
        self.since = Instant::now();
        self.evicted = None;
        self.leaving = None;
    }
}

impl Occupied {
    fn new(budget: &Arc<Budget>, slot: &Arc<Slot>, share: &Arc<Share>) -> Self {
        let mut state = slot.state.lock();
        state.requests += 1;
        if state.requests == 1 {
            state.hand_to(budget, Some(share));
        }
        Self { budget: budget.clone(), slot: slot.clone() }
    }
}

impl Drop for Occupied {
    fn drop(&mut self) {
        let mut state = self.slot.state.lock();
        state.requests -= 1;
        if state.requests == 0 {
            state.hand_to(&self.budget, None);
        }
    }
}
