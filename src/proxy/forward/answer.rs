//! The rest of an answer from the fleet: one replica's stream, and another's in its place if that breaks.

use std::time::{Duration, Instant};

use super::attempt::StartedResponse;
use super::call::Call;
use super::outcome::{Cause, Outcome};
use super::resume::{Break, Resumed, Resumption};
use super::stream::{Step, UpstreamStream};
use crate::api::resume::Diverged;
use crate::api::{ReplyEnd, ReplyHead};

pub struct Answer {
    /// `None` from a break until the answer is resumed.
    stream: Option<UpstreamStream>,
    /// `None` if it cannot be resumed.
    resumable: Option<Box<Resumable>>,
}

struct Resumable {
    resumption: Resumption,
    /// With the end that the client gets if nothing comes of resuming.
    broken: Option<(Break, ReplyEnd)>,
}

/// A stream that could not move stays where it is for this long.
const AFTER_FAILED_MOVE: Duration = Duration::from_secs(2);

impl Answer {
    /// Also returns the head, and what has come of the body.
    pub fn begin(call: Call, response: StartedResponse) -> (ReplyHead, Vec<u8>, Self) {
        let (head, first, mut stream) = UpstreamStream::begin(&call.request, response);
        let resumption = if head.events { Resumption::new(call, &stream) } else { None };
        stream.check_at = resumption.as_ref().map(|_| stream.latest);
        let resumable = resumption.map(|resumption| Box::new(Resumable { resumption, broken: None }));
        (head, first, Self { stream: Some(stream), resumable })
    }

    /// Takes in the `first` of the body, and returns the end if that was all of it.
    pub fn end_if_over(&mut self, first: &mut Vec<u8>) -> Option<ReplyEnd> {
        let step = self.stream.as_ref()?.first_step();
        self.pass(step, first)
    }

    /// Waits for more and puts it in `out`, which is empty. Returns the end with the last of it.
    pub async fn next(&mut self, out: &mut Vec<u8>) -> Option<ReplyEnd> {
        loop {
            let end = match &mut self.stream {
                None => Box::pin(self.resume(out)).await,
                Some(stream) => match stream.next(out).await {
                    Step::ShouldMove(cause) => Box::pin(self.move_on(cause, out)).await,
                    step => self.pass(step, out),
                },
            };
            if end.is_some() || !out.is_empty() {
                return end;
            }
        }
    }

    /// Lets `out` go to the client. A break is settled now, and resumed once the client has all that came before it.
    fn pass(&mut self, step: Step, out: &mut Vec<u8>) -> Option<ReplyEnd> {
        let stream = self.stream.as_mut()?;
        let Some(Resumable { resumption, broken }) = self.resumable.as_deref_mut() else {
            let Step::Over(failure) = step else { return None };
            return Some(stream.end(failure).0);
        };
        if let Err(Diverged) = resumption.pass(out) {
            return Some(resumption.diverged());
        }
        let Step::Over(failure) = step else { return None };
        let (end, failure) = stream.end(failure);
        // Any other replica would say the same of the request.
        let Some(cause) = failure.filter(|cause| *cause != Cause::Rejected) else {
            return Some(resumption.pass_end(end, out));
        };
        *broken = Some((Break::of(stream, cause), end));
        self.stream = None;
        None
    }

    async fn resume(&mut self, out: &mut Vec<u8>) -> Option<ReplyEnd> {
        let Some(Resumable { resumption, broken }) = self.resumable.as_deref_mut() else {
            return Some(ReplyEnd::default());
        };
        let Some((broken, end)) = broken.take() else { return Some(ReplyEnd::default()) };
        match resumption.resume(&broken, out).await {
            Resumed::Stream(stream) => self.go_on_with(*stream, out),
            Resumed::Finished(terminator) => {
                Some(ReplyEnd { terminator: terminator.into(), failure: None, ..end })
            }
            Resumed::No => Some(end),
        }
    }

    /// The old stream is kept until the new one has begun, so that a move that fails costs nothing.
    async fn move_on(&mut self, cause: Cause, out: &mut Vec<u8>) -> Option<ReplyEnd> {
        let (stream, resumable) = self.stream.as_mut().zip(self.resumable.as_mut())?;
        let Some(next) = resumable.resumption.move_from(&Break::of(stream, cause), out).await else {
            stream.check_at = Some(Instant::now() + AFTER_FAILED_MOVE);
            return None;
        };
        stream.attempt.outcome = Outcome::Failed(cause);
        self.go_on_with(*next, out)
    }

    fn go_on_with(&mut self, mut stream: UpstreamStream, first: &mut Vec<u8>) -> Option<ReplyEnd> {
        stream.check_at = Some(stream.latest);
        self.stream = Some(stream);
        self.end_if_over(first)
    }
}
