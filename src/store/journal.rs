//! Notices that must also reach a gateway that is cut off or has not started yet: cache purges, and
//! the owners of stored responses. Each kind is a capped stream that every gateway follows.

use std::collections::VecDeque;

use anyhow::Result;
use redis::{FromRedisValue, Pipeline, Value};

use super::{Message, Purge};

/// The most entries read at once.
const PAGE: usize = 1000;

/// One stream, and how far this gateway has read it.
pub struct Journal {
    key: String,
    /// About this many of the newest entries are kept.
    capacity: usize,
    last: Option<String>,
}

impl Journal {
    pub fn new(key: String, capacity: usize) -> Self {
        Self { key, capacity, last: None }
    }

    pub fn append(&self, pipeline: &mut Pipeline, message: &[u8]) {
        let entry = ("*", "message", message);
        pipeline.cmd("XADD").arg((&self.key, "MAXLEN", "~", self.capacity)).arg(entry).ignore();
    }

    /// Asks for the next page, whose answer goes to [`Self::read`].
    pub fn ask(&self, pipeline: &mut Pipeline) {
        let from = self.last.as_ref().map_or("-".to_owned(), |id| format!("({id}"));
        pipeline.cmd("XRANGE").arg((&self.key, from, "+", "COUNT", PAGE));
    }

    /// A page's messages, and whether there may be more.
    pub fn read(&mut self, page: Value) -> Result<(Vec<Message>, bool)> {
        let entries = Vec::<Value>::from_redis_value(page)?;
        let (mut messages, is_full) = (Vec::new(), entries.len() == PAGE);
        for entry in entries {
            let (id, fields) = <(String, Vec<Vec<u8>>)>::from_redis_value(entry)?;
            messages.extend(fields.last().and_then(|message| serde_json::from_slice(message).ok()));
            self.last = Some(id);
        }
        Ok((messages, is_full))
    }
}

/// This gateway's purges that the store does not have yet. They outlast an outage.
#[derive(Default)]
pub struct Purges {
    /// At `MAX_PURGES` they collapse into one purge of everything.
    pub pending: VecDeque<PendingPurge>,
    asked: u64,
    pub written: u64,
}

#[derive(Clone)]
pub struct PendingPurge {
    pub number: u64,
    pub purge: Purge,
}

const MAX_PURGES: usize = 100;

impl Purges {
    /// Returns the number that `written` reaches once the store has it.
    pub fn add(&mut self, mut purge: Purge) -> u64 {
        if self.pending.len() == MAX_PURGES {
            self.pending.clear();
            purge = Purge::default();
        }
        self.asked += 1;
        self.pending.push_back(PendingPurge { number: self.asked, purge });
        self.asked
    }

    pub fn confirm(&mut self, up_to: u64) {
        self.written = up_to;
        self.pending.retain(|pending| pending.number > up_to);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn purges_that_collapse_during_a_write_are_still_owed() {
        let (mut purges, one) = (Purges::default(), Purge { tenant: Some("acme".into()), model: None });
        let being_written = purges.add(one.clone());
        for _ in 0..MAX_PURGES {
            purges.add(one.clone());
        }
        purges.confirm(being_written);
        let owed: Vec<_> = purges.pending.iter().map(|pending| &pending.purge.tenant).collect();
        assert_eq!(owed, [&None]);
    }
}
