//! The Responses API, and the store behind `previous_response_id`.

use std::sync::Arc;

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use serde_json::{Value, json};

use super::super::call::{Call, random_id};
use super::super::error::Refusal;
use super::super::prompt::Prompt;
use super::super::sickness;
use super::{Answer, Format, Progress, named_event};

pub struct ResponseObject {
    id: String,
    previous: Option<String>,
    /// Where to keep the finished response, and the conversation before it.
    keep: Option<(Store, Prompt)>,
    /// The next event's `sequence_number`.
    events: u64,
}

/// One replica's finished responses: about `STORE_BYTES`, after which the least recently used go.
#[derive(Clone)]
pub struct Store(Cache<String, Arc<Stored>>);

pub struct Stored {
    pub response: Value,
    /// The conversation up to and including the response.
    pub history: Prompt,
}

const STORE_BYTES: u64 = 64 << 20;

impl Default for Store {
    fn default() -> Self {
        let cache = Cache::builder().max_capacity(STORE_BYTES).eviction_policy(EvictionPolicy::lru());
        Self(
            cache
                .weigher(|_, stored: &Arc<Stored>| stored.history.tokens().saturating_mul(8).max(4096))
                .build(),
        )
    }
}

impl Store {
    pub fn get(&self, id: &str) -> Result<Arc<Stored>, Refusal> {
        self.0
            .get(id)
            .ok_or_else(|| Refusal::not_found("response_id", format!("No response has the id '{id}'.")))
    }
}

impl ResponseObject {
    pub fn new(call: &Call, prompt: &Prompt, store: &Store) -> Self {
        Self {
            id: random_id(),
            previous: call.body["previous_response_id"].as_str().map(String::from),
            keep: (call.body["store"] != false).then(|| (store.clone(), prompt.clone())),
            events: 0,
        }
    }

    fn unfinished(&self, answer: &Answer) -> Value {
        json!({
            "id": format!("resp_{}", self.id),
            "object": "response",
            "created_at": answer.created,
            "model": answer.model,
            "status": "in_progress",
            "output": [],
            "previous_response_id": self.previous,
            "incomplete_details": null,
            "parallel_tool_calls": true,
            "tool_choice": "auto",
            "tools": [],
            "usage": null,
        })
    }

    /// The one output item: finished with this text, or just begun.
    fn item(&self, answer: &Answer, text: Option<&str>) -> Value {
        let id = format!("item_{}", self.id);
        let status = if text.is_some() { "completed" } else { "in_progress" };
        match &answer.tool {
            Some(tool) => json!({
                "id": id,
                "type": "function_call",
                "status": status,
                "call_id": format!("call_{}", self.id),
                "name": tool.name,
                "arguments": text.unwrap_or_default(),
            }),
            None => {
                let content: Value = text.into_iter().map(part).collect();
                json!({"id": id, "type": "message", "status": status, "role": "assistant", "content": content})
            }
        }
    }

    fn event(&mut self, out: &mut String, kind: &str, fields: Value) {
        let mut event = json!({"type": format!("response.{kind}"), "sequence_number": self.events});
        if let (Value::Object(event), Value::Object(fields)) = (&mut event, fields) {
            event.extend(fields);
        }
        self.events += 1;
        named_event(out, &event);
    }

    /// An event about the content of the output item.
    fn content_event(&mut self, out: &mut String, kind: &str, key: &str, value: Value) {
        let item = format!("item_{}", self.id);
        self.event(out, kind, json!({"item_id": item, "output_index": 0, "content_index": 0, key: value}));
    }
}

impl Format for ResponseObject {
    fn whole(&mut self, answer: &Answer, choices: &[Progress]) -> Value {
        let (cached, output) = answer.counts(choices);
        let text = answer.text(0, output as u32);
        let mut response = self.unfinished(answer);
        response["status"] = json!("completed");
        if answer.is_aborted() {
            response["status"] = json!("cancelled");
        } else if answer.limited && answer.tool.is_none() {
            response["status"] = json!("incomplete");
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["output"] = json!([self.item(answer, Some(&text))]);
        response["usage"] = json!({
            "input_tokens": answer.prompt_tokens,
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": u64::from(answer.prompt_tokens) + output,
        });
        if let Some(cached) = cached {
            response["usage"]["input_tokens_details"] = json!({"cached_tokens": cached});
        }
        if let Some(transfer) = &answer.transfer {
            response["kv_transfer_params"] = transfer.clone();
        }
        if let Some((store, mut history)) = self.keep.take() {
            history.push_turn("assistant", &json!(text));
            store.0.insert(
                format!("resp_{}", self.id),
                Arc::new(Stored { response: response.clone(), history }),
            );
        }
        response
    }

    fn begin(&mut self, out: &mut String, answer: &Answer) {
        for kind in ["created", "in_progress"] {
            self.event(out, kind, json!({"response": self.unfinished(answer)}));
        }
    }

    fn open(&mut self, out: &mut String, answer: &Answer, _choice: usize, _progress: &Progress) {
        self.event(out, "output_item.added", json!({"output_index": 0, "item": self.item(answer, None)}));
        if answer.tool.is_none() {
            self.content_event(out, "content_part.added", "part", part(""));
        }
    }

    fn delta(&mut self, out: &mut String, answer: &Answer, _choice: usize, text: &str) {
        let kind = match answer.tool {
            Some(_) => "response.function_call_arguments.delta",
            None => "response.output_text.delta",
        };
        out.extend(["event: ", kind, "\ndata: {\"type\":\"", kind, r#"","sequence_number":"#]);
        out.extend([itoa::Buffer::new().format(self.events), r#","item_id":"item_"#, &self.id]);
        out.extend([r#"","output_index":0,"content_index":0,"logprobs":[],"delta":""#, text, "\"}\n\n"]);
        self.events += 1;
    }

    fn end(&mut self, out: &mut String, answer: &Answer, choices: &[Progress]) {
        let response = self.whole(answer, choices);
        let item = &response["output"][0];
        if answer.tool.is_some() {
            self.content_event(out, "function_call_arguments.done", "arguments", item["arguments"].clone());
        } else {
            self.content_event(out, "output_text.done", "text", item["content"][0]["text"].clone());
            self.content_event(out, "content_part.done", "part", item["content"][0].clone());
        }
        self.event(out, "output_item.done", json!({"output_index": 0, "item": item}));
        // As in vLLM, a cancelled response ends with `response.completed` too.
        let kind = if response["status"] == "incomplete" { "incomplete" } else { "completed" };
        self.event(out, kind, json!({"response": response}));
    }

    fn fail(&mut self, out: &mut String, answer: &Answer) {
        let mut response = self.unfinished(answer);
        response["status"] = json!("failed");
        response["error"] = json!({"code": "server_error", "message": sickness::MESSAGE});
        self.event(out, "failed", json!({"response": response}));
    }
}

fn part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": []})
}
