//! The ledger's rows, and the sums that wait in memory to be written.

use std::collections::HashMap;
use std::ops::{AddAssign, Range};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// What a row is booked under. A name that the request did not have is empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Entry {
    /// Its start, in Unix seconds.
    pub hour: i64,
    pub tenant: Arc<str>,
    /// The key's label, never the key.
    pub key: Arc<str>,
    pub model: Arc<str>,
    pub pool: Arc<str>,
}

/// `prompt_tokens` includes `cached_tokens`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub requests: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    pub cost: f64,
}

impl Usage {
    pub fn tokens(&self) -> u64 {
        self.prompt_tokens.saturating_add(self.output_tokens)
    }
}

impl AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.requests = self.requests.saturating_add(other.requests);
        self.prompt_tokens = self.prompt_tokens.saturating_add(other.prompt_tokens);
        self.cached_tokens = self.cached_tokens.saturating_add(other.cached_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.cost += other.cost;
    }
}

/// Beyond this many rows, a new row keeps only its hour and tenant, which is what a bill needs most.
pub(super) const MAX_DETAILED_ROWS: usize = 50_000;

/// Beyond this many, a request that needs a new row is counted as lost. They take about 15 MB.
pub(super) const MAX_ROWS: usize = 100_000;

#[derive(Default)]
pub(super) struct Pending {
    pub rows: HashMap<Entry, Usage>,
    pub lost_requests: u64,
}

impl Pending {
    pub fn add(&mut self, mut entry: Entry, usage: Usage) {
        if self.rows.len() >= MAX_DETAILED_ROWS && !self.rows.contains_key(&entry) {
            let other: Arc<str> = "other".into();
            entry = Entry { key: other.clone(), model: other.clone(), pool: other, ..entry };
        }
        if self.rows.len() >= MAX_ROWS && !self.rows.contains_key(&entry) {
            self.lost_requests += usage.requests;
            return;
        }
        *self.rows.entry(entry).or_default() += usage;
    }

    /// Takes back rows that could not be written. Only the few that came meanwhile are added one by one.
    pub fn put_back(&mut self, rows: HashMap<Entry, Usage>) {
        for (entry, usage) in std::mem::replace(&mut self.rows, rows) {
            self.add(entry, usage);
        }
    }

    pub fn within(&self, hours: Range<i64>) -> impl Iterator<Item = (Entry, Usage)> {
        let rows = self.rows.iter().filter(move |(entry, _)| hours.contains(&entry.hour));
        rows.map(|(entry, usage)| (entry.clone(), *usage))
    }
}
