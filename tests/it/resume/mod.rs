//! Streams that break, or must leave their replica, and go on from another.

mod apis;
mod breaks;
mod draining;
mod limits;

use crate::support::*;

const RESUME: &str = "pools.main.resume = true\n";

async fn resuming(replicas: &[&Mock], more: &str) -> Gateway {
    Gateway::start(replicas, &format!("{RESUME}{more}")).await
}

/// Two replicas that follow `scripts` in turn, whichever gets each request.
async fn pair<const N: usize>(scripts: [Script; N], more: &str) -> ([Mock; 2], Gateway) {
    let mocks = Mock::several();
    in_turn(&mocks.each_ref(), scripts);
    let gateway = resuming(&mocks.each_ref(), more).await;
    (mocks, gateway)
}

/// The replica that began `response`, and the other.
fn in_order<'a>([a, b]: &'a [Mock; 2], response: &Response) -> (&'a Mock, &'a Mock) {
    if response.header("x-hopwise-replica") == a.name() { (a, b) } else { (b, a) }
}

fn says(tokens: &[&str]) -> Script {
    tokens.iter().fold(Script::stream(), |script, text| script.token(text))
}

fn ending(prompt: u64, output: u64) -> Script {
    Script::new().send(finish() + &usage(prompt, output) + DONE).end()
}

fn ask() -> Request {
    Request::stream("Hi").set("stream_options", json!({"include_usage": true}))
}

fn deliveries(mocks: &[Mock]) -> usize {
    mocks.iter().map(Mock::deliveries).sum()
}

/// The prompt and output tokens that a stream of any API reports.
fn reported(response: &Response) -> (u64, u64) {
    let events = response.events();
    let usages =
        events.iter().rev().flat_map(|it| [&it["usage"], &it["response"]["usage"], &it["message"]["usage"]]);
    let count = |names: [&str; 2]| {
        usages.clone().find_map(|usage| names.iter().find_map(|name| usage[name].as_u64()))
    };
    (
        count(["prompt_tokens", "input_tokens"]).unwrap(),
        count(["completion_tokens", "output_tokens"]).unwrap(),
    )
}

/// What the timing says of each resumption: from where, why and to where.
fn hops(response: &Response) -> Vec<String> {
    let entries = response.final_timing().unwrap().0.into_iter();
    entries.filter(|entry| entry.0.starts_with("resume-")).filter_map(|entry| entry.2).collect()
}

async fn resumes(gateway: &Gateway, result: &str) -> f64 {
    gateway.metric("resumes_total", &[("pool", "main"), ("result", result)]).await
}

fn delta(delta: Value) -> String {
    event(json!({"id": "c", "choices": [{"index": 0, "delta": delta}]}))
}

fn tool_call() -> String {
    delta(json!({"tool_calls": [{"index": 0, "function": {"arguments": "1"}}]}))
}
