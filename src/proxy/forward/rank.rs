//! Names a data-parallel rank in a request, and recognises an engine's answer that it has no such rank.

use crate::api::{self, Edits, Field};
use crate::fleet::{Assignment, Replica};
use crate::proxy::request::PreparedRequest;

/// How an engine refused the rank that it was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rejection {
    /// In words that are known: it has no rank at this address or above.
    Gone(u32),
    /// In other words, which may only be an echo of the request, and so change nothing for other requests.
    Unclear,
}

/// Whether the route takes a rank, and the client has not named one as the operator may allow it to.
pub(super) fn may_address(request: &PreparedRequest, replica: &Replica) -> bool {
    let Some(addressing) = &replica.dialect().addressing else { return false };
    let is_kept = |name: &'static str| {
        request.scan.get(Field::Control(name)).is_some()
            && !request.options.removed.iter().any(|removed| removed == name)
    };
    request.scan.endpoint.generates()
        && !request.options.names_rank
        && !addressing.field.into_iter().chain(addressing.old_field).any(is_kept)
}

/// Names the rank in the body too, for the releases and routes that do not read the header.
pub(super) fn set_fields(assignment: &Assignment, edits: &mut Edits) {
    let Some(rank) = assignment.rank else { return };
    let Some(addressing) = &assignment.replica.dialect().addressing else { return };
    // A decode replica takes the old field for the rank that did the prefill.
    let old_field = addressing.old_field.filter(|_| !assignment.job.pool().settings().is_disaggregated());
    for name in addressing.field.into_iter().chain(old_field) {
        edits.set(Field::Control(name), rank.to_string());
    }
}

/// Reads the error that a request for `rank` was answered with. `openings` are the engine's known words.
pub(super) fn rejection(body: &[u8], rank: u32, openings: &[&str]) -> Option<Rejection> {
    let message = api::error_message(body)?;
    let mut openings = openings.iter().map(|opening| opening.replace('#', &rank.to_string()));
    if let Some(rest) = openings.find_map(|opening| message.strip_prefix(&opening)) {
        let count = rest.strip_prefix(" [0, ").and_then(|rest| rest.split(')').next()?.parse().ok());
        return Some(Rejection::Gone(rank.min(count.unwrap_or(rank))));
    }
    let is_about_rank =
        message.contains("rank") && (message.contains("range") || message.contains("not active"));
    is_about_rank.then_some(Rejection::Unclear)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_an_engines_own_words_about_the_rank_that_was_sent_remove_ranks() {
        let openings = ["data_parallel_rank # is out of range", "DP rank # is not active"];
        for (message, expected) in [
            ("data_parallel_rank 3 is out of range [0, 2).", Some(Rejection::Gone(2))),
            ("data_parallel_rank 3 is out of range [0, 1).", Some(Rejection::Gone(1))),
            ("data_parallel_rank 3 is out of range [0, 99999999999).", Some(Rejection::Gone(3))),
            ("DP rank 3 is not active.", Some(Rejection::Gone(3))),
            ("data_parallel_rank 0 is out of range [0, 0).", Some(Rejection::Unclear)),
            ("Bad role: data_parallel_rank 3 is out of range [0, 1).", Some(Rejection::Unclear)),
            ("temperature is out of range", None),
        ] {
            let body = json!({"error": {"message": message}}).to_string();
            assert_eq!(rejection(body.as_bytes(), 3, &openings), expected, "{message}");
        }
    }
}
