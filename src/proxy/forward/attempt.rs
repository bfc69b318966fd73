//! One attempt on one replica, up to its first token. The client has seen nothing yet, so whatever
//! goes wrong here can still be put right elsewhere.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::holdback::Holdback;
use super::outcome::{Cause, Failure, Outcome};
use super::screen::{self, Opening};
use super::settle::Attempt;
use super::{provider, request_head};
use crate::api::{Edits, Watcher, ollama};
use crate::fleet::{Assignment, Replica, Settings};
use crate::observe::{FailedAttempt, Phase};
use crate::process::{Held, Resource};
use crate::proxy::request::PreparedRequest;
use crate::upstream::{ConnectError, Connection, UpstreamHead};

/// An answer that has begun.
pub struct StartedResponse {
    pub(super) attempt: Attempt,
    pub(super) connection: Connection,
    pub(super) head: UpstreamHead,
    pub(super) watcher: Watcher,
    /// What is ready for the client.
    pub(super) first: Vec<u8>,
    /// Counts `first`, if that is long.
    pub memory: Option<Held>,
    /// The connection broke just after the first token.
    pub(super) broken: bool,
    /// It looks like an answer, as far as it has come.
    pub(super) is_valid: bool,
    /// A pooled connection had swallowed the request first.
    pub(super) was_stale: bool,
}

/// What to send, and what the retry loop allows.
pub(super) struct Sending<'a> {
    pub request: &'a PreparedRequest,
    pub edits: &'a Edits,
    /// The record's timeline follows this attempt.
    pub is_timed: bool,
    pub may_reuse_connection: bool,
    /// Whether the request has somewhere better to go, if it gives up waiting for this cause.
    pub may_leave: &'a (dyn Fn(Cause) -> bool + Sync),
}

/// How often a request that has had no answer looks whether it should go on waiting.
const WATCHDOG_INTERVAL: Duration = Duration::from_secs(1);

impl StartedResponse {
    /// What is wrong with it, if another replica might do better.
    pub(super) fn doubt(&self) -> Option<Failure> {
        let cause = screen::doubt(self.head.status, self.is_valid, || {
            self.attempt.assignment.job.doubts_rejection()
        })?;
        Some(cause.because(screen::said(self.head.status, &self.first)))
    }
}

/// A failure is settled before it is returned.
pub(super) async fn send(mut attempt: Attempt, sending: Sending<'_>) -> Result<StartedResponse, Failure> {
    attempt.outcome = Outcome::Abandoned;
    attempt.assignment.job.mark_sent(Instant::now());
    let (request, assignment) = (sending.request, &attempt.assignment);
    let settings = assignment.job.pool().settings();
    let mut watcher = Watcher::new(request.scan.endpoint, request.adds_usage(assignment.replica.dialect()));
    watcher.hides_abort = settings.config.resume && request.choices == 1;
    let exchange = Exchange { sending, assignment, settings, was_stale: AtomicBool::new(false) };
    let mut held = Holdback::new(&request.memory);
    let begun = async {
        let (mut connection, mut head) = exchange.await_head().await?;
        if exchange.settings.provider(assignment.replica.dialect()).is_some() {
            provider::trim_answer_head(&mut head);
        }
        if request.scan.endpoint.is_ollama() {
            head.events = head.get("content-type").is_some_and(ollama::is_stream);
        }
        head.events &= head.status == 200;
        screen::check_encoding(request.scan.endpoint, &head)?;
        let read = exchange.await_output(&mut connection, &head, &mut watcher, &mut held).await;
        let broken = read.is_err();
        let opening = Opening {
            head: &mut head,
            watcher: &mut watcher,
            body: &mut held.bytes,
            read,
            is_done: connection.is_done(),
        };
        let is_valid = screen::check(opening, request, assignment, &exchange.settings)?;
        Ok((connection, head, broken, is_valid))
    };
    let begun = tokio::select! {
        biased;
        begun = begun => begun,
        failure = exchange.watchdog() => Err(failure),
    };
    let was_stale = exchange.was_stale.load(Relaxed);
    let (mut connection, mut head, broken, is_valid) = match begun {
        Ok(begun) => begun,
        Err(failure) => {
            attempt.end(Outcome::Failed(failure.cause));
            return Err(Failure { was_stale, ..failure });
        }
    };
    if exchange.sending.is_timed {
        let mut record = request.record.lock();
        connection.measure(&mut record.replica_link);
        record.conditions = assignment.replica.conditions();
        record.upstream_timing = std::mem::take(&mut head.timing);
        record.upstream_stamps = std::mem::take(&mut head.stamps);
    }
    if head.status >= 300 {
        attempt.outcome = Outcome::Rejected(head.status);
    }
    let Holdback { bytes: first, memory, .. } = held;
    Ok(StartedResponse { attempt, connection, head, watcher, first, memory, broken, is_valid, was_stale })
}

/// Tells `enter` of each phase.
pub(super) async fn connect(
    replica: &Replica,
    settings: &Settings,
    enter: impl Fn(Phase),
) -> Result<Connection, Failure> {
    enter(Phase::Connect);
    replica.connections.connect(&settings.client, || enter(Phase::Tls)).await.map_err(|error| {
        let cause = match error {
            ConnectError::Refused => Cause::ConnectionRefused,
            ConnectError::TimedOut => Cause::ConnectTimeout,
            ConnectError::Tls(_) => Cause::TlsFailed,
            ConnectError::Exhausted => Cause::OutOfSockets,
            ConnectError::Other(_) => Cause::ConnectFailed,
        };
        cause.because(error.to_string())
    })
}

struct Exchange<'a> {
    sending: Sending<'a>,
    assignment: &'a Assignment,
    settings: Arc<Settings>,
    was_stale: AtomicBool,
}

impl Exchange<'_> {
    /// Sends the request and reads the head of the answer.
    async fn await_head(&self) -> Result<(Connection, UpstreamHead), Failure> {
        let replica = &self.assignment.replica;
        let mut pooled =
            if self.sending.may_reuse_connection { replica.connections.checkout() } else { None };
        loop {
            let mut connection = match pooled.take() {
                Some(connection) => connection,
                None => Box::pin(connect(replica, &self.settings, |phase| self.enter(phase))).await?,
            };
            // A replica may answer, with a 413 for one, and close before it has read everything.
            let _ = self.write(&mut connection).await;
            self.enter(Phase::Replica);
            match connection.head().await {
                Ok(head) => return Ok((connection, head)),
                Err(_) if connection.may_be_stale() => {
                    self.was_stale.store(true, Relaxed);
                    let mut record = self.sending.request.record.lock();
                    let took =
                        if self.sending.is_timed { record.timeline.fail_attempt() } else { Duration::ZERO };
                    record.failed.push(FailedAttempt {
                        replica: replica.name.clone(),
                        cause: Cause::StaleConnection.name(),
                        took,
                    });
                }
                Err(error) => return Err(screen::broken(&error)),
            }
        }
    }

    async fn write(&self, connection: &mut Connection) -> io::Result<()> {
        let request = self.sending.request;
        let mut body = self.sending.edits.apply(&request.scan);
        let mut _copy = None;
        if let Some(form) = &request.scan.form {
            body = form.encode(&body.concat());
        } else if let Some(provider) = self.settings.provider(self.assignment.replica.dialect()) {
            _copy = Some(request.memory.sibling(Resource::Memory).with(request.scan.size()));
            body = vec![provider::body(provider, request.scan.endpoint, &body.concat()).into()];
        }
        self.enter(Phase::Send);
        let length = body.iter().map(|piece| piece.len()).sum();
        let head = request_head::write(
            request,
            &self.assignment.replica,
            self.assignment.rank,
            &self.settings,
            length,
        );
        let mut pieces: Vec<_> =
            [&head[..]].into_iter().chain(body.iter().map(|piece| &**piece)).map(IoSlice::new).collect();
        connection.send(&mut pieces).await
    }

    /// Reads up to the first output, or the whole of an answer that is not a stream.
    async fn await_output(
        &self,
        connection: &mut Connection,
        head: &UpstreamHead,
        watcher: &mut Watcher,
        held: &mut Holdback<'_>,
    ) -> Result<(), Failure> {
        let is_live = screen::is_live(self.sending.request.scan.endpoint, head);
        while !head.events
            && !connection.is_done()
            && (!is_live || held.bytes.is_empty())
            && held.make_room(connection.remaining(), 0)
        {
            let read = connection.read(|bytes| held.bytes.extend_from_slice(bytes)).await;
            read.map_err(|error| screen::broken(&error))?;
        }
        let mut stall_at = None;
        while head.events
            && !watcher.has_output
            && watcher.terminator.is_none()
            && !connection.is_done()
            && held.make_room(None, watcher.held())
        {
            let limit =
                self.sending.request.stall_timeout(&self.settings.config, self.assignment.replica.dialect());
            if watcher.events > 0 && stall_at.is_none() {
                // An engine opens its stream with its first token, even if it holds that back.
                if self.sending.request.streamed {
                    self.assignment.job.first_token();
                }
                stall_at = Some(tokio::time::Instant::now() + limit.0);
            }
            let read = connection.read(|bytes| watcher.feed(bytes, &mut held.bytes));
            let read = match stall_at {
                None => read.await,
                Some(at) => Box::pin(tokio::time::timeout_at(at, read)).await.map_err(|_| {
                    Cause::Stalled.because(format!("it sent no text within stall_timeout ({limit})."))
                })?,
            };
            read.map_err(|error| screen::broken(&error))?;
        }
        if head.events && connection.is_done() {
            watcher.close(&mut held.bytes);
        }
        self.assignment.replica.progressed(Instant::now());
        Ok(())
    }

    /// Resolves when waiting any longer is pointless.
    async fn watchdog(&self) -> Failure {
        let Assignment { job, replica, .. } = self.assignment;
        let (start, limit) = (Instant::now(), self.settings.config.first_token_timeout);
        while let Some(left) = limit.0.checked_sub(start.elapsed()) {
            tokio::time::sleep(left.min(WATCHDOG_INTERVAL)).await;
            for (applies, cause, detail) in [
                (replica.seems_frozen(), Cause::Frozen, "it has stopped answering."),
                (job.check_silence(), Cause::Silent, "it sent nothing while other replicas answered."),
                (replica.is_past_drain_deadline(), Cause::Drained, "it is being drained."),
            ] {
                if applies && (self.sending.may_leave)(cause) {
                    return cause.because(detail);
                }
            }
        }
        Cause::FirstTokenTimeout.because(format!("it sent no token within first_token_timeout ({limit})."))
    }

    fn enter(&self, phase: Phase) {
        if self.sending.is_timed {
            self.sending.request.record.lock().timeline.enter(phase);
        }
    }
}
