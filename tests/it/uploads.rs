//! Forms and compressed bodies in, and audio and images out.

use std::io::Write;

use flate2::Compression;
use flate2::write::{DeflateEncoder, GzEncoder, ZlibEncoder};

use crate::support::*;

const SOUND: &[u8] = b"RIFF\0\xff\xfe\r\n--x\r\n\r\n";

fn field(name: &str, value: &str) -> Vec<u8> {
    format!("--cut\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n").into_bytes()
}

fn file() -> Vec<u8> {
    let head = "--cut\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a.wav\"\r\nContent-Type: audio/wav\r\n\r\n";
    [head.as_bytes(), SOUND, b"\r\n"].concat()
}

fn form(path: &str, parts: &[Vec<u8>]) -> Request {
    let mut request = Request::post(path, "").header("content-type", "multipart/form-data; boundary=cut");
    request.body = [&parts.concat()[..], b"--cut--\r\n"].concat();
    request
}

fn transcribe(parts: &[Vec<u8>]) -> Request {
    form("/v1/audio/transcriptions", parts)
}

#[tokio::test]
async fn a_form_passes_unchanged_and_any_answer_is_believed() {
    let [one, other] = Mock::several();
    let gateway = Gateway::start(&[&one, &other], &tenant("a", "")).await;
    for (path, kind, answer) in [
        ("/v1/audio/transcriptions", "application/json", r#"{"text":"Hi"}"#),
        ("/v1/audio/transcriptions", "text/plain", ""),
        ("/v1/audio/translations", "text/plain", r#"{"error":"is what was said"}"#),
        ("/v1/images/edits", "application/json", r#"{"usage":{"input_tokens":5,"output_tokens":9}}"#),
        ("/v1/images/variations", "image/png", "PNG"),
    ] {
        first_gets(&[&one, &other], Script::response(200, &format!("content-type: {kind}\r\n"), answer));
        let request = form(
            path,
            &[file(), field("model", MODEL), field("n", "2"), field("x[]", "1"), field("x[]", "2")],
        );
        let got = gateway.send(&request.clone().by("a")).await.ok();
        assert_eq!((got.header("content-type"), got.text()), (kind, answer.into()));
        let seen = if got.header("x-hopwise-replica") == one.name() { one.last() } else { other.last() };
        assert_eq!(seen.header("content-type"), request.header_value("content-type"));
        assert_eq!((seen.path, seen.body), (path.into(), request.body));
    }
    assert_eq!(one.deliveries() + other.deliveries(), 5);
    assert_eq!(gateway.charged("a").await.1, 9);
}

#[tokio::test]
async fn the_replica_finds_one_model_in_a_form_and_it_is_the_authorised_one() {
    let replica = Mock::serving("mock", &[MODEL, "other"]);
    let more = tenant("a", "models = ['whisper-1']") + "[models.whisper-1]\nmodel = 'm'";
    let gateway = Gateway::start(&[&replica], &more).await;
    let (allowed, other) = (|| field("model", "whisper-1"), || field("model", "other"));
    for parts in [
        vec![file(), allowed()],
        vec![file()],
        vec![file(), other(), allowed()],
        vec![file(), allowed(), field("MODEL", "other"), field("lora_path", "other")],
    ] {
        gateway.send(&transcribe(&parts).by("a")).await.ok();
        assert_eq!(replica.last().body, transcribe(&[file(), field("model", MODEL)]).body);
    }
    for parts in [vec![other(), file()], vec![allowed(), other()]] {
        gateway.send(&transcribe(&parts).by("a")).await.error(403, "not_allowed");
    }
    let two_names =
        b"--cut\r\nContent-Disposition: form-data; name=\"x\"; name*=utf-8''model\r\n\r\nother\r\n";
    gateway.send(&transcribe(&[two_names.to_vec()]).by("a")).await.ok();
    assert_eq!(replica.last().body, transcribe(&[field("x", "other"), field("model", MODEL)]).body);
}

#[tokio::test]
async fn a_malformed_form_is_told_why() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    let mut cut_short = transcribe(&[file()]);
    cut_short.body.truncate(cut_short.body.len() - 12);
    for (request, why) in [
        (cut_short, "closing boundary"),
        (
            transcribe(&[file()]).header("content-type", "multipart/form-data; boundary=other"),
            "closing boundary",
        ),
        (transcribe(&[file()]).header("content-type", "multipart/form-data"), "no valid boundary"),
        (transcribe(&[b"--cut\r\nno colon\r\n\r\nx\r\n".to_vec()]), "headers"),
        (transcribe(&[b"--cut\r\nContent-Type: a/b\r\n\r\nx\r\n".to_vec()]), "name"),
        (
            transcribe(&[field("x", "1\n--cut\nContent-Disposition: form-data; name=model\n\nother")]),
            "contains the boundary",
        ),
        (transcribe(&vec![field("x", ""); 1001]), "1000 parts"),
    ] {
        let message = gateway.send(&request).await.error(400, "invalid_request");
        assert!(message.contains("multipart") && message.contains(why), "{message}");
    }
    assert_eq!(replica.deliveries(), 0);
}

#[tokio::test]
async fn audio_and_events_leave_as_they_come() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &tenant("a", "")).await;
    let audio = || {
        Script::new().raw("HTTP/1.1 200 OK\r\ncontent-type: audio/wav\r\ntransfer-encoding: chunked\r\n\r\n")
    };
    let speech = Request::post("/v1/audio/speech", json!({"model": MODEL, "input": "Hi"})).by("a");
    let gate = Gate::new();
    replica.next(audio().send("first").wait(&gate).send(SOUND).end());
    let mut client = gateway.open(&speech).await;
    client.until("first").await;
    gate.open();
    assert_eq!(client.response().await.ok().body, [b"first", SOUND].concat());

    replica.next(audio().send("first").close());
    assert!(!gateway.send(&speech).await.complete);

    let gate = Gate::new();
    let delta = event(json!({"type": "transcript.text.delta", "delta": "Hi"}));
    let done =
        event(json!({"type": "transcript.text.done", "usage": {"input_tokens": 3, "output_tokens": 4}}));
    replica.next(Script::stream().send(&delta).wait(&gate).send(&done).end());
    let mut client = gateway.open(&transcribe(&[file(), field("stream", "true")]).by("a")).await;
    client.until(&delta).await;
    gate.open();
    assert_eq!(client.response().await.ok().events().len(), 2);
    assert_eq!(gateway.charged("a").await.1, 4);
    gateway.await_idle().await;
}

#[tokio::test]
async fn a_form_is_sent_again_when_a_replica_fails() {
    let [one, other] = Mock::several();
    first_gets(&[&one, &other], Script::error(500));
    let gateway = Gateway::start(&[&one, &other], "").await;
    let request = form("/v1/images/edits", &[field("model", MODEL), field("background", "opaque"), file()]);
    gateway.send(&request).await.ok();
    assert_eq!([one.last().body, other.last().body], [request.body.clone(), request.body]);
}

/// The same request in each encoding.
fn compressed(request: &Request) -> [Request; 4] {
    let (mut gzip, mut zlib, mut raw) = (Vec::new(), Vec::new(), Vec::new());
    GzEncoder::new(&mut gzip, Compression::fast()).write_all(&request.body).unwrap();
    ZlibEncoder::new(&mut zlib, Compression::fast()).write_all(&request.body).unwrap();
    DeflateEncoder::new(&mut raw, Compression::fast()).write_all(&request.body).unwrap();
    let zstd = zstd::encode_all(&request.body[..], 1).unwrap();
    [("gzip", gzip), ("deflate", zlib), ("deflate", raw), ("zstd", zstd)].map(|(name, body)| {
        let mut request = request.clone().header("content-encoding", name);
        request.body = body;
        request
    })
}

#[tokio::test]
async fn a_compressed_body_is_decoded_up_to_max_body_and_no_further() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "[server]\nmax_body = '1MiB'").await;
    let of_length = |length: usize| Request::chat(&"a".repeat(length - Request::chat("").body.len()));
    for plain in [of_length(100), of_length(1 << 20), transcribe(&[field("model", MODEL), file()])] {
        for request in compressed(&plain) {
            gateway.send(&request).await.ok();
            assert!(replica.last().body == plain.body && replica.last().header("content-encoding").is_none());
        }
    }
    for request in compressed(&of_length((1 << 20) + 1)) {
        assert!(gateway.send(&request).await.error(413, "body_too_large").contains("max_body"));
    }
    for mut request in compressed(&Request::chat(&prose(1, 1000))) {
        request.body.truncate(100);
        assert!(gateway.send(&request).await.error(400, "invalid_request").contains("Content-Encoding"));
    }
    for name in ["br", "gzip, gzip"] {
        let refused = gateway.send(&Request::chat("Hi").header("content-encoding", name)).await;
        refused.error(415, "unsupported_encoding");
        assert_eq!(refused.header("accept-encoding"), "gzip, deflate, zstd");
    }
    gateway.await_idle().await;
}

#[tokio::test]
async fn a_form_keeps_its_lists_and_its_encoded_file_names() {
    let replica = Mock::start();
    replica.always(Script::json(200, json!({"text": "Hi"})));
    let gateway = Gateway::start(&[&replica], "").await;
    let lists =
        transcribe(&[field("model", MODEL), field("input", "a"), field("input", "b"), field("Texts", "c")]);
    gateway.send(&lists).await.ok();
    assert_eq!(replica.last().body, lists.body);
    let named =
        b"--cut\r\nContent-Disposition: form-data; name=file; filename*=UTF-8''%C3%A9%0A.wav\r\n\r\nx\r\n";
    gateway.send(&transcribe(&[field("model", MODEL), named.to_vec()])).await.ok();
    assert!(replica.last().text().contains("filename=\"é.wav\""));
}

#[tokio::test]
async fn a_slow_answer_that_ignores_stream_is_passed_on() {
    let replica = Mock::start();
    replica.always(Script::new().pause(300).then(Script::json(200, json!({"text": "Hi"}))));
    let gateway = Gateway::start(&[&replica], "server.keepalive_after = '50ms'").await;
    let request = transcribe(&[field("model", MODEL), field("stream", "true"), file()]);
    assert_eq!(gateway.send(&request).await.ok().json()["text"], "Hi");
}
