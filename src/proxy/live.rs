//! An answer that a replica is still giving, with everything that is held for it. However it ends,
//! dropping it settles the scheduler, the tenant and the record with what was seen.

use std::pin::Pin;
use std::time::{Duration, Instant};

use tokio::time::Sleep;

use super::Notes;
use super::attempt::Upstream;
use super::call::Call;
use super::relay::{Reply, Rest};
use crate::api::json::Json;
use crate::api::{ApiError, Code, Endpoint, Watcher};
use crate::api::{ReplyEnd, ReplyHead};
use crate::config::Time;
use crate::fleet::Assignment;
use crate::schedule::Outcome;
use crate::tenant::{Permit, TokenUsage};
use crate::upstream::Connection;

pub(super) struct Live {
    /// `None` once it has gone back to the pool.
    connection: Option<Connection>,
    assignment: Assignment,
    permit: Option<Permit>,
    notes: Notes,
    watcher: Watcher,
    endpoint: Endpoint,
    choices: u32,
    form: Form,
    storable: bool,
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

impl Live {
    pub fn begin(call: &Call, upstream: Upstream, permit: Option<Permit>) -> Reply {
        let Upstream { assignment, connection, head, watcher, first, broken } = upstream;
        let form = match head.status {
            300.. => Form::Rejection,
            _ if head.events => Form::Events,
            _ => Form::Document {
                length: first.len(),
                tail: first[first.len().saturating_sub(TAIL_BYTES)..].to_vec(),
            },
        };
        if head.status < 300 {
            call.notes.lock().timeline.mark_first_token();
        }
        if head.events && call.streamed {
            assignment.job.first_token();
        }
        let (now, ended) = (Instant::now(), broken || connection.is_done() || watcher.terminator.is_some());
        let mut live = Self {
            connection: Some(connection),
            stall_timeout: assignment.job.pool().settings().config.stall_timeout,
            assignment,
            permit,
            notes: call.notes.clone(),
            watcher,
            endpoint: call.scan.endpoint,
            choices: call.choices,
            form,
            storable: call.cache_key.is_some()
                && head.status == 200
                && !head.get("cache-control").is_some_and(|rules| rules.contains("no-store")),
            stall_timer: None,
            heard: now,
            first: now,
            latest: now,
            reported: now,
            latest_wait: Duration::ZERO,
            longest_stall: Duration::ZERO,
            held_up: Duration::ZERO,
        };
        let rest =
            if ended { Rest::Ended(live.end(broken.then(cut_short))) } else { Rest::Live(Box::new(live)) };
        Reply {
            head: ReplyHead { status: head.status, headers: head.passed.into(), events: head.events },
            first: first.into(),
            rest,
        }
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
                    _ => break Some(stalled(self.stall_timeout)),
                },
            };
            heard = Instant::now();
            if read.is_err() || connection.is_done() || self.watcher.terminator.is_some() || !out.is_empty() {
                break read.err().map(|_| cut_short());
            }
        };
        let ended = failure.is_some() || connection.is_done() || self.watcher.terminator.is_some();
        if connection.is_done() {
            self.watcher.close(out);
        }
        self.assignment.replica.progressed(heard);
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
            self.assignment.job.progress(self.watcher.events);
        }
    }

    /// Decides how the answer ended. `failure` is what went wrong with the connection, if anything.
    fn end(&mut self, failure: Option<ApiError>) -> ReplyEnd {
        let (watcher, is_events) = (&mut self.watcher, matches!(self.form, Form::Events));
        let (terminator, report) = (watcher.terminator.take(), &watcher.report);
        let finished = report.finished >= self.choices || !self.endpoint.generates();
        // SDKs take a silent end for success, so anything short of a real one becomes an error event.
        let failure = match (&terminator, failure) {
            _ if report.error.is_some() => None,
            _ if report.aborted && is_events => {
                Some(Code::ReplicaFailed.because("The engine aborted this answer. Send the request again."))
            }
            (None, None) if is_events && !finished => Some(cut_short()),
            (None, failure) => failure,
            (Some(_), _) => None,
        };
        let code = match self.form {
            Form::Rejection => Some("replica_rejected"),
            _ => failure
                .as_ref()
                .map(|error| error.code)
                .or(report.error.as_ref().map(|_| Code::ReplicaFailed))
                .map(Code::name),
        };
        let is_readable = is_events || report.is_object;
        let complete = self.storable && code.is_none() && finished && !report.aborted && is_readable;
        if code.is_none() && self.assignment.job.finish.outcome == Outcome::Interrupted {
            self.assignment.job.finish.outcome = Outcome::Completed;
        }
        let (pool, replica) = (self.assignment.job.pool(), &self.assignment.replica);
        match (code, &failure) {
            (None, _) => pool.update_health(replica, |health| health.success()),
            (_, Some(_)) if !report.aborted => {
                pool.update_health(replica, |health| health.fault(Instant::now()))
            }
            _ => (),
        }
        if let Some(mut connection) = self.connection.take() {
            // One that came all at once has just been measured.
            if is_events && self.stall_timer.is_some() {
                connection.measure(&mut self.notes.lock().replica_link);
            }
            // After a failure the replica may still be generating, and only closing stops it.
            if code.is_none() || connection.is_done() {
                replica.connections.release(connection);
            }
        }
        let terminator = failure.map(|error| error.event(self.endpoint)).or(terminator).unwrap_or_default();
        ReplyEnd { terminator: terminator.into(), takes_comment: !watcher.has_ids, failure: code, complete }
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        let (report, events) = (&mut self.watcher.report, self.watcher.events);
        let mut estimated_output = events;
        if let (Form::Document { length, tail }, None) = (&self.form, report.usage.prompt) {
            if let Some(at) = memchr::memmem::rfind(tail, b"\"usage\":") {
                report.usage.read(Json(&tail[at + 8..]));
            }
            estimated_output = if self.endpoint.generates() { (length / BYTES_PER_TOKEN) as u32 } else { 0 };
        }
        let (mut usage, finish) = (report.usage, &mut self.assignment.job.finish);
        // A stream that was cut short may have reported only the output that it had at its start.
        usage.output.take_if(|output| finish.outcome != Outcome::Completed && *output < events);
        (finish.prompt_tokens, finish.cached_tokens, finish.output_tokens) =
            (usage.prompt, usage.cached, usage.output);
        finish.events = events;
        if let Some(permit) = &mut self.permit {
            permit.used = match self.form {
                Form::Rejection => TokenUsage::default(),
                _ => TokenUsage {
                    prompt: usage.prompt.unwrap_or(permit.used.prompt),
                    cached: usage.cached.unwrap_or(0),
                    output: usage.output.unwrap_or(estimated_output.min(permit.max_output())),
                    exact: finish.outcome == Outcome::Completed && usage.prompt.is_some(),
                },
            };
        }
        let mut record = self.notes.lock();
        (record.usage, record.engine, record.events) = (usage, report.engine, events);
        record.conditions.absorb(self.assignment.replica.conditions());
        if events > 1 {
            record.decode = Some((self.latest - self.first).saturating_sub(self.held_up));
            record.stall = Some(self.longest_stall);
        }
    }
}

fn cut_short() -> ApiError {
    Code::ReplicaFailed.because("The replica's answer broke off before its end. Send the request again.")
}

fn stalled(limit: Time) -> ApiError {
    Code::Timeout
        .because(format!("The replica sent nothing for stall_timeout ({limit}). Send the request again."))
}
