//! Anthropic's messages.

use serde_json::{Value, json};

use super::super::prompt::Prompt;
use super::super::sickness;
use super::{Answer, Format, Progress, named_event};

pub struct Message;

impl Format for Message {
    fn whole(&mut self, answer: &Answer, choices: &[Progress]) -> Value {
        let tokens = choices.first().map_or(0, |choice| choice.generated);
        let mut message = message(answer, choices);
        message["content"] = json!([block(answer, &answer.text(0, tokens))]);
        message["stop_reason"] = json!(stop_reason(answer));
        if let Some(transfer) = &answer.transfer {
            message["kv_transfer_params"] = transfer.clone();
        }
        message
    }

    fn append_answer(&self, prompt: &mut Prompt, answer: &Answer, tokens: u32) {
        prompt.push_turn("assistant", &block(answer, &answer.text(0, tokens)));
    }

    fn open(&mut self, out: &mut String, answer: &Answer, _choice: usize, progress: &Progress) {
        let message = message(answer, &[Progress { generated: 0, ..*progress }]);
        named_event(out, &json!({"type": "message_start", "message": message}));
        named_event(
            out,
            &json!({"type": "content_block_start", "index": 0, "content_block": block(answer, "")}),
        );
    }

    fn delta(&mut self, out: &mut String, answer: &Answer, _choice: usize, text: &str) {
        let field = match answer.tool {
            Some(_) => r#"input_json_delta","partial_json":""#,
            None => r#"text_delta","text":""#,
        };
        out.push_str("event: content_block_delta\n");
        out.extend([
            r#"data: {"type":"content_block_delta","index":0,"delta":{"type":""#,
            field,
            text,
            "\"}}\n\n",
        ]);
    }

    fn end(&mut self, out: &mut String, answer: &Answer, choices: &[Progress]) {
        let delta = json!({"stop_reason": stop_reason(answer), "stop_sequence": null});
        named_event(out, &json!({"type": "content_block_stop", "index": 0}));
        named_event(out, &json!({"type": "message_delta", "delta": delta, "usage": usage(answer, choices)}));
        named_event(out, &json!({"type": "message_stop"}));
    }

    fn fail(&mut self, out: &mut String, _answer: &Answer) {
        named_event(
            out,
            &json!({"type": "error", "error": {"type": "api_error", "message": sickness::MESSAGE}}),
        );
    }
}

fn message(answer: &Answer, choices: &[Progress]) -> Value {
    json!({
        "id": format!("msg_{}", answer.id),
        "type": "message",
        "role": "assistant",
        "content": [],
        "model": answer.model,
        "stop_reason": null,
        "stop_sequence": null,
        "usage": usage(answer, choices),
    })
}

fn block(answer: &Answer, text: &str) -> Value {
    let Some(tool) = &answer.tool else { return json!({"type": "text", "text": text}) };
    let input = serde_json::from_str(text).unwrap_or_else(|_| json!({}));
    json!({"type": "tool_use", "id": format!("toolu_{}", answer.id), "name": tool.name, "input": input})
}

/// This API has no reason for an abort, so vLLM gives none.
fn stop_reason(answer: &Answer) -> Option<&'static str> {
    match answer.tool {
        _ if answer.is_aborted() => None,
        Some(_) => Some("tool_use"),
        None => Some("max_tokens"),
    }
}

/// In this API, `input_tokens` leaves out what was cached.
fn usage(answer: &Answer, choices: &[Progress]) -> Value {
    let (cached, output) = answer.counts(choices);
    let mut usage =
        json!({"input_tokens": answer.prompt_tokens - cached.unwrap_or(0), "output_tokens": output});
    if let Some(cached) = cached {
        usage["cache_read_input_tokens"] = json!(cached);
        usage["cache_creation_input_tokens"] = json!(0);
    }
    usage
}
