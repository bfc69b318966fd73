//! Resuming a stream of the Responses API, while its one item is a message with one open text.

use serde_json::{Value, json};

use super::text::{Diverged, Seam, Written, copy_fields, parse, replace};
use crate::api::json::Json;

#[derive(Debug, Default)]
pub(super) struct Items {
    /// As the client first saw them.
    response: Value,
    message: Value,
    /// The message has been added and is not done.
    is_open: bool,
    /// Of the last event, if the engine numbers them.
    sequence: Option<u32>,
}

const SAME_FIELDS: [&str; 4] = ["id", "created_at", "model", "max_output_tokens"];

impl Items {
    pub fn note(&mut self, kind: &str, event: Json<'_>, written: &mut Written) {
        self.sequence = event.get("sequence_number").and_then(Json::count).or(self.sequence);
        match kind {
            "response.created" => self.response = event.get("response").map(parse).unwrap_or_default(),
            "response.queued" | "response.in_progress" => (),
            "response.output_item.added" if self.message.is_null() => {
                self.message = event.get("item").map(parse).unwrap_or_default();
                self.is_open = self.message["type"] == "message";
                written.is_unsound |= !self.is_open;
            }
            "response.content_part.added" if self.is_open && written.text.is_empty() => (),
            "response.output_text.delta" if self.is_open => {
                written.push_text(event.get("delta").unwrap_or(event))
            }
            _ => {
                self.is_open &= kind != "response.output_item.done";
                written.is_unsound = true;
            }
        }
    }

    pub fn stitch(
        &self,
        mut event: Value,
        seam: &mut Seam,
        written: &Written,
    ) -> Result<Vec<Value>, Diverged> {
        let kind = event["type"].as_str().unwrap_or("").to_owned();
        let is_last = matches!(&*kind, "response.completed" | "response.incomplete" | "response.failed");
        let is_at_seam = self.is_open && !seam.is_joined;
        // llama.cpp adds its tool calls while the message is still open.
        let is_of_message = kind.starts_with("response.output_text.")
            || kind.starts_with("response.content_part.")
            || event["item"]["type"] == "message";
        let mut events = Vec::new();
        match (&*kind, event["item"]["type"].as_str()) {
            ("response.created" | "response.queued" | "response.in_progress", _) => return Ok(events),
            ("response.content_part.added", _) if self.is_open => return Ok(events),
            ("response.output_item.added", Some("message")) if is_at_seam => {
                seam.is_joined = true;
                return Ok(events);
            }
            ("response.output_item.added", Some("reasoning")) if is_at_seam => return Err(Diverged),
            _ if is_at_seam && (is_last || kind == "response.output_item.added") => {
                seam.is_shifted = true;
                events = self.close_message(written, "completed");
            }
            _ if self.is_open && is_of_message => self.join_message(&mut event, seam, written),
            _ => (),
        }
        seam.shift(&mut event, "/output_index");
        if let Some(response) = event.get_mut("response").filter(|_| is_last) {
            self.join_response(response, seam, written);
        }
        events.push(event);
        Ok(self.numbered(events))
    }

    /// The last events of an answer that has had all the tokens that it may.
    pub fn ending(&self, written: &Written, (prompt, output): (u32, u32)) -> Vec<Value> {
        let mut response = self.response.as_object().cloned().unwrap_or_default();
        let usage = json!({
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt.saturating_add(output),
        });
        response.insert("status".into(), "incomplete".into());
        response.insert("incomplete_details".into(), json!({"reason": "max_output_tokens"}));
        response.insert("output".into(), json!([self.whole_message(written, "incomplete")]));
        response.insert("usage".into(), usage);
        let mut events = self.close_message(written, "incomplete");
        events.push(json!({"type": "response.incomplete", "response": response}));
        self.numbered(events)
    }

    /// Engines differ in whether the texts that they repeat have the prefix, so each is replaced whole.
    fn join_message(&self, event: &mut Value, seam: &mut Seam, written: &Written) {
        if let Some(delta) = event.get_mut("delta") {
            seam.strip_overlap(delta);
        }
        for pointer in ["/item_id", "/item/id"] {
            replace(event, pointer, self.message["id"].clone());
        }
        for pointer in ["/text", "/part/text", "/item/content/0/text"] {
            replace(event, pointer, written.text.as_str());
        }
    }

    fn join_response(&self, response: &mut Value, seam: &Seam, written: &Written) {
        copy_fields(&self.response, response, &SAME_FIELDS);
        if let Some(usage) = response.get_mut("usage") {
            seam.add_up(usage);
        }
        let Some(output) = response.get_mut("output").and_then(Value::as_array_mut) else { return };
        match output.first_mut().filter(|item| item["type"] == "message") {
            Some(message) => {
                replace(message, "/id", self.message["id"].clone());
                replace(message, "/content/0/text", written.text.as_str());
            }
            None => output.insert(0, self.whole_message(written, "completed")),
        }
    }

    fn close_message(&self, written: &Written, status: &str) -> Vec<Value> {
        let (id, message) = (&self.message["id"], self.whole_message(written, status));
        vec![
            json!({"type": "response.output_text.done", "item_id": id, "output_index": 0, "content_index": 0,
                   "text": written.text, "logprobs": []}),
            json!({"type": "response.content_part.done", "item_id": id, "output_index": 0, "content_index": 0,
                   "part": message["content"][0]}),
            json!({"type": "response.output_item.done", "output_index": 0, "item": message}),
        ]
    }

    fn whole_message(&self, written: &Written, status: &str) -> Value {
        let content = json!([{"type": "output_text", "text": written.text, "annotations": []}]);
        json!({"id": self.message["id"], "type": "message", "role": "assistant", "status": status, "content": content})
    }

    fn numbered(&self, mut events: Vec<Value>) -> Vec<Value> {
        if let Some(last) = self.sequence {
            for (event, number) in
                events.iter_mut().filter_map(Value::as_object_mut).zip(u64::from(last) + 1..)
            {
                event.insert("sequence_number".into(), number.into());
            }
        }
        events
    }
}
