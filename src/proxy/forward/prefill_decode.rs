//! One attempt on a pool whose prefill and decode run on different replicas. Both halves live in
//! one future, so that whatever cancels one cancels the other. Decode is reserved first, so that no
//! prefill is spent on a request that could not go on.

use std::pin::pin;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::attempt::StartedResponse;
use super::call::{AttemptError, Call};
use super::outcome::Outcome;
use super::settle::{Attempt, Output};
use crate::api::json::Json;
use crate::api::{Edits, Endpoint, Field};
use crate::engine::{Engine, Protocol};
use crate::fleet::{self, Assignment, Role, TransferSupport};
use crate::observe::{Hop, Phase};
use crate::schedule::Job;

const TRANSFER: Field = Field::Control("kv_transfer_params");

const AT_ONCE: Duration = Duration::from_millis(1);

pub(super) async fn attempt(call: &Call) -> Result<StartedResponse, AttemptError> {
    let (pool, endpoint) = (&call.destination.pool, call.request.scan.endpoint);
    let protocol = pool.settings().config.protocol.unwrap_or_else(|| {
        let is_sglang = pool.replicas().iter().any(|replica| replica.dialect().engine == Engine::Sglang);
        if is_sglang { Protocol::Sglang } else { Protocol::Vllm }
    });
    let support = optional_transfer(call);
    match protocol {
        Protocol::Sglang if endpoint.generates() => concurrent(call).await,
        Protocol::Vllm if endpoint.has_choices() => two_step(call, None).await,
        Protocol::Vllm if support.is_some_and(TransferSupport::is_worth_trying) => {
            two_step(call, support).await
        }
        // The protocol does not cover this request, so a decode replica does all the work.
        _ => call.attempt().await,
    }
}

/// For the routes on which only some releases of vLLM take two steps.
fn optional_transfer(call: &Call) -> Option<&TransferSupport> {
    let (pool, scan) = (&call.destination.pool, &call.request.scan);
    // A stored conversation is on the decode replica alone.
    let has_state =
        scan.background() || scan.get(Field::PreviousResponse).or(scan.get(Field::Conversation)).is_some();
    match scan.endpoint {
        Endpoint::Messages => Some(&pool.messages_transfer),
        Endpoint::Responses if !has_state => Some(&pool.responses_transfer),
        _ => None,
    }
}

/// vLLM: prefill makes one token and says where its KV cache is; decode is then told that.
async fn two_step(call: &Call, support: Option<&TransferSupport>) -> Result<StartedResponse, AttemptError> {
    let (prefill, mut decode) = place_both(call).await?;
    let mut edits = call.edits_for(&prefill.assignment);
    edits.set(Field::Stream, "false");
    edits.remove(Field::StreamOptions);
    edits.remove(Field::MinTokens);
    edits.cap_output(&call.request.scan, 1);
    edits.set(TRANSFER, r#"{"do_remote_decode":true,"do_remote_prefill":false}"#);
    if call.request.scan.endpoint == Endpoint::Responses {
        edits.set(Field::Store, "false");
    }
    let mut prefill = call.send(prefill, &edits, true).await?;
    let transfer = Json(&prefill.first)
        .get("kv_transfer_params")
        .map(|value| String::from_utf8_lossy(value.0).into_owned());
    let mut edits = call.edits_for(&decode.assignment);
    match prefill.head.status {
        // Some releases refuse one token beside a thinking budget, and 0.13 parses that token as a required
        // tool call. So decode judges the request as it was sent.
        400 if support.is_some() || call.request.scan.get(Field::Tools).is_some() => {
            drop(prefill);
            return call.send(decode, &edits, true).await;
        }
        ..300 if prefill.is_valid || transfer.is_some() => (),
        _ => return Ok(prefill),
    }
    if let Some(support) = support {
        support.note(transfer.is_some());
    }
    // Without it, decode does the prefill again, which is slow but right.
    if let Some(transfer) = transfer {
        edits.set(TRANSFER, transfer);
    }
    decode.basis.prefill = Some(prefill.watcher.report.usage);
    if call.earlier.is_none() {
        let replica = prefill.attempt.assignment.replica.name.clone();
        let mut record = call.request.record.lock();
        record.timeline.enter(Phase::Queue);
        record.prefill_hop =
            Some(Hop { replica, took: record.timeline.spent(Phase::Replica).unwrap_or_default() });
    }
    prefill.attempt.assignment.job.begin();
    settle_prefill(prefill);
    call.send(decode, &edits, true).await
}

/// SGLang: both get the request at once, and meet in a room on the prefill replica.
async fn concurrent(call: &Call) -> Result<StartedResponse, AttemptError> {
    let (prefill, decode) = place_both(call).await?;
    let mut prefill_edits = call.edits_for(&prefill.assignment);
    let mut decode_edits = call.edits_for(&decode.assignment);
    let room = choose_room(&prefill.assignment);
    name_room(&mut prefill_edits, &prefill.assignment, room);
    name_room(&mut decode_edits, &prefill.assignment, room);
    let (replica, start) = (prefill.assignment.replica.name.clone(), Instant::now());
    let note_hop = || {
        if call.earlier.is_none() {
            call.request.record.lock().prefill_hop =
                Some(Hop { replica: replica.clone(), took: start.elapsed() });
        }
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
    prefill.attempt.assignment.job.begin();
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

/// A request that is held for cache space, perhaps for minutes, lets others have its place on decode meanwhile.
/// If that is then not to be had at once, it gives its prefill back, and waits for both once more.
async fn place_both(call: &Call) -> Result<(Attempt, Attempt), AttemptError> {
    let prefill_job = || Job { streamed: true, max_output: Some(1), tpot: None, ..call.job(Role::Prefill) };
    let again = |job| Job { retry: Some(fleet::clock(Instant::now())), ..job };
    let mut decode = Some(call.place(Role::Main, call.job(Role::Main), || ()).await?);
    let (mut prefill, mut placement) = call.place(Role::Prefill, prefill_job(), || decode = None).await?;
    if decode.is_none() {
        decode = timeout(AT_ONCE, call.place(Role::Main, again(call.job(Role::Main)), || ()))
            .await
            .ok()
            .transpose()?;
    }
    let (decode, _) = match decode {
        Some(decode) => decode,
        None => {
            drop(prefill);
            let decode = call.place(Role::Main, again(call.job(Role::Main)), || ()).await?;
            (prefill, placement) = call.place(Role::Prefill, again(prefill_job()), || ()).await?;
            decode
        }
    };
    // The record keeps the prefill's reason and prediction, under the name of the replica that answers.
    placement.chosen.replica = decode.assignment.replica.name.clone();
    placement.chosen.rank = decode.assignment.rank;
    call.note_placement(placement);
    if call.earlier.is_none() {
        call.request.record.lock().prefill_hop = None;
    }
    Ok((prefill, decode))
}

fn settle_prefill(StartedResponse { mut attempt, connection, watcher, .. }: StartedResponse) {
    attempt.assignment.replica.connections.release(connection);
    attempt.output = Some(Output { usage: watcher.report.usage, ..Output::default() });
    attempt.end(Outcome::Answered);
}
