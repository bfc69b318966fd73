//! One attempt on one replica, up to its first token. The client has seen nothing yet, so whatever
//! goes wrong here can still be put right elsewhere.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Notes;
use super::call::Call;
use super::head::{line, line_with, number_line};
use super::rank::{self, Rejection};
use crate::api::json::Json;
use crate::api::{self, Edits, Watcher};
use crate::fleet::{Assignment, Replica, Settings};
use crate::observe::{FailedAttempt, Phase, TraceContext};
use crate::upstream::{ConnectError, Connection, UpstreamHead};

/// An answer that has begun.
pub(super) struct Upstream {
    pub assignment: Assignment,
    pub connection: Connection,
    pub head: UpstreamHead,
    pub watcher: Watcher,
    /// What is ready for the client.
    pub first: Vec<u8>,
    /// The connection broke just after the first token.
    pub broken: bool,
}

pub(super) struct Fault {
    pub replica: Arc<Replica>,
    /// One of a few names, for metrics and logs.
    pub cause: &'static str,
    /// For the client alone, since an engine's message may quote the prompt.
    pub detail: String,
    pub blame: Blame,
    /// The replica may have read the request.
    pub delivered: bool,
    pub timed_out: bool,
    /// When a replica that is full said to come back.
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blame {
    /// Nothing listens there.
    Down,
    Replica,
    /// Some engines answer a client's mistake with a 500, so this counts only if another replica serves the request.
    IfOthersSucceed,
    /// It is full, which is no sickness.
    Overload,
    /// It does not have the rank that the gateway named, and has done nothing.
    Rank(Rejection),
    Gateway,
}

/// How much of an answer is held back so that it can be checked and tried again. A longer one is
/// passed on as it comes.
const MAX_HELD: usize = 4 << 20;

pub(super) async fn attempt(
    call: &Call,
    mut assignment: Assignment,
    edits: &Edits,
    hide_usage: bool,
    notes: &Notes,
) -> Result<Upstream, Fault> {
    let attempt = Attempt {
        call,
        notes,
        edits,
        replica: assignment.replica.clone(),
        rank: assignment.rank,
        settings: assignment.job.pool().settings(),
    };
    let mut watcher = Watcher::new(call.scan.endpoint, hide_usage);
    let mut first = Vec::new();
    let begun = async {
        let (mut connection, mut head) = attempt.exchange().await?;
        let broken = attempt.await_output(&mut connection, &mut head, &mut watcher, &mut first).await?;
        Ok((connection, head, broken))
    };
    let begun = tokio::select! {
        biased;
        begun = begun => begun,
        fault = attempt.watchdog() => Err(fault),
    };
    assignment.job.finish.outcome = match &begun {
        Ok((_, head, _)) if head.status < 300 => crate::schedule::Outcome::Interrupted,
        Ok((_, head, _)) if head.status == 429 => crate::schedule::Outcome::Overloaded,
        Err(fault) if fault.blame == Blame::Overload => crate::schedule::Outcome::Overloaded,
        _ => crate::schedule::Outcome::Rejected,
    };
    let (mut connection, mut head, broken) = begun?;
    let mut record = notes.lock();
    connection.measure(&mut record.replica_link);
    record.conditions = assignment.replica.conditions();
    (record.upstream_timing, record.upstream_stamps) =
        (std::mem::take(&mut head.timing), std::mem::take(&mut head.stamps));
    Ok(Upstream { assignment, connection, head, watcher, first, broken })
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

struct Attempt<'a> {
    call: &'a Call,
    notes: &'a Notes,
    edits: &'a Edits,
    replica: Arc<Replica>,
    rank: Option<u32>,
    settings: Arc<Settings>,
}

impl Attempt<'_> {
    /// Sends the request and reads the head of the answer.
    async fn exchange(&self) -> Result<(Connection, UpstreamHead), Fault> {
        // A pooled connection may be closed just as it is used, and then nobody knows whether the request
        // was read. So one that must not be repeated gets a new connection, and so does every retry.
        let may_reuse = !self.call.scan.stores() && self.notes.lock().failed.is_empty();
        let mut pooled = may_reuse.then(|| self.replica.connections.checkout()).flatten();
        loop {
            let mut connection = match pooled.take() {
                Some(connection) => connection,
                None => Box::pin(self.connect()).await?,
            };
            // A replica may answer, with a 413 for one, and close before it has read everything.
            let _ = self.send(&mut connection).await;
            self.notes.lock().timeline.enter(Phase::Replica);
            match connection.head().await {
                Ok(head) => return Ok((connection, head)),
                Err(_) if connection.may_be_stale() => {
                    let mut record = self.notes.lock();
                    let took = record.timeline.fail_attempt();
                    record.failed.push(FailedAttempt {
                        replica: self.replica.name.clone(),
                        cause: "stale_connection",
                        took,
                    });
                }
                Err(error) => return Err(self.broken(&error)),
            }
        }
    }

    async fn connect(&self) -> Result<Connection, Fault> {
        self.notes.lock().timeline.enter(Phase::Connect);
        let connected = self
            .replica
            .connections
            .connect(&self.settings.client, || self.notes.lock().timeline.enter(Phase::Tls))
            .await;
        connected.map_err(|error| {
            let (cause, blame) = match error {
                ConnectError::Refused => ("connection_refused", Blame::Down),
                ConnectError::TimedOut => ("connect_timeout", Blame::Replica),
                ConnectError::Tls(_) => ("tls_failed", Blame::Replica),
                ConnectError::Exhausted => ("out_of_sockets", Blame::Gateway),
                ConnectError::Other(_) => ("connect_failed", Blame::Replica),
            };
            Fault { delivered: false, ..self.fault(cause, error.to_string(), blame) }
        })
    }

    async fn send(&self, connection: &mut Connection) -> io::Result<()> {
        let body = self.edits.apply(&self.call.scan);
        let head = self.request_head(body.iter().map(|piece| piece.len()).sum());
        let mut pieces: Vec<_> =
            [&head[..]].into_iter().chain(body.iter().map(|piece| &**piece)).map(IoSlice::new).collect();
        connection.send(&mut pieces).await
    }

    fn request_head(&self, length: usize) -> Vec<u8> {
        let (asked, mut head) = (&self.call.asked, Vec::with_capacity(768));
        let out = &mut head;
        self.replica.connections.write_head(
            "POST",
            self.call.path,
            &self.settings.client,
            &asked.credentials,
            out,
        );
        line(out, "content-type", "application/json");
        number_line(out, "content-length", length as u64);
        out.extend_from_slice(&asked.forwarded);
        rank::write_header(self.rank, out);
        let mut record = self.notes.lock();
        record.timeline.enter(Phase::Send);
        let elapsed = record.timeline.elapsed();
        line(out, "x-request-id", &record.id);
        line_with(out, "x-request-start", |out| record.write_request_start(elapsed, out));
        let config = self.call.gateway.config.load();
        // A span that is never exported must not stand between the caller's and the engine's.
        match (&config.tracing, record.trace.parent) {
            (Some(_), _) => line(out, "traceparent", record.trace.header()),
            (None, Some(span)) => line(out, "traceparent", TraceContext { span, ..record.trace }.header()),
            (None, None) => (),
        }
        line_with(out, "x-hopwise-timestamps", |out| {
            record.write_stamps(&asked.stamps, &config.server.name, out)
        });
        let left = |target: Option<Duration>| target.map(|target| target.saturating_sub(elapsed));
        for (name, time) in [
            // A deadline that a retry or an overflow has outlived would only get the request refused.
            ("x-hopwise-ttft-ms", left(asked.ttft).filter(|left| !left.is_zero())),
            ("x-hopwise-tpot-ms", asked.tpot),
            ("x-hopwise-timeout-ms", left(asked.timeout)),
        ] {
            time.inspect(|time| number_line(out, name, time.as_millis() as u64));
        }
        out.extend_from_slice(b"\r\n");
        head
    }

    /// Reads up to the first token, or the whole of an answer that is not a stream. Returns whether
    /// the connection broke after that token.
    async fn await_output(
        &self,
        connection: &mut Connection,
        head: &mut UpstreamHead,
        watcher: &mut Watcher,
        out: &mut Vec<u8>,
    ) -> Result<bool, Fault> {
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
            self.replica.progressed(Instant::now());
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
            return Err(self.broken(error));
        } else if connection.is_done() && ends_too_soon(head, watcher, out) {
            return Err(self.broken(&io::ErrorKind::UnexpectedEof.into()));
        }
        let said = |status| {
            format!(
                "it answered {status}: {}",
                api::error_message(out).unwrap_or_else(|| "no message".into())
            )
        };
        if head.status >= 400
            && let Some(rank) = self.rank
            && let Some(addressing) = &self.replica.dialect().addressing
            && let Some(rejection) = rank::rejection(out, rank, addressing.rejections)
        {
            let fault = self.fault("rank_rejected", said(head.status), Blame::Rank(rejection));
            return Err(Fault { delivered: false, ..fault });
        }
        match head.status {
            // The caller's key never reached it, so the caller must not be told that this is wrong.
            401 if !self.call.tenant.anonymous || self.settings.config.api_key.is_some() => Err(self.fault(
                "unauthorized",
                "it refused the pool's api_key; tell the operator.".into(),
                Blame::Replica,
            )),
            // A 501 is about the request: any replica of this kind would say the same.
            ..=499 | 501 => Ok(false),
            status if [503, 529, self.replica.dialect().overload].contains(&status) => {
                let seconds =
                    head.get("retry-after").and_then(|seconds| seconds.parse().ok()).unwrap_or(1).min(60);
                Err(Fault {
                    retry_after: Some(Duration::from_secs(seconds)),
                    ..self.fault("overloaded", said(status), Blame::Overload)
                })
            }
            status => Err(self.fault("server_error", said(status), Blame::IfOthersSucceed)),
        }
    }

    /// Resolves when waiting any longer is pointless.
    async fn watchdog(&self) -> Fault {
        let (start, limit) = (Instant::now(), self.settings.config.first_token_timeout);
        while let Some(left) = limit.0.checked_sub(start.elapsed()) {
            tokio::time::sleep(left.min(Duration::from_secs(1))).await;
            // Only once: an engine with one thread is just as silent while it works.
            if self.replica.seems_frozen()
                && !self.replica.is_available()
                && self.notes.lock().failed.iter().all(|attempt| attempt.cause != "frozen")
            {
                return self.fault("frozen", "it has stopped answering.".into(), Blame::Replica);
            }
        }
        let detail = format!("it sent no token within first_token_timeout ({limit}).");
        Fault { timed_out: true, ..self.fault("first_token_timeout", detail, Blame::IfOthersSucceed) }
    }

    fn broken(&self, error: &io::Error) -> Fault {
        match error.kind() {
            io::ErrorKind::InvalidData => {
                self.fault("bad_response", "its answer was not valid HTTP.".into(), Blame::Replica)
            }
            _ => self.fault(
                "connection_closed",
                "it closed the connection before the first token.".into(),
                Blame::IfOthersSucceed,
            ),
        }
    }

    fn fault(&self, cause: &'static str, detail: String, blame: Blame) -> Fault {
        Fault {
            replica: self.replica.clone(),
            cause,
            detail,
            blame,
            delivered: true,
            timed_out: false,
            retry_after: None,
        }
    }
}
