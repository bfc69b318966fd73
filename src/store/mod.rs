//! State that several gateways share through Valkey or Redis: tenant limits and budgets, cache purges, and
//! notices of what each has placed where. The store only ever adds to what a gateway does alone:
//! when it is slow or down, nothing waits for it.

mod client;
mod journal;
mod tally;
mod worker;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use dashmap::DashMap;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::{config, schedule};
use journal::Purges;
pub use tally::{Shares, Tally};

/// Part of every key and channel name. Gateways with different formats share nothing.
const FORMAT: &str = "v1";

/// Commands waiting for the store, and notices waiting to be acted on. Beyond it they are dropped.
const MAX_WAITING: usize = 8192;

pub struct Store {
    commands: mpsc::Sender<Command>,
    shared: Arc<Shared>,
    share_name: OnceLock<String>,
}

struct Shared {
    /// This process's name in the store.
    gateway: u64,
    prefix: String,
    timeout: Duration,
    up: AtomicBool,
    /// The first attempt to connect is over.
    tried: AtomicBool,
    fallbacks: AtomicU64,
    next_lease: AtomicU64,
    /// The tenant of each lease that was claimed, to renew it. At most one for each request in flight.
    leases: DashMap<Lease, Arc<str>>,
    purges: Mutex<Purges>,
}

enum Command {
    Admit(Lease, Arc<str>, SharedClaim, oneshot::Sender<SharedDecision>),
    Spend(Lease, Arc<str>, Rate),
    Settle(Lease, Arc<str>, Rate),
    Tally(Tally, Option<oneshot::Sender<Shares>>),
    Publish(Vec<u8>),
    /// Publishes, and keeps it for gateways that come later.
    Record(Vec<u8>),
}

/// One admitted request's entry in the store. It lapses if its gateway dies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lease(u64);

/// What a request takes from its tenant's shared limits.
#[derive(Clone, Copy, Debug, Default)]
pub struct SharedClaim {
    pub requests: Rate,
    pub tokens: Rate,
    /// Zero for no limit.
    pub max_concurrent: u32,
}

/// A bucket, and what is taken from it. A rate of zero is no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rate {
    pub per_minute: f64,
    pub burst: f64,
    pub cost: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct SharedDecision {
    pub refused: Option<Limit>,
    /// What is left in the two buckets.
    pub requests: f64,
    pub tokens: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    Requests,
    Tokens,
    Concurrency,
}

/// Which cached answers to drop. With neither field, all.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Purge {
    pub tenant: Option<String>,
    pub model: Option<String>,
}

/// What one gateway tells the others.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    Scheduled {
        pool: String,
        prefill: bool,
        #[serde(rename = "news")]
        events: Vec<schedule::PeerEvent>,
    },
    /// The replica that holds a stored response. `key` is a hash of its id and its owner.
    Stored {
        key: [u64; 2],
        pool: String,
        replica: u64,
        model: String,
        /// Whose share of the table it takes. Older gateways do not say.
        #[serde(default)]
        tenant: u64,
    },
    Purged(Purge),
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Message {
    pub from: u64,
    pub notice: Notice,
}

impl Store {
    /// Starts connecting, and returns the store with the messages from other gateways.
    pub fn start(config: &config::Store) -> anyhow::Result<(Self, mpsc::Receiver<Message>)> {
        let client = client::open(config)?;
        let shared = Arc::new(Shared {
            gateway: getrandom(),
            prefix: format!("{}:{FORMAT}", config.namespace),
            timeout: config.timeout.0,
            up: AtomicBool::new(false),
            tried: AtomicBool::new(false),
            fallbacks: AtomicU64::new(0),
            next_lease: AtomicU64::new(0),
            leases: DashMap::new(),
            purges: Mutex::default(),
        });
        let (commands, queued) = mpsc::channel(MAX_WAITING);
        let (inbox, messages) = mpsc::channel(MAX_WAITING);
        tokio::spawn(worker::run(client, shared.clone(), queued, inbox));
        Ok((Self { commands, shared, share_name: OnceLock::new() }, messages))
    }

    /// Waits, at most `patience`, for the first attempt to connect.
    pub async fn tried(&self, patience: Duration) {
        until(patience, || self.shared.tried.load(Relaxed)).await;
    }

    pub fn is_up(&self) -> bool {
        self.shared.up.load(Relaxed)
    }

    /// How many requests were judged by local limits alone.
    pub fn fallbacks(&self) -> u64 {
        self.shared.fallbacks.load(Relaxed)
    }

    /// Names a request. The lease must be given to [`Self::settle`], whatever becomes of its claim.
    pub fn lease(&self, tenant: &Arc<str>) -> Lease {
        let lease = Lease(self.shared.next_lease.fetch_add(1, Relaxed));
        if self.is_up() {
            self.shared.leases.insert(lease, tenant.clone());
        }
        lease
    }

    /// Takes all of `claim` or none. `None` if the store did not answer in time.
    pub async fn admit(&self, lease: Lease, tenant: &Arc<str>, claim: SharedClaim) -> Option<SharedDecision> {
        let (reply, decision) = oneshot::channel();
        let command = Command::Admit(lease, tenant.clone(), claim, reply);
        // Either way a command that is not sent is dropped, which ends the wait.
        if self.shared.leases.contains_key(&lease) {
            self.send(command)
        } else {
            drop(command)
        }
        let decision = tokio::time::timeout(self.shared.timeout, decision).await.ok().and_then(Result::ok);
        self.shared.fallbacks.fetch_add(u64::from(decision.is_none()), Relaxed);
        decision
    }

    /// Takes more tokens for a request that is under way, whatever is left. Says whether that was sent.
    pub fn spend(&self, lease: Lease, tokens: Rate) -> bool {
        let tenant = self.shared.leases.get(&lease).map(|tenant| tenant.clone()).filter(|_| self.is_up());
        tenant.is_some_and(|tenant| self.commands.try_send(Command::Spend(lease, tenant, tokens)).is_ok())
    }

    /// Ends a lease, and takes `tokens.cost` more than it claimed; less, if that is negative.
    pub fn settle(&self, lease: Lease, tokens: Rate) {
        if let Some((_, tenant)) = self.shared.leases.remove(&lease) {
            // It waits out an outage, or the tenant would come back to slots that nobody holds.
            let _ = self.commands.try_send(Command::Settle(lease, tenant, tokens));
        }
    }

    /// Has this process carry on the shares that are called `name`. Call it before any tally is written.
    pub fn name_share(&self, name: String) {
        self.share_name.get_or_init(|| name);
    }

    /// What this gateway's share of every tally is called. By default the name lasts as long as the process.
    pub fn share_name(&self) -> &str {
        self.share_name.get_or_init(|| format!("{:x}", self.shared.gateway))
    }

    /// Writes shares of a tally, and waits for nothing.
    pub fn raise(&self, tally: Tally) {
        self.send(Command::Tally(tally, None));
    }

    /// Writes shares of a tally, and reads all of them. `None` if the store did not answer in time.
    pub async fn tally(&self, tally: Tally) -> Option<Shares> {
        let (reply, shares) = oneshot::channel();
        self.send(Command::Tally(tally, Some(reply)));
        tokio::time::timeout(self.shared.timeout, shares).await.ok()?.ok()
    }

    /// Tells the gateways that are listening now. Those that come later hear of stored responses too.
    pub fn publish(&self, notice: Notice) {
        let lasts = matches!(notice, Notice::Stored { .. });
        match serde_json::to_vec(&Message { from: self.shared.gateway, notice }) {
            Ok(message) if lasts => drop(self.commands.try_send(Command::Record(message))),
            Ok(message) => self.send(Command::Publish(message)),
            Err(_) => (),
        }
    }

    /// Has every other gateway purge too, one that is cut off as soon as it is back.
    /// Returns once those in touch have had time to, and says whether the store took it.
    pub async fn purge(&self, purge: Purge) -> bool {
        let number = self.shared.purges.lock().add(purge);
        let is_written = || self.shared.purges.lock().written >= number;
        until(worker::TICK + 2 * self.shared.outage(), || is_written() || !self.is_up()).await;
        tokio::time::sleep(2 * worker::TICK).await;
        is_written()
    }

    fn send(&self, command: Command) {
        if self.is_up() {
            let _ = self.commands.try_send(command);
        }
    }
}

impl Shared {
    /// A request gives up on the store sooner than this; the connection is given up only for a real outage.
    fn outage(&self) -> Duration {
        4 * self.timeout
    }
}

async fn until(patience: Duration, is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < patience {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// From the system, because two processes that start together may seed a fast generator alike.
fn getrandom() -> u64 {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new());
    random.map_or_else(|_| fastrand::u64(..), |bytes| u64::from_le_bytes(bytes.expose()))
}
