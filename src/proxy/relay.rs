//! Passing an answer to the client as it comes. Nothing more is read until the last piece has been
//! taken, so a slow client slows its own replica and nothing piles up.

use std::pin::pin;

use bytes::Bytes;

use super::abort::Abort;
use super::downstream::response_head::HeadWriter;
use super::reply::{Reply, ReplyBody, Source};
use super::responder::{LastWrite, Responder};
use crate::api::{self, Code, Endpoint, ReplyEnd, ReplyHead};
use crate::observe::EndedBy;

/// A stream gives back a buffer that has grown past this.
pub const KEPT_BUFFER: usize = 4 << 10;

const USUAL_TIMING: usize = 512;

/// A body this long may keep a slow client busy, so its time is waited for and recorded.
const LONG_BODY: usize = 64 << 10;

/// Sends all of the reply but its last write.
pub async fn relay(responder: &mut Responder<'_>, reply: Reply) -> Result<LastWrite, Abort> {
    let Reply { head, first, mut body, source } = reply;
    if responder.downstream.begun && !head.events {
        // A head sent early promised events, so only an event can say what came instead.
        let message =
            api::error_message(&first).unwrap_or_else(|| "The replica did not answer with a stream.".into());
        let code = if head.status < 300 { Code::ReplicaFailed } else { Code::InvalidRequest };
        return Err(code.because(message).into());
    }
    if head.status < 300 {
        responder.record.lock().timeline.mark_first_token();
    }
    let by = if source == Source::Gateway { EndedBy::Gateway } else { EndedBy::Replica };
    if let ReplyBody::Ended(end) = &body
        && !head.events
    {
        return Box::pin(whole(responder, &head, first, end, by)).await;
    }
    let stored = matches!(&body, ReplyBody::Ended(end) if end.complete);
    let mut start = (!responder.downstream.begun)
        .then(|| responder.head(head.status, None, &head.headers, head.events, stored));
    drop(head);
    let mut out = Vec::new();
    if first.len() > KEPT_BUFFER {
        // It may be shared with the cache or with other clients, and must not be copied for each.
        send(responder, start.take(), &first).await?;
        drop(first);
    } else {
        out = first.into();
    }
    let end = loop {
        if let ReplyBody::Ended(end) = body {
            break end;
        }
        if start.is_some() || !out.is_empty() {
            send(responder, start.take(), &out).await?;
        }
        out.clear();
        out.shrink_to(KEPT_BUFFER);
        let end = responder.await_output(pin!(body.next(&mut out))).await??;
        if let Some(end) = end {
            // The replica's slot and the tenant's reservation go back here, before the client sees the end.
            body = ReplyBody::Ended(end);
        }
    };
    Box::pin(finish(responder, start, out, end, by)).await
}

async fn send(responder: &mut Responder<'_>, head: Option<HeadWriter>, bytes: &[u8]) -> Result<(), Abort> {
    if let Some(inside) = &mut responder.inside_event
        && !bytes.is_empty()
    {
        *inside = is_inside_event(bytes, responder.endpoint);
    }
    responder.downstream.send(head, bytes, false).await
}

fn is_inside_event(bytes: &[u8], endpoint: Endpoint) -> bool {
    if endpoint.is_ollama() {
        return !bytes.ends_with(b"\n");
    }
    !matches!(
        bytes,
        [.., b'\n', b'\n'] | [.., b'\n' | b'\r', b'\r'] | [.., b'\n' | b'\r', b'\r', b'\n'] | [b'\n']
    )
}

async fn whole(
    responder: &mut Responder<'_>,
    head: &ReplyHead,
    mut body: Bytes,
    end: &ReplyEnd,
    by: EndedBy,
) -> Result<LastWrite, Abort> {
    let code = end.failure.unwrap_or("ok");
    let is_long = body.len() > LONG_BODY;
    if !is_long {
        responder.conclude(head.status, code, by);
    }
    let mut start = Some(responder.head(head.status, Some(body.len()), &head.headers, false, end.complete));
    if is_long {
        responder.downstream.send(start.take(), &body.split_to(body.len() - 1), false).await?;
        responder.conclude(head.status, code, by);
    }
    Ok(LastWrite::Send(start, body))
}

async fn finish(
    responder: &mut Responder<'_>,
    mut start: Option<HeadWriter>,
    mut out: Vec<u8>,
    end: ReplyEnd,
    by: EndedBy,
) -> Result<LastWrite, Abort> {
    // The call, which counted these until now, is over.
    if out.len() + end.terminator.len() > LONG_BODY {
        responder.hold_output(out.capacity() + 2 * end.terminator.len());
    }
    if out.len() > LONG_BODY {
        send(responder, start.take(), &std::mem::take(&mut out)).await?;
    }
    responder.conclude(200, end.failure.unwrap_or("ok"), by);
    let Some(was_inside) = responder.inside_event else {
        // Without events, only a broken transfer can say that it failed.
        return Ok(if end.failure.is_some() { LastWrite::Break } else { LastWrite::Send(start, out.into()) });
    };
    let is_inside = if out.is_empty() { was_inside } else { is_inside_event(&out, responder.endpoint) };
    if is_inside {
        out.extend_from_slice(responder.endpoint.event_end());
    }
    if end.takes_comment && !responder.hide_timing {
        out.reserve(USUAL_TIMING + end.terminator.len());
        out.extend_from_slice(b": server-timing ");
        responder.record.lock().write_timing(&mut out);
        // It joins the last event. A blank line would make it an event with no data, which some decoders fail on.
        out.push(b'\n');
    }
    out.extend_from_slice(&end.terminator);
    Ok(LastWrite::Send(start, out.into()))
}
