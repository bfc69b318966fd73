//! The one task that talks to the store. Commands go in order and in batches, so a request's
//! settlement is always seen before the next request's claim.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::StreamExt;
use redis::aio::MultiplexedConnection;
use redis::{Client, FromRedisValue, Pipeline, Value};
use tokio::sync::mpsc::{Receiver, Sender};
use tokio::time::{MissedTickBehavior, timeout};

use super::{Claim, Command, Lease, Limit, Message, Notice, Shared, Verdict};

/// How often purges are exchanged, which also shows that the store is alive.
pub const TICK: Duration = Duration::from_millis(100);
const RECONNECT: Duration = Duration::from_millis(500);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const LEASE_LIFETIME: Duration = Duration::from_secs(10);
const MAX_BATCH: usize = 256;
const KEPT_PURGES: usize = 1000;

/// Runs until the store is dropped.
pub async fn run(
    client: Client,
    shared: Arc<Shared>,
    mut commands: Receiver<Command>,
    inbox: Sender<Message>,
) {
    let mut last_purge = None;
    let mut reported = false;
    while let Err(error) = session(&client, &shared, &mut commands, &inbox, &mut last_purge).await {
        if shared.up.swap(false, Relaxed) || !std::mem::replace(&mut reported, true) {
            tracing::warn!("the store is not answering, so limits are local until it does: {error:#}");
        }
        tokio::time::sleep(RECONNECT).await;
        if commands.is_closed() {
            return;
        }
    }
}

async fn session(
    client: &Client,
    shared: &Shared,
    commands: &mut Receiver<Command>,
    inbox: &Sender<Message>,
    last_purge: &mut Option<String>,
) -> Result<()> {
    let channel = format!("{}:notices", shared.prefix);
    let connect = async {
        let mut connection = client.get_multiplexed_async_connection().await?;
        let script = redis::cmd("SCRIPT")
            .arg("LOAD")
            .arg(include_str!("limits.lua"))
            .query_async(&mut connection)
            .await?;
        let mut notices = client.get_async_pubsub().await?;
        notices.subscribe(&channel).await?;
        anyhow::Ok((Session { shared, connection, script, channel: &channel }, notices.into_on_message()))
    };
    let (mut session, mut notices) = timeout(CONNECT_TIMEOUT, connect).await.context("connecting")??;
    session.exchange_purges(last_purge, inbox).await?;
    shared.up.store(true, Relaxed);
    tracing::info!("connected to the store");
    let mut tick = tokio::time::interval(TICK);
    tick.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut batch, mut renewed) = (Vec::new(), Instant::now());
    loop {
        tokio::select! {
            count = commands.recv_many(&mut batch, MAX_BATCH) => match count {
                0 => return Ok(()),
                _ => session.execute(std::mem::take(&mut batch)).await?,
            },
            notice = notices.next() => {
                let message = serde_json::from_slice::<Message>(notice.context("the subscription ended")?.get_payload_bytes());
                if let Some(message) = message.ok().filter(|message| message.from != shared.gateway) {
                    let _ = inbox.try_send(message);
                }
            }
            _ = tick.tick() => {
                session.exchange_purges(last_purge, inbox).await?;
                if renewed.elapsed() > LEASE_LIFETIME / 3 {
                    renewed = Instant::now();
                    session.renew().await?;
                }
            }
        }
    }
}

struct Session<'a> {
    shared: &'a Shared,
    connection: MultiplexedConnection,
    script: String,
    channel: &'a str,
}

impl Session<'_> {
    async fn execute(&mut self, mut batch: Vec<Command>) -> Result<()> {
        // A claim that nobody waits for any more was already judged locally.
        batch.retain(|command| !matches!(command, Command::Admit(.., reply) if reply.is_closed()));
        let mut pipeline = redis::pipe();
        for command in &batch {
            match command {
                Command::Admit(lease, tenant, claim, _) => {
                    self.limits(&mut pipeline, "admit", *lease, tenant, claim)
                }
                Command::Settle(lease, tenant, tokens) => {
                    self.limits(
                        &mut pipeline,
                        "settle",
                        *lease,
                        tenant,
                        &Claim { tokens: *tokens, ..Claim::default() },
                    );
                }
                Command::Publish(message) => drop(pipeline.publish(self.channel, message)),
            }
        }
        for (command, value) in batch.into_iter().zip(self.query(&pipeline).await?) {
            if let Command::Admit(.., reply) = command {
                let (refused, requests, tokens) = <(usize, i64, i64)>::from_redis_value(value)?;
                let refused = [Limit::Requests, Limit::Tokens, Limit::Concurrency]
                    .get(refused.wrapping_sub(1))
                    .copied();
                let _ =
                    reply.send(Verdict { refused, requests: requests as f64 / 1e3, tokens: tokens as f64 });
            }
        }
        Ok(())
    }

    async fn renew(&mut self) -> Result<()> {
        let leases: Vec<_> =
            self.shared.leases.lock().iter().map(|(lease, tenant)| (*lease, tenant.clone())).collect();
        for leases in leases.chunks(MAX_BATCH) {
            let mut pipeline = redis::pipe();
            for (lease, tenant) in leases {
                self.limits(&mut pipeline, "renew", *lease, tenant, &Claim::default());
            }
            self.query(&pipeline).await?;
        }
        Ok(())
    }

    /// Appends this gateway's purges to the shared log, and reads those after `last`.
    async fn exchange_purges(&mut self, last: &mut Option<String>, inbox: &Sender<Message>) -> Result<()> {
        let log = format!("{}:purges", self.shared.prefix);
        let purges = self.shared.purges.lock().clone();
        let mut pipeline = redis::pipe();
        for purge in &purges {
            let message = serde_json::to_vec(&Message {
                from: self.shared.gateway,
                notice: Notice::Purged(purge.clone()),
            })?;
            pipeline
                .cmd("XADD")
                .arg(&log)
                .arg("MAXLEN")
                .arg(KEPT_PURGES)
                .arg("*")
                .arg("message")
                .arg(message)
                .ignore();
        }
        let from = last.as_ref().map_or("-".to_owned(), |id| format!("({id}"));
        pipeline.cmd("XRANGE").arg(&log).arg(from).arg("+");
        let entries = self.query(&pipeline).await?.pop().unwrap_or(Value::Nil);
        {
            let mut pending = self.shared.purges.lock();
            // A shorter list has collapsed meanwhile, and is sent next time.
            if pending.len() >= purges.len() {
                pending.drain(..purges.len());
            }
        }
        for entry in Vec::<Value>::from_redis_value(entries)? {
            let (id, (_, message)) = <(String, (String, Vec<u8>))>::from_redis_value(entry)?;
            if let Some(message) =
                serde_json::from_slice::<Message>(&message).ok().filter(|m| m.from != self.shared.gateway)
            {
                inbox.send(message).await.ok();
            }
            *last = Some(id);
        }
        Ok(())
    }

    fn limits(&self, pipeline: &mut Pipeline, action: &str, lease: Lease, tenant: &str, claim: &Claim) {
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

    /// A request gives up on the store sooner than this; the connection is given up only for a real outage.
    async fn query(&mut self, pipeline: &Pipeline) -> Result<Vec<Value>> {
        if pipeline.is_empty() {
            return Ok(Vec::new());
        }
        Ok(timeout(4 * self.shared.timeout, pipeline.query_async(&mut self.connection))
            .await
            .context("too slow")??)
    }
}
