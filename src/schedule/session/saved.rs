//! Sessions as they pass to a later process.

use serde::{Deserialize, Serialize};

use super::{MAX_SESSIONS, MAX_TENANTS, Owner, ReturnsTable, Session, SessionId, Sessions, WorkerId};

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(in crate::schedule) struct SavedSession {
    key: u64,
    owner: Owner,
    tail: u64,
    bytes: f64,
    tokens: f64,
    shared: f64,
    has_returned: bool,
    is_awaited: bool,
    displaced: bool,
    active_at: f64,
    pub is_resident: bool,
}

/// Which kinds of turn are usually followed by another, for the pool and by tenant.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub(in crate::schedule) struct SavedReturns {
    pool: ReturnsTable,
    tenants: Vec<(u64, ReturnsTable)>,
}

impl Sessions {
    /// Those whose home is one worker. A running turn is saved as if it had just ended.
    pub fn save_shard(
        &self,
        now: f64,
        shard: usize,
        home: WorkerId,
        residents: &[SessionId],
    ) -> Vec<SavedSession> {
        let own = self.by_id.shard(shard).iter().filter(|(_, session)| session.home == Some(home));
        let saved = own.map(|(id, session)| SavedSession {
            key: session.key,
            owner: session.owner,
            tail: session.tail,
            bytes: session.bytes,
            tokens: session.tokens,
            shared: session.shared,
            has_returned: session.has_returned,
            is_awaited: session.is_awaited || session.turns > 0,
            displaced: session.displaced,
            active_at: now - session.idle(now),
            is_resident: residents.contains(id),
        });
        saved.collect()
    }

    /// `shift` takes a saved time to this process's clock. A session that has had a turn here stays as it is.
    pub fn restore(&mut self, saved: &SavedSession, home: WorkerId, shift: f64) -> Option<SessionId> {
        if self.by_id.len() >= MAX_SESSIONS || self.by_block.get(&saved.key).is_some() {
            return None;
        }
        self.last_id += 1;
        let id = SessionId(self.last_id);
        let session = Session {
            key: saved.key,
            owner: saved.owner,
            tail: saved.tail,
            bytes: saved.bytes,
            tokens: saved.tokens,
            shared: saved.shared,
            has_returned: saved.has_returned,
            is_awaited: saved.is_awaited,
            home: Some(home),
            displaced: saved.displaced,
            turns: 0,
            begun: 0,
            active_at: saved.active_at + shift,
            waiting_since: None,
            waited_until: saved.active_at + shift,
        };
        self.by_id.insert(id, session);
        self.file(id, saved.key);
        Some(id)
    }

    pub fn save_returns(&self) -> SavedReturns {
        let tenants = self.own_returns.iter().map(|(tenant, table)| (*tenant, *table));
        SavedReturns { pool: self.returns, tenants: tenants.collect() }
    }

    pub fn restore_returns(&mut self, saved: SavedReturns) {
        self.returns = saved.pool;
        self.own_returns = saved.tenants.into_iter().take(MAX_TENANTS).collect();
    }
}
