//! The loop that takes requests off an HTTP/1 connection, or the one request off an HTTP/2 stream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, BytesMut};
use pingora_core::protocols::Stream;
use pingora_core::protocols::http::ServerSession;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::downstream::Downstream;
use super::gateway::Gateway;
use super::pipeline;
use super::responder::Responder;
use crate::api::{ApiError, Code};
use crate::config::Config;
use crate::process::{OpenSlot, Resource};

/// What a connection or a stream costs with no request: its task, and room for a usual head.
pub(super) const CONNECTION_BYTES: usize = 16 << 10;

/// The longest request head.
const MAX_HEAD: usize = 64 << 10;

/// A head is held as it came, parsed, as the lines to forward, and as the head for a replica.
const HEAD_COPIES: usize = 4;

/// A usual request, head and body, comes in one read of this size.
const FIRST_READ: usize = 4 << 10;

/// How long a connection over the limit has to send its request, which may be of a tenant that is inside its share.
const NEWCOMER_PATIENCE: Duration = Duration::from_secs(1);

pub(super) async fn serve(gateway: Arc<Gateway>, session: ServerSession, open: OpenSlot) {
    let bytes_when_idle = open.bytes();
    let (mut downstream, is_http2) = Downstream::new(session, open);
    let mut first = true;
    loop {
        let head = if is_http2 {
            Some((Instant::now(), Ok(())))
        } else {
            next_request(&mut downstream, &gateway, first, bytes_when_idle).await
        };
        let Some((start, head)) = head else { return };
        let busy = gateway.observer.status.busy.count();
        let responder = Responder::begin(&gateway, &mut downstream, start, std::mem::take(&mut first));
        match head {
            Ok(()) => pipeline::handle(responder).await,
            Err(error) => Box::pin(responder.settle(Err(error.into()))).await,
        }
        drop(busy);
        downstream.open.resize(bytes_when_idle);
        if !downstream.keep_alive {
            return Box::pin(downstream.close()).await;
        }
    }
}

/// What an HTTP/2 stream costs with its head.
pub(super) fn stream_bytes(session: &ServerSession) -> usize {
    let head = session.req_header();
    let lines = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32);
    CONNECTION_BYTES + head_bytes(head.raw_path().len() + lines.sum::<usize>())
}

fn head_bytes(length: usize) -> usize {
    HEAD_COPIES * length.saturating_sub(FIRST_READ)
}

/// Waits for an HTTP/1 request and has Pingora parse and check its head. Returns when it began to
/// come, or `None` if the connection ended idle.
async fn next_request(
    downstream: &mut Downstream,
    gateway: &Gateway,
    first: bool,
    bytes_when_idle: usize,
) -> Option<(Instant, Result<(), ApiError>)> {
    let (mut stream, mut input) = downstream.take_stream()?;
    let (config, open) = (gateway.config.load_full(), &downstream.open);
    let mut start = None;
    let read = async {
        let patience = if first { config.server.header_timeout.0 } else { config.server.idle_timeout.0 };
        timeout(patience, await_start(&mut stream, &mut input)).await.ok()??;
        start = Some(Instant::now());
        read_head(&mut stream, &mut input, &config, |length| {
            open.resize(bytes_when_idle + head_bytes(length))
        })
        .await
    };
    let give_way = async {
        if first && open.is_over_limit {
            return Box::pin(timeout(NEWCOMER_PATIENCE, open.slot.evicted()))
                .await
                .unwrap_or(Resource::Connections);
        }
        open.slot.evicted().await
    };
    let read = tokio::select! {
        biased;
        head = read => Ok(head?),
        lacking = give_way => Err(lacking),
    };
    let head = match read {
        Ok(head) => head,
        // An answer on a pooled connection would be taken for that of its next request.
        Err(_) if !first && start.is_none() => return None,
        Err(lacking) => Err(open.budget().refusal(lacking)),
    };
    downstream.turned_away = head.as_ref().is_err_and(|error| error.code == Code::QueueFull);
    Some((start.unwrap_or_else(Instant::now), downstream.begin_request(stream, input, head).await))
}

async fn await_start(stream: &mut Stream, input: &mut BytesMut) -> Option<()> {
    loop {
        // Some clients follow a body with an empty line.
        input.advance(input.len() - input.trim_ascii_start().len());
        if !input.is_empty() {
            return Some(());
        }
        input.reserve(FIRST_READ);
        stream.read_buf(input).await.ok().filter(|count| *count > 0)?;
    }
}

/// Tells `on_growth` how much has come, each time that the first read is not enough.
async fn read_head(
    stream: &mut Stream,
    input: &mut BytesMut,
    config: &Config,
    on_growth: impl Fn(usize),
) -> Option<Result<(), ApiError>> {
    let is_whole = |bytes: &[u8]| {
        memchr::memchr_iter(b'\n', bytes)
            .any(|at| matches!(bytes[at + 1..], [b'\n', ..] | [b'\r', b'\n', ..]))
    };
    let read = async {
        let mut searched = 0;
        // An end beyond the limit does not count, however the bytes were cut into reads.
        while !is_whole(&input[searched..input.len().min(MAX_HEAD)]) {
            if input.first().is_some_and(|byte| !byte.is_ascii_alphabetic()) {
                return Some(Err(
                    Code::InvalidRequest.because("This is not HTTP. This port has no TLS: use http://.")
                ));
            }
            if input.len() >= MAX_HEAD {
                return Some(Err(
                    Code::InvalidRequest.because("The request's headers are longer than 64 KiB.")
                ));
            }
            searched = input.len().saturating_sub(2);
            input.reserve(FIRST_READ);
            stream.read_buf(input).await.ok().filter(|count| *count > 0)?;
            on_growth(input.len());
        }
        Some(Ok(()))
    };
    let limit = config.server.header_timeout;
    timeout(limit.0, read).await.unwrap_or_else(|_| {
        Some(Err(Code::ClientTimeout
            .because(format!("The request's headers took longer than header_timeout ({limit})."))))
    })
}
