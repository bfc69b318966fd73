//! Error responses, in vLLM's shapes.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::json;

#[derive(Debug)]
pub struct Refusal {
    status: StatusCode,
    param: Option<&'static str>,
    message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, param: None, message: message.into() }
    }

    pub fn invalid(param: &'static str, message: impl Into<String>) -> Self {
        Self { status: StatusCode::BAD_REQUEST, param: Some(param), message: message.into() }
    }

    pub fn not_found(param: &'static str, message: impl Into<String>) -> Self {
        Self { status: StatusCode::NOT_FOUND, param: Some(param), message: message.into() }
    }

    pub fn overloaded() -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "The engine's queue is full.")
    }

    pub fn for_openai(self) -> Response {
        let Self { status, param, message } = self;
        let kind = status.canonical_reason().unwrap_or_default().replace(' ', "");
        let kind = format!("{}Error", kind.trim_end_matches("Error"));
        let error = json!({"message": message, "type": kind, "param": param, "code": status.as_u16()});
        (status, Json(json!({"error": error}))).into_response()
    }

    pub fn for_anthropic(self) -> Response {
        let kind = match self.status.as_u16() {
            404 => "not_found_error",
            503 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        let error = json!({"type": kind, "message": self.message});
        (self.status, Json(json!({"type": "error", "error": error}))).into_response()
    }
}
