//! The rest of an answer that a replica has begun.

use std::pin::Pin;
use std::time::{Duration, Instant};

use tokio::time::Sleep;

use super::attempt::StartedResponse;
use super::outcome::{Cause, Outcome};
use super::settle::{Attempt, Output};
use crate::api::json::Json;
use crate::api::{ApiError, Code, Endpoint, ReplyEnd, ReplyHead, Watcher};
use crate::config::Time;
use crate::proxy::request::PreparedRequest;
use crate::upstream::Connection;

/// Dropping it settles its attempt with what was seen.
pub struct UpstreamStream {
    /// `None` once it has gone back to the pool.
    connection: Option<Connection>,
    attempt: Attempt,
    watcher: Watcher,
    endpoint: Endpoint,
    choices: u32,
    form: Form,
    storable: bool,
    broken: bool,
    stall_timeout: Time,
    stall_timer: Option<Pin<Box<Sleep>>>,
    /// When bytes last came, when the first and the latest output did, and when the scheduler was last told.
    heard: Instant,
    first: Instant,
    latest: Instant,
    reported: Instant,
    latest_wait: Duration,
    longest_stall: Duration,
    /// How long the client has held the stream up, which is not the replica's doing.
    held_up: Duration,
}

enum Form {
    Events,
    /// One document, of which `length` bytes have passed. Usage comes last, so `tail` keeps the latest.
    Document {
        length: usize,
        tail: Vec<u8>,
    },
    /// The replica refused the request, and has used nothing.
    Rejection,
}

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const TAIL_BYTES: usize = 1024;

/// For charging an answer that reports no usage.
const BYTES_PER_TOKEN: usize = 4;

impl UpstreamStream {
    /// Also returns the head, and what has come of the body.
    pub fn begin(request: &PreparedRequest, response: StartedResponse) -> (ReplyHead, Vec<u8>, Self) {
        let StartedResponse { attempt, connection, head, watcher, first, broken } = response;
        let form = match head.status {
            300.. => Form::Rejection,
            _ if head.events => Form::Events,
            _ => Form::Document {
                length: first.len(),
                tail: first[first.len().saturating_sub(TAIL_BYTES)..].to_vec(),
            },
        };

        if head.status < 300 {
            request.record.lock().timeline.mark_first_token();
        }
        if head.events && request.streamed {
            attempt.assignment.job.first_token();
        }
        let now = Instant::now();
        let stream = Self {
            connection: Some(connection),
            stall_timeout: attempt.assignment.job.pool().settings().config.stall_timeout,
            attempt,
            watcher,
            endpoint: request.scan.endpoint,
            choices: request.choices,
            form,
            storable: request.cache_key.is_some()
                && head.status == 200
                && !head.get("cache-control").is_some_and(|rules| rules.contains("no-store")),
            broken,
            stall_timer: None,
            heard: now,
            first: now,
            latest: now,
            reported: now,
            latest_wait: Duration::ZERO,
            longest_stall: Duration::ZERO,
            held_up: Duration::ZERO,
        };

        (ReplyHead { status: head.status, headers: head.passed.into(), events: head.events }, first, stream)
    }

    /// The end, if all of the answer came with its first token.
    pub fn end_if_over(&mut self) -> Option<ReplyEnd> {
        let is_done = self.connection.as_ref().is_some_and(Connection::is_done);
        let is_over = self.broken || is_done || self.watcher.terminator.is_some();
        is_over.then(|| self.end(self.broken.then_some(Cause::ConnectionClosed)))
    }

    /// Waits for more and appends it to `out`. Returns the end with the last of it.
    pub async fn next(&mut self, out: &mut Vec<u8>) -> Option<ReplyEnd> {
        let connection = self.connection.as_mut()?;
        let (events, began) = (self.watcher.events, Instant::now());
        if began - self.heard > PROGRESS_INTERVAL {
            self.held_up += began - self.heard;
        }
        let mut heard = began;
        let timer =
            self.stall_timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(self.stall_timeout.0)));
        let failure = loop {
            let take = |bytes: &[u8]| match &mut self.form {
                Form::Events => self.watcher.feed(bytes, out),
                Form::Rejection => out.extend_from_slice(bytes),
                Form::Document { length, tail } => {
                    out.extend_from_slice(bytes);
                    *length += bytes.len();
                    tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
                    tail.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
                }
            };
            // The timer is not moved for each event. When it fires, it is set to when it is really due.
            let read = tokio::select! {
                biased;
                read = connection.read(take) => read,
                () = &mut *timer => match heard + self.stall_timeout.0 {
                    due if due > Instant::now() => {
                        timer.as_mut().reset(due.into());
                        continue;
                    }
                    _ => break Some(Cause::Stalled),
                },
            };
            heard = Instant::now();
            if read.is_err() || connection.is_done() || self.watcher.terminator.is_some() || !out.is_empty() {
                break read.err().map(|_| Cause::ConnectionClosed);
            }
        };
        let ended = failure.is_some() || connection.is_done() || self.watcher.terminator.is_some();
        if connection.is_done() {
            self.watcher.close(out);
        }
        self.attempt.assignment.replica.progressed(heard);
        self.note_output(events, began, heard);
        ended.then(|| self.end(failure))
    }

    fn note_output(&mut self, events_before: u32, began: Instant, now: Instant) {
        // Comments may come in a stall, so it is the time since the latest output less what the client took.
        self.latest_wait += now - began;
        self.heard = now;
        if self.watcher.events == events_before {
            return;
        }
        self.longest_stall = self.longest_stall.max(std::mem::take(&mut self.latest_wait));
        self.latest = now;
        if now - self.reported >= PROGRESS_INTERVAL && self.held_up.is_zero() {
            self.reported = now;
            self.attempt.assignment.job.progress(self.watcher.events);
        }
    }

    /// Decides how the answer ended. `failure` is what went wrong with the connection, if anything.
    fn end(&mut self, failure: Option<Cause>) -> ReplyEnd {
        let is_events = matches!(self.form, Form::Events);
        let terminator = self.watcher.terminator.take();
        let report = &self.watcher.report;
        let finished = report.finished >= self.choices || !self.endpoint.generates();
        // SDKs take a silent end for success, so anything short of a real one becomes an error event.
        let failure = match (&terminator, failure) {
            _ if report.error.is_some() => Some(Cause::ServerError),
            _ if report.aborted && is_events => Some(Cause::Aborted),
            (None, None) if is_events && !finished => Some(Cause::ConnectionClosed),
            (None, failure) => failure,
            (Some(_), _) => None,
        };
        let error = failure.map(|cause| self.error(cause));
        let code = if matches!(self.form, Form::Rejection) {
            Some("replica_rejected")
        } else {
            self.attempt.outcome = failure.map_or(Outcome::Answered, Outcome::Failed);
            error.as_ref().map(|error| error.code.name())
        };
        let is_readable = is_events || report.is_object;
        let complete = self.storable && code.is_none() && finished && !report.aborted && is_readable;
        if let Some(mut connection) = self.connection.take() {
            // One that came all at once has just been measured.
            if is_events && self.stall_timer.is_some() {
                connection.measure(&mut self.attempt.record.lock().replica_link);
            }
            // After a failure the replica may still be generating, and only closing stops it.
            if code.is_none() || connection.is_done() {
                self.attempt.assignment.replica.connections.release(connection);
            }
        }
        // The replica's own error event is passed on as it is.
        let error = error.filter(|_| report.error.is_none());
        let terminator = error.map(|error| error.event(self.endpoint)).or(terminator).unwrap_or_default();
        ReplyEnd {
            terminator: terminator.into(),
            takes_comment: !self.watcher.has_ids,
            failure: code,
            complete,
        }
    }

    fn error(&self, cause: Cause) -> ApiError {
        match cause {
            Cause::Stalled => Code::Timeout.because(format!(
                "The replica sent nothing for stall_timeout ({}). Send the request again.",
                self.stall_timeout
            )),
            Cause::Aborted => {
                Code::ReplicaFailed.because("The engine aborted this answer. Send the request again.")
            }
            _ => Code::ReplicaFailed
                .because("The replica's answer broke off before its end. Send the request again."),
        }
    }
}

impl Drop for UpstreamStream {
    fn drop(&mut self) {
        let (report, events) = (&mut self.watcher.report, self.watcher.events);
        let mut estimated_tokens = events;
        if let (Form::Document { length, tail }, None) = (&self.form, report.usage.prompt) {
            if let Some(at) = memchr::memmem::rfind(tail, b"\"usage\":") {
                report.usage.read(Json(&tail[at + 8..]));
            }
            estimated_tokens = if self.endpoint.generates() { (length / BYTES_PER_TOKEN) as u32 } else { 0 };
        }
        self.attempt.output = Some(Output {
            usage: report.usage,
            engine: report.engine,
            events,
            estimated_tokens,
            decode: (self.latest - self.first).saturating_sub(self.held_up),
            longest_stall: self.longest_stall,
        });
    }
}
