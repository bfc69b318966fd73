//! The request for the rest of an answer.

use super::*;
use crate::api::Scan;
use crate::api::resume::{Prefix, can_continue, continuation, max_tokens};
use crate::engine::{Continuation, Dialect, Engine};

fn engine(engine: Engine) -> &'static Continuation {
    Dialect::of(engine).continuation.as_ref().unwrap()
}

fn scan(api: Endpoint, body: &Value) -> Scan {
    Scan::new(api, body.to_string().into()).unwrap()
}

fn prefix() -> Prefix {
    Client::after(Chat, &["a", " \"b\""]).transcript.prefix(true)
}

/// What follows `body` on an engine, after two of five tokens.
fn rest(kind: Engine, api: Endpoint, body: &Value) -> Value {
    serde_json::from_slice(&continuation(&scan(api, body), engine(kind), &prefix(), Some(3)).unwrap())
        .unwrap()
}

fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

#[test]
fn each_api_is_asked_for_what_is_left() {
    let (asked, both) = ([turn("user", "Hi")], [turn("user", "Hi"), turn("assistant", "a \"b\"")]);
    assert_eq!(
        rest(
            Engine::Vllm,
            Chat,
            &json!({"messages": asked, "max_completion_tokens": 5, "min_tokens": 4, "seed": 1})
        ),
        json!({"messages": both, "max_tokens": 3, "max_completion_tokens": 3, "min_tokens": 2, "seed": 1,
               "continue_final_message": true, "add_generation_prompt": false})
    );
    for prompt in [json!("Hi "), json!(["Hi "])] {
        let sent = rest(Engine::Vllm, Completions, &json!({"prompt": prompt}));
        assert_eq!(sent, json!({"prompt": "Hi a \"b\"", "max_tokens": 3}));
    }
    assert_eq!(
        rest(Engine::LlamaCpp, Messages, &json!({"messages": asked, "max_tokens": 5})),
        json!({"messages": both, "max_tokens": 3})
    );
    let sent = rest(Engine::Vllm, Responses, &json!({"input": "Hi"}));
    let last = &sent["input"][1];
    assert_eq!(
        json!([sent["input"][0], last["status"], last["content"][0]["text"], sent["max_output_tokens"]]),
        json!([asked[0], "in_progress", "a \"b\"", 3])
    );
}

#[test]
fn the_clients_own_prefill_is_extended_where_the_engine_was_continuing_it() {
    let body = |asks: bool| json!({"messages": [turn("user", "Hi"), turn("assistant", "So ")], "continue_final_message": asks});
    for (kind, asks, expected) in [
        (Engine::Vllm, true, json!([turn("user", "Hi"), turn("assistant", "So a \"b\"")])),
        (Engine::LlamaCpp, false, json!([turn("user", "Hi"), turn("assistant", "So a \"b\"")])),
        (
            Engine::Vllm,
            false,
            json!([turn("user", "Hi"), turn("assistant", "So "), turn("assistant", "a \"b\"")]),
        ),
    ] {
        assert_eq!(rest(kind, Chat, &body(asks))["messages"], expected, "{kind:?} {asks}");
    }
}

#[test]
fn the_rest_of_the_body_keeps_its_bytes() {
    let body = r#"{"seed":123456789012345678901234567890,"messages":[{"role":"user", "n":1.10}]}"#;
    let scan = Scan::new(Chat, body.into()).unwrap();
    let sent = |prefix| {
        String::from_utf8(continuation(&scan, engine(Engine::Vllm), &prefix, None).unwrap()).unwrap()
    };
    assert!(sent(prefix()).starts_with(body.trim_end_matches("]}")));
    assert_eq!(sent(Prefix::default()), body, "with no text to go on from, it is asked afresh");
}

#[test]
fn the_limit_is_the_one_that_the_engine_follows() {
    let limit = |api, body: Value| {
        let scan = scan(api, &body);
        max_tokens(&scan, engine(Engine::Vllm), scan.max_output())
    };
    assert_eq!(limit(Chat, json!({"max_tokens": 100, "max_completion_tokens": 10})), Some(10));
    assert_eq!(limit(Chat, json!({"max_tokens": 10, "max_completion_tokens": 100})), Some(100));
    assert_eq!((limit(Chat, json!({})), limit(Completions, json!({}))), (None, Some(16)));
}

#[test]
fn a_request_is_continued_only_if_its_text_is_all_of_its_state() {
    for (api, field, value, expected) in [
        (Chat, "response_format", json!({"type": "text"}), true),
        (Chat, "tool_choice", json!("auto"), true),
        (Chat, "echo", json!(false), true),
        (Messages, "tool_choice", json!({"type": "auto"}), true),
        (Responses, "text", json!({"verbosity": "low"}), true),
        (Chat, "response_format", json!({"type": "json_object"}), false),
        (Chat, "structured_outputs", json!({"regex": "a+"}), false),
        (Chat, "grammar", json!("root ::= a"), false),
        (Chat, "tool_choice", json!("required"), false),
        (Chat, "tool_choice", json!({"type": "function", "function": {"name": "f"}}), false),
        (Chat, "add_generation_prompt", json!(false), false),
        (Chat, "messages", json!([]), false),
        (Completions, "echo", json!(true), false),
        (Completions, "prompt", json!([1, 2]), false),
        (Messages, "tool_choice", json!({"type": "any"}), false),
        (Responses, "text", json!({"format": {"type": "json_schema"}}), false),
    ] {
        let mut body = json!({"messages": [turn("user", "Hi")], "prompt": "Hi", "input": "Hi"});
        body[field] = value;
        assert_eq!(can_continue(&scan(api, &body), engine(Engine::Vllm)), expected, "{body}");
    }
}
