//! An answer that is sent back in part goes on as if it had never stopped.

use super::*;

const CONTENT: &str = "/choices/0/delta/content";

/// A chat about `question`, whose answer has `begun`.
fn continued_chat(question: &str, begun: &str) -> Value {
    json!({
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": begun}],
        "continue_final_message": true,
        "add_generation_prompt": false,
    })
}

fn continued_response(question: &str, begun: &str, status: &str) -> Value {
    let content = json!([{"type": "output_text", "text": begun, "annotations": []}]);
    json!({"input": [
        {"role": "user", "content": question},
        {"type": "message", "role": "assistant", "status": status, "content": content},
    ]})
}

#[tokio::test]
async fn a_chat_goes_on_from_any_cut_and_its_usage_adds_up() {
    let (fleet, url) = start(Options { output_tokens: 12, ..instant() }).await;
    let whole = post(&url, CHAT, json!({"messages": [{"role": "user", "content": "Hello"}]})).await;
    let text = whole["choices"][0]["message"]["content"].as_str().unwrap();
    for cut in 0..=12 {
        let (begun, rest) = text.split_at(4 * cut);
        let body = with(continued_chat("Hello", begun), json!({"stream_options": {"include_usage": true}}));
        let stream = events(&fleet.urls()[1], CHAT, body).await;
        assert_eq!(joined(&stream, CONTENT), rest);
        assert_eq!(joined(&stream, "/choices/0/finish_reason"), "stop");
        let usage = &stream.last().unwrap()["usage"];
        assert_eq!(usage["completion_tokens"], 12 - cut);
        assert_eq!(usage["total_tokens"], whole["usage"]["total_tokens"]);
    }
}

#[tokio::test]
async fn a_message_that_the_client_began_goes_on_too() {
    let (_fleet, url) = start(instant()).await;
    let ask = |begun: &str, tokens: u32| {
        events(&url, CHAT, with(continued_chat("Hello", begun), json!({"max_tokens": tokens})))
    };
    let text = joined(&ask("Well,", 20).await, CONTENT);
    assert_eq!(joined(&ask(&format!("Well,{}", &text[..28]), 13).await, CONTENT), text[28..]);
    assert_ne!(joined(&ask("No,", 20).await, CONTENT), text);
}

#[tokio::test]
async fn a_completion_goes_on_whatever_its_prompt_ends_with() {
    let (_fleet, url) = start(instant()).await;
    for prompt in ["Héllo", "I saw the", " the"] {
        let whole = post(&url, "/v1/completions", json!({"prompt": prompt})).await;
        let text = whole["choices"][0]["text"].as_str().unwrap();
        assert_eq!(whole["usage"]["completion_tokens"], 16);
        let body = json!({"prompt": format!("{prompt}{}", &text[..20]), "max_tokens": 11});
        let rest = post(&url, "/v1/completions", body).await;
        assert_eq!(rest["choices"][0]["text"], text[20..]);
        assert_eq!(rest["usage"]["total_tokens"], whole["usage"]["total_tokens"]);
    }
}

#[tokio::test]
async fn a_response_goes_on_only_from_an_unfinished_item() {
    let (_fleet, url) = start(instant()).await;
    let ask = async |body: Value| joined(&events(&url, "/v1/responses", body).await, "/delta");
    let text = ask(json!({"input": "Hello"})).await;
    let (begun, rest) = text.split_at(20);
    for status in ["in_progress", "incomplete"] {
        assert_eq!(ask(continued_response("Hello", begun, status)).await, rest);
    }
    assert_eq!(ask(continued_response("Hello", begun, "completed")).await.len(), text.len());
}

#[tokio::test]
async fn a_continued_text_does_not_turn_into_a_tool_call() {
    let (_fleet, url) = start(instant()).await;
    let tools = json!({"tools": [{"function": {"name": "look"}}], "max_tokens": 2});
    let stream = events(&url, CHAT, with(continued_chat("Hello", " the"), tools)).await;
    assert_eq!(joined(&stream, CONTENT).len(), 8);
}

#[tokio::test]
async fn a_chat_cannot_both_continue_a_message_and_open_one() {
    let (_fleet, url) = start(instant()).await;
    for flag in [json!(true), Value::Null] {
        let body = with(continued_chat("Hello", " the"), json!({"add_generation_prompt": flag}));
        assert_eq!(post(&url, CHAT, body).await["error"]["code"], 400);
    }
}

#[tokio::test]
async fn tokenize_counts_an_answer_as_it_was_generated() {
    let (_fleet, url) = start(instant()).await;
    let text = joined(&events(&url, CHAT, chat(1)).await, CONTENT);
    let body = json!({"model": "sim", "prompt": text, "add_special_tokens": false});
    let counted = post(&url, "/tokenize", body).await;
    assert_eq!(counted["count"], 9);
    assert_eq!(counted["tokens"].as_array().unwrap().len(), 9);
}
