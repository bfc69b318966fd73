//! Brings every budget up to date from the ledger and the store, at the start and then each second.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::config::BudgetUnit;
use crate::ledger::{Ledger, Usage};
use crate::tenant::{Tenant, Tenants};

const INTERVAL: Duration = Duration::from_secs(1);

/// A large ledger is read less often, so that reading takes at most this small a part of one core.
const REST_PER_READ: u32 = 50;

/// The tenants that ask the store at once. Requests' own questions wait behind them.
const BATCH: usize = 64;

pub struct BudgetKeeper {
    tenants: Arc<Tenants>,
    ledger: Option<Arc<Ledger>>,
    next_read: Instant,
    is_failing: bool,
}

impl BudgetKeeper {
    /// Returns once the budgets know what the ledger has. No request may have been taken yet.
    pub async fn load(tenants: Arc<Tenants>, mut ledger: Option<Arc<Ledger>>) -> Self {
        if let Some(store) = &tenants.store {
            match ledger.as_ref().and_then(|ledger| ledger.id()) {
                Some(id) => store.name_share(id.to_string()),
                // The store has this ledger's share under a name that is not known now. Reading the
                // ledger later would count that share twice.
                None => ledger = None,
            }
        }
        let mut keeper = Self { tenants, ledger, next_read: Instant::now(), is_failing: false };
        keeper.read_ledger(&keeper.budgeted()).await;
        keeper
    }

    pub async fn run(mut self) {
        loop {
            let tenants = self.budgeted();
            self.read_ledger(&tenants).await;
            for batch in tenants.chunks(BATCH) {
                join_all(batch.iter().map(|tenant| tenant.share_budget())).await;
            }
            sleep(INTERVAL).await;
        }
    }

    fn budgeted(&self) -> Vec<Arc<Tenant>> {
        self.tenants.all().into_iter().filter(|tenant| tenant.config.budget.is_some()).collect()
    }

    /// It is read again and again because another process may write it too, as during an upgrade.
    async fn read_ledger(&mut self, tenants: &[Arc<Tenant>]) {
        let Some(ledger) = self.ledger.clone().filter(|_| !tenants.is_empty()) else { return };
        let is_new = |tenant: &Arc<Tenant>| tenant.with_meter(|meter| !meter.is_loaded).unwrap_or(false);
        let began = Instant::now();
        if began < self.next_read && (self.is_failing || !tenants.iter().any(is_new)) {
            return;
        }
        let starts: BTreeSet<_> =
            tenants.iter().filter_map(|tenant| Some(tenant.budget()?.window.start)).collect();
        let read = move || -> anyhow::Result<Spending> {
            starts.into_iter().map(|start| Ok((start, ledger.spent_since(start)?))).collect()
        };
        let result = tokio::task::spawn_blocking(read).await.unwrap_or_else(|error| Err(error.into()));
        self.next_read = began + began.elapsed() * REST_PER_READ;
        let was_failing = std::mem::replace(&mut self.is_failing, result.is_err());
        match result {
            Ok(spending) => {
                for tenant in tenants {
                    take_in(tenant, &spending);
                }
            }
            Err(error) if !was_failing => {
                tracing::error!("budgets may miss earlier spending until the ledger can be read: {error:#}");
            }
            Err(_) => (),
        }
    }
}

/// By the start of a period, and then by tenant.
type Spending = HashMap<i64, HashMap<String, Usage>>;

fn take_in(tenant: &Tenant, spending: &Spending) {
    tenant.with_meter(|meter| {
        let Some(by_tenant) = spending.get(&meter.window.start) else { return };
        meter.is_loaded = true;
        let Some(used) = by_tenant.get(&*tenant.name) else { return };
        let booked = match meter.budget.unit {
            BudgetUnit::Cost => used.cost,
            BudgetUnit::Tokens => used.prompt_tokens as f64 + used.output_tokens as f64,
        };
        // A request reaches the meter before the ledger, so the greater of the two counts none twice.
        meter.own = meter.own.max(booked);
    });
}
