//! Records as an OTLP `ExportTraceServiceRequest`: a span for each request, with a child for each part of its waterfall.

use std::sync::Arc;

use super::proto::{Message, Value};
use crate::api::Endpoint;
use crate::observe::{Account, Record};

/// Fields of `Span`.
const TRACE_ID: u8 = 1;
const SPAN_ID: u8 = 2;
const PARENT_ID: u8 = 4;
const NAME: u8 = 5;
const KIND: u8 = 6;
const START: u8 = 7;
const END: u8 = 8;
const ATTRIBUTE: u8 = 9;
const EVENT: u8 = 11;
const STATUS: u8 = 15;

/// The field of `ScopeSpans` that holds them.
const SPAN: u8 = 2;

const INTERNAL: u64 = 1;
const SERVER: u64 = 2;
const ERROR: u64 = 2;

pub(super) fn encode(service: &str, records: &[Arc<Record>]) -> Vec<u8> {
    let (mut request, version) = (Message::default(), env!("CARGO_PKG_VERSION"));
    request.nested(1, |resource_spans| {
        resource_spans.nested(1, |resource| {
            resource.attribute(1, "service.name", Some(Value::Text(service)));
            resource.attribute(1, "service.version", Some(Value::Text(version)));
        });
        resource_spans.nested(2, |scope_spans| {
            scope_spans.nested(1, |scope| {
                scope.bytes(1, "hopwise");
                scope.bytes(2, version);
            });
            records.iter().for_each(|record| spans(record, scope_spans));
        });
    });
    request.0
}

fn spans(record: &Record, out: &mut Message) {
    let (trace, account) = (&record.trace, Account::of(record));
    let nanos = |ms: f64| (record.timeline.epoch + (ms * 1e3).round() as u64).saturating_mul(1000);
    let operation = record.endpoint.map(|endpoint| match endpoint {
        Endpoint::Chat | Endpoint::Responses | Endpoint::Messages => "chat",
        Endpoint::Completions => "text_completion",
        Endpoint::Embeddings | Endpoint::Rerank => endpoint.name(),
    });
    out.nested(SPAN, |span| {
        span.bytes(TRACE_ID, trace.trace);
        span.bytes(SPAN_ID, trace.span);
        trace.parent.inspect(|parent| span.bytes(PARENT_ID, parent));
        let name = format!("{} {}", operation.unwrap_or("request"), record.model.as_deref().unwrap_or(""));
        span.bytes(NAME, name.trim_end());
        span.count(KIND, SERVER);
        span.fixed(START, nanos(0.0));
        span.fixed(END, nanos(account.timing.ms("total").unwrap_or(0.0)));
        span.attribute(ATTRIBUTE, "gen_ai.operation.name", operation.map(Value::Text));
        attributes(record, &account, span);
        if let Some(first_token) = account.timing.ms("ttft").filter(|_| record.streamed) {
            span.nested(EVENT, |event| {
                event.fixed(1, nanos(first_token));
                event.bytes(2, "first token");
            });
        }
        if record.outcome.is_failure() {
            span.nested(STATUS, |status| {
                status.bytes(2, record.outcome.code);
                status.count(3, ERROR);
            });
        }
    });
    for part in account.waterfall() {
        out.nested(SPAN, |span| {
            span.bytes(TRACE_ID, trace.trace);
            span.bytes(SPAN_ID, fastrand::u64(1..).to_be_bytes());
            span.bytes(PARENT_ID, trace.span);
            span.bytes(NAME, &part.name);
            span.count(KIND, INTERNAL);
            span.fixed(START, nanos(part.start_ms));
            span.fixed(END, nanos(part.start_ms + part.ms));
            span.attribute(ATTRIBUTE, "hopwise.estimate", part.estimate.then_some(Value::Flag(true)));
        });
    }
}

fn attributes(record: &Record, account: &Account, span: &mut Message) {
    use Value::{Count, Flag, Number, Text};
    let count = |count: Option<u32>| count.map(|count| Count(count.into()));
    let seconds = |name: &str| account.timing.ms(name).map(|ms| Number(ms / 1e3));
    let (route, outcome) = (record.route.as_ref(), record.outcome);
    let (address, verdict) = (record.address.map(|address| address.to_string()), account.verdict());
    let cause = verdict.causes.first().map(|cause| cause.name());
    for (key, value) in [
        ("gen_ai.provider.name", Some(Text("hopwise"))),
        ("gen_ai.request.model", record.model.as_deref().map(Text)),
        ("gen_ai.request.stream", Some(Flag(record.streamed))),
        ("gen_ai.usage.input_tokens", count(record.usage.prompt)),
        ("gen_ai.usage.output_tokens", count(record.usage.output)),
        ("gen_ai.usage.cache_read.input_tokens", count(record.usage.cached)),
        ("gen_ai.server.time_to_first_token", seconds("ttft").filter(|_| record.streamed)),
        ("gen_ai.server.time_per_output_token", seconds("tpot")),
        ("http.response.status_code", Some(Count(outcome.status.into()))),
        ("error.type", (!outcome.is_ok()).then_some(Text(outcome.code))),
        ("client.address", address.as_deref().map(Text)),
        ("hopwise.request_id", Some(Text(&record.id))),
        ("hopwise.tenant", record.tenant.as_deref().map(Text)),
        ("hopwise.class", record.class.as_deref().map(Text)),
        ("hopwise.pool", record.pool.as_deref().map(Text)),
        ("hopwise.replica", route.map(|route| Text(&route.chosen.replica))),
        ("hopwise.rank", count(route.and_then(|route| route.chosen.rank))),
        ("hopwise.route", route.map(|route| Text(route.reason))),
        ("hopwise.cache", record.cache.map(|result| Text(result.name()))),
        ("hopwise.failed_attempts", Some(record.failed.len() as u64).filter(|count| *count > 0).map(Count)),
        ("hopwise.on_time", record.on_time().map(Flag)),
        ("hopwise.cause", cause.as_deref().map(Text)),
        ("hopwise.verdict", Some(Text(&verdict.sentence))),
    ] {
        span.attribute(ATTRIBUTE, key, value);
    }
}
