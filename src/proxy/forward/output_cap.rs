//! A tenant's output cap only ever lowers what a request would have had. The guards add the cap to every request, and
//! this takes it back where the replica's own bound is tighter, since engines refuse a maximum that does not fit.

use memchr::memmem;

use super::attempt::StartedResponse;
use crate::api::{Edits, Endpoint, Field, Scan};
use crate::engine::Engine;
use crate::fleet::Replica;
use crate::proxy::request::PreparedRequest;

const MAXIMA: [Field; 4] =
    [Field::MaxTokens, Field::MaxCompletionTokens, Field::MaxOutputTokens, Field::Control("n_predict")];

/// How engines say that a prompt and its maximum do not fit.
const OVERFLOWS: [&str; 4] = ["context length", "max_model_len", "max_total_tokens", "max_seq_len"];

pub(super) fn fit(request: &PreparedRequest, tight_context: u32, replica: &Replica, edits: &mut Edits) {
    let scan = &request.scan;
    // A maximum of 0 scores a prompt. Other engines and routes may take it for no maximum.
    let only_scores = default_tokens(scan, replica).is_some()
        && scan.get(Field::MaxTokens).is_some_and(|stated| stated.0 == b"0");
    if only_scores {
        edits.keep(Field::MaxTokens);
    } else if is_idle(request, tight_context, replica) {
        for field in scan.output_fields() {
            edits.keep(*field);
        }
        // The default is stated, so that the cap holds even on a release that has another.
        if let Some(tokens) = default_tokens(scan, replica).filter(|_| !scan.has(Field::MaxTokens)) {
            edits.set(Field::MaxTokens, tokens.to_string());
        }
    }
}

/// Whether the engine refused only because the prompt leaves less room than the cap. If so, the next attempt goes
/// without the cap, and the context bounds it.
pub(super) fn was_too_long(
    request: &PreparedRequest,
    tight_context: &mut u32,
    response: &StartedResponse,
) -> bool {
    let Some(cap) = request.tenant.config.max_output_tokens.map(u32::from) else { return false };
    let (scan, replica) = (&request.scan, &response.attempt.assignment.replica);
    let Some(context) = replica.context_tokens() else { return false };
    let was_added = states_none(scan) && context > cap.max(*tight_context);
    let is_overflow = response.head.status == 400
        && OVERFLOWS.iter().any(|words| memmem::find(&response.first, words.as_bytes()).is_some());
    // A minimum is the other thing that a maximum can be at odds with, and its error may quote the request.
    let is_retried =
        was_added && is_overflow && stops_within(replica, context) && scan.get(Field::MinTokens).is_none();
    if is_retried {
        *tight_context = context;
    }
    is_retried
}

/// Whether the replica's own bound, and not the tenant's cap, is what ends this request's answer.
pub(super) fn is_idle(request: &PreparedRequest, tight_context: u32, replica: &Replica) -> bool {
    let Some(cap) = request.tenant.config.max_output_tokens.map(u32::from) else { return false };
    let scan = &request.scan;
    let has_default =
        !scan.has(Field::MaxTokens) && default_tokens(scan, replica).is_some_and(|tokens| tokens <= cap);
    states_none(scan) && (has_default || stops_within(replica, cap.max(tight_context)))
}

/// The maximum of a completion that has none. `null` asks for no maximum at all.
fn default_tokens(scan: &Scan, replica: &Replica) -> Option<u32> {
    replica
        .dialect()
        .continuation
        .as_ref()?
        .completion_tokens
        .filter(|_| scan.endpoint == Endpoint::Completions)
}

fn states_none(scan: &Scan) -> bool {
    MAXIMA.iter().all(|field| scan.get(*field).is_none())
}

/// Whether no answer of this replica can be longer than `tokens`. llama.cpp and Ollama can shift their context and go on.
fn stops_within(replica: &Replica, tokens: u32) -> bool {
    !matches!(replica.dialect().engine, Engine::LlamaCpp | Engine::Ollama)
        && replica.context_tokens().is_some_and(|context| context <= tokens)
}
