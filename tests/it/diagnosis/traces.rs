//! Traces over OTLP. A mock stands in for the collector.

use super::*;

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const CALLER: &str = "00f067aa0ba902b7";

fn exporting_to(collector: &str) -> String {
    format!("tracing = {{ endpoint = '{collector}', headers = {{ x-team = 'red' }} }}")
}

fn traced(flags: &str) -> Request {
    Request::stream("my secret").header("traceparent", format!("00-{TRACE}-{CALLER}-{flags}"))
}

/// The values of one field of a protobuf message, as their bytes.
fn fields(mut message: &[u8], wanted: u64) -> Vec<&[u8]> {
    let varint_length = |bytes: &[u8]| bytes.iter().position(|byte| *byte < 0x80).unwrap() + 1;
    let varint = |bytes: &mut &[u8]| {
        let digits = bytes.split_off(..varint_length(bytes)).unwrap();
        digits.iter().rev().fold(0, |number, digit| number << 7 | u64::from(digit & 0x7f))
    };
    let mut found = Vec::new();
    while !message.is_empty() {
        let key = varint(&mut message);
        let length = match key & 7 {
            0 => varint_length(message),
            1 => 8,
            _ => varint(&mut message) as usize,
        };
        found.extend(message.split_off(..length).filter(|_| key >> 3 == wanted));
    }
    found
}

fn spans(body: &[u8]) -> Vec<&[u8]> {
    fields(fields(fields(body, 1)[0], 2)[0], 2)
}

#[tokio::test]
async fn a_request_is_a_span_between_its_caller_and_its_replica_with_a_child_for_each_phase() {
    let [replica, collector] = Mock::several();
    collector.always(Script::response(200, "", ""));
    let gateway = Gateway::start(&[&replica], &exporting_to(&collector.url())).await;
    gateway.send(&traced("00")).await.ok();
    gateway.send(&traced("03").header("tracestate", "red=1")).await.ok();
    collector.await_deliveries(1).await;

    let seen = &collector.requests()[0];
    assert_eq!((&*seen.path, seen.header("x-team")), ("/v1/traces", Some("red")));
    assert!(!String::from_utf8_lossy(&seen.body).contains("secret"));
    let spans = spans(&seen.body);
    let (server, children) = spans.split_first().unwrap();
    let id = |span, field| hex::encode(fields(span, field)[0]);
    assert_eq!([id(server, 1), id(server, 4)], [TRACE, CALLER]);
    assert_eq!(replica.last().header("traceparent").unwrap(), format!("00-{TRACE}-{}-03", id(server, 2)));
    assert_eq!(fields(server, 3), [b"red=1"]);
    assert_eq!(fields(server, 5), [b"chat m"]);
    let keys: Vec<_> = fields(server, 9).iter().map(|pair| fields(pair, 1)[0]).collect();
    for key in [
        "gen_ai.operation.name",
        "gen_ai.request.model",
        "gen_ai.usage.output_tokens",
        "gen_ai.response.time_to_first_chunk",
        "http.request.method",
        "url.path",
    ] {
        assert!(keys.contains(&key.as_bytes()), "{key}");
    }
    // The request that was not sampled would show here as a span with another parent.
    assert!(children.len() >= 4 && children.iter().all(|child| id(child, 4) == id(server, 2)));
    assert!(children.windows(2).all(|pair| fields(pair[0], 8) == fields(pair[1], 7)));
}

#[tokio::test]
async fn a_busy_collector_gets_the_batch_again_and_one_that_refuses_it_does_not() {
    let [replica, collector] = Mock::several();
    collector.next(Script::error(503)).always(Script::error(400));
    let gateway = Gateway::start(&[&replica], &exporting_to(&collector.url())).await;
    gateway.send(&traced("01")).await.ok();
    gateway.await_metric("dropped_total", &[("kind", "trace")], 1.0).await;
    let seen = collector.requests();
    assert!(seen.len() == 2 && seen[0].body == seen[1].body);
}

#[tokio::test]
async fn spans_that_a_collector_rejects_are_counted_and_not_sent_again() {
    let [replica, collector] = Mock::several();
    // `partial_success`, with three `rejected_spans`.
    collector.always(Script::response(200, "", [0x0a, 2, 0x08, 3]));
    let gateway = Gateway::start(&[&replica], &exporting_to(&collector.url())).await;
    gateway.send(&traced("01")).await.ok();
    gateway.await_metric("dropped_total", &[("kind", "trace")], 1.0).await;
    assert_eq!(collector.deliveries(), 1);
}

#[tokio::test]
async fn requests_end_while_the_collector_hangs() {
    let [replica, collector] = Mock::several();
    collector.always(Script::new().hang());
    let gateway = Gateway::start(&[&replica], &exporting_to(&collector.url())).await;
    gateway.send(&traced("01")).await.ok();
    collector.await_deliveries(1).await;
    for _ in 0..20 {
        gateway.send(&traced("01")).await.ok();
    }
    gateway.assert_idle().await;
}
