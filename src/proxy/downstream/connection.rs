//! Reading requests from a client, and watching whether it is still there.
//!
//! Pingora's session reads and checks every request. An HTTP/1 session is then dropped and the
//! answer written straight to its stream: the session would keep its 64 KiB body buffer for as long
//! as the answer lasts, and would send the head and the first token separately.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::{BufMut, Bytes, BytesMut};
use http::{Method, Version};
use pingora_core::protocols::http::ServerSession;
use pingora_core::protocols::{SocketDigest, Stream, TimingDigest};
use pingora_http::RequestHeader;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Sleep, timeout};

use super::alarm::Alarm;
use crate::api::{ApiError, Code};
use crate::process::{OpenSlot, Status};
use crate::proxy::abort::Abort;
use crate::upstream::TcpStats;

pub struct Downstream {
    pub(super) wire: Wire,
    pub open: OpenSlot,
    /// What an HTTP/1 client has sent beyond its request. Reading stops at `MAX_SPARE`.
    spare: BytesMut,
    socket: Option<Arc<SocketDigest>>,
    retransmits: u32,
    tick: Pin<Box<Sleep>>,
    /// Says when the tick or the connection needs a look. Whatever else uses the connection may take
    /// its place as the one to wake, and so raises it.
    pub(super) alarm: Arc<Alarm>,
    /// The TLS handshake, if it was for this request.
    pub handshake: Option<Duration>,
    /// It is refused for want of room before it has sent a request, and is closed without lingering.
    pub turned_away: bool,
    pub keep_alive: bool,
    /// The rest is about the current request.
    pub deadline: Option<Instant>,
    pub write_timeout: Duration,
    pub blocked: Duration,
    /// The head of the answer has been sent.
    pub begun: bool,
    pub(super) chunked: bool,
    pub(super) head_only: bool,
    unread: bool,
}

pub(super) enum Wire {
    Session(Box<ServerSession>),
    Stream(Stream),
    Closed,
}

const MAX_SPARE: usize = 8 << 10;

/// How often a waiting request looks whether the process must stop.
const TICK: Duration = Duration::from_secs(1);

/// How long an unwanted upload is read and thrown away. Closing on it would reset the connection
/// before the client had read why.
const LINGER: Duration = Duration::from_secs(5);

impl Downstream {
    /// Also returns whether this is one HTTP/2 stream, rather than an HTTP/1 connection.
    pub fn new(session: ServerSession, open: OpenSlot) -> (Self, bool) {
        let is_http2 = session.is_http2();
        let socket = session.digest().and_then(|digest| digest.socket_digest.clone());
        let tls = session.digest().and_then(|digest| digest.timing_digest.get(1).cloned().flatten());
        // Which stream of a connection came first is not known here, so it is told by its time.
        let is_first =
            |tls: &TimingDigest| !is_http2 || tls.established_ts.elapsed().is_ok_and(|age| age < TICK);
        let mut downstream = Self {
            wire: match session {
                ServerSession::H1(session) => Wire::Stream(session.into_inner()),
                session => Wire::Session(Box::new(session)),
            },
            open,
            spare: BytesMut::new(),
            socket,
            retransmits: 0,
            tick: Box::pin(tokio::time::sleep(TICK)),
            alarm: Arc::default(),
            handshake: tls.filter(is_first).and_then(|tls| tls.establishment_duration),
            turned_away: false,
            keep_alive: false,
            deadline: None,
            write_timeout: LINGER,
            blocked: Duration::ZERO,
            begun: false,
            chunked: false,
            head_only: false,
            unread: false,
        };
        if is_http2 {
            downstream.measure(&mut TcpStats::default());
        }
        (downstream, is_http2)
    }

    /// An idle HTTP/1 connection, and what has come of its next request.
    pub fn take_stream(&mut self) -> Option<(Stream, BytesMut)> {
        let Wire::Stream(stream) = std::mem::replace(&mut self.wire, Wire::Closed) else { return None };
        Some((stream, std::mem::take(&mut self.spare)))
    }

    /// Starts on the HTTP/1 request whose head is in `input`, or failed to come.
    pub async fn begin_request(
        &mut self,
        stream: Stream,
        input: BytesMut,
        head: Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        self.deadline = None;
        self.blocked = Duration::ZERO;
        self.begun = false;
        self.keep_alive = false;
        self.chunked = false;
        self.head_only = false;
        self.unread = true;
        let mut session = Box::new(ServerSession::new_http1(stream));
        // It would take a 100 Continue for an answer that came before the body, and close.
        session.set_close_on_response_before_downstream_finish(false);
        session.set_pipelining_enabled(true);
        session.set_pipelined_prefix(input);
        let malformed = || Code::InvalidRequest.because("The request is not well-formed HTTP/1.1.");
        let head = match head {
            // The whole head is there, so this does not wait.
            Ok(()) => timeout(TICK, session.read_request())
                .await
                .ok()
                .and_then(Result::ok)
                .filter(|read| *read)
                .ok_or_else(malformed),
            Err(error) => Err(error),
        };
        let head = head.and_then(|_| check_host(session.req_header()));
        if head.is_ok() {
            self.chunked = session.req_header().version == Version::HTTP_11;
            self.head_only = session.req_header().method == Method::HEAD;
            self.keep_alive = self.chunked && session.get_keepalive().is_some() && !self.open.is_over_limit;
            self.unread = !session.is_body_done();
        }
        self.wire = Wire::Session(session);
        if head.is_err() {
            self.detach().await;
        }
        head
    }

    /// The request's head, which is there until its body has been read.
    pub fn request(&self) -> Result<&RequestHeader, Abort> {
        let Wire::Session(session) = &self.wire else { return Err(Abort::ClientLeft) };
        Ok(session.req_header())
    }

    pub fn is_http2(&self) -> bool {
        matches!(&self.wire, Wire::Session(session) if session.is_http2())
    }

    pub fn address(&self) -> Option<IpAddr> {
        Some(self.socket.as_ref()?.peer_addr()?.as_inet()?.ip())
    }

    pub fn measure(&mut self, link: &mut TcpStats) {
        link.measure(self.socket.as_ref().and_then(|socket| socket.tcp_info()), &mut self.retransmits);
    }

    pub async fn invite_body(&mut self) -> Result<(), Abort> {
        let Wire::Session(session) = &mut self.wire else { return Ok(()) };
        // HTTP/1.0 has no informational answers, and its client would take this for the real one.
        if session.req_header().version == Version::HTTP_10 {
            return Ok(());
        }
        timeout(self.write_timeout, session.write_continue_response())
            .await
            .map_err(|_| Abort::ClientStalled)?
            .map_err(|_| Abort::ClientLeft)
    }

    /// The next piece of the body, and whether it is the last.
    pub async fn read_body(&mut self) -> Result<(Bytes, bool), Abort> {
        let Wire::Session(session) = &mut self.wire else { return Err(Abort::ClientLeft) };
        let read = tokio::select! {
            biased;
            read = session.read_request_body() => read,
            lacking = self.open.slot.evicted() => return Err(self.open.budget().eviction(lacking).into()),
        };
        let piece = read.map_err(|error| match error.etype().as_str() {
            "InvalidChunk" => {
                Code::InvalidRequest.because("The body's chunked encoding is malformed.").into()
            }
            _ => Abort::ClientLeft,
        })?;
        let is_last = piece.is_none() || session.is_body_done();
        if is_last {
            self.unread = false;
            self.detach().await;
        }
        Ok((piece.unwrap_or_default(), is_last))
    }

    /// Adds at most `most` bytes to the begun `body` of an HTTP/1 request, and says whether it has reached its stated
    /// `length`. Pingora's session would copy each byte twice on the way.
    pub async fn read_in_place(
        &mut self,
        body: &mut Vec<u8>,
        length: usize,
        most: usize,
    ) -> Result<bool, Abort> {
        self.wire = match std::mem::replace(&mut self.wire, Wire::Closed) {
            Wire::Session(session) => match *session {
                ServerSession::H1(session) => Wire::Stream(session.into_inner()),
                _ => Wire::Session(session),
            },
            wire => wire,
        };
        let Wire::Stream(stream) = &mut self.wire else { return Err(Abort::ClientLeft) };
        let wanted = most.min(length - body.len());
        let mut room = BufMut::limit(&mut *body, wanted);
        self.alarm.raise();
        let read = tokio::select! {
            biased;
            read = stream.read_buf(&mut room) => read,
            lacking = self.open.slot.evicted() => return Err(self.open.budget().eviction(lacking).into()),
        };
        read.ok().filter(|count| *count > 0).ok_or(Abort::ClientLeft)?;
        self.unread = body.len() < length;
        Ok(!self.unread)
    }

    /// Takes an HTTP/1 connection back from Pingora's session.
    pub(super) async fn detach(&mut self) {
        self.alarm.raise();
        self.keep_alive &= !self.unread;
        self.wire = match std::mem::replace(&mut self.wire, Wire::Closed) {
            Wire::Session(session) => match *session {
                ServerSession::H1(session) if self.keep_alive => match session.reuse().await {
                    Ok(Some(reusable)) => {
                        let (stream, spare) = reusable.into_parts();
                        self.spare = spare.as_deref().unwrap_or_default().into();
                        Wire::Stream(stream)
                    }
                    _ => Wire::Closed,
                },
                ServerSession::H1(session) => Wire::Stream(session.into_inner()),
                _ => Wire::Session(session),
            },
            wire => wire,
        };
    }

    /// Runs `work` for as long as the client stays, its deadline allows, it need not give way and the process lives.
    pub async fn wait<T>(
        &mut self,
        status: &Status,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<T, Abort> {
        loop {
            if let Some(done) = self.wait_for_tick(status, work.as_mut()).await? {
                return Ok(done);
            }
        }
    }

    /// As `wait`, but gives `None` at the next tick, which is at most a second away. It sets no timer of its own.
    pub async fn wait_for_tick<T>(
        &mut self,
        status: &Status,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> Result<Option<T>, Abort> {
        if let Some(deadline) =
            self.deadline.map(Into::into).filter(|deadline| *deadline < self.tick.deadline())
        {
            self.tick.as_mut().reset(deadline);
            self.alarm.raise();
        }
        let woken = poll_fn(|task| {
            if let Some(waker) = self.alarm.take(task) {
                let aside = &mut Context::from_waker(&waker);
                if pin!(gone(&mut self.wire, &mut self.spare)).poll(aside).is_ready() {
                    return Poll::Ready(Some(Err(Abort::ClientLeft)));
                } else if let Poll::Ready(lacking) = self.open.slot.poll_evicted(aside) {
                    return Poll::Ready(Some(Err(self.open.budget().eviction(lacking).into())));
                } else if self.tick.as_mut().poll(aside).is_ready() {
                    return Poll::Ready(None);
                }
            }
            work.as_mut().poll(task).map(|done| Some(Ok(done)))
        });
        if let Some(result) = woken.await {
            return result.map(Some);
        }
        self.alarm.raise();
        let now = Instant::now();
        self.tick.as_mut().reset((now + TICK).into());
        if self.deadline.is_some_and(|deadline| deadline <= now) {
            return Err(Abort::TimedOut);
        }
        if status.cut_off.load(Relaxed) {
            return Err(Code::ShuttingDown
                .because("The gateway is stopping, and drain_timeout is over. Send the request again.")
                .into());
        }
        Ok(None)
    }

    /// Breaks the transfer off, so that the client cannot take it for whole.
    pub fn abort(&mut self) {
        self.wire = Wire::Closed;
        self.keep_alive = false;
    }

    pub async fn close(&mut self) {
        let Wire::Stream(stream) = &mut self.wire else { return };
        let close = async {
            AsyncWriteExt::shutdown(stream).await?;
            if self.unread && !self.turned_away {
                tokio::io::copy(stream, &mut tokio::io::sink()).await?;
            }
            std::io::Result::Ok(())
        };
        tokio::select! {
            biased;
            _ = timeout(LINGER, close) => (),
            _ = self.open.slot.evicted() => (),
        }
    }
}

/// RFC 9112, section 3.2.
fn check_host(head: &RequestHeader) -> Result<(), ApiError> {
    match head.headers.get_all(http::header::HOST).iter().count() {
        0 if head.version == Version::HTTP_10 => Ok(()),
        1 => Ok(()),
        _ => Err(Code::InvalidRequest.because("An HTTP/1.1 request must have exactly one Host header.")),
    }
}

/// Resolves when the client has closed its connection or reset its stream.
async fn gone(wire: &mut Wire, spare: &mut BytesMut) {
    match wire {
        Wire::Session(session) => drop(Box::pin(session.read_body_or_idle(true)).await),
        Wire::Stream(stream) => {
            while spare.len() < MAX_SPARE {
                if !stream.read_buf(spare).await.is_ok_and(|count| count > 0) {
                    return;
                }
            }
            std::future::pending().await
        }
        Wire::Closed => (),
    }
}
