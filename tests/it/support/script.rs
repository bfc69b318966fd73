//! What a mock replica does in answer to one request, byte by byte.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{MODEL, chunk};

#[derive(Clone, Default)]
pub struct Script(pub(super) Vec<Step>);

#[derive(Clone)]
pub(super) enum Step {
    Send(Vec<u8>),
    Wait(Gate),
    Pause(u64),
    Close,
    Reset,
}

/// Holds scripts up until the test lets them pass.
#[derive(Clone)]
pub struct Gate(Arc<Semaphore>);

pub const DONE: &str = "data: [DONE]\n\n";

impl Script {
    /// Does nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// A whole response. `headers` is empty, or lines that each end in CRLF.
    pub fn response(status: u16, headers: &str, body: impl AsRef<[u8]>) -> Self {
        let body = body.as_ref();
        let head = format!("HTTP/1.1 {status} Mock\r\n{headers}content-length: {}\r\n\r\n", body.len());
        Self::new().raw([head.as_bytes(), body].concat())
    }

    pub fn json(status: u16, body: Value) -> Self {
        Self::response(status, "content-type: application/json\r\n", body.to_string())
    }

    /// An error in OpenAI's shape.
    pub fn error(status: u16) -> Self {
        Self::json(status, json!({"error": {"message": "the mock says no", "type": "mock", "code": "mock"}}))
    }

    /// A chat answer that is not streamed, with its prompt and output tokens.
    pub fn completion(text: &str, prompt: u64, output: u64) -> Self {
        let choice =
            json!({"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"});
        let answer = json!({"id": "c", "object": "chat.completion", "model": MODEL, "choices": [choice], "usage": counts(prompt, output)});
        Self::json(200, answer)
    }

    /// The head of an event stream. Go on with `send`, and finish with `end` or `finish`.
    pub fn stream() -> Self {
        Self::stream_with("")
    }

    pub fn stream_with(headers: &str) -> Self {
        Self::new().raw(format!(
            "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n{headers}transfer-encoding: chunked\r\n\r\n"
        ))
    }

    /// A stream that gives the token "one", and "two" and its end once `gate` lets it.
    pub fn held(gate: &Gate) -> Self {
        Self::stream().token("one").wait(gate).token("two").finish()
    }

    /// Bytes as they are.
    pub fn raw(self, bytes: impl AsRef<[u8]>) -> Self {
        self.step(Step::Send(bytes.as_ref().to_vec()))
    }

    /// Bytes as one chunk of the body.
    pub fn send(self, bytes: impl AsRef<[u8]>) -> Self {
        self.raw(chunk(bytes.as_ref()))
    }

    pub fn token(self, text: &str) -> Self {
        self.send(token(text))
    }

    /// The proper end of a chat stream that reports no usage.
    pub fn finish(self) -> Self {
        self.send(finish()).send(DONE).end()
    }

    /// The end of a chunked body.
    pub fn end(self) -> Self {
        self.send("")
    }

    pub fn wait(self, gate: &Gate) -> Self {
        self.step(Step::Wait(gate.clone()))
    }

    /// Stays silent until the gateway hangs up.
    pub fn hang(self) -> Self {
        self.wait(&Gate::new())
    }

    pub fn pause(self, millis: u64) -> Self {
        self.step(Step::Pause(millis))
    }

    pub fn close(self) -> Self {
        self.step(Step::Close)
    }

    /// A TCP reset. It may destroy unread bytes, so wait on a gate until the client has them.
    pub fn reset(self) -> Self {
        self.step(Step::Reset)
    }

    pub fn then(mut self, rest: Self) -> Self {
        self.0.extend(rest.0);
        self
    }

    fn step(mut self, step: Step) -> Self {
        self.0.push(step);
        self
    }
}

impl Gate {
    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(0)))
    }

    /// Lets all pass, from now on.
    pub fn open(&self) {
        self.0.close();
    }

    /// Lets `count` more pass, in the order in which they came.
    pub fn release(&self, count: usize) {
        self.0.add_permits(count);
    }

    pub(super) async fn pass(&self) {
        if let Ok(permit) = self.0.acquire().await {
            permit.forget();
        }
    }
}

pub fn event(data: Value) -> String {
    format!("data: {data}\n\n")
}

/// A chat event that carries `text`.
pub fn token(text: &str) -> String {
    choice(json!({"index": 0, "delta": {"content": text}, "finish_reason": null}))
}

/// The chat event that carries the finish reason.
pub fn finish() -> String {
    choice(json!({"index": 0, "delta": {}, "finish_reason": "stop"}))
}

/// The extra event of `stream_options.include_usage`.
pub fn usage(prompt: u64, output: u64) -> String {
    event(
        json!({"id": "c", "object": "chat.completion.chunk", "model": MODEL, "choices": [], "usage": counts(prompt, output)}),
    )
}

fn choice(choice: Value) -> String {
    event(json!({"id": "c", "object": "chat.completion.chunk", "model": MODEL, "choices": [choice]}))
}

fn counts(prompt: u64, output: u64) -> Value {
    json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output})
}
