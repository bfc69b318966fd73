//! One request and its client: what is known so far, and the one way in which it ends.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;

use super::asked::{Asked, text};
use super::call::Call;
use super::client::Client;
use super::head::{self, Head, line};
use super::{Ending, Gateway, Notes, refusal};
use crate::api::{ApiError, Code, Endpoint};
use crate::cache::{SharedStage, Stage};
use crate::config::Config;
use crate::fleet::{Sample, Side};
use crate::observe::{self, CacheResult, EndedBy, Outcome, Record, Timeline, TraceContext};
use crate::process::Held;
use crate::tenant::{Permit, QuotaRequest, Tenant};

pub(super) struct Exchange<'a> {
    pub gateway: &'a Arc<Gateway>,
    pub client: &'a mut Client,
    pub config: Arc<Config>,
    pub notes: Notes,
    /// Header lines that go on the answer, whatever it turns out to be.
    pub lines: Vec<u8>,
    pub cors_allowed: bool,
    pub hide_timing: bool,
    /// For a request that makes no call of its own.
    pub permit: Option<Permit>,
    /// The stage of its own call, or of the one that it has joined.
    pub awaited: Option<SharedStage>,
    /// When it arrived, if it asks for a stream.
    pub stream_arrived: Option<Instant>,
    /// Once the answer has begun as events: whether the last write ended in the middle of one.
    pub inside_event: Option<bool>,
    limit_lines: Vec<u8>,
    side: Option<Side>,
    /// `None` once the record is published.
    counted: Option<Held>,
}

const MAX_REQUEST_ID: usize = 128;

impl<'a> Exchange<'a> {
    pub fn begin(gateway: &'a Arc<Gateway>, client: &'a mut Client, start: Instant, first: bool) -> Self {
        let config = gateway.config.load_full();
        client.write_timeout = config.server.write_timeout.0;
        let request = client.request().ok();
        let header = |name: &str| request.and_then(|request| request.headers.get(name)).map(text);
        let is_plain = |id: &&str| (1..=MAX_REQUEST_ID).contains(&id.len()) && !id.contains(char::is_control);
        let id = header("x-request-id").filter(is_plain).map_or_else(new_id, str::to_owned);
        let mut lines = Vec::with_capacity(64);
        line(&mut lines, "x-request-id", &id);
        let sample = config.tracing.as_ref().map_or(0.0, |tracing| tracing.sample.unwrap_or(1.0));
        let mut record = Record {
            id,
            trace: TraceContext::new(header("traceparent"), sample),
            timeline: Timeline::starting(start),
            client_start: header("x-request-start").and_then(observe::parse_request_start),
            address: client.address(),
            ..Record::default()
        };
        record.client_link.handshake = client.handshake.filter(|_| first);
        let cors_allowed = request.is_some_and(|request| head::cors_lines(request, &config, &mut lines));
        Self {
            notes: Arc::new(Mutex::new(record)),
            counted: Some(gateway.observer.status.requests.hold(1)),
            gateway,
            client,
            config,
            lines,
            cors_allowed,
            hide_timing: false,
            permit: None,
            awaited: None,
            stream_arrived: None,
            inside_event: None,
            limit_lines: Vec::new(),
            side: None,
        }
    }

    pub fn check_room(&self) -> Result<(), ApiError> {
        match self.client.turned_away {
            true => Err(Code::QueueFull.because(
                "The gateway has all the connections that max_connections allows. Try again shortly.",
            )),
            false => Ok(()),
        }
    }

    pub fn identify(&mut self) -> Result<Arc<Tenant>, Ending> {
        let headers = &self.client.request()?.headers;
        let bearer = headers.get(http::header::AUTHORIZATION).and_then(|value| text(value).split_once(' '));
        let bearer =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key.trim());
        let keys = [bearer, headers.get("x-api-key").map(text)];
        let tenant =
            self.gateway.tenants.identify(keys.into_iter().flatten().map(str::as_bytes)).ok_or_else(
                || {
                    Code::InvalidApiKey.because(match keys {
                    [None, None] => {
                        "An API key is needed: send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
                    }
                    _ => "This API key is not known. Ask the gateway's operator for one.",
                })
                },
            )?;
        self.hide_timing = tenant.config.hide_timing;
        self.notes.lock().tenant = Some(tenant.name.clone());
        Ok(tenant)
    }

    pub fn note_targets(&mut self, asked: &Asked) {
        let mut record = self.notes.lock();
        (record.class, record.ttft_target, record.tpot_target) =
            (asked.class.clone(), asked.ttft, asked.tpot);
        self.client.deadline = asked.timeout.map(|timeout| record.timeline.start + timeout);
    }

    pub fn note_call(&mut self, call: &Call) {
        let mut record = self.notes.lock();
        (record.model, record.pool) = (Some(call.need.model.clone()), Some(call.route.pool.name.clone()));
        record.streamed = call.streamed;
        record.cache = self.config.cache.as_ref().map(|_| CacheResult::Bypass);
        self.side = call.route.side.clone();
        self.awaited = Some(call.stage.clone());
        self.stream_arrived = call.streamed.then_some(call.arrived);
        if !call.asked.removed.is_empty() {
            line(
                &mut self.lines,
                "x-hopwise-removed",
                call.asked.removed[..call.asked.removed.len().min(16)].join(", "),
            );
        }
    }

    /// Passes the tenant's limits, and notes what is left of them.
    pub async fn admit(&mut self, tenant: &Arc<Tenant>, need: QuotaRequest) -> Result<Permit, ApiError> {
        let (permit, standing) = tenant.admit(need).await;
        self.limit_lines.clear();
        head::limit_lines(standing, &mut self.limit_lines);
        permit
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
    ) -> Head {
        let mut head = Head::new(status, length);
        let mut record = self.notes.lock();
        record.outcome.status = status;
        self.client.keep_alive &= !self.gateway.observer.status.draining.load(Relaxed);
        self.client.measure(&mut record.client_link);
        let out = head.lines();
        match self.limit_lines.is_empty() {
            true => out.extend_from_slice(passed),
            // The tenant's limits replace any that the replica states.
            false => out.extend(
                passed
                    .split_inclusive(|byte| *byte == b'\n')
                    .filter(|line| !line.starts_with(b"x-ratelimit-"))
                    .flatten(),
            ),
        }
        out.extend_from_slice(&std::mem::take(&mut self.lines));
        out.extend_from_slice(&std::mem::take(&mut self.limit_lines));
        if record.endpoint == Some(Endpoint::Messages) {
            line(out, "request-id", &record.id);
        }
        if events {
            line(out, "x-accel-buffering", "no");
            self.inside_event = Some(false);
        }
        if let Some(pool) = record.pool.as_deref().filter(|_| record.overflowed) {
            line(out, "x-hopwise-overflow", pool);
        }
        if let Some(result) =
            record.cache.filter(|_| record.outcome.by != EndedBy::Gateway || record.outcome.is_ok())
        {
            head.add_cache_status(result, stored, &self.config);
        }
        if !self.hide_timing {
            head.add_timing(&record, &self.config.server.name);
            head.add_route(&record, self.stage());
        }
        head
    }

    /// Stops the clock. `status` counts only if none has been sent.
    pub fn conclude(&mut self, status: u16, code: &'static str, by: EndedBy) {
        self.permit = None;
        let mut record = self.notes.lock();
        record.timeline.end();
        record.outcome =
            Outcome { status: if self.client.begun { record.outcome.status } else { status }, code, by };
        if self.client.begun {
            record.blocked = Some(self.client.blocked);
            self.client.measure(&mut record.client_link);
        }
    }

    /// Publishes the record. It goes before the last write, so that a client that has its answer
    /// finds it in the metrics.
    pub fn publish(&mut self) {
        let Some(_counted) = self.counted.take() else { return };
        let record = match Arc::get_mut(&mut self.notes) {
            Some(notes) => std::mem::take(notes.get_mut()),
            None => self.notes.lock().clone(),
        };
        let failed = record.outcome.is_failure() || record.overflowed;
        if let Some(side) =
            self.side.take().filter(|_| failed || (record.outcome.is_ok() && record.route.is_some()))
        {
            let ttft = record.timeline.first_token.filter(|_| record.streamed);
            side.score(Sample { failed, times: [ttft, record.tpot(), record.timeline.total] });
        }
        self.gateway.observer.publish(record);
    }

    /// Ends the request short of a whole answer, and tells the client why if it is still there.
    pub async fn fail(&mut self, ending: Ending) {
        let endpoint = self.notes.lock().endpoint.unwrap_or_default();
        let is_held = self.stage() == Stage::Held;
        let error = match ending {
            Ending::Error(error) => error,
            Ending::TimedOut if is_held => Code::DeadlineUnreachable
                .because(format!("The request's timeout passed while it was queued. {}", refusal::HELD)),
            Ending::TimedOut if self.client.begun || self.stage() == Stage::Dispatched => Code::Timeout
                .because("The request's own timeout passed (x-hopwise-timeout-ms, or its class's timeout)."),
            Ending::TimedOut => Code::DeadlineUnreachable
                .because("The request's timeout passed before a replica had room for it."),
            Ending::ClientLeft | Ending::ClientStalled => {
                let code =
                    if matches!(ending, Ending::ClientLeft) { "client_left" } else { "client_stalled" };
                self.conclude(499, code, EndedBy::Client);
                self.publish();
                return self.client.abort();
            }
        };
        let by = if error.code == Code::ReplicaFailed { EndedBy::Replica } else { EndedBy::Gateway };
        self.conclude(error.code.status(), error.code.name(), by);
        let (head, body) = match (self.client.begun, self.inside_event) {
            (false, _) => {
                let body = error.body(endpoint);
                self.notes.lock().cache.take_if(|_| by == EndedBy::Replica);
                let mut head = self.head(error.code.status(), Some(body.len()), b"", false, false);
                head.add_error(&error, &self.config.server.name);
                (Some(head), body)
            }
            // Its head went out with only the start of the hold in it.
            (true, Some(_)) if is_held && !self.hide_timing => {
                let mut body = b": server-timing ".to_vec();
                self.notes.lock().write_timing(&mut body);
                body.push(b'\n');
                body.extend(error.event(endpoint));
                (None, body)
            }
            (true, Some(inside)) => {
                (None, [if inside { &b"\n\n"[..] } else { b"" }, &error.event(endpoint)].concat())
            }
            (true, None) => {
                self.publish();
                return self.client.abort();
            }
        };
        self.publish();
        let _ = self.client.send(head, &body, true).await;
    }
}

fn new_id() -> String {
    let mut id = *b"req-000000000000000000000000";
    let _ = hex::encode_to_slice(&fastrand::u128(..).to_le_bytes()[..12], &mut id[4..]);
    String::from_utf8_lossy(&id).into_owned()
}
