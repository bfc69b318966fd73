//! Ollama's answers. A stream is one JSON object on each line, and the last has `done` or `error`.

use std::time::Duration;

use serde_json::{Value, json};

use crate::api::json::Json;
use crate::api::report::tokens;
use crate::api::{ApiError, ReplicaError, Report, Watcher};

pub fn is_stream(content_type: &str) -> bool {
    content_type.starts_with("application/x-ndjson")
}

/// Ollama's clients read `error` as text.
pub fn error(error: &ApiError) -> Value {
    json!({"error": error.message, "code": error.code.name()})
}

/// Reads a whole answer, or one line of a stream.
pub fn read(report: &mut Report, data: Json<'_>) {
    let time = |nanos: Json<'_>| {
        nanos
            .number()
            .filter(|nanos| (0.0..1e14).contains(nanos))
            .map(|nanos| Duration::from_nanos(nanos as u64))
    };
    report.is_object = data.members(|key, value| match (key, value.0) {
        (_, b"null" | b"false" | b"\"\"") => (),
        (b"done" | b"embeddings" | b"embedding", _) => report.finished = 1,
        (b"done_reason", b"\"load\"" | b"\"unload\"") => report.usage.output = Some(0),
        (b"prompt_eval_count", _) => report.usage.prompt = tokens(value),
        (b"eval_count", _) => report.usage.output = tokens(value),
        (b"prompt_eval_duration", _) => report.engine.prefill = time(value),
        (b"eval_duration", _) => report.engine.decode = time(value),
        (b"error", _) => report.error = Some(ReplicaError { status: 500, body: data.0.to_vec() }),
        _ => (),
    });
}

/// Takes one line of a stream, with its line feed.
pub fn line(watcher: &mut Watcher, line: &[u8], out: &mut Vec<u8>) {
    read(&mut watcher.report, Json(line.trim_ascii()));
    if watcher.report.finished > 0 || watcher.report.error.is_some() {
        watcher.terminator = Some(line.to_vec());
        return;
    }
    if watcher.report.is_object {
        watcher.events = watcher.events.saturating_add(1);
        watcher.has_output = true;
    }
    out.extend_from_slice(line);
}

/// Takes the clean end of a stream. A `last` line that lacks only its line feed is given one.
pub fn close(watcher: &mut Watcher, mut last: Vec<u8>, out: &mut Vec<u8>) {
    if watcher.terminator.is_none() && Json(&last).members(|_, _| ()) {
        last.push(b'\n');
        line(watcher, &last, out);
    }
    // A last line that was too long to hold shows only by its counts.
    watcher.report.finished |= u32::from(watcher.report.usage.output.is_some());
}
