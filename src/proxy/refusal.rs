//! Puts the scheduler's refusal into words for the client.

use super::call::Call;
use crate::api::{ApiError, Code};
use crate::cache::Stage;
use crate::config::{self, Time};
use crate::schedule::{Limits, Refusal, RefusalKind};

pub(super) const HELD: &str =
    "It was held for cache space: the conversations under way need more than the replicas' caches hold.";

pub(super) fn explain(refusal: Refusal, call: &Call, pool: &config::Pool) -> ApiError {
    let was_held = call.stage.get() == Stage::Held;
    let (code, mut message) = match refusal.kind {
        RefusalKind::QueueFull => (
            Code::QueueFull,
            format!(
                "The queue is full (max_queue {}, max_queue_size {}).",
                pool.max_queue, pool.max_queue_size
            ),
        ),
        RefusalKind::NoReplica => {
            (Code::NoReplica, format!("No replica that can serve {:?} is ready.", call.need.model))
        }
        RefusalKind::DeadlineUnreachable => {
            (Code::DeadlineUnreachable, "This request cannot meet its deadline.".into())
        }
        RefusalKind::Expired => (Code::DeadlineUnreachable, expired(call, pool, was_held)),
    };
    if was_held {
        message.extend([" ", HELD]);
    }
    if let Some(wait) = refusal.predicted {
        message += &format!(" Its first token was predicted to take another {} ms.", wait.as_millis());
    }
    if refusal.hopeless {
        message += " Even an idle fleet would miss it: allow more time, or shorten the prompt.";
    } else {
        message += &format!(" Try again in {:.1} s.", refusal.retry_after.as_secs_f64());
    }
    ApiError { code, message, retry_after: Some(refusal.retry_after), permanent: refusal.hopeless }
}

/// Names the nearest limit on its wait.
fn expired(call: &Call, pool: &config::Pool, was_held: bool) -> String {
    let asked = &call.asked;
    let max_wait = pool.max_wait.map_or(if was_held { Limits::HOLD } else { Limits::WAIT }, |time| time.0);
    let limit = asked.ttft.unwrap_or(max_wait).min(asked.timeout.unwrap_or(std::time::Duration::MAX));
    match call.patience() {
        Some(patience) if was_held && patience < limit => {
            format!("No replica had room within the timeout that the client stated ({}).", Time(patience))
        }
        _ if asked.ttft.is_some() || asked.timeout == Some(limit) => {
            "This request's deadline passed while it was queued.".into()
        }
        _ => format!("No replica had room within max_wait ({}).", Time(max_wait)),
    }
}
