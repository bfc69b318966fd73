//! Sets each replica's speed against that of the others with its role and model.

use std::collections::HashMap;
use std::sync::Weak;
use std::time::Duration;

use super::{Pool, Role};
use crate::schedule::slowness;

const INTERVAL: Duration = Duration::from_secs(1);

/// A replica is compared with no more siblings than this, so that the work grows only as the pool does.
const MAX_SIBLINGS: usize = 8;

/// Runs until the pool is dropped.
pub(super) async fn compare_speeds(pool: Weak<Pool>) {
    while let Some(pool) = pool.upgrade() {
        compare(&pool);
        drop(pool);
        tokio::time::sleep(INTERVAL).await;
    }
}

fn compare(pool: &Pool) {
    let mut times = [Role::Main, Role::Prefill]
        .map(|role| pool.scheduler(role).with(|state, now| state.scheduler.timed_work(now)));
    let mut families: HashMap<_, Vec<_>> = HashMap::new();
    for replica in pool.replicas() {
        let own = times[replica.role as usize].remove(&replica.id);
        match own.filter(|own| !own.is_empty() && replica.is_available()) {
            Some(own) => {
                let family = (replica.role, replica.profile().names().next().map(str::to_owned));
                families.entry(family).or_default().push((replica, own));
            }
            None => replica.conditions.lock().slowness = None,
        }
    }
    for family in families.into_values() {
        // Neighbours in the list often share a host, so the siblings are taken from all over it.
        let stride = (family.len() - 1).div_ceil(MAX_SIBLINGS).max(1);
        for (place, (replica, own)) in family.iter().enumerate() {
            let others = (1..family.len()).step_by(stride).map(|step| &family[(place + step) % family.len()]);
            let siblings: Vec<_> = others.flat_map(|(_, times)| times).copied().collect();
            replica.conditions.lock().slowness = slowness(own, &siblings).map(|ratio| ratio as f32);
        }
    }
}
