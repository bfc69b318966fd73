//! The whole command against a scripted server.

use std::convert::Infallible;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use clap::Parser;
use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::*;
use crate::lab::sim::engine::Profile;

const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a b c\"}}]}\n\n";
const END: &str = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":10,\"completion_tokens\":6,\
                   \"prompt_tokens_details\":{\"cached_tokens\":5}}}\n\ndata: [DONE]\n\n";
/// Targets so loose that no load on the test machine can make a request late.
const QUICK: &str = "--rate 1000 --warm-up 0 --max-output-tokens 6 --ttft 1h --tpot 1h";

type Seen = Arc<Mutex<Vec<(HeaderMap, Value)>>>;

/// `answer` is given each request's number. The trial request is number 0.
fn app(answer: impl Fn(usize) -> Response + Clone + Send + Sync + 'static) -> (Router, Seen) {
    let seen = Seen::default();
    let record = seen.clone();
    let chat = async move |headers: HeaderMap, body: Bytes| {
        let mut seen = record.lock();
        seen.push((headers, serde_json::from_slice(&body).unwrap()));
        answer(seen.len() - 1)
    };
    let models = async || json!({"data": [{"id": "listed"}]}).to_string();
    (Router::new().route("/v1/models", get(models)).route("/v1/chat/completions", post(chat)), seen)
}

async fn serve(answer: impl Fn(usize) -> Response + Clone + Send + Sync + 'static) -> (String, Seen) {
    let (app, seen) = app(answer);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async { axum::serve(listener, app).await });
    (url, seen)
}

fn whole(_: usize) -> Response {
    ([("x-hopwise-route", "prefix;cached-tokens=5;predicted-ms=85")], [TOKEN, TOKEN, END].concat())
        .into_response()
}

pub(super) fn args(line: &str) -> Args {
    #[derive(Parser)]
    struct Command {
        #[command(flatten)]
        args: Args,
    }
    Command::try_parse_from(["bench"].into_iter().chain(line.split_whitespace())).unwrap().args
}

#[tokio::test]
async fn a_sweep_is_measured_stored_and_compared() {
    let (url, seen) = serve(whole).await;
    let folder = tempfile::tempdir().unwrap();
    let (json, html) = (folder.path().join("a.json"), folder.path().join("a.html"));
    let files = format!("--json {} --html {}", json.display(), html.display());
    bench(&args(&format!("{url} {QUICK} --rate 500 --requests 10 --repeats 2 {files}"))).await.unwrap();

    assert_eq!(seen.lock().len(), 1 + 2 * 2 * 10);
    let report = BenchReport::read(&json).unwrap();
    assert_eq!(report.capacity, Some(Capacity { met: Some(1000.0), missed: None }));
    let point = &report.points[0];
    assert_eq!(
        (point.level.value(), point.median("on_time"), point.median("hit_rate")),
        (500.0, Some(1.0), Some(0.5))
    );
    assert_eq!((point.runs[0].events, point.median("output_tokens_per_second")), (20, Some(3000.0)));
    assert!(point.median("prediction_error").is_some());
    assert!(std::fs::read_to_string(html).unwrap().contains("<polyline"));
    assert_eq!(run(args(&format!("compare {0} {0}", json.display()))).unwrap(), ExitCode::SUCCESS);
}

#[tokio::test]
async fn requests_carry_the_model_key_headers_and_deadlines_in_real_time() {
    let (url, seen) = serve(whole).await;
    let flags =
        r#"--api-key k -H x-a:b --speed 4 --prefill-allowance 0 --extra-body {"ignore_eos":null,"seed":3}"#;
    bench(&args(&format!("{url} {QUICK} --requests 1 --max-prompt-tokens 50 {flags}"))).await.unwrap();
    let (headers, body) = seen.lock().pop().unwrap();
    for (name, value) in [("authorization", "Bearer k"), ("x-a", "b"), ("x-hopwise-ttft-ms", "900000")] {
        assert_eq!(headers[name], value);
    }
    assert_eq!((&body["model"], &body["seed"], body.get("ignore_eos")), (&json!("listed"), &json!(3), None));
    assert_eq!(body["messages"][0]["content"].as_str().unwrap().len(), 200);

    bench(&args(&format!("{url} {QUICK} --requests 1 --no-deadlines"))).await.unwrap();
    assert!(!seen.lock().pop().unwrap().0.keys().any(|name| name.as_str().starts_with("x-hopwise")));
}

#[tokio::test]
async fn every_request_is_sent_though_none_has_been_answered() {
    let all_arrived = Arc::new(tokio::sync::Barrier::new(20));
    let (url, _) = serve(move |number| {
        let all_arrived = all_arrived.clone();
        let body = stream::once(async move {
            if number > 0 {
                all_arrived.wait().await;
            }
            Ok::<_, Infallible>([TOKEN, END].concat())
        });
        Body::from_stream(body).into_response()
    })
    .await;
    let report = bench(&args(&format!("{url} {QUICK} --requests 20"))).await.unwrap();
    assert_eq!(report.points[0].median("on_time"), Some(1.0));
}

#[tokio::test]
async fn refusals_error_events_and_silent_ends_are_failures() {
    let (url, _) = serve(|number| match number {
        1 => (StatusCode::SERVICE_UNAVAILABLE, r#"{"error":{"message":"full"}}"#).into_response(),
        2 => [TOKEN, "data: {\"error\":{\"message\":\"lost\"}}\n\n", END].concat().into_response(),
        3 => TOKEN.into_response(),
        _ => whole(number),
    })
    .await;
    let report = bench(&args(&format!("{url} {QUICK} --requests 4"))).await.unwrap();
    let run = &report.points[0].runs[0];
    assert_eq!(run.errors.keys().collect::<Vec<_>>(), ["503", "cut_short", "error_event"]);
    assert_eq!((run.errors["503"].example.as_str(), run.metrics["on_time"]), ("full", 0.25));
}

#[tokio::test]
async fn a_client_gives_up_on_a_server_that_stays_silent() {
    for (start, flags, kind) in
        [("", "--patience 0.001 --ttft 1s", "hung_up"), (TOKEN, "--timeout 9ms --ttft 1h", "timeout")]
    {
        let body = move || stream::iter([Ok::<_, Infallible>(start)]).chain(stream::pending());
        let (url, _) = serve(move |_| Body::from_stream(body()).into_response()).await;
        let report = bench(&args(&format!("{url} --requests 1 {flags}"))).await.unwrap();
        assert_eq!(report.points[0].runs[0].errors[kind].count, 1);
    }
}

#[tokio::test]
async fn a_wrong_key_stops_the_command_before_any_load() {
    let (url, seen) = serve(|_| StatusCode::UNAUTHORIZED.into_response()).await;
    assert!(bench(&args(&url)).await.err().unwrap().to_string().contains("--api-key"));
    assert_eq!(seen.lock().len(), 1);
}

#[tokio::test]
async fn a_trace_keeps_its_pace_and_its_sharing_but_a_repeat_starts_cold() {
    let (url, seen) = serve(whole).await;
    let trace = tempfile::NamedTempFile::new().unwrap();
    let line =
        |at| format!("{{\"timestamp\":{at},\"input_length\":20,\"output_length\":6,\"hash_ids\":[1]}}\n");
    std::fs::write(&trace, line(0) + &line(10)).unwrap();
    let command = format!("{url} --ttft 1h --repeats 2 --trace {}", trace.path().display());
    assert_eq!(bench(&args(&command)).await.unwrap().points[0].level, Level::Rate(200.0));
    let prompts: Vec<Value> = seen.lock().iter().map(|(_, body)| body["messages"].clone()).collect();
    assert!(prompts[1] == prompts[2] && prompts[2] != prompts[3] && prompts[3] == prompts[4]);

    std::fs::write(&trace, line(0) + "oops").unwrap();
    assert!(format!("{:#}", bench(&args(&command)).await.err().unwrap()).contains("line 2"));
}

/// The first four tries of one agent. The first is refused, and the second fails after an early head.
async fn agent_tries(flags: &str) -> Vec<(HeaderMap, Value)> {
    let enough = Arc::new(tokio::sync::Notify::new());
    let notify = enough.clone();
    let (url, seen) = serve(move |number| match number {
        1 => (StatusCode::SERVICE_UNAVAILABLE, [("retry-after", "0")]).into_response(),
        2 => ": held\n\ndata: {\"error\":{\"message\":\"full\"}}\n\n".into_response(),
        4 => {
            notify.notify_one();
            whole(number)
        }
        _ => [": held\n\n", TOKEN, END].concat().into_response(),
    })
    .await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, r#"{"tool_tokens":64,"requests":[{"in":130,"out":6,"hash_ids":[1,2]}]}"#).unwrap();
    let load =
        format!("--users 1 --sessions {} --speed 100 --duration 20d --timeout 20d", file.path().display());
    let args = args(&format!("{url} {load} {flags}"));
    tokio::select! {
        ended = bench(&args) => panic!("the run ended with {:?}", ended.err()),
        () = enough.notified() => seen.lock()[1..5].to_vec(),
    }
}

#[tokio::test]
async fn an_agent_repeats_a_turn_until_it_is_answered_and_tells_the_server_nothing() {
    let tries = agent_tries("").await;
    let prompts: Vec<&str> =
        tries.iter().map(|(_, body)| body["messages"][0]["content"].as_str().unwrap()).collect();
    assert!(prompts[0] == prompts[1] && prompts[1] == prompts[2]);
    assert!(prompts[2][..256] == prompts[3][..256] && prompts[2][256..512] != prompts[3][256..512]);
    assert!(
        !tries.iter().flat_map(|(headers, _)| headers.keys()).any(|name| name.as_str().starts_with("x-"))
    );
}

#[tokio::test]
async fn an_agent_sends_deadlines_and_session_ids_when_asked_to() {
    let tries = agent_tries("--deadlines --session-ids --prefill-allowance 0").await;
    let ids: Vec<_> = tries.iter().map(|(headers, _)| &headers["x-session-id"]).collect();
    assert!(ids[0] == ids[2] && ids[2] != ids[3]);
    assert_eq!(tries[0].0["x-hopwise-ttft-ms"], "20");
}

#[tokio::test]
async fn sessions_need_users() {
    let error = bench(&args("url --sessions a.json --rate 2")).await.err().unwrap();
    assert!(error.to_string().starts_with("--sessions needs --users"));
}

#[test]
fn a_profile_allows_for_its_own_cold_prefill() {
    for profile in <Profile as clap::ValueEnum>::value_variants() {
        let yardstick =
            args(&format!("url --ttft 0s --profile {}", args::name(*profile))).targets.yardstick();
        for tokens in [1, 8193, 200_000] {
            let error = yardstick.first_token(tokens).abs_diff(profile.spec().cold_prefill(tokens));
            assert!(error < Duration::from_millis(1), "{profile:?} at {tokens} tokens is {error:?} off");
        }
    }
}

#[tokio::test]
async fn https_trusts_only_the_certificates_it_is_given() {
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(identity.signing_key.serialize_der());
    let config = rustls::ServerConfig::builder_with_provider(crate::upstream::trust::crypto().unwrap());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = config.with_single_cert(vec![identity.cert.der().clone()], key.into()).unwrap();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config));
    let (plain, _) = serve(whole).await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (handshake, address) = (acceptor.accept(socket), plain.replace("http://", ""));
            tokio::spawn(async move {
                let mut server = tokio::net::TcpStream::connect(address).await?;
                tokio::io::copy_bidirectional(&mut handshake.await?, &mut server).await
            });
        }
    });

    let command = format!("{url} {QUICK} --requests 2");
    assert!(format!("{:#}", bench(&args(&command)).await.err().unwrap()).contains("certificate"));
    let pem = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&pem, identity.cert.pem()).unwrap();
    let report = bench(&args(&format!("{command} --ca-cert {}", pem.path().display()))).await.unwrap();
    assert_eq!(report.points[0].median("on_time"), Some(1.0));
}
