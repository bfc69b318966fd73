//! The record as the usage ledger sees it.

use super::Record;
use crate::ledger::{self, Entry, Usage};

impl Record {
    /// What a finished request adds to the present hour. `None` if its tenant's limits never passed it.
    pub(super) fn ledger_row(&self) -> Option<(Entry, Usage)> {
        let entry = Entry {
            model: self.booked_as.clone()?,
            hour: ledger::this_hour(),
            tenant: self.tenant.clone().unwrap_or_default(),
            key: self.key.clone().unwrap_or_default(),
            pool: self.pool.clone().unwrap_or_default(),
        };
        let mut usage = Usage { requests: 1, ..Usage::default() };
        if let Some(charge) = self.charge {
            usage.prompt_tokens = charge.prompt.into();
            usage.cached_tokens = charge.cached.into();
            usage.output_tokens = charge.output.into();
            usage.cost = charge.cost;
        }
        Some((entry, usage))
    }
}
