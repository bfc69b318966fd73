//! One request and its client: the head of the answer, and the one way in which the request ends.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use bytes::Bytes;

use super::abort::Abort;
use super::downstream::Downstream;
use super::downstream::response_head::{self, HeadWriter};
use super::forward::refusal;
use super::gateway::Gateway;
use super::header_lines::{line, text};
use super::record_guard::SharedRecord;
use super::request::body::Body;
use super::request::encoding::Encoding;
use super::request::{Arrival, PreparedRequest, RequestOptions};
use super::{auth, keepalive_event};
use crate::api::{ApiError, Code, Endpoint};
use crate::cache::{Followed, SharedStage, Stage};
use crate::config::Config;
use crate::observe::{self, CacheResult, EndedBy, Outcome, Phase, Record, Timeline, TraceContext};
use crate::process::{Admission, Counted, Held};
use crate::tenant::{Caller, Denied, Intent, Permit, QuotaRequest, Seat, Tenant};

pub struct Responder<'a> {
    pub gateway: &'a Arc<Gateway>,
    pub downstream: &'a mut Downstream,
    pub config: Arc<Config>,
    pub record: SharedRecord,
    pub cors_allowed: bool,
    pub hide_timing: bool,
    /// For a request that makes no call of its own.
    pub permit: Option<Permit>,
    /// The stage of its own call, or of the one that it has joined.
    pub awaited: Option<SharedStage>,
    /// That call, if it runs in a task of its own.
    pub followed: Option<Followed>,
    pub arrived: Instant,
    pub streamed: bool,
    /// Once the answer has begun as events: whether the last write ended in the middle of one.
    pub inside_event: Option<bool>,
    /// What its client needs beside a comment to stay. Usually nothing.
    pub keepalive_event: &'static [u8],
    /// Decides how errors are spelled.
    pub endpoint: Endpoint,
    /// The status that has been sent.
    status: Option<u16>,
    /// Header lines that go on the answer, whatever it turns out to be.
    lines: Vec<u8>,
    limit_lines: Vec<u8>,
    in_flight: Counted,
    seat: Option<Seat>,
    admission: Option<Admission>,
}

/// What is left to do for the client once the request is settled.
pub enum LastWrite {
    Send(Option<HeadWriter>, Bytes),
    /// Break the transfer off, so that the client cannot take it for whole.
    Break,
}

/// What a request costs beside its body and its answer: its state, and buffers for a read and a write.
const REQUEST_BYTES: usize = 80 << 10;

/// A last write goes out with its request's seat given back, so that a client that has seen the end finds it free. Of
/// one that may have to wait for the client, only this much does.
const TAIL: usize = 64;

/// A socket takes this much without waiting. An HTTP/2 client can hold up less, by granting no window.
const UNBLOCKED_WRITE: usize = 64 << 10;
const UNBLOCKED_HTTP2_WRITE: usize = 4 << 10;

const MAX_REQUEST_ID: usize = 128;
const MAX_REMOVED_NAMES: usize = 16;

impl<'a> Responder<'a> {
    pub fn begin(
        gateway: &'a Arc<Gateway>,
        downstream: &'a mut Downstream,
        arrived: Instant,
        first: bool,
    ) -> Self {
        let config = gateway.config.load_full();
        downstream.write_timeout = config.server.write_timeout.0;
        let request = downstream.request().ok();
        let header = |name: &str| request.and_then(|request| request.headers.get(name)).map(text);
        let is_plain = |id: &&str| (1..=MAX_REQUEST_ID).contains(&id.len()) && !id.contains(char::is_control);
        let id = header("x-request-id").filter(is_plain).map_or_else(new_id, str::to_owned);
        let mut lines = Vec::with_capacity(64);
        line(&mut lines, "x-request-id", &id);
        let sample = config.tracing.as_ref().map_or(0.0, |tracing| tracing.sample.unwrap_or(1.0));
        let mut record = Record {
            id,
            trace: TraceContext::new(header("traceparent"), sample),
            timeline: Timeline::starting(arrived),
            client_start: header("x-request-start").and_then(observe::parse_request_start),
            address: downstream.address(),
            ..Record::default()
        };
        if let Some(request) = request.filter(|_| config.tracing.is_some() && record.trace.sampled) {
            let state = header("tracestate").filter(|_| record.trace.parent.is_some());
            record.span =
                Some(Box::new(observe::SpanDetails::new(request.method.as_str(), request.uri.path(), state)));
        }
        record.client_link.handshake = downstream.handshake.filter(|_| first);
        let cors_allowed =
            request.is_some_and(|request| response_head::cors_lines(request, &config, &mut lines));
        Self {
            record: SharedRecord::new(record, Some(&gateway.observer)),
            gateway,
            downstream,
            config,
            cors_allowed,
            hide_timing: false,
            permit: None,
            awaited: None,
            followed: None,
            arrived,
            streamed: false,
            inside_event: None,
            keepalive_event: b"",
            endpoint: Endpoint::default(),
            status: None,
            lines,
            limit_lines: Vec::new(),
            in_flight: gateway.observer.status.requests.count(),
            seat: None,
            admission: None,
        }
    }

    pub fn note_endpoint(&mut self, endpoint: Endpoint) {
        self.endpoint = endpoint;
        if let Ok(request) = self.downstream.request() {
            self.keepalive_event = keepalive_event::for_client(endpoint, &request.headers);
        }
        self.record.lock().endpoint = Some(endpoint);
    }

    /// Adds a header to the answer, whatever that turns out to be.
    pub fn add_header(&mut self, name: &str, value: &str) {
        line(&mut self.lines, name, value);
    }

    pub async fn identify(&mut self) -> Result<Arc<Tenant>, Abort> {
        let headers = &self.downstream.request()?.headers;
        let Caller { tenant, key } = match auth::identify(headers, &self.gateway.tenants).await {
            Ok(caller) => caller,
            Err(denied) => {
                // The log then shows which expired keys are still in use.
                if let Denied::ExpiredKey { label, .. } = &denied {
                    self.record.lock().key = Some(label.clone());
                }
                return Err(Code::InvalidApiKey.because(denied.to_string()).into());
            }
        };
        self.hide_timing = tenant.config.hide_timing;
        let mut record = self.record.lock();
        record.tenant = Some(tenant.name.clone());
        record.key = key;
        Ok(tenant)
    }

    pub fn note_targets(&mut self, options: &RequestOptions) {
        self.downstream.deadline = options.timeout.map(|timeout| self.arrived + timeout);
        let mut record = self.record.lock();
        record.class = options.class.clone();
        record.timeout = options.timeout;
        // A count has no tokens to be on time with, and would flatter its class's objective.
        if self.endpoint.only_counts() {
            return;
        }
        record.ttft_target = options.ttft;
        record.tpot_target = options.tpot;
        record.class_targets = options.class_targets;
    }

    /// Ends the upload.
    pub fn arrival(
        &self,
        path: Cow<'static, str>,
        tenant: Arc<Tenant>,
        options: RequestOptions,
        body: Body,
    ) -> Arrival {
        self.record.lock().timeline.enter(Phase::Gateway);
        Arrival {
            gateway: self.gateway.clone(),
            record: self.record.clone(),
            arrived: self.arrived,
            endpoint: self.endpoint,
            path,
            tenant,
            options,
            body,
        }
    }

    pub fn note_request(&mut self, request: &PreparedRequest) {
        self.awaited = Some(request.stage.clone());
        self.streamed = request.streamed;
        let removed = &request.options.removed;
        if !removed.is_empty() {
            line(
                &mut self.lines,
                "x-hopwise-removed",
                removed[..removed.len().min(MAX_REMOVED_NAMES)].join(", "),
            );
        }
        if let Some(side) = request.destination.side.as_ref().filter(|_| !self.endpoint.only_counts()) {
            self.record.score_for(side.clone());
        }
        let mut record = self.record.lock();
        record.model = Some(request.quota.model.clone());
        record.pool = Some(request.destination.pool.name.clone());
        record.streamed = request.streamed;
        record.cache = self.config.cache.as_ref().map(|_| CacheResult::Bypass);
    }

    /// Passes those of the tenant's limits that need no body.
    pub async fn take_seat(&mut self, tenant: &Arc<Tenant>, intent: Intent) -> Result<(), ApiError> {
        let seat = tenant.enter(intent).await.map_err(|refused| {
            let (error, status) = *refused;
            response_head::limit_lines(status, &mut self.limit_lines);
            error
        })?;
        self.seat = Some(seat);
        Ok(())
    }

    /// Takes the connection, and the memory that any request needs, from the tenant's share. Returns that memory.
    pub async fn admit(&mut self, tenant: &Tenant) -> Result<&Held, ApiError> {
        let admission = self.downstream.open.admit(&tenant.share, REQUEST_BYTES).await?;
        Ok(&self.admission.insert(admission).memory)
    }

    /// Passes the tenant's rate limits, and notes what is left of them.
    pub async fn reserve(&mut self, quota: QuotaRequest) -> Result<Permit, Abort> {
        let (permit, status) = self.seat.as_mut().ok_or(Abort::Internal)?.admit(quota).await;
        self.limit_lines.clear();
        response_head::limit_lines(status, &mut self.limit_lines);
        let permit = permit?;
        self.record.lock().booked_as = Some(permit.booked_as());
        Ok(permit)
    }

    /// Counts `bytes` that are kept until the client has taken them.
    pub fn hold_output(&mut self, bytes: usize) {
        if let Some(admission) = &mut self.admission {
            admission.memory.set(REQUEST_BYTES + bytes);
        }
    }

    /// Where the call that it waits for stands.
    pub fn stage(&self) -> Stage {
        self.awaited.as_ref().map_or(Stage::Queued, SharedStage::get)
    }

    /// The head of the answer, with the `passed` lines of a replica's.
    pub fn head(
        &mut self,
        status: u16,
        length: Option<usize>,
        passed: &[u8],
        events: bool,
        stored: bool,
    ) -> HeadWriter {
        self.status = Some(status);
        self.downstream.keep_alive &= !self.gateway.observer.status.draining.load(Relaxed);
        let mut head = HeadWriter::new(status, length);
        let mut record = self.record.lock();
        self.downstream.measure(&mut record.client_link);
        let out = head.lines();
        if self.limit_lines.is_empty() {
            out.extend_from_slice(passed);
        } else {
            // The tenant's limits replace any that the replica states.
            let lines = passed.split_inclusive(|byte| *byte == b'\n');
            out.extend(lines.filter(|line| !line.starts_with(b"x-ratelimit-")).flatten());
        }
        // An error, which has nothing passed, gets its date with the rest of its lines.
        if !passed.is_empty() && !passed.split(|byte| *byte == b'\n').any(|line| line.starts_with(b"date:")) {
            response_head::date_line(out);
        }
        out.extend_from_slice(&std::mem::take(&mut self.lines));
        out.extend_from_slice(&std::mem::take(&mut self.limit_lines));
        if self.endpoint.is_anthropic() {
            line(out, "request-id", &record.id);
        }
        if events {
            line(out, "x-accel-buffering", "no");
            self.inside_event = Some(false);
        }
        head.add_sources(&record, stored, &self.config);
        if !self.hide_timing {
            head.add_timing(&record, &self.config.server.name);
            head.add_route(&record, self.stage());
        }
        head
    }

    /// Stops the clock. `status` counts only if none has been sent.
    pub fn conclude(&mut self, status: u16, code: &'static str, by: EndedBy) {
        self.permit = None;
        let mut record = self.record.lock();
        record.timeline.end();
        record.outcome = Outcome { status: self.status.unwrap_or(status), code, by };
        if self.downstream.begun {
            record.blocked = Some(self.downstream.blocked);
            self.downstream.measure(&mut record.client_link);
        }
    }

    /// Ends the request. Its record goes before the last write, so that a client that has its answer finds
    /// it in the metrics.
    pub async fn settle(mut self, last_write: Result<LastWrite, Abort>) {
        let last_write = last_write.unwrap_or_else(|abort| self.fail(abort));
        if let Some(call) = self.followed.take() {
            call.await_end_if_deserted().await;
        }
        drop(self.record);
        drop(self.in_flight);
        let LastWrite::Send(mut head, mut body) = last_write else { return self.downstream.abort() };
        if body.len() > if self.downstream.is_http2() { UNBLOCKED_HTTP2_WRITE } else { UNBLOCKED_WRITE } {
            let most = body.split_to(body.len() - TAIL);
            if self.downstream.send(head.take(), &most, false).await.is_err() {
                return self.downstream.abort();
            }
        }
        drop(self.seat);
        let _ = self.downstream.send(head, &body, true).await;
    }

    fn fail(&mut self, abort: Abort) -> LastWrite {
        let Outcome { status, code, by } = match abort {
            Abort::Error(error) => return self.explain(&error),
            Abort::TimedOut => return self.explain(&self.timed_out()),
            Abort::ClientLeft => Outcome::default(),
            Abort::ClientStalled => Outcome { code: "client_stalled", ..Outcome::default() },
            Abort::Internal => Outcome::INTERNAL_ERROR,
        };
        self.conclude(status, code, by);
        LastWrite::Break
    }

    fn timed_out(&self) -> ApiError {
        match self.stage() {
            Stage::Held => Code::DeadlineUnreachable
                .because(format!("The request's timeout passed while it was queued. {}", refusal::HELD)),
            Stage::AwaitingReplica => Code::DeadlineUnreachable
                .because("The request's timeout passed while it waited for a replica to be started."),
            Stage::Queued if !self.downstream.begun => Code::DeadlineUnreachable
                .because("The request's timeout passed before a replica had room for it."),
            _ => Code::Timeout
                .because("The request's own timeout passed (x-hopwise-timeout-ms, or its class's timeout)."),
        }
    }

    /// Tells the client why its request ends: by a status if it has had none, or else by an event.
    fn explain(&mut self, error: &ApiError) -> LastWrite {
        let is_replicas = matches!(error.code, Code::ReplicaFailed | Code::ReplicaUnavailable);
        let by = if is_replicas { EndedBy::Replica } else { EndedBy::Gateway };
        self.conclude(error.code.status(), error.code.name(), by);
        self.record.lock().error = error.for_the_record();
        if !self.downstream.begun {
            let body = error.body(self.endpoint);
            if error.code == Code::UnsupportedEncoding {
                self.add_header("accept-encoding", Encoding::ACCEPTED);
            }
            if by == EndedBy::Replica {
                self.record.lock().cache = None;
            }
            let mut head = self.head(error.code.status(), Some(body.len()), b"", false, false);
            head.add_error(error, &self.config.server.name);
            return LastWrite::Send(Some(head), body.into());
        }
        let Some(inside_event) = self.inside_event else { return LastWrite::Break };
        let mut body = Vec::new();
        if inside_event {
            body.extend_from_slice(self.endpoint.event_end());
        } else if self.stage() == Stage::Held && !self.hide_timing {
            // Its head went out with only the start of the hold in it.
            body.extend_from_slice(b": server-timing ");
            self.record.lock().write_timing(&mut body);
            body.push(b'\n');
        }
        body.extend(error.event(self.endpoint));
        LastWrite::Send(None, body.into())
    }
}

fn new_id() -> String {
    let mut id = *b"req-000000000000000000000000";
    let _ = hex::encode_to_slice(&fastrand::u128(..).to_le_bytes()[..12], &mut id[4..]);
    String::from_utf8_lossy(&id).into_owned()
}
