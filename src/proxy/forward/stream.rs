//! The rest of one replica's response, after its first output.

use std::pin::Pin;
use std::time::{Duration, Instant};

use tokio::time::Sleep;

use super::attempt::StartedResponse;
use super::outcome::{Cause, Outcome};
use super::settle::{Attempt, Output};
use crate::api::{ApiError, Code, Endpoint, ReplyEnd, ReplyHead, UsageFinder, Watcher};
use crate::cache;
use crate::config::Time;
use crate::process::{Held, Resource};
use crate::proxy::request::PreparedRequest;
use crate::upstream::{Connection, MAX_READ};

/// Dropping it settles its attempt with what was seen.
pub(super) struct UpstreamStream {
    pub attempt: Attempt,
    pub watcher: Watcher,
    /// When its latest output came.
    pub latest: Instant,
    /// When next to look whether it should leave its replica. `None` if it cannot.
    pub check_at: Option<Instant>,
    /// `None` once it has gone back to the pool.
    connection: Option<Connection>,
    endpoint: Endpoint,
    choices: u32,
    form: Form,
    storable: bool,
    /// For a long event, from its start until the client has taken it.
    memory: Held,
    /// Its own client may cancel it, through another request.
    is_background: bool,
    broken: bool,
    stall_timeout: Time,
    timer: Option<Pin<Box<Sleep>>>,
    /// When bytes last came, when the first output did, and when the scheduler was last told.
    heard: Instant,
    first: Instant,
    reported: Instant,
    /// The wait for the replica since its latest output. Comments do not end it, and the client's own time is no part of it.
    waited: Duration,
    longest_stall: Duration,
    /// How long the client has held the stream up, and whether it has since the scheduler was last told.
    held_up: Duration,
    was_held_up: bool,
}

enum Form {
    Events,
    /// One document, of which `length` bytes have passed. One that was not read whole is searched for its usage.
    Document {
        length: usize,
        finder: Option<Box<UsageFinder>>,
    },
    /// The replica refused the request, and has used nothing.
    Rejection,
}

pub(super) enum Step {
    More,
    /// It could go on, but would be better off on another replica.
    ShouldMove(Cause),
    /// With what went wrong with the connection, if anything.
    Over(Option<Cause>),
}

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Engines send their usage right after the finish reason. The chunk with that reason waits no longer for it.
const USAGE_WAIT: Duration = Duration::from_millis(100);

/// For charging an answer that reports no usage.
const BYTES_PER_TOKEN: usize = 4;

impl UpstreamStream {
    /// Also returns the head, and what has come of the body.
    pub fn begin(request: &PreparedRequest, response: StartedResponse) -> (ReplyHead, Vec<u8>, Self) {
        let StartedResponse { mut attempt, connection, head, mut watcher, mut first, broken, .. } = response;
        if broken || connection.is_done() {
            watcher.release(&mut first);
        }
        let form = match head.status {
            300.. => Form::Rejection,
            _ if head.events => Form::Events,
            _ => {
                let mut finder = (!watcher.report.is_object).then(Box::<UsageFinder>::default);
                if let Some(finder) = &mut finder {
                    finder.feed(&first, &mut watcher.report.usage);
                }
                Form::Document { length: first.len(), finder }
            }
        };
        if head.status < 300 {
            request.record.lock().timeline.mark_first_token();
            if head.events || !connection.is_done() {
                attempt.assignment.job.begin();
            }
        }
        let now = Instant::now();
        let stream = Self {
            stall_timeout: request.stall_timeout(
                &attempt.assignment.job.pool().settings().config,
                attempt.assignment.replica.dialect(),
            ),
            attempt,
            watcher,
            latest: now,
            check_at: None,
            connection: Some(connection),
            endpoint: request.scan.endpoint,
            choices: request.choices,
            form,
            storable: request.cache_key.is_some()
                && head.status == 200
                && cache::may_reuse(&head.passed, request.tenant.anonymous),
            memory: request.memory.sibling(Resource::Memory),
            is_background: request.scan.background(),
            broken,
            timer: None,
            heard: now,
            first: now,
            reported: now,
            waited: Duration::ZERO,
            longest_stall: Duration::ZERO,
            held_up: Duration::ZERO,
            was_held_up: false,
        };
        (ReplyHead { status: head.status, headers: head.passed.into(), events: head.events }, first, stream)
    }

    /// Whether there is more after what came with its first output.
    pub fn first_step(&self) -> Step {
        if self.broken { Step::Over(Some(Cause::ConnectionClosed)) } else { self.step() }
    }

    /// Waits for more and appends it to `out`.
    pub async fn next(&mut self, out: &mut Vec<u8>) -> Step {
        let began = Instant::now();
        if let Some(cause) = self.reason_to_move(began) {
            return Step::ShouldMove(cause);
        }
        if began - self.heard > PROGRESS_INTERVAL {
            self.held_up += began - self.heard;
            self.was_held_up = true;
            // What piled up meanwhile comes all at once, so that is left out as well.
            self.reported = began;
        }
        if self.count_unfinished_event(out) {
            return Step::More;
        }
        let events = self.watcher.events;
        let stall_at = began + self.stall_timeout.0.saturating_sub(self.waited);
        let mut until = self.check_at.map_or(stall_at, |at| at.min(stall_at));
        if self.watcher.awaits_usage() {
            until = until.min(began + USAGE_WAIT);
            self.timer = None;
        }
        let read = self.read(out, until).await;
        if read != Some(true) {
            self.watcher.release(out);
        }
        let now = Instant::now();
        self.heard = now;
        self.waited += now - began;
        if read == Some(true) {
            self.attempt.assignment.replica.progressed(now);
            if self.watcher.events > events || !matches!(self.form, Form::Events) {
                self.note_output(now);
            }
        }
        match (read, self.step()) {
            (Some(false), _) => Step::Over(Some(Cause::ConnectionClosed)),
            (_, Step::More) if self.waited >= self.stall_timeout.0 => Step::Over(Some(Cause::Stalled)),
            (_, step) => step,
        }
    }

    /// Decides how the response ended, and why if it failed. `failure` is what went wrong with the connection.
    pub fn end(&mut self, failure: Option<Cause>) -> (ReplyEnd, Option<Cause>) {
        let is_events = matches!(self.form, Form::Events);
        let terminator = self.watcher.terminator.take();
        let report = &self.watcher.report;
        let finished = report.finished >= self.choices || !self.endpoint.generates();
        // SDKs take a silent end for success, so anything short of a real one becomes an error event.
        let failure = match (&report.error, &terminator, failure) {
            (Some(error), ..) if [429, 503, 529].contains(&error.status) => Some(Cause::Overloaded),
            (Some(error), ..) if error.status < 500 => Some(Cause::Rejected),
            (Some(_), ..) => Some(Cause::ServerError),
            _ if report.aborted && is_events && !self.is_background => Some(Cause::Aborted),
            (_, None, None) if is_events && !finished => Some(Cause::ConnectionClosed),
            (_, None, failure) => failure,
            (_, Some(_), _) => None,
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
            if is_events && self.timer.is_some() {
                connection.measure(&mut self.attempt.bill.record().lock().replica_link);
            }
            // After a failure the replica may still be generating, and only closing stops it.
            if code.is_none() || connection.is_done() {
                self.attempt.assignment.replica.connections.release(connection);
            }
        }
        // The replica's own error event is passed on as it is.
        let error = error.filter(|_| report.error.is_none());
        let terminator = error
            .map(|error| error.event_of(self.endpoint, report.response_id.as_deref()))
            .or(terminator)
            .unwrap_or_default();
        let takes_comment = !self.watcher.has_ids && !self.endpoint.is_ollama();
        (ReplyEnd { terminator: terminator.into(), takes_comment, failure: code, complete }, failure)
    }

    /// Reads once. Says whether the connection held, or `None` if nothing came by `until`.
    async fn read(&mut self, out: &mut Vec<u8>, until: Instant) -> Option<bool> {
        let Some(connection) = &mut self.connection else { return Some(false) };
        let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(until.into())));
        loop {
            let take = |bytes: &[u8]| match &mut self.form {
                Form::Events => self.watcher.feed(bytes, out),
                Form::Rejection => out.extend_from_slice(bytes),
                Form::Document { length, finder } => {
                    out.extend_from_slice(bytes);
                    *length += bytes.len();
                    if let Some(finder) = finder {
                        finder.feed(bytes, &mut self.watcher.report.usage);
                    }
                }
            };
            // The timer is not moved for each event. When it fires, it is set to when it is really due.
            tokio::select! {
                biased;
                read = connection.read(take) => {
                    if connection.is_done() {
                        self.watcher.close(out);
                    }
                    return Some(read.is_ok());
                }
                () = &mut *timer => {
                    if until <= Instant::now() {
                        return None;
                    }
                    timer.as_mut().reset(until.into());
                }
            }
        }
    }

    /// Says whether there was no memory for it, so that it has been put in `out` as far as it has come.
    fn count_unfinished_event(&mut self, out: &mut Vec<u8>) -> bool {
        // It may grow in the next read, and is copied once it is whole.
        let wanted = if self.watcher.held() > MAX_READ { 3 * self.watcher.held() } else { 0 };
        if self.memory.try_grow(wanted) {
            self.memory.set(wanted);
            return false;
        }
        self.watcher.spill(out);
        true
    }

    fn step(&self) -> Step {
        let is_done = self.connection.as_ref().is_none_or(Connection::is_done);
        if is_done || self.watcher.terminator.is_some() { Step::Over(None) } else { Step::More }
    }

    fn reason_to_move(&mut self, now: Instant) -> Option<Cause> {
        *self.check_at.as_mut().filter(|at| **at <= now)? = now + CHECK_INTERVAL;
        let replica = &self.attempt.assignment.replica;
        if replica.seems_frozen() {
            return Some(Cause::Frozen);
        }
        replica.is_past_drain_deadline().then_some(Cause::Drained)
    }

    fn note_output(&mut self, now: Instant) {
        self.longest_stall = self.longest_stall.max(std::mem::take(&mut self.waited));
        self.latest = now;
        if now - self.reported >= PROGRESS_INTERVAL && matches!(self.form, Form::Events) {
            self.reported = now;
            self.attempt.bill.grow(self.watcher.events);
            if self.attempt.assignment.job.progress(now, self.watcher.events, self.was_held_up) {
                self.was_held_up = false;
            }
        }
    }

    fn error(&self, cause: Cause) -> ApiError {
        match cause {
            Cause::Stalled => Code::Timeout.because(format!(
                "The replica sent no output for stall_timeout ({}). Send the request again.",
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
        let (report, events) = (&self.watcher.report, self.watcher.events);
        let estimated_tokens = match self.form {
            Form::Document { .. } if !self.endpoint.generates() => 0,
            Form::Document { length, .. } => {
                // Most of a long document is not text, and no answer outgrows the context.
                let context = self.attempt.assignment.replica.context_tokens().unwrap_or(u32::MAX);
                u32::try_from(length / BYTES_PER_TOKEN)
                    .unwrap_or(u32::MAX)
                    .min(context.saturating_mul(self.choices))
            }
            _ => events,
        };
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
