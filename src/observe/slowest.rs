//! The slowest requests of one minute, of which each tenant keeps an equal part if it needs it.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use super::Record;

pub(super) const SLOWEST_A_MINUTE: usize = 32;

#[derive(Default)]
pub(super) struct Slowest {
    /// One list for each tenant that has any, slowest first.
    tenants: Vec<(u64, Vec<SlowRequest>)>,
}

#[derive(Clone)]
pub(super) struct SlowRequest {
    pub wait: Duration,
    pub record: Arc<Record>,
}

impl Slowest {
    /// When it is full, the fastest request of the tenants that hold the most makes room.
    pub fn offer(&mut self, tenant: u64, request: SlowRequest) {
        if let Some((_, own)) = self.tenants.iter_mut().find(|(known, _)| *known == tenant) {
            own.insert(own.partition_point(|other| other.wait >= request.wait), request);
        } else {
            self.tenants.push((tenant, vec![request]));
        }
        if self.tenants.iter().map(|(_, own)| own.len()).sum::<usize>() <= SLOWEST_A_MINUTE {
            return;
        }
        let lists = self.tenants.iter_mut().map(|(_, own)| own);
        if let Some(largest) = lists.max_by_key(|own| (own.len(), Reverse(own.last().map(|last| last.wait))))
        {
            largest.pop();
        }
        self.tenants.retain(|(_, own)| !own.is_empty());
    }

    pub fn iter(&self) -> impl Iterator<Item = &SlowRequest> {
        self.tenants.iter().flat_map(|(_, own)| own)
    }
}
