//! The loop that takes streams off an HTTP/2 connection.
//!
//! It is ours and not Pingora's, so that an idle connection can give way, and so that a connection's window
//! is paid for before it is opened.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::http::v2::server::{self, H2Accept, H2Options, HttpSession};
use pingora_core::protocols::{Digest, SocketDigest, Stream};
use pingora_core::server::ShutdownWatch;
use tokio::time::{sleep, timeout};

use super::gateway::Gateway;
use super::header_lines::text;
use super::listener;
use crate::process::{Counted, OpenSlot, Resource, Tally};

/// TLS, frames, header tables and one unfinished head.
const CONNECTION_BYTES: usize = 160 << 10;

/// What HTTP/2 starts with. It would throttle long prompts, so it is widened when the first one comes.
const FIRST_WINDOW: usize = 64 << 10;
const WIDEST_WINDOW: usize = 4 << 20;
const LONG_UPLOAD: usize = 16 << 10;

/// A window takes at most one part in this many of the memory that is free.
const WINDOW_DIVISOR: usize = 64;

/// After GOAWAY, how long a connection with no request may stay, for one that was already on its way.
const LAST_CALL: Duration = Duration::from_millis(200);

const MAX_STREAMS: usize = 1024;

/// The most of a stream's answer that waits in the connection for the socket to take it.
const SEND_BUFFER: usize = 16 << 10;

/// A socket with this much unsent may be refusing writes.
const BACKED_UP: u32 = 32 << 10;

/// How often a connection with streams looks at its socket.
const BACKLOG_INTERVAL: Duration = Duration::from_millis(250);

/// The ends of answers whose tasks are over, but which a client that grants a window and reads nothing keeps in memory.
#[derive(Default)]
struct Backlog {
    running: Tally,
    /// The running streams, and those that have ended since the socket was last seen to keep up.
    unflushed: usize,
}

impl Backlog {
    fn start_stream(&mut self) -> Counted {
        self.unflushed += 1;
        self.running.count()
    }

    /// The most that it can be now.
    fn bytes(&mut self, socket: Option<&SocketDigest>) -> usize {
        let running = self.running.get();
        let is_backed_up = || {
            socket.and_then(SocketDigest::tcp_info).is_some_and(|info| info.tcpi_notsent_bytes >= BACKED_UP)
        };
        if self.unflushed > running && !is_backed_up() {
            self.unflushed = running;
        }
        (self.unflushed - running).min(MAX_STREAMS) * SEND_BUFFER
    }
}

pub async fn serve(gateway: &Arc<Gateway>, stream: Stream, open: OpenSlot, mut shutdown: ShutdownWatch) {
    open.mark_used();
    open.resize(CONNECTION_BYTES + FIRST_WINDOW);
    let idle_timeout = gateway.config.load().server.idle_timeout.0;
    let digest = Arc::new(Digest {
        ssl_digest: stream.get_ssl_digest(),
        timing_digest: stream.get_timing_digest(),
        proxy_digest: stream.get_proxy_digest(),
        socket_digest: stream.get_socket_digest(),
    });
    let handshake = tokio::select! {
        biased;
        handshake = timeout(idle_timeout, server::handshake(stream, Some(options()))) => handshake,
        _ = open.slot.evicted() => return,
    };
    let Ok(Ok(mut connection)) = handshake else { return };
    let (mut window, mut is_draining, mut is_evicted) = (FIRST_WINDOW, false, false);
    let mut backlog = Backlog::default();
    loop {
        open.resize(CONNECTION_BYTES + window + backlog.bytes(digest.socket_digest.as_deref()));
        let patience = if is_evicted { LAST_CALL } else { idle_timeout };
        let idle_for = open.slot.idle_since().as_ref().map_or(Duration::ZERO, Instant::elapsed);
        if idle_for >= patience {
            return;
        }
        let recheck = if backlog.unflushed > 0 { BACKLOG_INTERVAL } else { patience };
        let accepted = tokio::select! {
            biased;
            _ = shutdown.changed(), if !is_draining => {
                is_draining = true;
                connection.graceful_shutdown();
                continue;
            }
            _ = open.slot.evicted(), if !is_evicted => {
                is_evicted = true;
                open.mark_used();
                connection.graceful_shutdown();
                continue;
            }
            accepted = HttpSession::from_h2_conn(&mut connection, digest.clone()) => accepted,
            () = sleep(recheck.min(patience - idle_for)) => continue,
        };
        let mut session = match accepted {
            Ok(Some(H2Accept::Session(session))) => session,
            Ok(Some(H2Accept::Rejected)) => continue,
            Ok(None) | Err(_) => return,
        };
        // One that was cancelled before it was seen costs no task.
        if session.idle().now_or_never().is_some() {
            continue;
        }
        if !is_evicted {
            open.mark_used();
        }
        if window < WIDEST_WINDOW && has_long_upload(&session) {
            window = (open.budget().free(Resource::Memory) / WINDOW_DIVISOR).clamp(window, WIDEST_WINDOW);
            connection.set_target_window_size(window as u32);
        }
        let session = ServerSession::new_http2(session);
        let slot = open.budget().open(listener::stream_bytes(&session), Some(open.slot.clone()));
        let running = backlog.start_stream();
        tokio::spawn(listener::serve(gateway.clone(), session, slot).map(|()| drop(running)));
    }
}

fn has_long_upload(session: &HttpSession) -> bool {
    let stated = session.req_header().headers.get(http::header::CONTENT_LENGTH);
    !session.is_body_done()
        && stated.is_none_or(|length| text(length).parse().is_ok_and(|length: usize| length > LONG_UPLOAD))
}

fn options() -> H2Options {
    let mut options = server::default_h2_options();
    options
        .initial_window_size(1 << 20)
        .max_concurrent_streams(MAX_STREAMS as u32)
        .max_send_buffer_size(SEND_BUFFER)
        // Past these two the whole connection ends, with streams that may be other tenants'. They are as much as
        // one turn of the connection's task can read.
        .max_pending_accept_reset_streams(16 << 10)
        .data_frame_budget(4 << 20);
    options
}
