//! The engine habits that are off by default.

use clap::Parser;

use super::super::{Args, CachedCounts, HoldBack};
use super::*;

const RANK: &str = "X-data-parallel-rank";

fn flags(line: &str) -> Options {
    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: Args,
    }
    let words = ["sim", "--port", "0"].into_iter().chain(line.split_whitespace());
    Command::try_parse_from(words).unwrap().args.into_options()
}

async fn open_on_rank(url: &str, path: &str, rank: &str, body: &Value) -> Response<Incoming> {
    send(Request::post(format!("{url}{path}")).header(RANK, rank).body(body.to_string()).unwrap()).await
}

async fn post_on_rank(url: &str, path: &str, rank: &str, body: &Value) -> Value {
    serde_json::from_str(&read(open_on_rank(url, path, rank, body).await).await.1).unwrap()
}

#[test]
fn flags_override_a_profile_and_leave_the_rest_of_it() {
    assert_eq!(flags("").engine, Spec::default());
    let engine =
        flags("--profile moe --chunk-tokens 16384 --host-tokens 9 --prefill-first --sequence-us 0").engine;
    assert_eq!((engine.chunk_tokens, engine.host_tokens, engine.cache_tokens), (16_384, 9, 700_000));
    assert!(engine.prefill_first && !engine.cache_output);
    assert_eq!((engine.cost.sequence, engine.cost.prefill_step), (0.0, 40e-3));
    let cost = flags("--step-ms 500").engine.cost;
    assert_eq!((cost.step, cost.prefill_step), (0.5, 0.5));
}

#[tokio::test]
async fn the_yardstick_profiles_admit_an_agents_longest_turn() {
    let body = with(chat(200_000), json!({"max_tokens": 32_000}));
    for profile in ["dense", "moe"] {
        let (_fleet, url) = start(flags(&format!("--profile {profile} --pace 0s"))).await;
        assert_eq!(post(&url, CHAT, body.clone()).await["usage"]["total_tokens"], 232_001);
    }
}

#[tokio::test]
async fn each_rank_has_its_own_cache_and_series() {
    let (_fleet, url) = start(flags("--pace 0s --ranks 3 --cache-tokens 1600 --host-tokens 16000")).await;
    for (rank, expected) in [("2", 0), ("1", 0), ("2", 96)] {
        assert_eq!(cached(&post_on_rank(&url, CHAT, rank, &chat(100)).await), expected);
    }
    let (_, metrics) = get(&url, "/metrics").await;
    for (rank, hits) in [0, 0, 96].into_iter().enumerate() {
        assert!(metrics.contains(&format!("hits_total{{engine=\"{rank}\",model_name=\"sim\"}} {hits}.0\n")));
        assert!(
            metrics.contains(&format!(r#"engine="{rank}",kv_cache_size_tokens="1600",num_gpu_blocks="300""#))
        );
    }
    assert_eq!(metrics.matches("# TYPE vllm:prefix_cache_hits_total").count(), 1);
}

#[tokio::test]
async fn a_request_that_names_no_rank_goes_to_the_least_loaded() {
    let (fleet, url) = start(Options { replicas: 1, ranks: 3, ..stuck() }).await;
    let body = with(chat(1), json!({"stream": true}));
    let mut streams = Vec::new();
    for rank in ["0", "0", "0", "2", "2", "", "one", "1.5"] {
        streams.push(open_on_rank(&url, CHAT, rank, &body).await);
    }
    let sequences: Vec<usize> = fleet.loads().iter().map(|load| load.running + load.waiting).collect();
    assert!(sequences == [3, 3, 2] || sequences == [3, 2, 3], "{sequences:?}");
    assert_eq!(get(&url, "/load").await.1, r#"{"server_load":8}"#);
}

#[tokio::test]
async fn idle_ranks_take_turns_whatever_they_have_cached() {
    let (_fleet, url) = start(Options { ranks: 2, ..instant() }).await;
    for expected in [0, 0, 96] {
        assert_eq!(cached(&post(&url, CHAT, chat(100)).await), expected);
    }
}

#[tokio::test]
async fn a_rank_out_of_range_is_refused_except_on_pooling_routes() {
    let (_fleet, url) = start(Options { ranks: 2, ..instant() }).await;
    for rank in ["2", "-1"] {
        assert_eq!(post_on_rank(&url, CHAT, rank, &chat(1)).await["error"]["code"], 400);
        assert_eq!(
            post_on_rank(&url, "/v1/embeddings", rank, &json!({"input": "a"})).await["object"],
            "list"
        );
    }
}

#[tokio::test]
async fn an_answer_that_is_sent_back_is_found_in_the_cache() {
    let tools = json!([{"name": "look"}]);
    for (flag, tools) in [("", &Value::Null), ("", &tools), ("--varied-tokens", &Value::Null)] {
        for (path, count) in [
            (CHAT, "/usage/prompt_tokens_details/cached_tokens"),
            ("/v1/messages", "/usage/cache_read_input_tokens"),
        ] {
            let (fleet, url) = start(flags(&format!("--pace 0s --cache-output {flag}"))).await;
            let mut body = with(chat(100), json!({"max_tokens": 200, "tools": tools}));
            let first = post(&url, path, body.clone()).await;
            let prompt_tokens = fleet.totals()[0].prompt_tokens;
            let answer = first.pointer("/choices/0/message").unwrap_or(&first).clone();
            body["messages"]
                .as_array_mut()
                .unwrap()
                .extend([answer, json!({"role": "user", "content": "on"})]);
            let second = post(&url, path, body).await;
            // Some 200 tokens of answer, or as few as 150 varied ones, less a partial block.
            let cached = second.pointer(count).unwrap().as_u64().unwrap();
            assert!(cached > prompt_tokens + 130, "{cached} on {path} {flag} {tools}");
        }
    }
}

#[tokio::test]
async fn completions_and_stored_responses_continue_from_a_cached_answer() {
    let (_fleet, url) = start(flags("--pace 0s --cache-output")).await;
    let prompt = "word".repeat(100);
    let first = post(&url, "/v1/completions", json!({"prompt": prompt, "max_tokens": 64})).await;
    let longer = format!("{prompt}{} more", first["choices"][0]["text"].as_str().unwrap());
    assert_eq!(cached(&post(&url, "/v1/completions", json!({"prompt": longer})).await), 160);

    let first = post(&url, "/v1/responses", json!({"input": prompt})).await;
    let next =
        post(&url, "/v1/responses", json!({"input": "more", "previous_response_id": first["id"]})).await;
    assert_eq!(next["usage"]["input_tokens_details"]["cached_tokens"], 160);
}

#[tokio::test]
async fn varied_tokens_differ_by_tenant_and_still_hit_the_cache() {
    let (_fleet, url) = start(flags("--pace 0s --varied-tokens")).await;
    let mut counts = Vec::new();
    for salt in ["a", "b"] {
        let salted = |words| with(chat(words), json!({"cache_salt": salt}));
        let count = post(&url, CHAT, salted(1000)).await["usage"]["prompt_tokens"].as_u64().unwrap();
        assert_eq!(post(&url, "/tokenize", salted(1000)).await["count"], count);
        assert!(cached(&post(&url, CHAT, salted(2000)).await).as_u64().unwrap() >= count - 16);
        counts.push(count);
    }
    assert_ne!(counts[0], counts[1]);
}

#[tokio::test]
async fn a_parser_changes_the_events_but_not_the_text() {
    let body = with(chat(1), json!({"max_tokens": 500}));
    for (hold_back, expected) in [
        (HoldBack::Nothing, 500..=500),
        (HoldBack::ToolCalls, 500..=500),
        (HoldBack::Runs, 9..=40),
        (HoldBack::Rest, 2..=2),
    ] {
        let (_fleet, url) = start(Options { hold_back, ..instant() }).await;
        let whole = post(&url, CHAT, body.clone()).await;
        let stream = events(&url, CHAT, body.clone()).await;
        assert_eq!(joined(&stream, "/choices/0/delta/content"), whole["choices"][0]["message"]["content"]);
        // The role and the finish have an event each.
        assert!(expected.contains(&(stream.len() - 2)), "{hold_back:?}: {}", stream.len());
        assert_eq!(stream[1]["choices"][0]["delta"]["content"].as_str().unwrap().len(), 4);
    }
}

#[tokio::test]
async fn a_held_tool_call_comes_in_one_piece() {
    let (_fleet, url) = start(flags("--pace 0s --hold-back tool-calls")).await;
    let stream = events(&url, "/v1/messages", with(chat(1), json!({"tools": [{"name": "look"}]}))).await;
    let pieces: Vec<&str> =
        stream.iter().filter_map(|event| event["delta"]["partial_json"].as_str()).collect();
    assert_eq!(pieces.len(), 1);
    assert_eq!(serde_json::from_str::<Value>(pieces[0]).unwrap()["text"].as_str().unwrap().len(), 36);
}

#[tokio::test]
async fn every_api_misreports_cached_tokens_as_it_is_told_to() {
    let body = with(chat(100), json!({"input": "word".repeat(100)}));
    for (how, miss_then_hit) in [
        ("exact", [Some(0), Some(96)]),
        ("absent", [None, None]),
        ("omit-zero", [None, Some(96)]),
        ("0", [Some(0), Some(0)]),
        ("500", [Some(101), Some(101)]),
    ] {
        for (path, count) in [
            (CHAT, "/usage/prompt_tokens_details/cached_tokens"),
            ("/v1/messages", "/usage/cache_read_input_tokens"),
            ("/v1/responses", "/usage/input_tokens_details/cached_tokens"),
        ] {
            let (fleet, url) = start(flags(&format!("--pace 0s --cached-counts {how}"))).await;
            for expected in miss_then_hit {
                let response = post(&url, path, body.clone()).await;
                assert_eq!(response.pointer(count), expected.map(Value::from).as_ref(), "{how} on {path}");
            }
            assert_eq!(fleet.totals()[0].cached_tokens, 96);
        }
    }
    assert!("some".parse::<CachedCounts>().is_err());
}
