//! One attempt on one replica, up to its first token. The client has seen nothing yet, so whatever
//! goes wrong here can still be put right elsewhere.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::outcome::{Cause, Failure, Outcome};
use super::settle::Attempt;
use super::{rank, request_head};
use crate::api::json::Json;
use crate::api::{self, Edits, Watcher};
use crate::fleet::{Assignment, Settings};
use crate::observe::{FailedAttempt, Phase};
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
    /// The connection broke just after the first token.
    pub(super) broken: bool,
}

/// What to send, and what the retry loop allows.
pub(super) struct Sending<'a> {
    pub request: &'a PreparedRequest,
    pub edits: &'a Edits,
    /// The record's timeline follows this attempt.
    pub is_timed: bool,
    pub may_reuse_connection: bool,
    pub may_leave_silent_replica: bool,
}

/// How much of an answer is held back so that it can be checked and tried again. A longer one is
/// passed on as it comes.
const MAX_HELD: usize = 4 << 20;

/// A failure is settled before it is returned.
pub(super) async fn send(mut attempt: Attempt, sending: Sending<'_>) -> Result<StartedResponse, Failure> {
    attempt.outcome = Outcome::Abandoned;
    let (request, assignment) = (sending.request, &attempt.assignment);
    let mut watcher = Watcher::new(request.scan.endpoint, request.adds_usage(assignment.replica.dialect()));
    let exchange = Exchange { sending, assignment, settings: assignment.job.pool().settings() };
    let mut first = Vec::new();
    let begun = async {
        let (mut connection, mut head) = exchange.await_head().await?;
        let broken = exchange.await_output(&mut connection, &mut head, &mut watcher, &mut first).await?;
        Ok((connection, head, broken))
    };
    let begun = tokio::select! {
        biased;
        begun = begun => begun,
        failure = exchange.watchdog() => Err(failure),
    };
    let (mut connection, mut head, broken) = match begun {
        Ok(begun) => begun,
        Err(failure) => {
            attempt.end(Outcome::Failed(failure.cause));
            return Err(failure);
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
    Ok(StartedResponse { attempt, connection, head, watcher, first, broken })
}

/// Whether an answer that ended cleanly, with no token, is missing its end.
fn ends_too_soon(head: &UpstreamHead, watcher: &Watcher, body: &[u8]) -> bool {
    match head.events {
        true => watcher.terminator.is_none(),
        // A body with no stated length may have been cut anywhere.
        false => {
            head.status == 200 && head.until_close && !matches!(body.trim_ascii_end(), [.., b'}' | b']'])
        }
    }
}

struct Exchange<'a> {
    sending: Sending<'a>,
    assignment: &'a Assignment,
    settings: Arc<Settings>,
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
                None => Box::pin(self.connect()).await?,
            };
            // A replica may answer, with a 413 for one, and close before it has read everything.
            let _ = self.write(&mut connection).await;
            self.enter(Phase::Replica);
            match connection.head().await {
                Ok(head) => return Ok((connection, head)),
                Err(_) if connection.may_be_stale() => {
                    let mut record = self.sending.request.record.lock();
                    let took =
                        if self.sending.is_timed { record.timeline.fail_attempt() } else { Duration::ZERO };
                    record.failed.push(FailedAttempt {
                        replica: replica.name.clone(),
                        cause: "stale_connection",
                        took,
                    });
                }
                Err(error) => return Err(broken(&error)),
            }
        }
    }

    async fn connect(&self) -> Result<Connection, Failure> {
        self.enter(Phase::Connect);
        let connections = &self.assignment.replica.connections;
        connections.connect(&self.settings.client, || self.enter(Phase::Tls)).await.map_err(|error| {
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

    async fn write(&self, connection: &mut Connection) -> io::Result<()> {
        let request = self.sending.request;
        let body = self.sending.edits.apply(&request.scan);
        self.enter(Phase::Send);
        let length = body.iter().map(|piece| piece.len()).sum();
        let head = request_head::write(request, self.assignment, &self.settings, length);
        let mut pieces: Vec<_> =
            [&head[..]].into_iter().chain(body.iter().map(|piece| &**piece)).map(IoSlice::new).collect();
        connection.send(&mut pieces).await
    }

    /// Reads up to the first token, or the whole of an answer that is not a stream. Returns whether
    /// the connection broke after that token.
    async fn await_output(
        &self,
        connection: &mut Connection,
        head: &mut UpstreamHead,
        watcher: &mut Watcher,
        out: &mut Vec<u8>,
    ) -> Result<bool, Failure> {
        head.events &= head.status == 200;
        let mut read = Ok(());
        if head.events {
            while read.is_ok()
                && watcher.events == 0
                && watcher.terminator.is_none()
                && !connection.is_done()
                && out.len() <= MAX_HELD
            {
                read = connection.read(|bytes| watcher.feed(bytes, out)).await;
            }
            if connection.is_done() {
                watcher.close(out);
            }
        } else {
            read = connection.read_up_to(MAX_HELD, out).await;
        }
        if read.is_ok() {
            self.assignment.replica.progressed(Instant::now());
        }
        if watcher.events > 0 {
            return Ok(read.is_err());
        }
        if head.status == 200 && !head.events && connection.is_done() {
            watcher.report.read(Json(out));
        }
        if let Some(error) = watcher.report.error.take() {
            // An error inside a 200 is handled as the status that it stands for.
            *head = UpstreamHead {
                status: error.status,
                passed: b"content-type: application/json\r\n".to_vec(),
                ..UpstreamHead::default()
            };
            *out = error.body;
        } else if let (Err(error), ..500) = (&read, head.status) {
            return Err(broken(error));
        } else if connection.is_done() && ends_too_soon(head, watcher, out) {
            return Err(broken(&io::ErrorKind::UnexpectedEof.into()));
        }
        let said = |status| {
            format!(
                "it answered {status}: {}",
                api::error_message(out).unwrap_or_else(|| "no message".into())
            )
        };

        let dialect = self.assignment.replica.dialect();
        if head.status >= 400
            && let Some(rank) = self.assignment.rank
            && let Some(addressing) = &dialect.addressing
            && let Some(rejection) = rank::rejection(out, rank, addressing.rejections)
        {
            return Err(Cause::RankRejected(rejection).because(said(head.status)));
        }
        match head.status {
            // The caller's key never reached it, so the caller must not be told that this is wrong.
            401 if !self.sending.request.tenant.anonymous || self.settings.config.api_key.is_some() => {
                Err(Cause::Unauthorized.because("it refused the pool's api_key; tell the operator."))
            }
            // A 501 is about the request: any replica of this kind would say the same.
            ..=499 | 501 => Ok(false),
            status if [503, 529, dialect.overload].contains(&status) => {
                let seconds =
                    head.get("retry-after").and_then(|seconds| seconds.parse().ok()).unwrap_or(1).min(60);
                Err(Failure {
                    retry_after: Some(Duration::from_secs(seconds)),
                    ..Cause::Overloaded.because(said(status))
                })
            }
            status => Err(Cause::ServerError.because(said(status))),
        }
    }

    /// Resolves when waiting any longer is pointless.
    async fn watchdog(&self) -> Failure {
        let (start, limit) = (Instant::now(), self.settings.config.first_token_timeout);
        while let Some(left) = limit.0.checked_sub(start.elapsed()) {
            tokio::time::sleep(left.min(Duration::from_secs(1))).await;
            if self.sending.may_leave_silent_replica
                && self.assignment.replica.seems_frozen()
                && !self.assignment.replica.is_available()
            {
                return Cause::Frozen.because("it has stopped answering.");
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

fn broken(error: &io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::InvalidData => Cause::BadResponse.because("its answer was not valid HTTP."),
        _ => Cause::ConnectionClosed.because("it closed the connection before the first token."),
    }
}
