//! Passing an answer to the client as it comes. Nothing more is read until the last piece has been
//! taken, so a slow client slows its own replica and nothing piles up.

use std::pin::pin;

use bytes::Bytes;

use super::Ending;
use super::exchange::Exchange;
use super::live::Live;
use crate::api::{self, Code};
use crate::api::{ReplyEnd, ReplyHead};
use crate::cache::Follower;
use crate::observe::EndedBy;

/// An answer that has begun.
pub(super) struct Reply {
    pub head: ReplyHead,
    /// What has come so far: the first token, or all of it.
    pub first: Bytes,
    pub rest: Rest,
}

pub(super) enum Rest {
    Ended(ReplyEnd),
    Live(Box<Live>),
    Shared(Follower),
}

/// A stream gives back a buffer that has grown past this.
const KEPT_BUFFER: usize = 4 << 10;

/// A body this long may keep a slow client busy, so its time is waited for and recorded.
const LONG_BODY: usize = 64 << 10;

impl Rest {
    /// Waits for more and appends it to `out`. Returns the end with the last of it.
    pub async fn next(&mut self, out: &mut Vec<u8>) -> Result<Option<ReplyEnd>, Ending> {
        match self {
            Self::Ended(end) => Ok(Some(std::mem::take(end))),
            Self::Live(live) => Ok(live.next(out).await),
            Self::Shared(follower) => Box::pin(follower.read(out)).await.map_err(|_| {
                let message = "This answer was shared with other requests, and this one fell more than max_entry behind them.";
                Code::Timeout.because(message).into()
            }),
        }
    }
}

pub(super) async fn relay(exchange: &mut Exchange<'_>, reply: Reply) -> Result<(), Ending> {
    let Reply { head, first, mut rest } = reply;
    if exchange.client.begun && !head.events {
        // A head sent early promised events, so only an event can say what came instead.
        let message =
            api::error_message(&first).unwrap_or_else(|| "The replica did not answer with a stream.".into());
        return Err(if head.status < 300 { Code::ReplicaFailed } else { Code::InvalidRequest }
            .because(message)
            .into());
    }
    if head.status < 300 {
        exchange.notes.lock().timeline.mark_first_token();
    }
    if let (Rest::Ended(end), false) = (&rest, head.events) {
        return Box::pin(whole(exchange, &head, &first, end)).await;
    }
    let stored = matches!(&rest, Rest::Ended(end) if end.complete);
    let mut start = (!exchange.client.begun)
        .then(|| exchange.head(head.status, None, &head.headers, head.events, stored));
    let mut out = Vec::from(first);
    drop(head);
    let end = loop {
        if let Rest::Ended(end) = rest {
            break end;
        }
        send(exchange, start.take(), &out).await?;
        out.clear();
        out.shrink_to(KEPT_BUFFER);
        let end =
            exchange.client.wait(&exchange.gateway.observer.status, pin!(rest.next(&mut out))).await??;
        if let Some(end) = end {
            // The replica's slot and the tenant's reservation go back here, before the client sees the end.
            rest = Rest::Ended(end);
        }
    };
    Box::pin(finish(exchange, start, out, end)).await
}

async fn send(
    exchange: &mut Exchange<'_>,
    head: Option<super::head::Head>,
    bytes: &[u8],
) -> Result<(), Ending> {
    if let (Some(inside), false) = (&mut exchange.inside_event, bytes.is_empty()) {
        *inside = is_inside_event(bytes);
    }
    exchange.client.send(head, bytes, false).await
}

fn is_inside_event(bytes: &[u8]) -> bool {
    !matches!(
        bytes,
        [.., b'\n', b'\n'] | [.., b'\n' | b'\r', b'\r'] | [.., b'\n' | b'\r', b'\r', b'\n'] | [b'\n']
    )
}

async fn whole(
    exchange: &mut Exchange<'_>,
    head: &ReplyHead,
    body: &[u8],
    end: &ReplyEnd,
) -> Result<(), Ending> {
    let by = ended_by(exchange);
    let code = end.failure.unwrap_or("ok");
    let (most, last) = body.split_at(if body.len() > LONG_BODY { body.len() - 1 } else { 0 });
    if most.is_empty() {
        exchange.conclude(head.status, code, by);
    }
    let mut start = Some(exchange.head(head.status, Some(body.len()), &head.headers, false, end.complete));
    if !most.is_empty() {
        exchange.client.send(start.take(), most, false).await?;
        exchange.conclude(head.status, code, by);
    }
    exchange.publish();
    exchange.client.send(start, last, true).await
}

async fn finish(
    exchange: &mut Exchange<'_>,
    mut start: Option<super::head::Head>,
    mut out: Vec<u8>,
    end: ReplyEnd,
) -> Result<(), Ending> {
    if out.len() > LONG_BODY {
        send(exchange, start.take(), &std::mem::take(&mut out)).await?;
    }
    let by = ended_by(exchange);
    exchange.conclude(200, end.failure.unwrap_or("ok"), by);
    let Some(was_inside) = exchange.inside_event else {
        exchange.publish();
        // Without events, only a broken transfer can say that it failed.
        return if end.failure.is_some() {
            Err(Ending::ClientLeft)
        } else {
            exchange.client.send(start, &out, true).await
        };
    };
    if if out.is_empty() { was_inside } else { is_inside_event(&out) } {
        out.extend_from_slice(b"\n\n");
    }
    if end.takes_comment && !exchange.hide_timing {
        out.extend_from_slice(b": server-timing ");
        exchange.notes.lock().write_timing(&mut out);
        out.extend_from_slice(b"\n\n");
    }
    out.extend_from_slice(&end.terminator);
    exchange.publish();
    exchange.client.send(start, &out, true).await
}

fn ended_by(exchange: &Exchange<'_>) -> EndedBy {
    if exchange.notes.lock().route.is_some() { EndedBy::Replica } else { EndedBy::Gateway }
}
