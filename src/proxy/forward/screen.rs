//! What the start of a replica's response amounts to: an answer, a failure, or something to doubt. No I/O.

use std::io;
use std::time::Duration;

use super::outcome::{Cause, Failure};
use super::rank;
use crate::api::json::Json;
use crate::api::{self, Endpoint, Watcher};
use crate::fleet::{Assignment, Replica, Settings};
use crate::proxy::request::PreparedRequest;
use crate::upstream::UpstreamHead;

/// A response up to its first output, or to its end if it has none.
pub(super) struct Opening<'a> {
    pub head: &'a mut UpstreamHead,
    pub watcher: &'a mut Watcher,
    pub body: &'a mut Vec<u8>,
    pub read: Result<(), Failure>,
    pub is_done: bool,
}

const LONGEST_RETRY_AFTER: u64 = 60;

/// Fails unless the response could go to the client. Says whether it looks like an answer.
pub(super) fn check(
    opening: Opening<'_>,
    request: &PreparedRequest,
    assignment: &Assignment,
    settings: &Settings,
) -> Result<bool, Failure> {
    let Opening { head, watcher, body, read, is_done } = opening;
    if watcher.has_output {
        return Ok(true);
    }
    if head.status < 300 && !head.events && request.scan.endpoint.is_opaque() {
        // Whatever it holds is the answer. Its usage is looked for as it passes.
        return read.map(|()| true);
    }
    if head.status < 300 && !head.events && is_done {
        watcher.report.read(Json(body));
        watcher.report.close();
        if request.scan.endpoint.is_ollama() {
            api::ollama::read(&mut watcher.report, Json(body));
        }
    }
    if let Some(error) = watcher.report.error.take() {
        // An error inside a 200 is handled as the status that it stands for.
        let passed = b"content-type: application/json\r\n".to_vec();
        *head = UpstreamHead { status: error.status, passed, ..UpstreamHead::default() };
        *body = error.body;
    } else if watcher.report.aborted {
        return Err(Cause::Aborted.because("its engine aborted the answer."));
    } else if head.status < 500 {
        read?;
        if is_done && ends_too_soon(head, watcher, body) {
            return Err(broken(&io::ErrorKind::UnexpectedEof.into()));
        }
    }
    if head.status < 300 {
        let is_over = is_done || watcher.terminator.is_some();
        return Ok(!is_over || is_answer(head, watcher, body));
    }
    let dialect = assignment.replica.dialect();
    if let Some(rank) = assignment.rank
        && let Some(addressing) = &dialect.addressing
        && let Some(rejection) = rank::rejection(body, rank, addressing.rejections)
    {
        return Err(Cause::RankRejected(rejection).because(said(head.status, body)));
    }
    check_status(head, body, request, &assignment.replica, settings).map(|()| false)
}

/// Fails unless a response that is no success could go to the client.
pub(super) fn check_status(
    head: &UpstreamHead,
    body: &[u8],
    request: &PreparedRequest,
    replica: &Replica,
    settings: &Settings,
) -> Result<(), Failure> {
    match head.status {
        // The caller's key never reached it, so the caller must not be told that this is wrong.
        401 if !request.tenant.anonymous
            || settings.config.api_key.is_some()
            || settings.config.private
            || settings.config.provider.is_some() =>
        {
            Err(Cause::Unauthorized.because("it refused the pool's api_key; tell the operator."))
        }
        ..=499 | 501 => Ok(()),
        status if [503, 529, replica.dialect().overload].contains(&status) => {
            let seconds = head.get("retry-after").and_then(|seconds| seconds.parse().ok()).unwrap_or(1);
            let retry_after = Some(Duration::from_secs(LONGEST_RETRY_AFTER.min(seconds)));
            Err(Failure { retry_after, ..Cause::Overloaded.because(said(status, body)) })
        }
        status => Err(Cause::ServerError.because(said(status, body))),
    }
}

/// Fails if an answer that must be read, for its usage and its end, is compressed.
pub(super) fn check_encoding(endpoint: Endpoint, head: &UpstreamHead) -> Result<(), Failure> {
    let is_compressed =
        head.get("content-encoding").is_some_and(|name| !name.eq_ignore_ascii_case("identity"));
    if is_compressed && head.status < 300 && (head.events || !endpoint.is_opaque()) {
        return Err(Cause::BadResponse.because("it compressed its answer, although it was asked not to."));
    }
    Ok(())
}

/// Whether a body that is not events, such as audio, is of use to the client before its end.
pub(super) fn is_live(endpoint: Endpoint, head: &UpstreamHead) -> bool {
    endpoint.is_opaque()
        && head.status < 300
        && !head.get("content-type").is_some_and(|kind| kind.starts_with("application/json"))
}

/// Why a response that could go to the client should rather be asked of another replica.
pub(super) fn doubt(status: u16, is_valid: bool, is_suspect: impl FnOnce() -> bool) -> Option<Cause> {
    match status {
        ..300 => (!is_valid).then_some(Cause::InvalidAnswer),
        429 => Some(Cause::Overloaded),
        // Healthy engines say these of a bad request, so a replica is believed until its results stand out.
        400 | 401 | 413 | 415 | 422 | 501 => is_suspect().then_some(Cause::Rejected),
        _ => Some(Cause::Rejected),
    }
}

pub(super) fn said(status: u16, body: &[u8]) -> String {
    format!("it answered {status}: {}", api::error_message(body).unwrap_or_else(|| "no message".into()))
}

pub(super) fn broken(error: &io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::InvalidData => Cause::BadResponse.because("its answer was not valid HTTP."),
        _ => Cause::ConnectionClosed.because("it closed the connection before the first token."),
    }
}

/// Whether a response that ended cleanly, with no output, is missing its end.
fn ends_too_soon(head: &UpstreamHead, watcher: &Watcher, body: &[u8]) -> bool {
    if head.events {
        return watcher.terminator.is_none() && watcher.report.finished == 0;
    }
    // A body with no stated length may have been cut anywhere.
    head.status == 200 && head.until_close && !matches!(body.trim_ascii_end(), [.., b'}' | b']'])
}

fn is_answer(head: &UpstreamHead, watcher: &Watcher, body: &[u8]) -> bool {
    if head.events {
        return watcher.report.finished > 0;
    }
    // Some rerankers answer with a bare list, Cohere's embeddings are an object, and vLLM's can be bytes.
    watcher.report.is_answer()
        || body.trim_ascii_start().starts_with(b"[{")
        || Json(body).get("embeddings").is_some_and(|by_type| by_type.0.starts_with(b"{"))
        || head.get("content-type").is_some_and(|kind| kind.starts_with("application/octet-stream"))
}
