//! The loop that takes requests off a connection.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::{Buf, BytesMut};
use pingora_core::apps::{HttpServerApp, HttpServerOptions, ReusedHttpStream};
use pingora_core::protocols::Stream;
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::http::v2::server::{H2Options, default_h2_options};
use pingora_core::server::ShutdownWatch;
use tokio::io::AsyncReadExt;
use tokio::time::timeout;

use super::downstream::Downstream;
use super::gateway::Gateway;
use super::pipeline;
use super::responder::{Responder, no_room};
use crate::api::{ApiError, Code};
use crate::config::Config;

/// The longest request head.
const MAX_HEAD: usize = 64 << 10;

/// A usual request, head and body, comes in one read of this size.
const FIRST_READ: usize = 4 << 10;

/// This many connections over the limit get `REFUSAL_PATIENCE` to send their request, so that its
/// refusal has the shape of its API. Any more are refused at once, or with TLS just closed.
pub(super) const MAX_TURNED_AWAY: usize = 32;

const REFUSAL_PATIENCE: Duration = Duration::from_secs(1);

pub struct App {
    gateway: Arc<Gateway>,
    options: HttpServerOptions,
}

impl App {
    pub(super) fn new(gateway: Arc<Gateway>) -> Self {
        let mut options = HttpServerOptions::default();
        options.h2_idle_timeout = Some(gateway.config.load().server.idle_timeout.0);
        Self { gateway, options }
    }
}

#[async_trait]
impl HttpServerApp for App {
    async fn process_new_http(
        self: &Arc<Self>,
        session: ServerSession,
        _: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        let (gateway, status) = (&self.gateway, &self.gateway.observer.status);
        let _open = status.connections.hold(1);
        let limit = gateway.config.load().server.max_connections.map_or(gateway.max_connections, Into::into);
        let excess = status.connections.get().saturating_sub(limit);
        let refuse_after =
            (excess > 0).then_some(if excess > MAX_TURNED_AWAY { Duration::ZERO } else { REFUSAL_PATIENCE });
        let (mut downstream, is_http2) = Downstream::new(session);
        downstream.turned_away = excess > 0;
        let mut first = true;
        loop {
            let head = if is_http2 {
                Some((Instant::now(), Ok(())))
            } else {
                next_request(&mut downstream, gateway, first, refuse_after).await
            };
            let (start, head) = head?;
            let busy = status.busy.hold(1);
            let responder = Responder::begin(gateway, &mut downstream, start, std::mem::take(&mut first));
            match head {
                Ok(()) => pipeline::handle(responder).await,
                Err(error) => Box::pin(responder.settle(Err(error.into()))).await,
            }
            drop(busy);
            if !downstream.keep_alive {
                Box::pin(downstream.close()).await;
                return None;
            }
        }
    }

    fn h2_options(&self) -> Option<H2Options> {
        // The default windows let 64 KiB through for each round trip, which would throttle long prompts.
        let mut options = default_h2_options();
        options
            .initial_window_size(1 << 20)
            .initial_connection_window_size(4 << 20)
            .max_concurrent_streams(1024);
        Some(options)
    }

    fn server_options(&self) -> Option<&HttpServerOptions> {
        Some(&self.options)
    }
}

/// Waits for an HTTP/1 request and has Pingora parse and check its head. Returns when it began to
/// come, or `None` if the connection ended idle.
async fn next_request(
    downstream: &mut Downstream,
    gateway: &Gateway,
    first: bool,
    refuse_after: Option<Duration>,
) -> Option<(Instant, Result<(), ApiError>)> {
    let (mut stream, mut input) = downstream.take_stream()?;
    let config = gateway.config.load_full();
    if let Some(patience) = refuse_after {
        let start = Instant::now();
        let head = timeout(patience, Box::pin(read_head(&mut stream, &mut input, &config))).await;
        let head = head.unwrap_or_else(|_| Some(Err(no_room())))?;
        return Some((start, Box::pin(downstream.begin_request(stream, input, head)).await));
    }
    let patience = if first { config.server.header_timeout.0 } else { config.server.idle_timeout.0 };
    let await_start = async {
        loop {
            // Some clients follow a body with an empty line.
            input.advance(input.len() - input.trim_ascii_start().len());
            if !input.is_empty() {
                return Some(());
            }
            input.reserve(FIRST_READ);
            stream.read_buf(&mut input).await.ok().filter(|count| *count > 0)?;
        }
    };
    timeout(patience, await_start).await.ok()??;
    let start = Instant::now();
    let head = read_head(&mut stream, &mut input, &config).await?;
    Some((start, downstream.begin_request(stream, input, head).await))
}

async fn read_head(
    stream: &mut Stream,
    input: &mut BytesMut,
    config: &Config,
) -> Option<Result<(), ApiError>> {
    let is_whole = |bytes: &[u8]| {
        memchr::memchr_iter(b'\n', bytes)
            .any(|at| matches!(bytes[at + 1..], [b'\n', ..] | [b'\r', b'\n', ..]))
    };
    let read = async {
        let mut searched = 0;
        while !is_whole(&input[searched..]) {
            if input.first().is_some_and(|byte| !byte.is_ascii_alphabetic()) {
                return Some(Err(
                    Code::InvalidRequest.because("This is not HTTP. This port has no TLS: use http://.")
                ));
            }
            if input.len() > MAX_HEAD {
                return Some(Err(
                    Code::InvalidRequest.because("The request's headers are longer than 64 KiB.")
                ));
            }
            searched = input.len().saturating_sub(2);
            input.reserve(FIRST_READ);
            stream.read_buf(input).await.ok().filter(|count| *count > 0)?;
        }
        Some(Ok(()))
    };
    let limit = config.server.header_timeout;
    timeout(limit.0, read).await.unwrap_or_else(|_| {
        Some(Err(Code::ClientTimeout
            .because(format!("The request's headers took longer than header_timeout ({limit})."))))
    })
}
