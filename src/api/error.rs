//! The gateway's own errors, and their spelling in each API.

use std::time::Duration;

use serde_json::{Value, json};

use super::Endpoint;

/// An error that the gateway answers with. The message says what to do about it.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub code: Code,
    pub message: String,
    pub retry_after: Option<Duration>,
    /// The same request would fail again, so SDKs are told not to retry it.
    pub permanent: bool,
    /// The RFC 9209 error type, where more is known than its code says.
    pub proxy_error: Option<&'static str>,
}

/// The kinds of error. This is the one place that maps them to statuses and public names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    InvalidRequest,
    BodyTooLarge,
    ClientTimeout,
    InvalidApiKey,
    NotAllowed,
    ModelNotFound,
    NotFound,
    MethodNotAllowed,
    UnsupportedEncoding,
    UpgradeRequired,
    RateLimitExceeded,
    InsufficientQuota,
    QueueFull,
    DeadlineUnreachable,
    NoReplica,
    ShuttingDown,
    ReplicaFailed,
    /// As `ReplicaFailed`, where the replica is only full, loading or restarting.
    ReplicaUnavailable,
    Timeout,
    NotCached,
}

impl Code {
    /// The status, the `code` in the body, and the RFC 9209 error type.
    fn spelling(self) -> (u16, &'static str, &'static str) {
        match self {
            Self::InvalidRequest => (400, "invalid_request", "http_request_error"),
            Self::BodyTooLarge => (413, "body_too_large", "http_request_error"),
            Self::ClientTimeout => (408, "timeout", "http_request_error"),
            Self::InvalidApiKey => (401, "invalid_api_key", "http_request_denied"),
            Self::NotAllowed => (403, "not_allowed", "http_request_denied"),
            Self::ModelNotFound => (404, "model_not_found", "http_request_error"),
            Self::NotFound => (404, "not_found", "http_request_error"),
            Self::MethodNotAllowed => (405, "method_not_allowed", "http_request_error"),
            Self::UnsupportedEncoding => (415, "unsupported_encoding", "http_request_error"),
            Self::UpgradeRequired => (426, "websocket_unsupported", "http_request_error"),
            Self::RateLimitExceeded => (429, "rate_limit_exceeded", "http_request_error"),
            Self::InsufficientQuota => (429, "insufficient_quota", "http_request_denied"),
            Self::QueueFull => (503, "queue_full", "connection_limit_reached"),
            Self::DeadlineUnreachable => (503, "deadline_unreachable", "proxy_internal_response"),
            Self::NoReplica => (503, "no_replica", "destination_unavailable"),
            Self::ShuttingDown => (503, "shutting_down", "proxy_internal_response"),
            Self::ReplicaFailed => (502, "replica_failed", "http_response_incomplete"),
            Self::ReplicaUnavailable => (503, "replica_failed", "destination_unavailable"),
            Self::Timeout => (504, "timeout", "http_response_timeout"),
            Self::NotCached => (504, "not_cached", "proxy_internal_response"),
        }
    }

    pub fn status(self) -> u16 {
        self.spelling().0
    }

    pub fn name(self) -> &'static str {
        self.spelling().1
    }

    pub fn proxy_error(self) -> &'static str {
        self.spelling().2
    }

    /// An error of this kind. A 503 always tells the client when to come back.
    pub fn because(self, message: impl Into<String>) -> ApiError {
        let retry_after = (self.status() == 503).then_some(Duration::from_secs(1));
        ApiError { code: self, message: message.into(), retry_after, permanent: false, proxy_error: None }
    }
}

/// A request's record keeps this many characters of a message.
const RECORDED_CHARS: usize = 300;

impl ApiError {
    /// The message, if it is about a limit or a deadline. Other messages may quote a request or a replica.
    pub fn for_the_record(&self) -> Option<Box<str>> {
        let is_own = matches!(self.code.status(), 408 | 413 | 429 | 503 | 504)
            && self.code != Code::ReplicaUnavailable;
        is_own.then(|| self.message.chars().take(RECORDED_CHARS).collect())
    }

    /// The JSON body, in the shape that `endpoint`'s SDKs expect.
    pub fn body(&self, endpoint: Endpoint) -> Vec<u8> {
        self.json(endpoint).to_string().into_bytes()
    }

    /// An event that makes `endpoint`'s SDKs raise in the middle of a stream.
    pub fn event(&self, endpoint: Endpoint) -> Vec<u8> {
        self.event_of(endpoint, None)
    }

    /// The same, for a stream that has named its response.
    pub fn event_of(&self, endpoint: Endpoint, response_id: Option<&str>) -> Vec<u8> {
        let mut data = self.json(endpoint);
        if endpoint.is_ollama() {
            return format!("{data}\n").into_bytes();
        }
        if endpoint == Endpoint::Responses {
            // The documented event is flat, but the Python SDK raises only on a nested `error`.
            data = json!({"type": "error", "code": self.code.name(), "message": self.message, "param": null,
                          "error": data["error"]});
        }
        let name = if endpoint.has_choices() { "" } else { "event: error\n" };
        let mut events = format!("{name}data: {data}\n\n");
        if endpoint == Endpoint::Responses {
            let code =
                if self.permanent { NOT_RETRIED } else { failure_code(self.code.name(), self.code.status()) };
            events += &response_failed(response_id, code, &self.message);
        }
        events.into_bytes()
    }

    fn json(&self, endpoint: Endpoint) -> Value {
        let (code, message) = (self.code.name(), &self.message);
        let (openai, anthropic) = match self.code.status() {
            401 => ("authentication_error", "authentication_error"),
            403 => ("permission_error", "permission_error"),
            404 => ("invalid_request_error", "not_found_error"),
            413 => ("invalid_request_error", "request_too_large"),
            429 if self.code == Code::InsufficientQuota => ("insufficient_quota", "rate_limit_error"),
            429 => ("rate_limit_error", "rate_limit_error"),
            503 => ("server_error", "overloaded_error"),
            504 => ("server_error", "timeout_error"),
            500.. => ("server_error", "api_error"),
            _ => ("invalid_request_error", "invalid_request_error"),
        };
        match endpoint {
            _ if endpoint.is_ollama() => super::ollama::error(self),
            Endpoint::Messages | Endpoint::CountTokens => {
                json!({"type": "error", "error": {"type": anthropic, "message": message, "code": code}})
            }
            _ => json!({"error": {"message": message, "type": openai, "param": null, "code": code}}),
        }
    }
}

/// The last event of a Responses stream that fails. Codex reads this one, and ignores `error`.
pub(super) fn response_failed(id: Option<&str>, code: &str, message: &str) -> String {
    let (id, error) = (id.unwrap_or("resp_failed"), json!({"code": code, "message": message}));
    let response = json!({"id": id, "object": "response", "status": "failed", "output": [], "error": error});
    format!("event: response.failed\ndata: {}\n\n", json!({"type": "response.failed", "response": response}))
}

/// Codex sends a request again unless it is told that the prompt is at fault.
const NOT_RETRIED: &str = "invalid_prompt";

pub(super) fn failure_code(usual: &str, status: u16) -> &str {
    if status < 500 && ![408, 429].contains(&status) { NOT_RETRIED } else { usual }
}
