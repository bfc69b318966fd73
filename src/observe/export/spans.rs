//! Records as an OTLP `ExportTraceServiceRequest`: a span for each request, with a child for each part of its waterfall.

use std::sync::Arc;

use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::span::{Event, SpanKind};
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span, Status};
use prost::Message;

use crate::api::Endpoint;
use crate::observe::{Account, Part, Record};

pub(super) fn encode(service: &str, records: &[Arc<Record>]) -> Vec<u8> {
    let version = env!("CARGO_PKG_VERSION");
    let mut spans = Vec::new();
    for record in records {
        let account = Account::of(record);
        spans.push(request_span(record, &account));
        spans.extend(account.waterfall().into_iter().map(|part| part_span(record, part)));
    }
    let resource = Resource {
        attributes: key_values([
            ("service.name", Some(text(service))),
            ("service.version", Some(text(version))),
        ]),
        ..Resource::default()
    };
    let scope =
        InstrumentationScope { name: "hopwise".into(), version: version.into(), ..Default::default() };
    let scope_spans = vec![ScopeSpans { scope: Some(scope), spans, ..ScopeSpans::default() }];
    let resource_spans = vec![ResourceSpans { resource: Some(resource), scope_spans, ..Default::default() }];
    ExportTraceServiceRequest { resource_spans }.encode_to_vec()
}

fn request_span(record: &Record, account: &Account) -> Span {
    let name =
        format!("{} {}", operation(record).unwrap_or("request"), record.model.as_deref().unwrap_or(""));
    let first_token = account.timing.ms("ttft").filter(|_| record.streamed).map(|ms| Event {
        time_unix_nano: unix_nanos(record, ms),
        name: "first token".into(),
        ..Event::default()
    });
    let failure = || Status { message: record.outcome.code.into(), code: StatusCode::Error.into() };
    Span {
        trace_id: record.trace.trace.into(),
        span_id: record.trace.span.into(),
        parent_span_id: record.trace.parent.map(Vec::from).unwrap_or_default(),
        trace_state: record.span.as_ref().map(|span| span.trace_state.clone()).unwrap_or_default(),
        name: name.trim_end().into(),
        kind: SpanKind::Server.into(),
        start_time_unix_nano: unix_nanos(record, 0.0),
        end_time_unix_nano: unix_nanos(record, account.timing.ms("total").unwrap_or(0.0)),
        attributes: attributes(record, account),
        events: first_token.into_iter().collect(),
        status: record.outcome.is_failure().then(failure),
        ..Span::default()
    }
}

fn part_span(record: &Record, part: Part) -> Span {
    Span {
        trace_id: record.trace.trace.into(),
        span_id: fastrand::u64(1..).to_be_bytes().into(),
        parent_span_id: record.trace.span.into(),
        name: part.name,
        kind: SpanKind::Internal.into(),
        start_time_unix_nano: unix_nanos(record, part.start_ms),
        end_time_unix_nano: unix_nanos(record, part.start_ms + part.ms),
        attributes: key_values([("hopwise.estimate", part.estimate.then_some(Value::BoolValue(true)))]),
        ..Span::default()
    }
}

/// The moment `ms` after the request came.
fn unix_nanos(record: &Record, ms: f64) -> u64 {
    (record.timeline.epoch + (ms * 1e3).round() as u64).saturating_mul(1000)
}

fn operation(record: &Record) -> Option<&'static str> {
    record.endpoint.map(|endpoint| match endpoint {
        Endpoint::Chat | Endpoint::Responses | Endpoint::Messages | Endpoint::OllamaChat => "chat",
        Endpoint::Completions | Endpoint::OllamaGenerate => "text_completion",
        Endpoint::OllamaEmbed => "embeddings",
        _ => endpoint.name(),
    })
}

fn attributes(record: &Record, account: &Account) -> Vec<KeyValue> {
    use Value::{BoolValue, DoubleValue, IntValue};
    let count = |count: Option<u32>| count.map(|count| IntValue(count.into()));
    let seconds = |name: &str| account.timing.ms(name).map(|ms| DoubleValue(ms / 1e3));
    let (route, outcome) = (record.route.as_ref(), record.outcome);
    let (address, verdict) = (record.address.map(|address| address.to_string()), account.verdict());
    let cause = verdict.causes.first().map(|cause| cause.name());
    key_values([
        ("gen_ai.operation.name", operation(record).map(text)),
        ("gen_ai.provider.name", Some(text("hopwise"))),
        ("gen_ai.request.model", record.model.as_deref().map(text)),
        ("gen_ai.request.stream", Some(BoolValue(record.streamed))),
        ("gen_ai.usage.input_tokens", count(record.usage.prompt)),
        ("gen_ai.usage.output_tokens", count(record.usage.output)),
        ("gen_ai.usage.cache_read.input_tokens", count(record.usage.cached)),
        ("gen_ai.response.time_to_first_chunk", seconds("ttft").filter(|_| record.streamed)),
        // The conventions have these two only as metrics, but queries may rely on them.
        ("gen_ai.server.time_to_first_token", seconds("ttft").filter(|_| record.streamed)),
        ("gen_ai.server.time_per_output_token", seconds("tpot")),
        ("http.request.method", record.span.as_ref().map(|span| text(&span.method))),
        ("url.path", record.span.as_ref().map(|span| text(&span.path))),
        ("http.response.status_code", Some(IntValue(outcome.status.into()))),
        ("error.type", (!outcome.is_ok()).then_some(text(outcome.code))),
        ("client.address", address.as_deref().map(text)),
        ("hopwise.request_id", Some(text(&record.id))),
        ("hopwise.tenant", record.tenant.as_deref().map(text)),
        ("hopwise.class", record.class.as_deref().map(text)),
        ("hopwise.pool", record.pool.as_deref().map(text)),
        ("hopwise.replica", route.map(|route| text(&route.chosen.replica))),
        ("hopwise.rank", count(route.and_then(|route| route.chosen.rank))),
        ("hopwise.route", route.map(|route| text(route.reason))),
        ("hopwise.cache", record.cache.map(|result| text(result.name()))),
        (
            "hopwise.failed_attempts",
            Some(record.failed.len() as i64).filter(|count| *count > 0).map(IntValue),
        ),
        ("hopwise.on_time", record.on_time().map(BoolValue)),
        ("hopwise.cause", cause.as_deref().map(text)),
        ("hopwise.verdict", Some(text(&verdict.sentence))),
    ])
}

/// No value, no attribute.
fn key_values<const N: usize>(pairs: [(&str, Option<Value>); N]) -> Vec<KeyValue> {
    let present = pairs.into_iter().filter(|(_, value)| value.is_some());
    present
        .map(|(key, value)| KeyValue {
            key: key.into(),
            value: Some(AnyValue { value }),
            ..Default::default()
        })
        .collect()
}

fn text(text: &str) -> Value {
    Value::StringValue(text.into())
}
