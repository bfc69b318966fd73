//! An answer that has begun, wherever it comes from.

use bytes::Bytes;

use super::abort::Abort;
use super::forward::{Answer, Call, StartedResponse};
use crate::api::{Code, ReplyEnd, ReplyHead};
use crate::cache::Follower;
use crate::process;

pub struct Reply {
    pub head: ReplyHead,
    /// What has come so far: the first token, or all of it.
    pub first: Bytes,
    pub body: ReplyBody,
    pub source: Source,
}

/// The rest of a reply.
pub enum ReplyBody {
    Ended(ReplyEnd),
    Upstream(Box<Answer>),
    Shared(Follower),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// The cache, another request's call, or the gateway's own knowledge.
    Gateway,
    Replica,
    /// A replica of the model's fallback or the class's overflow.
    Fallback,
}

impl Reply {
    pub fn from_replica(call: Call, mut response: StartedResponse) -> Self {
        let memory = response.memory.take();
        let source = if call.retries.has_fallen_back() { Source::Fallback } else { Source::Replica };
        let (head, mut first, mut answer) = Answer::begin(call, response);
        let body = match answer.end_if_over(&mut first) {
            Some(end) => ReplyBody::Ended(end),
            None => ReplyBody::Upstream(Box::new(answer)),
        };
        let first = match memory {
            Some(memory) => process::attach(first.into(), memory),
            None => first.into(),
        };
        Self { head, first, body, source }
    }

    /// One that the gateway has whole.
    pub fn whole(head: ReplyHead, body: Bytes, end: ReplyEnd) -> Self {
        Self { head, first: body, body: ReplyBody::Ended(end), source: Source::Gateway }
    }
}

impl ReplyBody {
    /// Waits for more and appends it to `out`. Returns the end with the last of it.
    pub async fn next(&mut self, out: &mut Vec<u8>) -> Result<Option<ReplyEnd>, Abort> {
        match self {
            Self::Ended(end) => Ok(Some(std::mem::take(end))),
            Self::Upstream(answer) => Ok(answer.next(out).await),
            Self::Shared(follower) => Box::pin(follower.read(out)).await.map_err(|_| {
                let message = "This answer was shared with other requests, and this one fell further behind them than max_entry or max_memory allows.";
                Code::Timeout.because(message).into()
            }),
        }
    }
}
