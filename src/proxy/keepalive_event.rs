//! What a client needs, beside a comment, to take a silent stream for alive.

use http::HeaderMap;

use crate::api::Endpoint;

/// The event that follows each keep-alive comment, for a client whose idle timer counts only events. Others get none,
/// since OpenAI's SDKs raise on any event that comes before `response.created`.
pub fn for_client(endpoint: Endpoint, headers: &HeaderMap) -> &'static [u8] {
    let starts = |name, start: &[u8]| {
        let sent = headers.get(name).and_then(|value| value.as_bytes().get(..start.len()));
        sent.is_some_and(|sent| sent.eq_ignore_ascii_case(start))
    };
    match endpoint {
        Endpoint::Responses if starts("originator", b"codex") || starts("user-agent", b"codex") => {
            b"event: keepalive\ndata: {\"type\":\"keepalive\"}\n\n"
        }
        _ => b"",
    }
}
