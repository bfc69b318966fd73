//! Puts the scheduler's refusal into words for the client.

use crate::api::{ApiError, Code};
use crate::cache::Stage;
use crate::config::{self, Time};
use crate::proxy::request::PreparedRequest;
use crate::schedule::{Limits, Refusal, RefusalKind};

pub const HELD: &str =
    "It was held for cache space: the conversations under way need more than the replicas' caches hold.";

pub(super) fn explain(refusal: Refusal, request: &PreparedRequest, pool: &config::Pool) -> ApiError {
    let was_held = request.stage.get() == Stage::Held;
    let (code, mut message) = match refusal.kind {
        RefusalKind::QueueFull => (
            Code::QueueFull,
            format!(
                "The queue is full (max_queue {}, max_queue_size {}).",
                pool.max_queue, pool.max_queue_size
            ),
        ),
        RefusalKind::NoReplica if request.stage.get() == Stage::AwaitingReplica => (
            Code::NoReplica,
            format!(
                "No replica that can serve {:?} became ready while the request waited (wait_for_replica is {}).",
                request.quota.model, pool.wait_for_replica
            ),
        ),
        RefusalKind::NoReplica => {
            (Code::NoReplica, format!("No replica that can serve {:?} is ready.", request.quota.model))
        }
        RefusalKind::DeadlineUnreachable => {
            (Code::DeadlineUnreachable, "This request cannot meet its deadline.".into())
        }
        RefusalKind::Expired => (Code::DeadlineUnreachable, expired(request, pool, was_held)),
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
    ApiError { retry_after: Some(refusal.retry_after), permanent: refusal.hopeless, ..code.because(message) }
}

/// Names the nearest limit on its wait.
fn expired(request: &PreparedRequest, pool: &config::Pool, was_held: bool) -> String {
    let options = &request.options;
    let max_wait = pool.max_wait.map_or(if was_held { Limits::HOLD } else { Limits::WAIT }, |time| time.0);
    let limit = options.ttft.unwrap_or(max_wait).min(options.timeout.unwrap_or(std::time::Duration::MAX));
    match request.patience() {
        Some(patience) if was_held && patience < limit => {
            format!("No replica had room within the timeout that the client stated ({}).", Time(patience))
        }
        _ if options.ttft.is_some() || options.timeout == Some(limit) => {
            "This request's deadline passed while it was queued.".into()
        }
        _ => format!("No replica had room within max_wait ({}).", Time(max_wait)),
    }
}
