//! Resuming a stream of the chat or the completions API.

use serde_json::{Value, json};

use super::text::{Diverged, Seam, Written, copy_fields, parse};
use crate::api::json::Json;

#[derive(Debug, Default)]
pub(super) struct Chunks {
    /// The `SAME_FIELDS` of the first chunk.
    first: Option<Value>,
    has_usage: bool,
}

const SAME_FIELDS: [&str; 5] = ["id", "object", "created", "model", "system_fingerprint"];
const REASONING_FIELDS: [&str; 2] = ["reasoning", "reasoning_content"];

impl Chunks {
    pub fn note(&mut self, chunk: Json<'_>, written: &mut Written) {
        self.first.get_or_insert_with(|| {
            SAME_FIELDS.into_iter().filter_map(|field| Some((field, parse(chunk.get(field)?)))).collect()
        });
        let is_object = chunk.members(|key, value| match (key, value.present()) {
            (b"choices", Some(choices)) => choices.items(|choice| note_choice(choice, written)),
            (b"usage", Some(_)) => self.has_usage = written.is_finished,
            _ => (),
        });
        written.is_unsound |= !is_object;
    }

    pub fn stitch(
        &self,
        mut chunk: Value,
        seam: &mut Seam,
        written: &Written,
    ) -> Result<Vec<Value>, Diverged> {
        if let Some(first) = &self.first {
            copy_fields(first, &mut chunk, &SAME_FIELDS);
        }
        if let Some(usage) = chunk.get_mut("usage").filter(|usage| usage.is_object()) {
            seam.add_up(usage);
        }
        let is_final_usage = written.is_finished && chunk["usage"].is_object();
        let Some(choice) = chunk.pointer_mut("/choices/0") else { return Ok(vec![chunk]) };
        let mut says_something = is_final_usage || !choice["finish_reason"].is_null();
        if let Some(text) = choice.get_mut("text") {
            seam.strip_overlap(text);
            says_something |= !is_empty(text);
        }
        if let Some(delta) = choice.get_mut("delta").and_then(Value::as_object_mut) {
            // Its parser has taken the text for the start of reasoning.
            if REASONING_FIELDS.iter().any(|field| delta.get(*field).is_some_and(|text| !is_empty(text))) {
                return Err(Diverged);
            }
            delta.shift_remove("role");
            if let Some(content) = delta.get_mut("content") {
                seam.strip_overlap(content);
            }
            says_something |= !delta.values().all(is_empty);
        }
        Ok(if says_something { vec![chunk] } else { Vec::new() })
    }

    /// The last chunks of an answer that lacks only those. `usage` is its prompt and output tokens, if wanted.
    pub fn ending(&self, written: &Written, is_chat: bool, usage: Option<(u32, u32)>) -> Vec<Value> {
        let chunk = |rest: Value| {
            let members =
                [self.first.as_ref(), Some(&rest)].into_iter().flatten().filter_map(Value::as_object);
            Value::Object(members.flatten().map(|(key, value)| (key.clone(), value.clone())).collect())
        };
        let mut chunks = Vec::new();
        if !written.is_finished {
            let (field, nothing) = if is_chat { ("delta", json!({})) } else { ("text", json!("")) };
            chunks.push(chunk(json!({"choices": [{"index": 0, field: nothing, "finish_reason": "length"}]})));
        }
        if let Some((prompt, output)) = usage.filter(|_| !self.has_usage) {
            let usage = json!({"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt.saturating_add(output)});
            chunks.push(chunk(json!({"choices": [], "usage": usage})));
        }
        chunks
    }
}

fn note_choice(choice: Json<'_>, written: &mut Written) {
    choice.members(|key, value| match (key, value.0) {
        (_, b"null" | b"\"\"") => (),
        (b"text", _) => written.push_text(value),
        (b"finish_reason", _) => written.is_finished = true,
        (b"delta", _) => note_delta(value, written),
        _ => (),
    });
}

fn note_delta(delta: Json<'_>, written: &mut Written) {
    let mut has_reasoning = false;
    delta.members(|key, value| match (key, value.0) {
        (b"role", _) | (_, b"null" | b"\"\"" | b"[]") => (),
        (b"content", _) => written.push_text(value),
        _ => match REASONING_FIELDS.into_iter().find(|field| field.as_bytes() == key) {
            // Some releases send it under both names.
            Some(_) if has_reasoning => (),
            Some(field) => {
                has_reasoning = true;
                written.push_reasoning(field, value);
            }
            None => written.is_unsound = true,
        },
    });
}

fn is_empty(value: &Value) -> bool {
    value.is_null() || value == "" || value.as_array().is_some_and(Vec::is_empty)
}
