//! A cacheable request: answered from the cache, from an identical request's call, or by a call
//! that others may join. That call runs in a task of its own, so no one client can end it.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::call::Call;
use super::exchange::Exchange;
use super::relay::{Reply, Rest};
use super::{Ending, fetch};
use crate::api::{ApiError, Code};
use crate::cache::{self, Follower, JoinPolicy, Label, Leader, Lookup, Stage};
use crate::observe::{CacheResult, Phase};
use crate::tenant::{Permit, QuotaRequest};

/// After this many calls that it joined came to nothing, a request makes its own.
const MAX_JOINS: usize = 2;

pub(super) async fn answer(
    exchange: &mut Exchange<'_>,
    call: Call,
    key: cache::Key,
) -> Result<Reply, Ending> {
    let (cache, call) = (&exchange.gateway.cache, Arc::new(call));
    let label = Label {
        tenant: call.tenant.name.clone(),
        models: [call.need.model.clone(), call.route.model.clone()],
    };
    let mut terms = JoinPolicy {
        max_age: call.asked.max_age,
        priority: call.asked.priority,
        deadline: call.asked.ttft.map(|ttft| call.arrived + ttft),
        stage: call.stage.clone(),
    };
    let mut joins = 0;
    loop {
        let need = QuotaRequest { counts: joins == 0, spends_tokens: false, ..call.need.clone() };
        let lookup = match call.asked.only_if_cached {
            true => Lookup::Hit(cache.get(&key, &terms).ok_or_else(not_cached)?),
            false => cache.lookup(key, &label, &terms),
        };
        exchange.permit = None;
        exchange.awaited = Some(call.stage.clone());
        match lookup {
            Lookup::Hit(entry) => {
                exchange.awaited = None;
                exchange.permit = Some(exchange.admit(&call.tenant, need).await?);
                exchange.notes.lock().cache = Some(CacheResult::Hit { age: entry.stored.elapsed() });
                return Ok(Reply {
                    head: entry.head.clone(),
                    first: entry.body.clone(),
                    rest: Rest::Ended(entry.end.clone()),
                });
            }
            Lookup::Join(follower) => {
                exchange.permit = Some(exchange.admit(&call.tenant, need).await?);
                exchange.notes.lock().cache = Some(CacheResult::Joined);
                exchange.notes.lock().timeline.enter(Phase::Replica);
                exchange.awaited = Some(follower.stage());
                if let Some(reply) = exchange.await_first_token(follow(follower)).await? {
                    return Ok(reply);
                }
                // Its own wait may have run out in that call's hold, and then its refusal must say so.
                if exchange.stage() == Stage::Held {
                    call.stage.set(Stage::Held);
                }
                exchange.notes.lock().timeline.fail_attempt();
                joins += 1;
                terms.max_age = if joins < MAX_JOINS { terms.max_age } else { Some(Duration::ZERO) };
            }
            Lookup::Lead(leader, follower) => {
                let permit =
                    exchange.admit(&call.tenant, QuotaRequest { spends_tokens: true, ..need }).await?;
                let refreshed = call.asked.max_age == Some(Duration::ZERO);
                exchange.notes.lock().cache =
                    Some(if refreshed { CacheResult::Refreshed } else { CacheResult::Miss });
                let task = tokio::spawn(lead(call, permit, leader));
                let own = async move {
                    match follow(follower).await {
                        Some(reply) => Ok(reply),
                        None => task.await.ok().flatten().ok_or(Ending::ClientLeft)?.map_err(Ending::from),
                    }
                };
                return exchange.await_first_token(own).await?;
            }
        }
    }
}

fn not_cached() -> ApiError {
    Code::NotCached.because("This answer is not in the cache, and Cache-Control says only-if-cached.")
}

/// `None` if the call was given up before it had anything to share.
async fn follow(mut follower: Follower) -> Option<Reply> {
    let head = follower.head().await?;
    if let Some((first, end)) = follower.whole() {
        return Some(Reply { head, first, rest: Rest::Ended(end) });
    }
    let mut first = Vec::new();
    let end = follower.read(&mut first).await.ok()?;
    Some(Reply { head, first: Bytes::from(first), rest: end.map_or(Rest::Shared(follower), Rest::Ended) })
}

/// Makes the call and passes its answer to the followers, for as long as there is one. Returns
/// what is for the first client alone: a refusal, an error, or another model's answer.
async fn lead(call: Arc<Call>, permit: Permit, leader: Leader) -> Option<Result<Reply, ApiError>> {
    let mut deserted = pin!(leader.deserted());
    let fetched = tokio::select! {
        fetched = Box::pin(fetch::fetch(&call, Some(permit))) => fetched,
        () = &mut deserted => return None,
    };
    let overflowed = call.notes.lock().overflowed;
    let Reply { head, first, mut rest } = match fetched {
        Ok(reply) if reply.head.status == 200 && !overflowed => reply,
        private => {
            call.notes.lock().cache = Some(if overflowed { CacheResult::Bypass } else { CacheResult::Miss });
            return Some(private);
        }
    };
    drop(call);
    let (mut head, mut out) = (Some(head), Vec::from(first));
    loop {
        if let Rest::Ended(end) = rest {
            leader.write(head, &out, Some(end));
            return None;
        }
        leader.write(head.take(), &out, None);
        out.clear();
        let next = async {
            leader.room().await;
            rest.next(&mut out).await
        };
        let end = tokio::select! {
            end = next => end.ok()?,
            () = &mut deserted => return None,
        };
        if let Some(end) = end {
            rest = Rest::Ended(end);
        }
    }
}
