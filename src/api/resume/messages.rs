//! Resuming a stream of the Messages API, while its one block is text and still open.

use serde_json::{Value, json};

use super::text::{Diverged, Seam, Written};
use crate::api::json::Json;

#[derive(Debug, Default)]
pub(super) struct Blocks {
    /// The first block is text, and has not stopped.
    is_open: bool,
}

impl Blocks {
    pub fn note(&mut self, kind: &str, event: Json<'_>, written: &mut Written) {
        match kind {
            "message_start" | "ping" => (),
            "content_block_start" => {
                let block = event.get("content_block");
                self.is_open = !written.is_unsound
                    && block.and_then(|block| block.get("type")?.text()).is_some_and(|kind| kind == "text");
                match block.and_then(|block| block.get("text")) {
                    Some(text) if self.is_open => written.push_text(text),
                    _ => written.is_unsound |= !self.is_open,
                }
            }
            "content_block_delta" if self.is_open => {
                match event.get("delta").and_then(|delta| delta.get("text")) {
                    Some(text) => written.push_text(text),
                    None => written.is_unsound = true,
                }
            }
            _ => {
                self.is_open &= kind != "content_block_stop";
                written.is_finished |= kind == "message_delta";
                written.is_unsound = true;
            }
        }
    }

    pub fn stitch(&self, mut event: Value, seam: &mut Seam) -> Result<Vec<Value>, Diverged> {
        let mut events = Vec::new();
        let is_at_seam = self.is_open && !seam.is_joined;
        match event["type"].as_str().unwrap_or("") {
            "message_start" => return Ok(events),
            "content_block_start" if is_at_seam => match event["content_block"]["type"].as_str() {
                Some("text") => {
                    seam.is_joined = true;
                    return Ok(events);
                }
                Some("tool_use") => {
                    seam.is_shifted = true;
                    events.push(block_stop());
                }
                _ => return Err(Diverged),
            },
            "message_delta" if self.is_open => events.push(block_stop()),
            _ => (),
        }
        if let Some(text) = event.pointer_mut("/delta/text") {
            seam.strip_overlap(text);
        }
        if let Some(usage) = event.get_mut("usage") {
            seam.add_up(usage);
        }
        seam.shift(&mut event, "/index");
        events.push(event);
        Ok(events)
    }

    /// The last events of an answer that lacks only those.
    pub fn ending(&self, written: &Written, output_tokens: u32) -> Vec<Value> {
        let mut events = Vec::new();
        if !written.is_finished {
            let delta = json!({"stop_reason": "max_tokens", "stop_sequence": null});
            events.push(block_stop());
            events.push(
                json!({"type": "message_delta", "delta": delta, "usage": {"output_tokens": output_tokens}}),
            );
        }
        events.push(json!({"type": "message_stop"}));
        events
    }
}

fn block_stop() -> Value {
    json!({"type": "content_block_stop", "index": 0})
}
