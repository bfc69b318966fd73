//! Conversations, recognised by their prefixes alone.
//!
//! A session is filed under a late block of its latest prompt. A prompt that has that block is its next turn.

mod saved;
mod sum;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::estimate::prefill::Span;
use super::sharded::Sharded;
use super::tuning::*;
use super::worker::WorkerId;
use super::{Job, Prompt};
pub(super) use saved::{SavedReturns, SavedSession};
pub(super) use sum::RollingSum;

#[derive(Debug, Default)]
pub(super) struct Sessions {
    /// At most [`MAX_SESSIONS`]. When it fills, a quarter of one shard goes: the idlest of the tenants that have the most.
    by_id: Sharded<SessionId, Session, SHARDS>,
    by_block: Sharded<u64, SessionId, SHARDS>,
    next_sweep: usize,
    last_id: u64,
    returns: ReturnsTable,
    /// Each tenant's own, which count once there are enough. Emptied at [`MAX_TENANTS`].
    own_returns: FxHashMap<u64, ReturnsTable>,
}

/// By size, then for first turns and for later ones.
type ReturnsTable = [[Returns; 2]; SIZES];

/// Recent counts of the turns of one kind that have ended, and of those that another has followed.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
struct Returns {
    ended: f64,
    followed: f64,
    /// Most are followed. A burst of ends says otherwise for a while, so this is slow to go back.
    usual: bool,
}

/// Never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(super) struct SessionId(u64);

#[derive(Clone, Debug)]
pub(super) struct Session {
    key: u64,
    pub owner: Owner,
    /// The last block of its latest prompt, which is the first to be evicted.
    pub tail: u64,
    pub bytes: f64,
    tokens: f64,
    /// The start of its prompt that others use too.
    pub shared: f64,
    /// It has had more than one turn.
    pub has_returned: bool,
    /// Its last turn has ended, and no other has followed yet.
    is_awaited: bool,
    pub home: Option<WorkerId>,
    /// It has had to give up its space, though its context may not have been evicted yet.
    pub displaced: bool,
    /// Turns that are running, and all that have begun.
    pub turns: u32,
    pub begun: u64,
    pub active_at: f64,
    /// Since when its turn has waited. It outlives a refusal, so that a retry keeps its seniority.
    pub waiting_since: Option<f64>,
    /// When its latest try stopped waiting. It is in the future while that waits.
    waited_until: f64,
}

/// Whose a session is, which decides its claim on cache space.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) struct Owner {
    pub priority: i32,
    pub tenant: u64,
    pub weight: f32,
}

/// About 2 MiB.
const MAX_SESSIONS: usize = 8192;
pub(super) const SHARDS: usize = 64;
/// Under 1 MiB.
const MAX_TENANTS: usize = 1024;
/// A turn is taken not to make its context more than eight times as long.
const SEARCHED_BLOCKS: usize = 24;
/// Each class of size is four times the one before.
const SIZES: usize = 16;

impl SessionId {
    /// A number that spreads any run of sessions evenly over all of `u64`: a multiple of the golden ratio.
    pub fn spread(self) -> u64 {
        self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}

impl Owner {
    pub fn of(job: &Job) -> Self {
        Self { priority: job.priority, tenant: job.tenant, weight: job.weight }
    }

    pub fn weight(&self) -> f64 {
        if self.weight > 0.0 { f64::from(self.weight).clamp(1e-6, 1e6) } else { 1.0 }
    }
}

impl Session {
    /// The cache space that is its alone.
    pub fn own_bytes(&self) -> f64 {
        (self.bytes - self.shared).max(0.0)
    }

    /// The prefill that computes it again.
    pub fn span(&self) -> Span {
        let scale = FIRST_BYTES_PER_TOKEN * self.tokens / self.bytes.max(1.0);
        Span::new(scale * self.shared, scale * self.bytes)
    }

    pub fn idle(&self, now: f64) -> f64 {
        let waits_for_time = self.waited_until > now && self.waiting_since.is_none();
        if self.turns > 0 || waits_for_time { 0.0 } else { now - self.active_at }
    }
}

impl Sessions {
    pub fn get(&self, id: SessionId) -> Option<&Session> {
        self.by_id.get(&id)
    }

    pub fn get_mut(&mut self, id: SessionId) -> Option<&mut Session> {
        self.by_id.get_mut(&id)
    }

    #[cfg(test)]
    pub fn iter(&self) -> impl Iterator<Item = &Session> {
        self.by_id.iter().map(|(_, session)| session)
    }

    /// Begins a session that has no home yet, unless the prompt is too short to be known again.
    pub fn begin(&mut self, now: f64, prompt: &Prompt, owner: Owner) -> Option<SessionId> {
        let (key, tail) = late_blocks(prompt)?;
        while self.by_id.len() >= MAX_SESSIONS {
            self.forget_idlest(now);
        }
        self.last_id += 1;
        let id = SessionId(self.last_id);
        let session = Session {
            key,
            owner,
            tail,
            bytes: prompt.bytes() as f64,
            tokens: prompt.tokens(),
            shared: 0.0,
            has_returned: false,
            is_awaited: false,
            home: None,
            displaced: false,
            turns: 0,
            begun: 0,
            active_at: now,
            waiting_since: None,
            waited_until: now,
        };
        self.by_id.insert(id, session);
        self.file(id, key);
        Some(id)
    }

    /// Whether the session's space is worth protecting: most turns like its last are followed by another.
    pub fn is_live(&self, session: &Session) -> bool {
        self.usually_returns(session.owner.tenant, session.bytes, session.has_returned)
    }

    /// Whether most first turns like this one are followed by another.
    pub fn would_go_on(&self, job: &Job) -> bool {
        self.usually_returns(job.tenant, job.prompt.bytes() as f64, false)
    }

    fn usually_returns(&self, tenant: u64, bytes: f64, has_returned: bool) -> bool {
        let pick = |table: &ReturnsTable| table[size_class(bytes)][usize::from(has_returned)];
        let own = self.own_returns.get(&tenant).map(pick).filter(|own| own.ended >= OWN_TURNS);
        own.unwrap_or_else(|| pick(&self.returns)).usual
    }

    /// Changes the counts of turns like a session's last, for the pool and for its tenant.
    fn count_returns(&mut self, id: SessionId, change: impl Fn(&mut Returns)) {
        let Some(session) = self.by_id.get(&id) else { return };
        if self.own_returns.len() >= MAX_TENANTS {
            self.own_returns.clear();
        }
        for table in [&mut self.returns, self.own_returns.entry(session.owner.tenant).or_default()] {
            change(&mut table[size_class(session.bytes)][usize::from(session.has_returned)]);
        }
    }

    /// The session of which a prompt is a turn.
    pub fn find(&self, prompt: &Prompt) -> Option<SessionId> {
        prompt.blocks().iter().rev().take(SEARCHED_BLOCKS).find_map(|block| self.by_block.get(block)).copied()
    }

    /// Notes that a prompt has arrived, and returns its session.
    pub fn arrive(&mut self, now: f64, prompt: &Prompt) -> Option<SessionId> {
        let id = self.find(prompt)?;
        let session = self.by_id.get_mut(&id)?;
        if now - session.waited_until > SENIORITY_LIFE {
            session.waiting_since = None;
        }
        if std::mem::take(&mut session.is_awaited) {
            self.count_returns(id, |returns| {
                returns.followed += 1.0;
                returns.usual |= returns.followed >= LIVE_SHARE * (returns.ended + 1.0);
            });
            self.by_id.get_mut(&id)?.has_returned = true;
        }
        Some(id)
    }

    pub fn wait_until(&mut self, id: Option<SessionId>, until: f64) {
        if let Some(session) = id.and_then(|id| self.by_id.get_mut(&id)) {
            session.waited_until = until;
        }
    }

    pub fn end_turn(&mut self, now: f64, id: SessionId) {
        let Some(session) = self.by_id.get_mut(&id) else { return };
        session.turns = session.turns.saturating_sub(1);
        session.active_at = now;
        session.is_awaited = true;
        self.count_returns(id, |returns| {
            let keep = 1.0 - 1.0 / RETURNS_MEMORY;
            returns.ended = returns.ended * keep + 1.0;
            returns.followed *= keep;
            returns.usual &= returns.followed >= DEAD_SHARE * returns.ended;
        });
    }

    /// Takes back a turn that never ran. `before` is the session as that turn found it, if there was one.
    pub fn cancel_turn(&mut self, now: f64, id: SessionId, before: Option<Session>) {
        let Some(session) = self.by_id.get_mut(&id) else { return };
        session.turns = session.turns.saturating_sub(1);
        // What another turn has made of it meanwhile stands.
        let is_as_left =
            session.turns == 0 && session.begun == before.as_ref().map_or(0, |before| before.begun) + 1;
        if !is_as_left || before.as_ref().is_some_and(|before| before.turns > 0) {
            return;
        }
        self.by_block.remove(&session.key);
        if let Some(before) = before {
            let key = before.key;
            *session = Session { waited_until: session.waited_until.max(now), ..before };
            self.file(id, key);
        } else {
            self.by_id.remove(&id);
        }
    }

    /// Makes `prompt` the session's latest.
    pub fn advance(&mut self, id: SessionId, prompt: &Prompt) {
        let (Some(session), Some((key, tail))) = (self.by_id.get_mut(&id), late_blocks(prompt)) else {
            return;
        };
        session.tail = tail;
        session.bytes = prompt.bytes() as f64;
        session.tokens = prompt.tokens();
        let old_key = std::mem::replace(&mut session.key, key);
        if old_key != key {
            self.by_block.remove(&old_key);
            self.file(id, key);
        }
    }

    fn file(&mut self, id: SessionId, key: u64) {
        if let Some(twin) = self.by_block.insert(key, id) {
            self.by_id.remove(&twin);
        }
    }

    fn forget_idlest(&mut self, now: f64) {
        self.next_sweep = (self.next_sweep + 1) % SHARDS;
        let shard = self.by_id.shard(self.next_sweep);
        let mut counts = FxHashMap::<u64, f64>::default();
        for session in shard.values() {
            *counts.entry(session.owner.tenant).or_default() += 1.0;
        }
        let age = |session: &Session| session.idle(now) * counts[&session.owner.tenant];
        let mut ages: Vec<_> = shard.iter().map(|(id, session)| (age(session), *id)).collect();
        ages.sort_unstable_by(|(idle, id), (other_idle, other_id)| {
            other_idle.total_cmp(idle).then(id.cmp(other_id))
        });
        for (_, id) in &ages[..ages.len().div_ceil(4)] {
            if let Some(session) = self.by_id.remove(id) {
                self.by_block.remove(&session.key);
            }
        }
    }
}

fn size_class(bytes: f64) -> usize {
    ((bytes as u64).max(1).ilog2() as usize / 2).min(SIZES - 1)
}

/// The last two. Clients rewrite the end of a prompt, so a session is filed under the one before last.
fn late_blocks(prompt: &Prompt) -> Option<(u64, u64)> {
    prompt.blocks().last_chunk().map(|&[key, tail]| (key, tail))
}
