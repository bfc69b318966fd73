//! Finding out where the time went: the admin API, the probe, traces, the dashboard and Prometheus.

mod browser;
mod dashboard;
mod dashboard_use;
mod gpus;
mod monitoring;
mod probe;
mod requests;
mod traces;
mod truth;

use crate::support::*;

/// A stream that keeps the client waiting for its first token, and then says that it was queued for `millis`.
fn queued_in_the_engine(millis: u64) -> Script {
    let times = json!({"queue_time_ms": millis, "time_to_first_token_ms": 1, "generation_time_ms": 0});
    let usage = json!({"prompt_tokens": 5, "completion_tokens": 1});
    let last = event(json!({"choices": [], "usage": usage, "metrics": times}));
    Script::stream().pause(millis + 2).send(token("a") + &finish() + &last + DONE).end()
}

/// The part of a request's waterfall that has this name.
#[track_caller]
fn part<'a>(request: &'a Value, name: &str) -> &'a Value {
    let mut parts = request["waterfall"].as_array().unwrap().iter();
    parts.find(|part| part["name"] == name).unwrap_or_else(|| panic!("no {name} in {request}"))
}

/// On a loaded machine other causes may be named beside it.
#[track_caller]
fn assert_blames(request: &Value, cause: &str) {
    assert!(request["verdict"]["causes"].as_array().unwrap().contains(&json!(cause)), "{request}");
}
