//! Replicas that fail their requests and pass their probes.

use futures_util::FutureExt;

use super::*;

/// Each API's path, and where its events have their text.
const APIS: [(&str, &str); 4] = [
    (CHAT, "/choices/0/delta/content"),
    ("/v1/completions", "/choices/0/text"),
    ("/v1/messages", "/delta/text"),
    ("/v1/responses", "/delta"),
];

async fn sick(sickness: &str) -> (Fleet, String) {
    let (fleet, url) = start(instant()).await;
    fleet.set_sickness(0, Some(sickness.parse().unwrap()));
    (fleet, url)
}

/// Nine tokens from any API.
fn question() -> Value {
    with(chat(1), json!({"prompt": "word", "input": "word", "max_output_tokens": 9}))
}

#[tokio::test]
async fn a_sick_replica_passes_its_probes_spares_its_sibling_and_recovers() {
    let (fleet, url) = sick("status 404").await;
    for path in ["/health", "/v1/models", "/metrics"] {
        assert_eq!(get(&url, path).await.0, 200);
    }
    assert_eq!(open(&url, CHAT, &chat(1)).await.status(), 404);
    assert_eq!(open(&fleet.urls()[1], CHAT, &chat(1)).await.status(), 200);
    fleet.set_sickness(0, None);
    assert_eq!(open(&url, CHAT, &chat(1)).await.status(), 200);
}

#[tokio::test]
async fn garbage_comes_with_a_200() {
    let (_fleet, url) = sick("garbage").await;
    for (stream, expected) in [(false, "<garbage>"), (true, "data: <garbage>\n\n")] {
        let response = open(&url, CHAT, &with(chat(1), json!({"stream": stream}))).await;
        assert_eq!(read(response).await, (200, expected.into()));
    }
}

#[tokio::test]
async fn an_error_follows_the_first_tokens_of_the_right_answer() {
    let (fleet, url) = sick("error-after 3").await;
    let errors = ["/error/message", "/error/message", "/error/message", "/response/error/message"];
    for ((path, text), error) in APIS.into_iter().zip(errors) {
        let whole = joined(&events(&fleet.urls()[1], path, question()).await, text);
        let stream = events(&url, path, question()).await;
        assert_eq!(joined(&stream, text), whole[..12], "{path}");
        assert!(stream.last().unwrap().pointer(error).is_some(), "{path}");
        assert_eq!(joined(&stream, "/choices/0/finish_reason"), "");
        assert_eq!(open(&url, path, &question()).await.status(), 500);
    }
    assert_eq!(open(&url, CHAT, &with(chat(1), json!({"max_tokens": 3}))).await.status(), 200);
}

#[tokio::test]
async fn an_abort_ends_in_order_as_in_vllm() {
    let endings = [
        ("/choices/0/finish_reason", json!("abort")),
        ("/choices/0/finish_reason", json!("abort")),
        ("/delta/stop_reason", Value::Null),
        ("/response/status", json!("cancelled")),
    ];
    for tokens in [0, 2] {
        let (_fleet, url) = sick(&format!("abort-after {tokens}")).await;
        for ((path, text), (reason, expected)) in APIS.into_iter().zip(&endings) {
            let stream = events(&url, path, question()).await;
            assert_eq!(joined(&stream, text).len(), 4 * tokens, "{path}");
            assert_eq!(stream.iter().rev().find_map(|event| event.pointer(reason)), Some(expected), "{path}");
        }
        let whole = post(&url, CHAT, chat(1)).await;
        assert_eq!(whole["choices"][0]["finish_reason"], "abort");
        assert_eq!(whole["usage"]["completion_tokens"], tokens);
    }
}

#[tokio::test]
async fn a_stalled_stream_stays_open() {
    let (_fleet, url) = sick("stall-after 2").await;
    let mut body = open(&url, CHAT, &with(chat(1), json!({"stream": true}))).await.into_body();
    let mut text = String::new();
    // The role and two tokens.
    while text.matches("\n\n").count() < 3 {
        text.push_str(str::from_utf8(body.frame().await.unwrap().unwrap().data_ref().unwrap()).unwrap());
    }
    assert_eq!(get(&url, "/health").await.0, 200);
    assert_eq!(text.matches(r#""finish_reason":null"#).count(), text.matches("data: ").count());
    assert!(body.frame().now_or_never().is_none());
}

#[tokio::test]
async fn a_silent_replica_sends_not_even_headers() {
    let (_fleet, url) = sick("silence").await;
    let body = with(chat(1), json!({"stream": true}));
    let probes = async {
        for _ in 0..5 {
            assert_eq!(get(&url, "/health").await.0, 200);
        }
    };
    tokio::select! {
        response = open(&url, CHAT, &body) => panic!("{response:?}"),
        () = probes => {}
    }
}

#[tokio::test]
async fn a_file_sets_every_replica_or_none() {
    let (fleet, _) = start(instant()).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, is_valid, expected) in [
        ("\nstatus 400\n", true, [200, 400]),
        ("status 500\nstatus 200\n", false, [200, 400]),
        ("status 500\n\ngarbage\n", false, [200, 400]),
        ("status 500", true, [500, 200]),
        ("", true, [200, 200]),
    ] {
        std::fs::write(&file, text).unwrap();
        assert_eq!(fleet.load_sickness(file.path()).is_ok(), is_valid, "{text:?}");
        for (url, status) in fleet.urls().iter().zip(expected) {
            assert_eq!(open(url, CHAT, &chat(1)).await.status(), status, "{text:?}");
        }
    }
}
