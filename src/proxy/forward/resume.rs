//! Asking another replica for the rest of a stream.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;

use super::call::{Call, Tried};
use super::failover;
use super::outcome::Cause;
use super::output_cap;
use super::stream::UpstreamStream;
use crate::api::json::Json;
use crate::api::resume::{self, Diverged, Prefix, Transcript};
use crate::api::{Code, Endpoint, Field, ReplyEnd, Usage};
use crate::engine::{Continuation, TOKENIZE_PATH};
use crate::observe::{Resume, ResumeResult};
use crate::process::{Held, Resource};
use crate::proxy::request::PreparedRequest;
use crate::tenant::TokenUsage;

/// All that is kept so that a stream can be resumed.
pub(super) struct Resumption {
    call: Call,
    /// The client's own. Its body stays in `max_body_memory`.
    request: Arc<PreparedRequest>,
    engine: &'static Continuation,
    transcript: Transcript,
    transcript_memory: Held,
    /// What the first replica said of the prompt, if anything.
    first_usage: Option<Usage>,
    failed_moves: usize,
    /// The replica's own bound ends the answer before the tenant's output cap can.
    is_uncapped: bool,
}

/// Where and why a stream stopped.
pub(super) struct Break {
    from: Tried,
    cause: Cause,
    latest_output: Instant,
    usage: Usage,
}

pub(super) enum Resumed {
    Stream(Box<UpstreamStream>),
    /// It lacked only its last events. This is its terminator.
    Finished(Vec<u8>),
    No,
}

const TOKENIZE_TIMEOUT: Duration = Duration::from_secs(2);

/// The client waits during each, so after this many a stream stays where it is until that breaks.
const MAX_FAILED_MOVES: usize = 3;

impl Break {
    pub fn of(stream: &UpstreamStream, cause: Cause) -> Self {
        let from = Tried::of(&stream.attempt.assignment);
        Self { from, cause, latest_output: stream.latest, usage: stream.watcher.report.usage }
    }
}

impl Resumption {
    /// `None` if it is known from the start that this answer cannot be resumed.
    pub fn new(call: Call, stream: &UpstreamStream) -> Option<Self> {
        let (request, scan) = (&call.request, &call.request.scan);
        if !call.destination.pool.settings().config.resume || !request.streamed || request.quota.sequences > 1
        {
            return None;
        }
        // What a replica stores would be half an answer, under an id that the client never saw.
        let is_stored =
            scan.endpoint == Endpoint::Responses && scan.get(Field::Store).is_some_and(Json::is_true);
        let has_state = scan.background()
            || scan.get(Field::PreviousResponse).or(scan.get(Field::Conversation)).is_some();
        if is_stored || has_state || !request.memory.may_keep() {
            return None;
        }
        Some(Self {
            is_uncapped: output_cap::is_idle(request, call.tight_context, &stream.attempt.assignment.replica),
            engine: stream.attempt.assignment.replica.dialect().continuation_at(scan.endpoint)?,
            transcript: Transcript::new(scan.endpoint),
            transcript_memory: request.memory.sibling(Resource::Bodies),
            request: request.clone(),
            first_usage: None,
            failed_moves: 0,
            call,
        })
    }

    /// Takes in events on their way to the client, and rewrites those of a continuation.
    pub fn pass(&mut self, events: &mut Vec<u8>) -> Result<(), Diverged> {
        let passed = self.transcript.pass(events);
        if !self.transcript_memory.try_grow(self.transcript.bytes()) {
            // The stream goes on, but can no longer be resumed.
            self.transcript.forget();
            self.transcript_memory.set(self.transcript.bytes());
        }
        passed
    }

    /// Likewise for the last event, before which others may be due.
    pub fn pass_end(&mut self, end: ReplyEnd, out: &mut Vec<u8>) -> ReplyEnd {
        if end.failure.is_some() {
            return end;
        }
        match self.transcript.pass_last(&end.terminator, out) {
            Ok(terminator) => ReplyEnd { terminator: terminator.into(), ..end },
            Err(Diverged) => self.diverged(),
        }
    }

    /// The end of an answer whose continuation has turned out not to follow it.
    pub fn diverged(&self) -> ReplyEnd {
        if let Some(latest) = self.request.record.lock().resumes.last_mut() {
            latest.result = ResumeResult::Unsound;
        }
        let error = Code::ReplicaFailed.because(
            "The replica's answer broke off, and another could not go on from it. Send the request again.",
        );
        let terminator = error.event(self.request.scan.endpoint).into();
        ReplyEnd { terminator, takes_comment: true, failure: Some(error.code.name()), complete: false }
    }

    /// Goes on after a stream that has ended too soon. What the client gets next is put in `out`.
    pub async fn resume(&mut self, broken: &Break, out: &mut Vec<u8>) -> Resumed {
        if !self.transcript.is_finished() && !self.is_sound() {
            self.note(broken, ResumeResult::Unsound);
            return Resumed::No;
        }
        self.call.retries.forget_failures();
        let prefix = self.prefix(broken).await;
        if self.is_complete(&prefix) {
            self.note(broken, ResumeResult::Finished);
            return Resumed::Finished(self.finish(broken, &prefix, out));
        }
        let may_resume = self.call.retries.may_resume(broken.cause);
        self.call.retries.resume(broken.from.clone(), broken.cause);
        self.call.earlier = Some(self.earlier(broken, &prefix));
        if may_resume
            && self.call.has_other_replica(&broken.from)
            && self.call.spend_retry()
            && let Some(stream) = self.continue_from(broken, prefix, out).await
        {
            return Resumed::Stream(stream);
        }
        self.note(broken, ResumeResult::Failed);
        Resumed::No
    }

    /// Begins the rest of a stream that could also stay where it is, if there is a better place for it.
    pub async fn move_from(&mut self, present: &Break, out: &mut Vec<u8>) -> Option<Box<UpstreamStream>> {
        self.call.retries.forget_failures();
        if self.failed_moves >= MAX_FAILED_MOVES
            || !self.call.retries.may_resume(present.cause)
            || self.call.better_replica(&present.from).is_none()
            || !self.is_sound()
        {
            return None;
        }
        let prefix = self.prefix(present).await;
        if self.is_complete(&prefix) || !self.call.spend_retry() {
            return None;
        }
        self.call.retries.resume(present.from.clone(), present.cause);
        self.call.earlier = Some(self.earlier(present, &prefix));
        let stream = self.continue_from(present, prefix, out).await;
        if stream.is_none() {
            self.failed_moves += 1;
            self.call.retries.stay(present.cause);
        }
        stream
    }

    async fn continue_from(
        &mut self,
        broken: &Break,
        prefix: Prefix,
        out: &mut Vec<u8>,
    ) -> Option<Box<UpstreamStream>> {
        let max_tokens = self.max_tokens().map(|most| most.saturating_sub(prefix.tokens));
        let body = resume::continuation(&self.request.scan, self.engine, &prefix, max_tokens)?;
        self.call.request = self.request.with_body(body, self.call.destination.clone()).await.ok()?;
        let response = failover::first_output(&mut self.call).await;
        let continuation = std::mem::replace(&mut self.call.request, self.request.clone());
        let response = response.ok().filter(|response| response.head.events && response.is_valid)?;
        let (_, first, stream) = UpstreamStream::begin(&continuation, response);
        *out = first;
        self.transcript.join(prefix, self.call.earlier.unwrap_or_default());
        let to = stream.attempt.assignment.replica.name.clone();
        self.note(broken, ResumeResult::Resumed { to, gap: broken.latest_output.elapsed() });
        Some(Box::new(stream))
    }

    fn is_sound(&self) -> bool {
        self.transcript.is_plain_text() && resume::can_continue(&self.request.scan, self.engine)
    }

    fn is_complete(&self, prefix: &Prefix) -> bool {
        self.transcript.is_finished() || self.max_tokens().is_some_and(|most| prefix.tokens >= most)
    }

    fn max_tokens(&self) -> Option<u32> {
        let most = self.request.quota.max_output.filter(|_| !self.is_uncapped);
        resume::max_tokens(&self.request.scan, self.engine, most)
    }

    fn earlier(&mut self, broken: &Break, prefix: &Prefix) -> Usage {
        Usage { output: Some(prefix.tokens), ..*self.first_usage.get_or_insert(broken.usage) }
    }

    /// Engines put several tokens in one event when they speculate or fall behind, and only a tokenizer can count those.
    async fn prefix(&self, broken: &Break) -> Prefix {
        let mut prefix = self.transcript.prefix(self.engine.may_trim);
        if prefix.needs_tokenizer {
            let reasoning = prefix.reasoning.as_ref().map_or("", |(_, reasoning)| reasoning);
            let text = [reasoning, &prefix.text].concat();
            let counted = tokio::time::timeout(TOKENIZE_TIMEOUT, self.tokenize(broken, &text)).await;
            let tokens = counted.ok().flatten().unwrap_or_else(|| text.split_whitespace().count());
            prefix.tokens = prefix.tokens.max(tokens.min(text.len()) as u32);
        }
        prefix
    }

    async fn tokenize(&self, broken: &Break, text: &str) -> Option<usize> {
        let (replica, destination) = (self.call.better_replica(&broken.from)?, &self.call.destination);
        // llama.cpp reads `content`, and the others `prompt`.
        let body =
            json!({"model": destination.model, "prompt": text, "content": text, "add_special_tokens": false});
        let (settings, credentials) = (destination.pool.settings(), &self.request.options.credentials);
        let body = body.to_string();
        let answer = replica.connections.call_with(
            "POST",
            TOKENIZE_PATH,
            &settings.client,
            credentials,
            body.as_bytes(),
        );
        let (_, answer) = answer.await.ok().filter(|(head, _)| head.status == 200)?;
        let mut tokens = 0;
        Json(&answer).get("tokens")?.items(|_| tokens += 1);
        Some(tokens)
    }

    /// The client and the bill get the same counts, whether the replica had given its own or not.
    fn finish(&self, broken: &Break, prefix: &Prefix, out: &mut Vec<u8>) -> Vec<u8> {
        let bill = &self.call.bill;
        if broken.usage.output.is_none_or(|tokens| tokens == 0) {
            // The prefix leaves tool calls out, and then the count of events is the better guess.
            let least = if self.transcript.is_plain_text() { 0 } else { bill.charged().output };
            bill.charge(TokenUsage { output: prefix.tokens.max(least), ..bill.charged() }, true);
        }
        let charged = bill.charged();
        self.transcript.ending(charged.prompt, charged.output, self.request.scan.wants_usage(), out)
    }

    fn note(&self, broken: &Break, result: ResumeResult) {
        let mut record = self.request.record.lock();
        if let ResumeResult::Resumed { gap, .. } = result {
            *record.decode.get_or_insert_default() += gap;
            record.stall = record.stall.max(Some(gap));
        }
        record.resumes.push(Resume {
            from: broken.from.replica.name.clone(),
            cause: broken.cause.name(),
            result,
        });
    }
}
