//! The cache's step of the pipeline. A request is answered from the cache or from an identical request's
//! call, or else makes a call that others may join. That call runs in a task of its own, so no one
//! client can end it.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::Either;

use super::abort::Abort;
use super::record_guard::SharedRecord;
use super::relay::KEPT_BUFFER;
use super::reply::{Reply, ReplyBody, Source};
use super::request::{PreparedRequest, RequestOptions};
use super::responder::Responder;
use crate::api::{ApiError, Code};
use crate::cache::{self, Follower, JoinPolicy, Label, Leader, Lookup, Stage};
use crate::config::CacheMode;
use crate::observe::{CacheResult, Phase};
use crate::tenant::{QuotaRequest, Tenant};

pub enum Cached {
    Answer(Reply),
    Miss(Miss),
}

/// The request must make a call of its own.
pub struct Miss {
    /// `None` if its answer is not to be cached.
    flight: Option<(Leader, Follower)>,
    /// It has joined another call first, and was counted against its tenant's request rate then.
    is_counted: bool,
    is_refresh: bool,
}

/// After this many calls that it joined came to nothing, a request makes its own.
const MAX_JOINS: usize = 2;

/// Whether a request of which only the head is known could be a hit, or join a call.
pub fn may_answer(responder: &Responder<'_>, tenant: &Tenant, options: &RequestOptions) -> bool {
    responder.config.cache.is_some()
        && tenant.config.cache != CacheMode::Never
        && options.cache != Some(false)
        && options.max_age != Some(Duration::ZERO)
        && (responder.gateway.cache.has_any(&tenant.name) || tenant.in_flight().0 > 0)
}

pub async fn look_up(responder: &mut Responder<'_>, request: &PreparedRequest) -> Result<Cached, Abort> {
    match request.cache_key {
        Some(key) => Box::pin(hit_or_join(responder, request, key)).await,
        None if request.options.only_if_cached => Err(Code::NotCached
            .because("This request is not cacheable, and Cache-Control says only-if-cached.")
            .into()),
        None => Ok(Cached::Miss(Miss { flight: None, is_counted: false, is_refresh: false })),
    }
}

impl Miss {
    pub fn quota(&self, request: &PreparedRequest) -> QuotaRequest {
        QuotaRequest { counts: !self.is_counted, ..request.quota.clone() }
    }

    /// Runs `call`, where identical requests can join it if its answer is cacheable.
    pub fn share<F>(
        self,
        responder: &mut Responder<'_>,
        is_anonymous: bool,
        call: F,
    ) -> impl Future<Output = Result<Reply, Abort>> + use<F>
    where
        F: Future<Output = Result<Reply, ApiError>> + Send + 'static,
    {
        let Some((leader, follower)) = self.flight else {
            return Either::Left(futures_util::TryFutureExt::err_into(call));
        };
        responder.followed = Some(follower.followed());
        let record = &responder.record;
        record.lock().cache = Some(if self.is_refresh { CacheResult::Refreshed } else { CacheResult::Miss });
        let task = tokio::spawn(lead(leader, call, record.clone(), is_anonymous));
        Either::Right(async move {
            match follow(follower, None).await {
                Some(reply) => Ok(Reply { source: Source::Replica, ..reply }),
                None => Ok(task.await.ok().flatten().ok_or(Abort::Internal)??),
            }
        })
    }
}

async fn hit_or_join(
    responder: &mut Responder<'_>,
    request: &PreparedRequest,
    key: cache::Key,
) -> Result<Cached, Abort> {
    let (cache, options) = (&responder.gateway.cache, &request.options);
    let label = Label {
        tenant: request.tenant.name.clone(),
        models: [request.quota.model.clone(), request.destination.model.clone()],
    };
    let mut policy = JoinPolicy {
        max_age: options.max_age,
        priority: options.priority,
        deadline: options.ttft.map(|ttft| request.arrived + ttft),
        stage: request.stage.clone(),
        headers: options.forwarded.clone().into(),
    };
    let mut joins = 0;
    loop {
        let lookup = if options.only_if_cached {
            Lookup::Hit(cache.get(&key, &label, &policy).ok_or_else(not_cached)?)
        } else {
            cache.lookup(key, &label, &policy, &request.memory)
        };
        responder.permit = None;
        responder.awaited = Some(request.stage.clone());
        let no_tokens = || QuotaRequest { counts: joins == 0, spends_tokens: false, ..request.quota.clone() };
        let follower = match lookup {
            Lookup::Hit(entry) => {
                responder.awaited = None;
                let body = entry.read(&request.memory).await?;
                responder.permit = Some(responder.reserve(no_tokens()).await?);
                responder.record.lock().cache = Some(CacheResult::Hit { age: entry.stored.elapsed() });
                return Ok(Cached::Answer(Reply::whole(entry.head.clone(), body, entry.end.clone())));
            }
            Lookup::Lead(leader, follower) => {
                let is_refresh = options.max_age == Some(Duration::ZERO);
                return Ok(Cached::Miss(Miss {
                    flight: Some((leader, follower)),
                    is_counted: joins > 0,
                    is_refresh,
                }));
            }
            Lookup::Join(follower) => follower,
        };
        responder.permit = Some(responder.reserve(no_tokens()).await?);
        responder.record.lock().cache = Some(CacheResult::Joined);
        responder.record.lock().timeline.enter(Phase::Replica);
        responder.awaited = Some(follower.stage());
        responder.followed = Some(follower.followed());
        if let Some(reply) = responder.await_first_token(follow(follower, Some(&options.forwarded))).await? {
            return Ok(Cached::Answer(reply));
        }
        // Its own wait may have run out in that call's hold, and then its refusal must say so.
        if responder.stage() == Stage::Held {
            request.stage.set(Stage::Held);
        }
        responder.record.lock().timeline.fail_attempt();
        joins += 1;
        if joins == MAX_JOINS {
            policy.max_age = Some(Duration::ZERO);
        }
    }
}

fn not_cached() -> ApiError {
    Code::NotCached.because("This answer is not in the cache, and Cache-Control says only-if-cached.")
}

/// `None` if the call has nothing to share with a request that joined it with these headers.
async fn follow(mut follower: Follower, joined_with: Option<&[u8]>) -> Option<Reply> {
    let head = follower.head().await?;
    if joined_with.is_some_and(|headers| !follower.suits(&head, headers)) {
        return None;
    }
    if let Some((body, end)) = follower.whole() {
        return Some(Reply::whole(head, body, end));
    }
    let mut first = Vec::new();
    let end = follower.read(&mut first).await.ok()?;
    let body = end.map_or(ReplyBody::Shared(follower), ReplyBody::Ended);
    Some(Reply { head, first: first.into(), body, source: Source::Gateway })
}

/// Makes the call and passes its answer to the followers, for as long as there is one. Returns
/// what is for the first client alone: a refusal, an error, another model's answer, or one that the
/// replica keeps private. `leader` comes first so that it is dropped last, when the call has given everything back.
async fn lead(
    leader: Leader,
    call: impl Future<Output = Result<Reply, ApiError>>,
    record: SharedRecord,
    is_anonymous: bool,
) -> Option<Result<Reply, ApiError>> {
    let mut deserted = pin!(leader.deserted());
    let result = tokio::select! {
        result = call => result,
        () = &mut deserted => return None,
    };
    let is_shareable = |reply: &Reply| {
        reply.head.status == 200
            && reply.source != Source::Fallback
            && cache::may_reuse(&reply.head.headers, is_anonymous)
    };
    let Reply { head, first, mut body, .. } = match result {
        Ok(reply) if is_shareable(&reply) => reply,
        private => {
            let fell_back = private.as_ref().is_ok_and(|reply| reply.source == Source::Fallback);
            record.lock().cache = Some(if fell_back { CacheResult::Bypass } else { CacheResult::Miss });
            return Some(private);
        }
    };
    drop(record);
    if let ReplyBody::Ended(end) = body {
        leader.write(Some(head), &first, Some(end));
        return None;
    }
    leader.write(Some(head), &first, None);
    drop(first);
    let mut out = Vec::new();
    loop {
        let next = async {
            leader.room().await;
            body.next(&mut out).await
        };
        let end = tokio::select! {
            end = next => end.ok()?,
            () = &mut deserted => return None,
        };
        if end.is_some() {
            // The replica's slot and the tenant's reservation go back before any client sees the end.
            drop(body);
            leader.write(None, &out, end);
            return None;
        }
        leader.write(None, &out, None);
        out.clear();
        out.shrink_to(KEPT_BUFFER);
    }
}
