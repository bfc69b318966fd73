//! What went wrong with a request, in sentences: the target that it missed, the limit that it hit, or what broke.

use std::time::Duration;

use super::millis;
use crate::observe::{EndedBy, Record, spoken};

/// Empty for a request that was answered in time at the first attempt.
pub(super) fn explain(record: &Record) -> Vec<String> {
    let attempts = record.failed.iter().map(|attempt| {
        format!("The attempt on {} failed after {}: {}.", attempt.replica, said(attempt.took), attempt.cause)
    });
    let breaks = record.resumes.iter().map(|resume| {
        format!("The stream from {} broke: {} ({}).", resume.from, resume.cause, resume.result.name())
    });
    ending(record).into_iter().chain(missed_targets(record)).chain(attempts).chain(breaks).collect()
}

fn ending(record: &Record) -> Option<String> {
    if let Some(message) = &record.error {
        return Some(message.to_string());
    }
    let (outcome, phase) = (record.outcome, record.ended_in());
    let replica = record.route.as_ref().map_or("The replica", |route| &route.chosen.replica);
    Some(match (outcome.by, outcome.code) {
        (_, "ok") => return None,
        (_, "client_stalled") => "The client stopped reading the answer.".into(),
        (_, "replica_rejected") => format!("{replica} refused it with its own {}.", outcome.status),
        (EndedBy::Client, _) => format!("The client left in the {phase} phase."),
        (EndedBy::Replica, _) if phase == "stream" => {
            format!("{replica} broke off the stream after {} output events.", record.events)
        }
        (EndedBy::Replica, _) => "No replica gave a whole answer.".into(),
        (EndedBy::Gateway, code) => format!("The gateway ended it with {code} in the {phase} phase."),
    })
}

fn missed_targets(record: &Record) -> Vec<String> {
    let first_token = match record.judged_first_token() {
        Some(time) if record.streamed => Some(("Its first token took", time)),
        Some(time) => Some(("Its first token is estimated to have taken", time)),
        None if record.streamed => record.timeline.total.map(|time| ("It had no first token after", time)),
        None => None,
    };
    let gap = record.tpot().map(|time| ("Its mean token gap was", time));
    let measures = [(first_token, "ttft", record.ttft_target), (gap, "tpot", record.tpot_target)];
    let missed = measures.into_iter().filter_map(|(measured, name, target)| {
        let ((words, time), target) = measured.zip(target)?;
        (time > target)
            .then(|| format!("{words} {}, against a {name} target of {}.", said(time), said(target)))
    });
    missed.collect()
}

fn said(time: Duration) -> String {
    spoken(millis(time))
}
