//! Which route a request is for, and what it is told if there is none.

use std::borrow::Cow;

use pingora_http::RequestHeader;

use super::header_lines::text;
use super::responder::Responder;
use crate::api::{ApiError, Code, Endpoint};
use crate::config::Config;

/// The inference route at `path`, with the path as it is sent on to a replica.
pub fn inference(path: &str, config: &Config) -> Option<(Cow<'static, str>, Endpoint)> {
    if let Some((path, endpoint)) = Endpoint::at(path) {
        return Some((path.into(), endpoint));
    }
    let listed = config
        .server
        .extra_routes
        .iter()
        .find(|listed| *listed == path || listed.strip_prefix("/v1") == Some(path))?;
    Some((listed.clone().into(), Endpoint::Extra))
}

/// The parts of a path after `/v1`, which a client may leave out.
pub fn segments(path: &str) -> Vec<&str> {
    path.strip_prefix("/v1/").or(path.strip_prefix('/')).unwrap_or_default().split('/').collect()
}

/// Whether it could name a stored response.
pub fn is_id(id: &str) -> bool {
    (1..=256).contains(&id.len())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

pub fn asks_for_websocket(request: &RequestHeader) -> bool {
    let mut protocols =
        request.headers.get_all(http::header::UPGRADE).iter().flat_map(|line| text(line).split(','));
    protocols.any(|protocol| protocol.trim().eq_ignore_ascii_case("websocket"))
}

/// Codex turns to plain HTTP at once on a 426, and tries again and again on anything else.
pub fn refuse_websocket(responder: &mut Responder<'_>) -> ApiError {
    responder.add_header("upgrade", "HTTP/1.1");
    Code::UpgradeRequired.because("The gateway has no WebSocket routes. Send the request as a plain POST.")
}

/// The error for a request that no route took.
pub fn refuse(responder: &mut Responder<'_>, path: &str) -> ApiError {
    let Some(methods) = methods(path, &responder.config) else {
        return Code::NotFound.because(
            "There is no such route. Check the base URL. A route of the engine's own is served only if the operator \
             lists it in extra_routes, and metrics are on the admin port.",
        );
    };
    if let Some((_, endpoint)) = Endpoint::at(path) {
        responder.note_endpoint(endpoint);
    }
    responder.add_header("allow", methods);
    Code::MethodNotAllowed.because(format!("This route takes only {methods}."))
}

fn methods(path: &str, config: &Config) -> Option<&'static str> {
    match segments(path).as_slice() {
        _ if inference(path, config).is_some() => Some("POST"),
        ["health" | "models"] => Some("GET, HEAD"),
        ["models", name @ ..] if !name.contains(&"..") => Some("GET, HEAD"),
        ["responses", id] if is_id(id) => Some("GET, DELETE"),
        ["responses", id, "input_items"] if is_id(id) => Some("GET"),
        ["responses", id, "cancel"] if is_id(id) => Some("POST"),
        _ => None,
    }
}
