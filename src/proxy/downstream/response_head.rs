//! The head of an answer, built as the text that HTTP/1 sends.

use std::io::Write;
use std::time::Duration;

use http::StatusCode;
use pingora_http::{RequestHeader, ResponseHeader};

use crate::api::ApiError;
use crate::cache::Stage;
use crate::config::Config;
use crate::observe::{CacheResult, EndedBy, Record};
use crate::proxy::abort::Abort;
use crate::proxy::header_lines::{line, line_with, number_line};
use crate::tenant::RateLimitStatus;

pub struct HeadWriter {
    status: StatusCode,
    /// `None` for a body that is streamed.
    pub length: Option<usize>,
    /// The status line, then header lines.
    text: Vec<u8>,
}

/// Appends `;name=number`, if there is a number.
fn parameter(out: &mut Vec<u8>, name: &str, number: Option<impl itoa::Integer>) {
    let Some(number) = number else { return };
    for part in [";", name, "=", itoa::Buffer::new().format(number)] {
        out.extend_from_slice(part.as_bytes());
    }
}

impl HeadWriter {
    pub fn new(status: u16, length: Option<usize>) -> Self {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
        let mut text = Vec::with_capacity(1024 + length.unwrap_or(512).min(2048));
        for part in ["HTTP/1.1 ", status.as_str(), " ", status.canonical_reason().unwrap_or(""), "\r\n"] {
            text.extend_from_slice(part.as_bytes());
        }
        if let Some(length) = length.filter(|_| status != StatusCode::NO_CONTENT) {
            number_line(&mut text, "content-length", length as u64);
        }
        Self { status, length, text }
    }

    pub fn lines(&mut self) -> &mut Vec<u8> {
        &mut self.text
    }

    /// Where the time went.
    pub fn add_timing(&mut self, record: &Record, name: &str) {
        let out = &mut self.text;
        line_with(out, "server-timing", |out| record.write_timing(out));
        line_with(out, "x-hopwise-timestamps", |out| record.write_stamps("", name, out));
    }

    /// Where the request went, and why. `stage` is that of the call which it waits for.
    pub fn add_route(&mut self, record: &Record, stage: Stage) {
        let (out, is_held) = (&mut self.text, stage == Stage::Held);
        if is_held && self.status == StatusCode::OK {
            return line(out, "x-hopwise-route", "held");
        }
        let held = record.held().map(|held| held.as_millis());
        if is_held || record.refused_prediction.is_some() {
            line_with(out, "x-hopwise-route", |out| {
                out.extend_from_slice(b"refused");
                parameter(out, "predicted-ms", record.refused_prediction.map(|wait| wait.as_millis()));
                parameter(out, "held-ms", held);
            });
        } else if let Some(route) = &record.route {
            let chosen = &route.chosen;
            line(out, "x-hopwise-replica", chosen.replica.as_bytes());
            line_with(out, "x-hopwise-route", |out| {
                out.extend_from_slice(route.reason.as_bytes());
                parameter(out, "cached-tokens", Some(chosen.cached_tokens));
                parameter(out, "predicted-ms", Some((chosen.backlog + chosen.prefill).as_millis()));
                parameter(out, "rank", chosen.rank);
                parameter(out, "held-ms", held);
            });
        }
    }

    /// Whether the answer comes from a fallback, and what the cache did.
    pub fn add_sources(&mut self, record: &Record, stored: bool, config: &Config) {
        if record.overflowed
            && let Some(pool) = record.pool.as_deref()
        {
            line(&mut self.text, "x-hopwise-overflow", pool);
        }
        if let Some(model) = &record.fallback_model {
            // Under a pattern, the name may be the client's own text.
            let model = percent_encoding::utf8_percent_encode(model, percent_encoding::CONTROLS);
            line(&mut self.text, "x-hopwise-fallback-model", model.to_string());
        }
        if let Some(result) = record.cache
            && (record.outcome.by != EndedBy::Gateway || record.outcome.is_ok())
        {
            self.add_cache_status(result, stored, config);
        }
    }

    /// RFC 9211.
    fn add_cache_status(&mut self, result: CacheResult, stored: bool, config: &Config) {
        let (out, name) = (&mut self.text, &config.server.name);
        let how = match result {
            CacheResult::Hit { age } => {
                let ttl =
                    config.cache.as_ref().map_or(Duration::ZERO, |cache| cache.ttl.0.saturating_sub(age));
                let _ = write!(
                    out,
                    "cache-status: {name}; hit; ttl={}\r\nage: {}\r\n",
                    ttl.as_secs(),
                    age.as_secs()
                );
                return;
            }
            CacheResult::Joined => "miss; collapsed",
            CacheResult::Miss => "miss",
            CacheResult::Refreshed => "request",
            CacheResult::Bypass => "bypass",
        };
        let stored = if stored && matches!(result, CacheResult::Miss | CacheResult::Refreshed) {
            "; stored"
        } else {
            ""
        };
        let _ = write!(out, "cache-status: {name}; fwd={how}{stored}\r\n");
    }

    pub fn add_error(&mut self, error: &ApiError, name: &str) {
        let out = &mut self.text;
        out.extend_from_slice(&own_lines());
        line(
            out,
            "proxy-status",
            format!(
                "{name}; error={}; details=\"{}\"",
                error.proxy_error.unwrap_or(error.code.proxy_error()),
                error.code.name()
            ),
        );
        if let Some(wait) = error.retry_after {
            let millis = (wait.as_micros().div_ceil(1000) as u64).max(1);
            number_line(out, "retry-after", millis.div_ceil(1000));
            number_line(out, "retry-after-ms", millis);
        }
        if error.permanent {
            line(out, "x-should-retry", "false");
        }
        if self.status == StatusCode::UNAUTHORIZED {
            line(out, "www-authenticate", "Bearer");
        }
    }

    pub fn into_http1(mut self, chunked: bool, keep_alive: bool) -> Vec<u8> {
        if chunked {
            line(&mut self.text, "transfer-encoding", "chunked");
        }
        if !keep_alive {
            line(&mut self.text, "connection", "close");
        }
        self.text.extend_from_slice(b"\r\n");
        self.text
    }

    pub fn into_http2(self) -> Result<Box<ResponseHeader>, Abort> {
        let mut head = ResponseHeader::build_no_case(self.status, None).map_err(|_| Abort::Internal)?;
        for line in self.text.split(|byte| *byte == b'\n').skip(1) {
            let colon = memchr::memchr(b':', line).unwrap_or(0);
            if let Ok(name) = http::HeaderName::from_bytes(&line[..colon]) {
                let _ = head.append_header(name, line[colon + 1..].trim_ascii());
            }
        }
        Ok(Box::new(head))
    }
}

/// The lines of a JSON answer that the gateway makes itself.
pub fn own_lines() -> Vec<u8> {
    let mut lines = b"content-type: application/json\r\n".to_vec();
    date_line(&mut lines);
    lines
}

pub fn date_line(out: &mut Vec<u8>) {
    line(out, "date", httpdate::fmt_http_date(std::time::SystemTime::now()));
}

/// OpenAI's `x-ratelimit-*` lines, and the budget's.
pub fn limit_lines(standing: RateLimitStatus, out: &mut Vec<u8>) {
    if let Some(status) = standing.budget {
        let unit = status.budget.unit.name();
        let _ = write!(out, "x-hopwise-budget-limit-{unit}: {}\r\n", status.budget.limit);
        let _ = write!(out, "x-hopwise-budget-remaining-{unit}: {}\r\n", status.remaining());
        let _ = write!(out, "x-hopwise-budget-reset: {}\r\n", status.resets());
    }
    for (kind, allowance) in [("requests", standing.requests), ("tokens", standing.tokens)] {
        let Some(allowance) = allowance else { continue };
        let (limit, remaining, millis) = (allowance.limit, allowance.remaining, allowance.reset.as_millis());
        let _ =
            write!(out, "x-ratelimit-limit-{kind}: {limit}\r\nx-ratelimit-remaining-{kind}: {remaining}\r\n");
        let _ = match millis {
            ..1000 => write!(out, "x-ratelimit-reset-{kind}: {millis}ms\r\n"),
            1000..60_000 => {
                write!(out, "x-ratelimit-reset-{kind}: {}.{:03}s\r\n", millis / 1000, millis % 1000)
            }
            _ => write!(out, "x-ratelimit-reset-{kind}: {}m{}s\r\n", millis / 60_000, millis / 1000 % 60),
        };
    }
}

/// Lets a page read the answer, if its origin is listed. Returns whether it is.
pub fn cors_lines(request: &RequestHeader, config: &Config, out: &mut Vec<u8>) -> bool {
    let origins = &config.server.cors_origins;
    if origins.is_empty() {
        return false;
    }
    line(out, "vary", "origin");
    let listed =
        |origin: &&http::HeaderValue| origins.iter().any(|allowed| allowed == "*" || allowed == *origin);
    let Some(origin) = request.headers.get(http::header::ORIGIN).filter(listed) else { return false };
    line(out, "access-control-allow-origin", origin);
    line(out, "timing-allow-origin", origin);
    line(out, "access-control-expose-headers", "*");
    true
}
