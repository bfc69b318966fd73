//! A request's place under `max_concurrent`, from before its upload until its answer has left, and the
//! other limits that can be judged without its body.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{RateLimitStatus, Tenant};
use crate::api::ApiError;
use crate::store::{Lease, Limit, Rate, SharedClaim, SharedDecision, Store};

/// One of a tenant's concurrent requests.
pub struct Seat {
    pub(super) tenant: Arc<Tenant>,
    pub(super) lease: Option<Arc<SharedLease>>,
    /// The store has counted it under `max_concurrent`.
    is_seated_in_store: bool,
}

/// The request's entry in the store. It is settled when the seat and all of its permits are gone.
pub(super) struct SharedLease {
    store: Arc<Store>,
    tenant: Arc<Tenant>,
    lease: Lease,
    /// The tokens that were used beyond those reserved, or fewer if it is negative.
    pub owed: Mutex<f64>,
}

/// What is known of a request before its body.
#[derive(Clone, Copy, Debug, Default)]
pub struct Intent {
    /// It cannot be answered from the cache or from another request's call.
    pub spends_tokens: bool,
    /// Its upload may take long enough to be worth a question to the store.
    pub has_upload: bool,
}

/// Why a request was refused, and what is left of the limits.
pub type Refused = Box<(ApiError, RateLimitStatus)>;

/// A client can see the end of one request, and bring its next here, before the gateway that served
/// the first has told the store.
const SETTLING: Duration = Duration::from_millis(10);

impl Tenant {
    /// Takes a seat, unless a limit would refuse the request whatever its body says. It spends nothing.
    pub async fn enter(self: &Arc<Self>, intent: Intent) -> Result<Seat, Refused> {
        if intent.spends_tokens {
            self.check_budget().map_err(|error| Box::new((error, self.standing(None))))?;
        }
        let refuse = |limit, shared| Box::new((self.refusal(limit, 1.0, shared), self.standing(shared)));
        let (mut seat, mut refused) =
            self.take_seat(intent).ok_or_else(|| refuse(Limit::Concurrency, None))?;
        let mut shared = None;
        if self.store.is_some() && (intent.has_upload || refused == Some(Limit::Requests)) {
            shared = Box::pin(seat.ask_store(0.0, 0.0)).await;
        }
        if let Some(decision) = shared {
            let is_in_debt = self.config.tokens_per_minute.is_some() && decision.tokens < 0.0;
            let is_exhausted = self.config.requests_per_minute.is_some() && decision.requests < 1.0;
            refused = decision
                .refused
                .or(refused.filter(|limit| *limit == Limit::Tokens))
                .or((intent.spends_tokens && is_in_debt).then_some(Limit::Tokens))
                .or(is_exhausted.then_some(Limit::Requests));
        }
        match refused {
            Some(limit) => Err(refuse(limit, shared)),
            None => Ok(seat),
        }
    }

    /// Also returns the rate limit that has nothing left, by this gateway's own count.
    fn take_seat(self: &Arc<Self>, intent: Intent) -> Option<(Seat, Option<Limit>)> {
        let mut account = self.account.lock();
        if self.config.max_concurrent.is_some_and(|most| account.active >= most.get()) {
            return None;
        }
        account.active += 1;
        let is_in_debt = account.tokens.is_some_and(|tokens| tokens.level(Instant::now()) < 0.0);
        let is_exhausted =
            account.requests.as_ref().is_some_and(|rate| rate.balance(Instant::now()).left < 1.0);
        let refused = if intent.spends_tokens && is_in_debt {
            Some(Limit::Tokens)
        } else {
            is_exhausted.then_some(Limit::Requests)
        };
        Some((Seat { tenant: self.clone(), lease: None, is_seated_in_store: false }, refused))
    }
}

impl Seat {
    /// Claims `requests` and `tokens` from the store, and a seat there if it has none yet. `None` if there is no
    /// store, if the tenant has no limit, or if the store did not answer.
    pub(super) async fn ask_store(&mut self, requests: f64, tokens: f64) -> Option<SharedDecision> {
        let (tenant, store) = (&self.tenant, self.tenant.store.as_ref()?);
        let [request_balance, token_balance] = tenant.balances(None);
        let max_concurrent = tenant.config.max_concurrent.map_or(0, |most| most.get());
        if request_balance.or(token_balance).is_none() && max_concurrent == 0 {
            return None;
        }
        let claim = SharedClaim {
            requests: request_balance.map(|balance| balance.costing(requests)).unwrap_or_default(),
            tokens: token_balance.map(|balance| balance.costing(tokens)).unwrap_or_default(),
            max_concurrent: if self.is_seated_in_store { 0 } else { max_concurrent },
        };
        let new_lease = || {
            let lease = store.lease(&tenant.name);
            Arc::new(SharedLease {
                store: store.clone(),
                tenant: tenant.clone(),
                lease,
                owed: Mutex::new(0.0),
            })
        };
        let lease = self.lease.get_or_insert_with(new_lease).lease;
        let mut decision = store.admit(lease, &tenant.name, claim).await;
        if decision.is_some_and(|decision| decision.refused == Some(Limit::Concurrency)) {
            tokio::time::sleep(SETTLING).await;
            decision = store.admit(lease, &tenant.name, claim).await;
        }
        // A claim that went unanswered may have been granted, and must not be counted against itself.
        self.is_seated_in_store |= decision.is_none_or(|decision| decision.refused.is_none());
        decision
    }
}

impl SharedLease {
    pub fn spend(&self, tokens: Rate) {
        if !self.store.spend(self.lease, tokens) {
            *self.owed.lock() += tokens.cost;
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.tenant.account.lock().active -= 1;
    }
}

impl Drop for SharedLease {
    fn drop(&mut self) {
        let tokens = self.tenant.account.lock().tokens;
        let owed = tokens.map(|bucket| bucket.costing(*self.owed.get_mut()));
        self.store.settle(self.lease, owed.unwrap_or_default());
    }
}
