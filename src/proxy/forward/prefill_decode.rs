//! One attempt on a pool whose prefill and decode run on different replicas. Both halves live in
//! one future, so that whatever cancels one cancels the other.

use std::pin::pin;
use std::time::Instant;

use super::attempt::StartedResponse;
use super::call::{AttemptError, Call};
use super::outcome::Outcome;
use super::settle::{Attempt, Output};
use crate::api::json::Json;
use crate::api::{Edits, Field};
use crate::engine::{Engine, Protocol};
use crate::fleet::{self, Assignment, Role};
use crate::observe::{Hop, Phase, PlacementRecord};
use crate::schedule::Job;

const TRANSFER: Field = Field::Control("kv_transfer_params");

pub(super) async fn attempt(call: &Call) -> Result<StartedResponse, AttemptError> {
    let (pool, endpoint) = (&call.destination.pool, call.request.scan.endpoint);
    let protocol = pool.settings().config.protocol.unwrap_or_else(|| {
        let is_sglang = pool.replicas().iter().any(|replica| replica.dialect().engine == Engine::Sglang);
        if is_sglang { Protocol::Sglang } else { Protocol::Vllm }
    });
    match protocol {
        Protocol::Sglang if endpoint.generates() => concurrent(call).await,
        Protocol::Vllm if endpoint.has_choices() => two_step(call).await,
        // The protocol does not cover this endpoint, so a decode replica does all the work.
        _ => call.attempt().await,
    }
}

/// vLLM: prefill makes one token and says where its KV cache is; decode is then told that.
async fn two_step(call: &Call) -> Result<StartedResponse, AttemptError> {
    let (prefill, placement) = place_prefill(call).await?;
    let mut edits = call.edits_for(&prefill.assignment);
    edits.set(Field::Stream, "false");
    edits.remove(Field::StreamOptions);
    edits.remove(Field::MinTokens);
    edits.cap_output(&call.request.scan, 1);
    edits.set(TRANSFER, r#"{"do_remote_decode":true,"do_remote_prefill":false}"#);
    let prefill = call.send(prefill, &edits, true).await?;
    if prefill.head.status >= 300 {
        return Ok(prefill);
    }
    let transfer = Json(&prefill.first)
        .get("kv_transfer_params")
        .map(|value| String::from_utf8_lossy(value.0).into_owned());
    let replica = prefill.attempt.assignment.replica.name.clone();
    prefill.attempt.assignment.job.first_token();
    settle_prefill(prefill);
    {
        let mut record = call.request.record.lock();
        record.timeline.enter(Phase::Queue);
        record.prefill_hop =
            Some(Hop { replica, took: record.timeline.spent(Phase::Replica).unwrap_or_default() });
    }
    let decode = place_decode(call, placement).await?;
    let mut edits = call.edits_for(&decode.assignment);
    // Without it, decode does the prefill again, which is slow but right.
    if let Some(transfer) = transfer {
        edits.set(TRANSFER, transfer);
    }
    call.send(decode, &edits, true).await
}

/// SGLang: both get the request at once, and meet in a room on the prefill replica.
async fn concurrent(call: &Call) -> Result<StartedResponse, AttemptError> {
    let (prefill, placement) = place_prefill(call).await?;
    let decode = place_decode(call, placement).await?;
    let mut prefill_edits = call.edits_for(&prefill.assignment);
    let mut decode_edits = call.edits_for(&decode.assignment);
    let room = choose_room(&prefill.assignment);
    name_room(&mut prefill_edits, &prefill.assignment, room);
    name_room(&mut decode_edits, &prefill.assignment, room);
    let (replica, start) = (prefill.assignment.replica.name.clone(), Instant::now());
    let note_hop = || {
        call.request.record.lock().prefill_hop = Some(Hop { replica: replica.clone(), took: start.elapsed() })
    };
    // The timeline follows decode, whose answer the client gets.
    let mut decode = pin!(call.send(decode, &decode_edits, true));
    let mut prefill = tokio::select! {
        prefill = call.send(prefill, &prefill_edits, false) => prefill?,
        // A token from decode means that prefill has done its part.
        decode = &mut decode => {
            note_hop();
            return decode;
        }
    };
    if prefill.head.status >= 300 {
        return Ok(prefill);
    }
    note_hop();
    prefill.attempt.assignment.job.first_token();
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
        decode = &mut decode => return decode,
        () = drain => (),
    }
    decode.await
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

async fn place_prefill(call: &Call) -> Result<(Attempt, PlacementRecord), AttemptError> {
    call.request.record.lock().prefill_hop = None;
    let job = Job { streamed: true, max_output: Some(1), tpot: None, ..call.job(Role::Prefill) };
    let (attempt, placement) = call.place(Role::Prefill, job).await?;
    call.note_placement(placement.clone());
    Ok((attempt, placement))
}

/// The record keeps the prefill's reason and prediction, under the name of the replica that answers.
async fn place_decode(call: &Call, mut placement: PlacementRecord) -> Result<Attempt, AttemptError> {
    // Admission is over: a first-token deadline never throws away work that has begun.
    let job = Job { first_token_by: None, retry: Some(fleet::clock(Instant::now())), ..call.job(Role::Main) };
    let (attempt, _) = call.place(Role::Main, job).await?;
    placement.chosen.replica = attempt.assignment.replica.name.clone();
    placement.chosen.rank = attempt.assignment.rank;
    call.note_placement(placement);
    Ok(attempt)
}

fn settle_prefill(StartedResponse { mut attempt, connection, watcher, .. }: StartedResponse) {
    attempt.assignment.replica.connections.release(connection);
    attempt.output = Some(Output { usage: watcher.report.usage, ..Output::default() });
    attempt.end(Outcome::Answered);
}
