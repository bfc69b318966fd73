//! Keeps one tenant from spending a class's error budget beyond its share.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Record;
use crate::config::Config;

/// Only the classes that several tenants may use.
#[derive(Default)]
pub(super) struct ErrorBudgets(HashMap<String, ClassTraffic>);

/// The recent requests of one class. Every [`HALF_LIFE`] the counts are halved, and idle tenants are forgotten.
struct ClassTraffic {
    /// The weights of the tenants that may use it.
    weights: FxHashMap<u64, f64>,
    active: FxHashMap<u64, TenantTraffic>,
    /// The sums over `active`.
    requests: f64,
    weight: f64,
    halved_at: Instant,
}

#[derive(Default)]
struct TenantTraffic {
    requests: f64,
    counted_late: f64,
}

/// The requests that a tenant had in flight when one more came, and those of all tenants.
#[derive(Clone, Copy, Debug, Default)]
pub struct Concurrency {
    pub own: u32,
    pub all: u32,
}

const HALF_LIFE: Duration = Duration::from_secs(30);

/// Tenants that ask for about the same are all inside their shares.
const TOLERANCE: f64 = 1.25;

/// So few requests, at once or lately, are never an excess.
const FEW: f64 = 4.0;

/// So many late requests of one tenant count even if the others send next to nothing.
const LEAST_LATE: f64 = 32.0;

impl ErrorBudgets {
    pub fn apply(&mut self, config: &Config, now: Instant) {
        let mut before = std::mem::take(&mut self.0);
        let classes = config.classes.keys().map(String::as_str).chain([""]);
        for class in classes {
            let users = config.tenants.iter().filter(|(_, tenant)| {
                tenant.default_class.as_deref() == Some(class)
                    || tenant.classes.as_ref().is_none_or(|classes| classes.iter().any(|name| name == class))
            });
            let weights: FxHashMap<_, _> = users
                .map(|(name, tenant)| (super::tenant_key(name), f64::from(tenant.weight.unwrap_or(1.0))))
                .collect();
            if weights.len() > 1 {
                let active = before.remove(class).map(|traffic| traffic.active).unwrap_or_default();
                let mut traffic =
                    ClassTraffic { weights, active, requests: 0.0, weight: 0.0, halved_at: now };
                traffic.fade(1.0);
                self.0.insert(class.to_owned(), traffic);
            }
        }
    }

    /// Notes a judged request, and says whether it counts towards its class.
    pub fn counts(&mut self, record: &Record, tenant: u64, on_time: bool) -> bool {
        let Some(class) = self.0.get_mut(record.class.as_deref().unwrap_or("")) else { return true };
        let Some(&weight) = class.weights.get(&tenant) else { return true };
        let idle = record.ended_at().saturating_duration_since(class.halved_at);
        if idle >= HALF_LIFE {
            class.halved_at += idle;
            class.fade(0.5f64.powf(idle.div_duration_f64(HALF_LIFE)));
        }
        let own = class.active.entry(tenant).or_insert_with(|| {
            class.weight += weight;
            TenantTraffic::default()
        });
        own.requests += 1.0;
        class.requests += 1.0;
        if on_time {
            return true;
        }
        // The budget is also that of tenants who are silent now, so a lone tenant has half.
        let is_alone = class.weight <= weight * (1.0 + 1e-9);
        let others_weight = if is_alone { weight } else { class.weight - weight };
        let share = weight / (weight + others_weight);
        let most = (TOLERANCE * share).min((1.0 + share) / 2.0);
        let exceeds = |own: f64, all: f64| own > FEW && own > most * all;
        let Concurrency { own: own_in_flight, all: all_in_flight } = record.concurrency;
        let is_excess = exceeds(own.requests, class.requests)
            || exceeds(f64::from(own_in_flight), f64::from(all_in_flight));
        let fair_count = (class.requests - own.requests) * weight / others_weight;
        if is_excess && record.lacked_room() || own.counted_late >= fair_count.max(LEAST_LATE) && !is_alone {
            return false;
        }
        own.counted_late += 1.0;
        true
    }
}

impl ClassTraffic {
    fn fade(&mut self, factor: f64) {
        self.requests = 0.0;
        self.weight = 0.0;
        self.active.retain(|tenant, own| {
            own.requests *= factor;
            own.counted_late *= factor;
            let Some(weight) = self.weights.get(tenant).filter(|_| own.requests >= 0.25) else {
                return false;
            };
            self.requests += own.requests;
            self.weight += weight;
            true
        });
    }
}
