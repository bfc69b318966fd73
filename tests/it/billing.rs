//! The bill is the engine's count, and the access log says what was charged.

use crate::support::*;

async fn priced(replica: &Mock) -> Gateway {
    Gateway::start(&[replica], &(tenant("a", "") + "models.m.price = { prompt = 1000, output = 2000 }")).await
}

#[tokio::test]
async fn usage_is_found_wherever_it_stands_in_a_long_answer() {
    let usage = r#""usage":{"prompt_tokens":3000,"completion_tokens":5}"#;
    let choices = r#""choices":[{"index":0,"message":{"content":"Hello"},"finish_reason":"stop"}]"#;
    let logprobs = format!(r#""prompt_logprobs":[{}null]"#, r#"{"1":{"logprob":-0.5}},"#.repeat(220_000));
    for members in [[choices, usage, &logprobs], [choices, &logprobs, usage], [usage, &logprobs, choices]] {
        let (replica, body) = (Mock::start(), format!("{{{}}}", members.join(",")));
        replica.always(Script::response(200, "content-type: application/json\r\n", &body));
        let gateway = priced(&replica).await;
        assert!(gateway.send(&Request::chat("Hi").by("a")).await.body == body.as_bytes());
        assert_eq!(gateway.charged("a").await, (3000, 5));
        let line = &gateway.log(1).await[0];
        assert_eq!(
            json!([line["prompt_tokens"], line["output_tokens"], line["estimated"]]),
            json!([3000, 5, null])
        );
        assert!((line["cost"].as_f64().unwrap() - 3.01).abs() < 1e-9, "{line}");
    }
}

#[tokio::test]
async fn the_log_has_what_an_abandoned_stream_was_charged() {
    let replica = Mock::start();
    replica.always(Script::stream().token("one").token("two").token("three").hang());
    let gateway = priced(&replica).await;
    let mut client = gateway.open(&Request::stream(&prose(1, 4000)).by("a")).await;
    client.until("three").await;
    drop(client);
    let line = &gateway.log(1).await[0];
    let (prompt, output) = gateway.charged("a").await;
    assert!(prompt > 0 && output == 3);
    assert_eq!(
        json!([line["prompt_tokens"], line["output_tokens"], line["estimated"]]),
        json!([prompt, 3, true])
    );
    assert!((line["cost"].as_f64().unwrap() - (prompt as f64 * 0.001 + 0.006)).abs() < 1e-9, "{line}");
}
