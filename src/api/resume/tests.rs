//! What the tests share: the events of each API, and a transcript that is fed with them.

mod properties;
mod requests;
mod streams;

use serde_json::{Value, json};

use super::{Diverged, Transcript};
use crate::api::Endpoint::{self, Chat, Completions, Messages, Responses};
use crate::api::Usage;

const APIS: [Endpoint; 4] = [Chat, Completions, Messages, Responses];

/// One replica's part of an answer. Each of its ids has `name` in it.
struct Replica {
    api: Endpoint,
    name: &'static str,
}

/// A transcript, and all that it has let through.
struct Client {
    transcript: Transcript,
    events: Vec<Value>,
}

impl Replica {
    fn answer(&self, pieces: &[&str], prompt: usize) -> Vec<Value> {
        [self.start(pieces), self.end(&pieces.concat(), prompt, pieces.len())].concat()
    }

    fn start(&self, pieces: &[&str]) -> Vec<Value> {
        let mut events = match self.api {
            Chat => vec![self.delta(json!({"role": "assistant", "content": ""}))],
            Messages => vec![
                json!({"type": "message_start", "message": {"id": self.name}}),
                json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
            ],
            Responses => vec![
                json!({"type": "response.created", "sequence_number": 0, "response": {"id": self.name}}),
                json!({"type": "response.output_item.added", "sequence_number": 1, "output_index": 0, "item": self.message("")}),
                json!({"type": "response.content_part.added", "sequence_number": 2, "item_id": self.name}),
            ],
            _ => Vec::new(),
        };
        events.extend(pieces.iter().zip(3..).map(|(text, number)| match self.api {
            Chat => self.delta(json!({"content": text})),
            Messages => json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": text}}),
            Responses => json!({"type": "response.output_text.delta", "sequence_number": number, "item_id": self.name, "delta": text}),
            _ => json!({"id": self.name, "choices": [{"index": 0, "text": text, "finish_reason": null}]}),
        }));
        events
    }

    fn end(&self, text: &str, prompt: usize, output: usize) -> Vec<Value> {
        let total = prompt + output;
        match self.api {
            Messages => vec![
                json!({"type": "content_block_stop", "index": 0}),
                json!({"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"input_tokens": prompt, "output_tokens": output}}),
                json!({"type": "message_stop"}),
            ],
            Responses => {
                let usage = json!({"input_tokens": prompt, "output_tokens": output, "total_tokens": total});
                let response = json!({"id": self.name, "output": [self.message(text)], "usage": usage});
                vec![
                    json!({"type": "response.output_text.done", "sequence_number": output + 3, "item_id": self.name, "text": text}),
                    json!({"type": "response.output_item.done", "sequence_number": output + 4, "output_index": 0, "item": self.message(text)}),
                    json!({"type": "response.completed", "sequence_number": output + 5, "response": response}),
                ]
            }
            _ => vec![
                json!({"id": self.name, "choices": [{"index": 0, "finish_reason": "stop"}]}),
                json!({"id": self.name, "choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": total}}),
            ],
        }
    }

    fn delta(&self, delta: Value) -> Value {
        json!({"id": self.name, "choices": [{"index": 0, "delta": delta, "finish_reason": null}]})
    }

    fn message(&self, text: &str) -> Value {
        json!({"id": self.name, "type": "message", "content": [{"type": "output_text", "text": text}]})
    }
}

impl Client {
    fn new(api: Endpoint) -> Self {
        Self { transcript: Transcript::new(api), events: Vec::new() }
    }

    /// One that has had these pieces from the replica "first".
    fn after(api: Endpoint, pieces: &[&str]) -> Self {
        let mut client = Self::new(api);
        client.pass(&first(api).start(pieces)).unwrap();
        client
    }

    fn pass(&mut self, events: &[Value]) -> Result<(), Diverged> {
        let mut bytes = events.iter().flat_map(|event| format!("data: {event}\n\n").into_bytes()).collect();
        let passed = self.transcript.pass(&mut bytes);
        self.events.extend(decode(&bytes));
        passed
    }

    /// Breaks the stream, and returns the text that the next replica is given.
    fn resume(&mut self, may_trim: bool) -> String {
        let prefix = self.transcript.prefix(may_trim);
        let (text, earlier) =
            (prefix.text.clone(), Usage { output: Some(prefix.tokens), ..Usage::default() });
        self.transcript.join(prefix, earlier);
        text
    }

    fn text(&self) -> String {
        let places = ["/choices/0/delta/content", "/choices/0/text", "/delta/text", "/delta"];
        self.events
            .iter()
            .filter_map(|event| places.iter().find_map(|at| event.pointer(at)?.as_str()))
            .collect()
    }

    fn last(&self) -> &Value {
        self.events.last().unwrap()
    }
}

fn first(api: Endpoint) -> Replica {
    Replica { api, name: "first" }
}

fn second(api: Endpoint) -> Replica {
    Replica { api, name: "second" }
}

fn decode(bytes: &[u8]) -> Vec<Value> {
    let lines = std::str::from_utf8(bytes).unwrap().lines();
    lines.filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect()
}
