//! Chat completions and text completions.

use std::fmt::Write;
use std::time::Duration;

use serde_json::{Value, json};

use super::super::Options;
use super::super::call::Call;
use super::super::prompt::Prompt;
use super::super::sickness;
use super::{Answer, Format, Progress};

pub struct Completion {
    kind: Kind,
    include_usage: bool,
    include_metrics: bool,
    /// Every chunk of the stream, up to its first choice.
    head: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Chat,
    Text,
}

const FINGERPRINT: &str = "vllm-sim";

impl Completion {
    pub fn new(kind: Kind, call: &Call, options: &Options) -> Self {
        let include_usage = call.body["stream_options"]["include_usage"] == true;
        Self { kind, include_usage, include_metrics: options.per_request_metrics, head: String::new() }
    }

    fn id(&self, answer: &Answer) -> String {
        format!("{}-{}", if self.kind == Kind::Chat { "chatcmpl" } else { "cmpl" }, answer.id)
    }

    fn chunk(&self, out: &mut String, choice: usize, fields: &[&str]) {
        out.extend([&self.head, r#"{"index":"#, itoa::Buffer::new().format(choice), ","]);
        out.extend(fields.iter().copied());
        out.push_str("}]}\n\n");
    }

    /// As in vLLM, the time to the first token leaves out the time in the queue.
    fn metrics(&self, choices: &[Progress]) -> Option<Value> {
        if !self.include_metrics {
            return None;
        }
        let [choice] = choices else { return None };
        let ms = |time: Duration| time.as_secs_f64() * 1e3;
        Some(json!({
            "queue_time_ms": ms(choice.first.queued),
            "time_to_first_token_ms": ms(choice.first.prefill),
            "generation_time_ms": ms(choice.decode),
            "mean_itl_ms": choice.decode.checked_div(choice.generated - 1).map(ms),
        }))
    }
}

impl Format for Completion {
    fn whole(&mut self, answer: &Answer, choices: &[Progress]) -> Value {
        let listed = choices.iter().enumerate().map(|(index, choice)| {
            let text = answer.text(index, choice.generated);
            let (key, value) = match (self.kind, &answer.tool) {
                (Kind::Text, _) => ("text", json!(text)),
                (Kind::Chat, None) => ("message", json!({"role": "assistant", "content": text})),
                (Kind::Chat, Some(tool)) => {
                    let calls = [tool_call(answer, index, &tool.name, &text)];
                    ("message", json!({"role": "assistant", "content": null, "tool_calls": calls}))
                }
            };
            json!({"index": index, key: value, "logprobs": null, "finish_reason": finish_reason(answer)})
        });
        json!({
            "id": self.id(answer),
            "object": if self.kind == Kind::Chat { "chat.completion" } else { "text_completion" },
            "created": answer.created,
            "model": answer.model,
            "choices": listed.collect::<Value>(),
            "system_fingerprint": FINGERPRINT,
            "usage": usage(answer, choices),
            "kv_transfer_params": answer.transfer,
            "metrics": self.metrics(choices),
        })
    }

    fn append_answer(&self, prompt: &mut Prompt, answer: &Answer, tokens: u32) {
        let text = answer.text(0, tokens);
        match (self.kind, &answer.tool) {
            (Kind::Text, _) => prompt.push_text(&text),
            (Kind::Chat, None) => prompt.push_turn("assistant", &json!(text)),
            (Kind::Chat, Some(tool)) => {
                prompt.push_turn("assistant", &tool_call(answer, 0, &tool.name, &text))
            }
        }
    }

    fn begin(&mut self, _out: &mut String, answer: &Answer) {
        let object = if self.kind == Kind::Chat { "chat.completion.chunk" } else { "text_completion" };
        let id = json!(self.id(answer));
        let created = answer.created;
        let model = json!(answer.model);
        self.head = format!(
            r#"data: {{"id":{id},"object":"{object}","created":{created},"model":{model},"choices":["#
        );
    }

    fn open(&mut self, out: &mut String, answer: &Answer, choice: usize, _progress: &Progress) {
        if self.kind == Kind::Chat {
            self.chunk(out, choice, &[r#""delta":{"role":"assistant","content":""}"#, UNFINISHED]);
        }
        if let Some(tool) = &answer.tool {
            let mut call = tool_call(answer, choice, &tool.name, "");
            call["index"] = json!(0);
            self.chunk(out, choice, &[r#""delta":"#, &json!({"tool_calls": [call]}).to_string(), UNFINISHED]);
        }
    }

    fn delta(&mut self, out: &mut String, answer: &Answer, choice: usize, text: &str) {
        let (before, after) = match (self.kind, &answer.tool) {
            (Kind::Text, _) => (r#""text":""#, r#"""#),
            (Kind::Chat, None) => (r#""delta":{"content":""#, r#""}"#),
            (Kind::Chat, Some(_)) => {
                (r#""delta":{"tool_calls":[{"index":0,"function":{"arguments":""#, r#""}}]}"#)
            }
        };
        self.chunk(out, choice, &[before, text, after, UNFINISHED]);
    }

    fn close(&mut self, out: &mut String, answer: &Answer, choice: usize) {
        let nothing = if self.kind == Kind::Chat { r#""delta":{"content":""}"# } else { r#""text":"""# };
        self.chunk(
            out,
            choice,
            &[nothing, r#","logprobs":null,"finish_reason":""#, finish_reason(answer), "\""],
        );
    }

    fn end(&mut self, out: &mut String, answer: &Answer, choices: &[Progress]) {
        if self.include_usage {
            let usage = usage(answer, choices);
            let _ = write!(out, r#"{}],"usage":{usage},"system_fingerprint":"{FINGERPRINT}""#, self.head);
            if let Some(metrics) = self.metrics(choices) {
                let _ = write!(out, r#","metrics":{metrics}"#);
            }
            out.push_str("}\n\n");
        }
        out.push_str("data: [DONE]\n\n");
    }

    fn fail(&mut self, out: &mut String, _answer: &Answer) {
        let error =
            json!({"message": sickness::MESSAGE, "type": "InternalServerError", "param": null, "code": 500});
        let _ = write!(out, "data: {}\n\ndata: [DONE]\n\n", json!({"error": error}));
    }
}

const UNFINISHED: &str = r#","logprobs":null,"finish_reason":null"#;

fn finish_reason(answer: &Answer) -> &'static str {
    match answer.tool {
        _ if answer.is_aborted() => "abort",
        Some(_) => "tool_calls",
        None if answer.limited => "length",
        None => "stop",
    }
}

fn tool_call(answer: &Answer, choice: usize, name: &str, arguments: &str) -> Value {
    let id = format!("call_{}_{choice}", answer.id);
    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
}

fn usage(answer: &Answer, choices: &[Progress]) -> Value {
    let (cached, output) = answer.counts(choices);
    let mut usage = json!({
        "prompt_tokens": answer.prompt_tokens,
        "total_tokens": u64::from(answer.prompt_tokens) + output,
        "completion_tokens": output,
    });
    if let Some(cached) = cached {
        usage["prompt_tokens_details"] = json!({"cached_tokens": cached});
    }
    usage
}
