//! Turns a job's progress into a response, streamed or whole, in any of the APIs' formats.

pub mod anthropic;
pub mod habits;
pub mod openai;
pub mod responses;

use std::convert::Infallible;
use std::fmt::Write;
use std::ops::Range;
use std::task::{Context, Poll};

use axum::Json;
use axum::body::Body;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde_json::{Value, json};

use super::call::Tool;
use super::error::Refusal;
use super::prompt::Prompt;
use super::replica::{Job, Progress};
use super::sickness::{self, Failure};
use super::words::Words;
use habits::{CachedCounts, HoldBack};

pub struct Reply<F> {
    pub job: Job,
    pub answer: Answer,
    pub format: F,
}

/// What is known about an answer before it is generated.
pub struct Answer {
    pub id: String,
    pub model: String,
    pub created: u64,
    pub words: Words,
    /// The most words in a choice.
    pub length: u32,
    /// What happens after the last word, in place of a proper ending.
    pub failure: Option<Failure>,
    pub prompt_tokens: u32,
    /// Choices for each prompt.
    pub copies: usize,
    /// Whether it ends at the caller's limit.
    pub limited: bool,
    pub tool: Option<Tool>,
    pub cached_counts: CachedCounts,
    /// `kv_transfer_params` for the decode that will follow.
    pub transfer: Option<Value>,
}

/// One API's wire format. A stream is `begin`, then `open`, `delta`s and `close` for each
/// choice, then `end`. Only `delta` runs for every token, so only it must be cheap.
pub trait Format: Send + 'static {
    fn whole(&mut self, answer: &Answer, choices: &[Progress]) -> Value;
    /// Continues a prompt with its first choice, as the next turn will if it sends that back unchanged.
    fn append_answer(&self, prompt: &mut Prompt, answer: &Answer, tokens: u32) {
        prompt.push_turn("assistant", &json!(answer.text(0, tokens)));
    }
    /// Sent with the headers, before the request has left the queue.
    fn begin(&mut self, _out: &mut String, _answer: &Answer) {}
    fn open(&mut self, out: &mut String, answer: &Answer, choice: usize, progress: &Progress);
    /// `text` is already escaped for a JSON string.
    fn delta(&mut self, out: &mut String, answer: &Answer, choice: usize, text: &str);
    fn close(&mut self, _out: &mut String, _answer: &Answer, _choice: usize) {}
    fn end(&mut self, out: &mut String, answer: &Answer, choices: &[Progress]);
    /// Ends a stream with an error, in place of `close` and `end`.
    fn fail(&mut self, out: &mut String, answer: &Answer);
}

/// A reader that has fallen behind gets its backlog in pieces of about this size.
const MAX_CHUNK: usize = 32 << 10;

impl<F: Format> Reply<F> {
    pub async fn whole(mut self) -> Result<Response, Refusal> {
        let choices = self.job.finished().await;
        match self.answer.failure {
            Some(Failure::Error) => Err(Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, sickness::MESSAGE)),
            Some(Failure::Stall) => std::future::pending().await,
            Some(Failure::Abort) | None => {
                Ok(Json(self.format.whole(&self.answer, &choices)).into_response())
            }
        }
    }

    pub fn streamed(self, tokens_per_event: u32, hold_back: HoldBack) -> Response {
        let sent = vec![Progress::default(); self.job.sequences()];
        let text = String::new();
        let mut stream =
            Stream { reply: self, tokens_per_event, hold_back, sent, text, begun: false, ended: false };
        let chunks = futures_util::stream::poll_fn(move |context| {
            stream.poll(context).map(|chunk| chunk.map(Ok::<_, Infallible>))
        });
        ([(CONTENT_TYPE, "text/event-stream; charset=utf-8")], Body::from_stream(chunks)).into_response()
    }
}

struct Stream<F> {
    reply: Reply<F>,
    tokens_per_event: u32,
    hold_back: HoldBack,
    /// How much of each choice has been written.
    sent: Vec<Progress>,
    /// Reused for the text of each event.
    text: String,
    begun: bool,
    ended: bool,
}

impl<F: Format> Stream<F> {
    fn poll(&mut self, context: &Context) -> Poll<Option<String>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let mut out = String::new();
        if !std::mem::replace(&mut self.begun, true) {
            self.reply.format.begin(&mut out, &self.reply.answer);
        }
        for choice in 0..self.sent.len() {
            while !self.sent[choice].finished
                && out.len() < MAX_CHUNK
                && self.write(&mut out, choice, context)
            {}
        }
        if self.sent.iter().all(|choice| choice.finished) {
            let Reply { answer, format, .. } = &mut self.reply;
            match answer.failure {
                Some(Failure::Error) => format.fail(&mut out, answer),
                Some(Failure::Stall) => {}
                Some(Failure::Abort) | None => format.end(&mut out, answer, &self.sent),
            }
            self.ended = answer.failure != Some(Failure::Stall);
        }
        if out.is_empty() { Poll::Pending } else { Poll::Ready(Some(out)) }
    }

    /// Writes a choice's next event, if its tokens exist yet.
    fn write(&mut self, out: &mut String, choice: usize, context: &Context) -> bool {
        let Reply { job, answer, format } = &mut self.reply;
        let from = self.sent[choice].generated;
        let wanted = from.saturating_add(self.hold_back.gathers(answer, from, self.tokens_per_event));
        let Poll::Ready(progress) = job.poll(choice, wanted, context) else { return false };
        let generated = wanted.min(progress.generated);
        let finished = progress.finished && generated == progress.generated;
        self.sent[choice] = Progress { generated, finished, ..progress };

        out.reserve(320);
        if from == 0 {
            format.open(out, answer, choice, &progress);
        }
        self.text.clear();
        answer.write_escaped(&mut self.text, choice, from..generated, finished && answer.failure.is_none());
        if !self.text.is_empty() {
            format.delta(out, answer, choice, &self.text);
        }
        if finished && matches!(answer.failure, Some(Failure::Abort) | None) {
            format.close(out, answer, choice);
        }
        true
    }
}

impl Answer {
    /// A whole choice: its words, or the JSON arguments of its tool call.
    fn text(&self, choice: usize, tokens: u32) -> String {
        let words: String = self.words(choice, 0..tokens).collect();
        match &self.tool {
            Some(tool) => json!({&tool.parameter: words}).to_string(),
            None => words,
        }
    }

    /// Some tokens of `text`, escaped for a JSON string.
    fn write_escaped(&self, out: &mut String, choice: usize, tokens: Range<u32>, last: bool) {
        if let Some(tool) = self.tool.as_ref().filter(|_| tokens.start == 0) {
            let opening = json!(format!("{{{}:\"", json!(tool.parameter))).to_string();
            out.push_str(&opening[1..opening.len() - 1]);
        }
        out.extend(self.words(choice, tokens));
        if last && self.tool.is_some() {
            out.push_str(r#"\"}"#);
        }
    }

    fn words(&self, choice: usize, tokens: Range<u32>) -> impl Iterator<Item = &'static str> {
        self.words.of_choice(choice, tokens.start..tokens.end.min(self.length))
    }

    fn is_aborted(&self) -> bool {
        self.failure == Some(Failure::Abort)
    }

    /// Cached prompt tokens as they are reported, with each prompt counted once, and output tokens.
    fn counts(&self, choices: &[Progress]) -> (Option<u32>, u64) {
        let cached = choices.iter().step_by(self.copies).map(|choice| choice.first.cached_tokens).sum();
        (
            self.cached_counts.report(cached, self.prompt_tokens),
            choices.iter().map(|choice| u64::from(choice.generated.min(self.length))).sum(),
        )
    }
}

/// Writes an event that is named after its `type`.
fn named_event(out: &mut String, event: &Value) {
    let _ = write!(out, "event: {}\ndata: {event}\n\n", event["type"].as_str().unwrap_or_default());
}
