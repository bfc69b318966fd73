//! The one task that talks to the store. Commands go in order and in batches, so a request's
//! settlement is always seen before the next request's claim.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, FromRedisValue, Pipeline, Value};
use tokio::sync::mpsc::{Receiver, Sender};
use tokio::time::{MissedTickBehavior, timeout};

use super::journal::{Journal, PendingPurge};
use super::{Command, Lease, Limit, Message, Notice, Shared, SharedClaim, SharedDecision, Shares};

/// How often the journals are read, which also shows that the store is alive.
pub const TICK: Duration = Duration::from_millis(100);
const RECONNECT: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const LEASE_LIFETIME: Duration = Duration::from_secs(10);
const MAX_BATCH: usize = 256;
const KEPT_PURGES: usize = 1000;
/// About 15 MB in the store.
const KEPT_OWNERS: usize = 100_000;

/// What outlasts a connection.
struct Worker {
    shared: Arc<Shared>,
    inbox: Sender<Message>,
    purges: Journal,
    owners: Journal,
    /// The commands in hand. After a failure, those that may safely be sent again.
    batch: Vec<Command>,
}

/// Runs until the store is dropped.
pub async fn run(
    client: Client,
    shared: Arc<Shared>,
    mut commands: Receiver<Command>,
    inbox: Sender<Message>,
) {
    let purges = Journal::new(format!("{}:purges", shared.prefix), KEPT_PURGES);
    let owners = Journal::new(format!("{}:owners", shared.prefix), KEPT_OWNERS);
    let mut worker = Worker { shared: shared.clone(), inbox, purges, owners, batch: Vec::new() };
    while let Err(error) = worker.converse(&client, &mut commands).await {
        let (was_up, is_first) = (shared.up.swap(false, Relaxed), !shared.tried.swap(true, Relaxed));
        if was_up || is_first {
            tracing::warn!("the store is not answering, so limits are local until it does: {error:#}");
        }
        worker.batch.retain(|command| matches!(command, Command::Settle(..) | Command::Record(_)));
        tokio::time::sleep(RECONNECT).await;
        if commands.is_closed() {
            return;
        }
    }
}

impl Worker {
    async fn converse(&mut self, client: &Client, commands: &mut Receiver<Command>) -> Result<()> {
        let shared = &*self.shared.clone();
        let channel = format!("{}:notices", shared.prefix);
        let connect = async {
            // The timers are ours, so that they follow `store.timeout`.
            let untimed =
                AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
            let mut connection = client.get_multiplexed_async_connection_with_config(&untimed).await?;
            let script = redis::cmd("SCRIPT")
                .arg("LOAD")
                .arg(include_str!("limits.lua"))
                .query_async(&mut connection)
                .await?;
            let mut notices = client.get_async_pubsub().await?;
            notices.subscribe(&channel).await?;
            anyhow::Ok((Session { shared, connection, script, channel: &channel }, notices.split()))
        };
        let (mut session, (mut subscription, mut notices)) =
            timeout(CONNECT_TIMEOUT.max(shared.outage()), connect).await.context("connecting")??;
        self.execute(&mut session).await?;
        while self.follow_journals(&mut session).await? {}
        shared.up.store(true, Relaxed);
        shared.tried.store(true, Relaxed);
        tracing::info!("connected to the store");
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut renewed = Instant::now();
        loop {
            tokio::select! {
                count = commands.recv_many(&mut self.batch, MAX_BATCH) => match count {
                    0 => return Ok(()),
                    _ => self.execute(&mut session).await?,
                },
                notice = notices.next() => {
                    let notice = notice.context("the subscription ended")?;
                    let message = serde_json::from_slice::<Message>(notice.get_payload_bytes()).ok();
                    if let Some(message) = message.filter(|message| message.from != shared.gateway) {
                        let _ = self.inbox.try_send(message);
                    }
                }
                _ = tick.tick() => {
                    self.follow_journals(&mut session).await?;
                    if renewed.elapsed() > LEASE_LIFETIME / 3 {
                        renewed = Instant::now();
                        session.renew().await?;
                        // A firewall may drop a quiet subscription without a word.
                        timeout(shared.outage(), subscription.ping::<Value>()).await.context("too slow")??;
                    }
                }
            }
        }
    }

    async fn execute(&mut self, session: &mut Session<'_>) -> Result<()> {
        // A claim that nobody waits for any more was already judged locally.
        self.batch.retain(|command| !matches!(command, Command::Admit(.., reply) if reply.is_closed()));
        let mut pipeline = redis::pipe();
        for command in &self.batch {
            match command {
                Command::Admit(lease, tenant, claim, _) => {
                    session.limits(&mut pipeline, "admit", *lease, tenant, claim)
                }
                Command::Spend(lease, tenant, tokens) | Command::Settle(lease, tenant, tokens) => {
                    let action = if matches!(command, Command::Spend(..)) { "spend" } else { "settle" };
                    let claim = SharedClaim { tokens: *tokens, ..SharedClaim::default() };
                    session.limits(&mut pipeline, action, *lease, tenant, &claim);
                }
                Command::Tally(tally, reply) => {
                    tally.write(&mut pipeline, &self.shared.prefix, reply.is_some())
                }
                Command::Publish(message) => drop(pipeline.publish(session.channel, message)),
                Command::Record(message) => {
                    self.owners.append(pipeline.publish(session.channel, message), message)
                }
            }
        }
        let values = session.query(&pipeline).await?;
        for (command, value) in self.batch.drain(..).zip(values) {
            if let Command::Tally(_, Some(reply)) = command {
                let _ = reply.send(Shares::from_redis_value(value)?);
            } else if let Command::Admit(.., reply) = command {
                let (refused, requests, tokens) = <(usize, i64, i64)>::from_redis_value(value)?;
                let refused = [Limit::Requests, Limit::Tokens, Limit::Concurrency]
                    .get(refused.wrapping_sub(1))
                    .copied();
                let _ = reply.send(SharedDecision {
                    refused,
                    requests: requests as f64 / 1e3,
                    tokens: tokens as f64,
                });
            }
        }
        Ok(())
    }

    /// Writes this gateway's purges, and reads a page of each journal. Returns whether there may be more.
    async fn follow_journals(&mut self, session: &mut Session<'_>) -> Result<bool> {
        let (from, mut pipeline) = (self.shared.gateway, redis::pipe());
        let pending = self.shared.purges.lock().pending.clone();
        for PendingPurge { purge, .. } in &pending {
            let message = Message { from, notice: Notice::Purged(purge.clone()) };
            self.purges.append(&mut pipeline, &serde_json::to_vec(&message)?);
        }
        self.purges.ask(&mut pipeline);
        self.owners.ask(&mut pipeline);
        let pages = session.query(&pipeline).await?;
        if let Some(last) = pending.back() {
            self.shared.purges.lock().confirm(last.number);
        }
        let mut has_more = false;
        for (journal, page) in [&mut self.purges, &mut self.owners].into_iter().zip(pages) {
            let (messages, is_full) = journal.read(page)?;
            has_more |= is_full;
            for message in messages.into_iter().filter(|message| message.from != from) {
                self.inbox.send(message).await.ok();
            }
        }
        Ok(has_more)
    }
}

struct Session<'a> {
    shared: &'a Shared,
    connection: MultiplexedConnection,
    script: String,
    channel: &'a str,
}

impl Session<'_> {
    async fn renew(&mut self) -> Result<()> {
        let leases: Vec<_> =
            self.shared.leases.iter().map(|held| (*held.key(), held.value().clone())).collect();
        for leases in leases.chunks(MAX_BATCH) {
            let mut pipeline = redis::pipe();
            for (lease, tenant) in leases {
                self.limits(&mut pipeline, "renew", *lease, tenant, &SharedClaim::default());
            }
            self.query(&pipeline).await?;
        }
        Ok(())
    }

    fn limits(&self, pipeline: &mut Pipeline, action: &str, lease: Lease, tenant: &str, claim: &SharedClaim) {
        let Shared { prefix, gateway, .. } = self.shared;
        let keys = ["buckets", "leases"].map(|kind| format!("{prefix}:{{{tenant}}}:{kind}"));
        pipeline
            .cmd("EVALSHA")
            .arg(&self.script)
            .arg(2)
            .arg(&keys)
            .arg(action)
            .arg(format!("{gateway:x}-{}", lease.0));
        pipeline.arg(LEASE_LIFETIME.as_millis() as u64).arg(claim.max_concurrent);
        for rate in [claim.requests, claim.tokens] {
            pipeline.arg(rate.per_minute).arg(rate.burst).arg(rate.cost);
        }
    }

    async fn query(&mut self, pipeline: &Pipeline) -> Result<Vec<Value>> {
        if pipeline.is_empty() {
            return Ok(Vec::new());
        }
        Ok(timeout(self.shared.outage(), pipeline.query_async(&mut self.connection))
            .await
            .context("too slow")??)
    }
}
