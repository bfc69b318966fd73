//! The head of a request to a replica.

use std::time::Duration;

use super::provider;
use crate::engine::RANK_HEADER;
use crate::fleet::{Replica, Settings};
use crate::observe::TraceContext;
use crate::proxy::header_lines::{line, line_with, number_line};
use crate::proxy::request::PreparedRequest;

pub fn write(
    request: &PreparedRequest,
    replica: &Replica,
    rank: Option<u32>,
    settings: &Settings,
    length: usize,
) -> Vec<u8> {
    let options = &request.options;
    let mut head = Vec::with_capacity(768);
    let out = &mut head;
    let provider = settings.provider(replica.dialect());
    let target = if options.query.is_empty() || provider.is_some() {
        &*request.path
    } else {
        &[&*request.path, &options.query].concat()
    };
    replica.connections.write_head("POST", target, &settings.client, &options.credentials, out);
    match &request.scan.form {
        Some(form) => line(out, "content-type", form.content_type()),
        None => line(out, "content-type", "application/json"),
    }
    line(out, "accept-encoding", "identity");
    number_line(out, "content-length", length as u64);
    if let Some(provider) = provider {
        provider::write_headers(provider, &options.forwarded, out);
        out.extend_from_slice(b"\r\n");
        return head;
    }
    match request.salt_header(replica.dialect()) {
        None => out.extend_from_slice(&options.forwarded),
        Some((name, salt)) => {
            // Even if `allow_headers` lets a client send it, the client must not choose its tenant.
            let is_other = |line: &&[u8]| line.split(|byte| *byte == b':').next() != Some(name.as_bytes());
            out.extend(options.forwarded.split_inclusive(|byte| *byte == b'\n').filter(is_other).flatten());
            line(out, name, &salt);
        }
    }
    if let Some(rank) = rank {
        number_line(out, RANK_HEADER, rank.into());
    }
    let record = request.record.lock();
    let elapsed = record.timeline.elapsed();
    line(out, "x-request-id", &record.id);
    line_with(out, "x-request-start", |out| record.write_request_start(elapsed, out));
    let config = request.gateway.config.load();
    line_with(out, "via", |out| out.extend(b"1.1 ".iter().chain(config.server.name.as_bytes())));
    // A span that is never exported must not stand between the caller's and the engine's.
    match (&config.tracing, record.trace.parent) {
        (Some(_), _) => line(out, "traceparent", record.trace.header()),
        (None, Some(span)) => line(out, "traceparent", TraceContext { span, ..record.trace }.header()),
        (None, None) => (),
    }
    line_with(out, "x-hopwise-timestamps", |out| {
        record.write_stamps(&options.stamps, &config.server.name, out)
    });
    let left = |target: Option<Duration>| target.map(|target| target.saturating_sub(elapsed));
    for (name, time) in [
        // A deadline that a retry or an overflow has outlived would only get the request refused.
        ("x-hopwise-ttft-ms", left(options.ttft).filter(|left| !left.is_zero())),
        ("x-hopwise-tpot-ms", options.tpot),
        ("x-hopwise-timeout-ms", left(options.timeout)),
    ] {
        if let Some(time) = time {
            number_line(out, name, time.as_millis() as u64);
        }
    }
    out.extend_from_slice(b"\r\n");
    head
}
