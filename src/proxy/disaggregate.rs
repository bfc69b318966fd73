//! One attempt on a pool whose prefill and decode run on different replicas. Both halves live in
//! one future, so that whatever cancels one cancels the other.

use std::pin::pin;
use std::time::Instant;

use super::Notes;
use super::attempt::{self, Upstream};
use super::fetch::{Journey, Setback};
use crate::api::json::Json;
use crate::api::{Edits, Field};
use crate::engine::{Engine, Protocol};
use crate::fleet::{Assignment, Role};
use crate::observe::{Hop, Phase};

const TRANSFER: Field = Field::Control("kv_transfer_params");

pub(super) async fn attempt(journey: &mut Journey<'_>) -> Result<Upstream, Setback> {
    let pool = &journey.route.pool;
    let is_sglang = || pool.replicas().iter().any(|replica| replica.dialect().engine == Engine::Sglang);
    match pool
        .settings()
        .config
        .protocol
        .unwrap_or_else(|| if is_sglang() { Protocol::Sglang } else { Protocol::Vllm })
    {
        Protocol::Sglang if journey.call.scan.endpoint.generates() => concurrent(journey).await,
        Protocol::Vllm if journey.call.scan.endpoint.has_choices() => two_step(journey).await,
        // The protocol does not cover this endpoint, so a decode replica does all the work.
        _ => journey.attempt().await,
    }
}

/// vLLM: prefill makes one token and says where its KV cache is; decode is then told that.
async fn two_step(journey: &mut Journey<'_>) -> Result<Upstream, Setback> {
    let call = journey.call;
    let assignment = place_prefill(journey).await?;
    let (mut edits, _) = call.edits_for(&journey.route, &assignment);
    edits.set(Field::Stream, "false");
    edits.remove(Field::StreamOptions);
    edits.remove(Field::MinTokens);
    edits.cap_output(&call.scan, 1);
    edits.set(TRANSFER, r#"{"do_remote_decode":true,"do_remote_prefill":false}"#);
    let prefill = attempt::attempt(call, assignment, &edits, false, &call.notes).await?;
    if prefill.head.status >= 300 {
        return Ok(prefill);
    }
    let transfer = Json(&prefill.first)
        .get("kv_transfer_params")
        .map(|value| String::from_utf8_lossy(value.0).into_owned());
    let replica = prefill.assignment.replica.name.clone();
    prefill.assignment.job.first_token();
    settle_prefill(prefill);
    {
        let mut record = call.notes.lock();
        record.timeline.enter(Phase::Queue);
        record.prefill_hop =
            Some(Hop { replica, took: record.timeline.spent(Phase::Replica).unwrap_or_default() });
    }
    let assignment = place_decode(journey).await?;
    let (mut edits, hide_usage) = call.edits_for(&journey.route, &assignment);
    // Without it, decode does the prefill again, which is slow but right.
    transfer.into_iter().for_each(|transfer| edits.set(TRANSFER, transfer));
    Ok(attempt::attempt(call, assignment, &edits, hide_usage, &call.notes).await?)
}

/// SGLang: both get the request at once, and meet in a room on the prefill replica.
async fn concurrent(journey: &mut Journey<'_>) -> Result<Upstream, Setback> {
    let call = journey.call;
    let first = place_prefill(journey).await?;
    let second = place_decode(journey).await?;
    let (mut prefill_edits, _) = call.edits_for(&journey.route, &first);
    let (mut edits, hide_usage) = call.edits_for(&journey.route, &second);
    let room = choose_room(&first);
    name_room(&mut prefill_edits, &first, room);
    name_room(&mut edits, &first, room);
    // The timeline follows decode, whose answer the client gets.
    let aside = Notes::new(call.notes.lock().clone().into());
    let (replica, start) = (first.replica.name.clone(), Instant::now());
    let mut decode = pin!(attempt::attempt(call, second, &edits, hide_usage, &call.notes));
    let note_hop =
        || call.notes.lock().prefill_hop = Some(Hop { replica: replica.clone(), took: start.elapsed() });
    let mut prefill = tokio::select! {
        prefill = attempt::attempt(call, first, &prefill_edits, false, &aside) => prefill?,
        // A token from decode means that prefill has done its part.
        decode = &mut decode => {
            note_hop();
            return Ok(decode?);
        }
    };
    if prefill.head.status >= 300 {
        return Ok(prefill);
    }
    note_hop();
    prefill.assignment.job.first_token();
    // Closing on the prefill replica would abort the transfer, so its answer is read to the end.
    let drain = async move {
        while !prefill.connection.is_done() && prefill.watcher.terminator.is_none() {
            if prefill.connection.read(|bytes| prefill.watcher.feed(bytes, &mut Vec::new())).await.is_err() {
                return;
            }
        }
        settle_prefill(prefill);
    };
    tokio::select! {
        decode = &mut decode => return Ok(decode?),
        () = drain => (),
    }
    Ok(decode.await?)
}

/// Tells either half where the two meet.
fn name_room(edits: &mut Edits, prefill: &Assignment, room: u64) {
    edits.set_text(Field::Control("bootstrap_host"), &prefill.replica.connections.host());
    edits.set(
        Field::Control("bootstrap_port"),
        prefill.job.pool().settings().config.bootstrap_port.to_string(),
    );
    edits.set(Field::Control("bootstrap_room"), room.to_string());
    if let Some(rank) = prefill.rank {
        edits.set(Field::Control("disagg_prefill_dp_rank"), rank.to_string());
    }
}

/// Unless it is told otherwise, as older releases cannot be, SGLang takes the room modulo the number of
/// ranks for the rank that prefills. So the two are made to agree.
fn choose_room(prefill: &Assignment) -> u64 {
    let Some(rank) = prefill.rank else { return fastrand::u64(..1 << 63) };
    let random = fastrand::u64(..1 << 62);
    random - random % u64::from(prefill.replica.ranks().count()) + u64::from(rank)
}

async fn place_prefill(journey: &mut Journey<'_>) -> Result<Assignment, Setback> {
    journey.call.notes.lock().prefill_hop = None;
    journey.place(Role::Prefill, |job| (job.streamed, job.max_output, job.tpot) = (true, Some(1), None)).await
}

/// The record keeps the prefill's reason and prediction, under the name of the replica that answers.
async fn place_decode(journey: &mut Journey<'_>) -> Result<Assignment, Setback> {
    let placed = journey.call.notes.lock().route.clone();
    // Admission is over: a first-token deadline never throws away work that has begun.
    let assignment = journey.place(Role::Main, |job| job.first_token_by = None).await?;
    journey.call.notes.lock().route = placed.map(|mut placed| {
        placed.chosen.replica = assignment.replica.name.clone();
        placed.chosen.rank = assignment.rank;
        placed
    });
    Ok(assignment)
}

fn settle_prefill(Upstream { mut assignment, connection, watcher, .. }: Upstream) {
    let (usage, finish) = (watcher.report.usage, &mut assignment.job.finish);
    (finish.outcome, finish.prompt_tokens, finish.cached_tokens) =
        (crate::schedule::Outcome::Completed, usage.prompt, usage.cached);
    assignment.job.pool().update_health(&assignment.replica, |health| health.success());
    assignment.replica.connections.release(connection);
}
