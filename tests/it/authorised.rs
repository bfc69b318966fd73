//! The model that was authorised is the model that the replica runs, and no spelling gets around a limit.

use crate::support::*;

const MESSAGES: &str = r#""messages":[{"role":"user","content":"Hi"}]"#;

fn chat(fields: &str) -> Request {
    Request::chat_body(format!("{{{fields}{MESSAGES}}}")).by("a")
}

#[tokio::test]
async fn a_tenant_held_to_an_adapter_gets_it_however_the_request_spells_the_model() {
    let replica = Mock::serving("vllm", &["base", "lora"]);
    let gateway = Gateway::start(&[&replica], &tenant("a", "models = ['lora']")).await;
    for fields in [
        "",
        r#""model":null,"#,
        r#""model":"","#,
        r#""MODEL":"base","#,
        r#""model":"base","model":null,"#,
        r#""model":"base","mod\u0065l":"lora","Model":"base","#,
        r#""model":"\u006cora","#,
    ] {
        gateway.send(&chat(fields)).await.ok();
        let sent = replica.last().text();
        assert!(sent.contains(r#":"lora""#) && !sent.contains("base"), "{fields} became {sent}");
        assert_eq!(replica.last().json()["model"], "lora");
    }
    for model in ["base", "LORA", "lora ", "base:lora", "lora:latest"] {
        gateway.send(&chat("").set("model", model)).await.error(403, "not_allowed");
    }
    gateway.send(&chat(r#""model":["lora"],"#)).await.error(400, "invalid_request");
}

#[tokio::test]
async fn a_tenant_held_to_some_models_cannot_pick_an_adapter_in_any_other_way() {
    let replica = Mock::start();
    let config = tenant("a", "models = ['m']") + &tenant("b", "") + "server.allow_fields = ['lora_path']";
    let gateway = Gateway::start(&[&replica], &config).await;
    let request = chat(r#""lora_path":"x","adapter_id":"x","#).header("x-gateway-model-name", "x");
    for (name, passes) in [("a", false), ("b", true)] {
        gateway.send(&request.clone().by(name)).await.ok();
        let seen = replica.last();
        let picks = [seen.text().contains("lora_path"), seen.text().contains("adapter_id")];
        assert_eq!((picks, seen.header("x-gateway-model-name").is_some()), ([passes; 2], passes));
    }
}

#[tokio::test]
async fn a_replica_that_lists_nothing_is_asked_by_name_and_only_if_none_lists_the_model() {
    let (listed, silent) = (Mock::start(), Mock::start());
    silent.page("/v1/models", Script::error(404));
    let config = tenant("a", "models = ['m']") + &tenant("b", "models = ['lora']");
    let gateway = Gateway::start(&[&listed, &silent], &config).await;
    for seed in 0..20 {
        gateway.send(&Request::chat(&prose(seed, 50)).by("a")).await.ok();
    }
    assert_eq!((listed.deliveries(), silent.deliveries()), (20, 0));
    gateway.send(&chat("").by("b")).await.ok();
    assert_eq!(silent.last().json()["model"], "lora");
}

#[tokio::test]
async fn no_spelling_of_a_number_or_a_flag_gets_around_a_limit() {
    let replica = Mock::start();
    let config = tenant("a", "max_output_tokens = 50") + "server.allow_fields = ['n_predict', 'n_cmpl']";
    let gateway = Gateway::start(&[&replica], &config).await;
    for (stated, sent) in
        [(r#""20""#, 20), ("20.0", 20), (r#""1_000""#, 50), ("1e400", 50), ("-1", 50), ("true", 50)]
    {
        for field in ["max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"] {
            gateway.send(&chat(&format!(r#""{field}":{stated},"#))).await.ok();
            assert_eq!(replica.last().json()[field], sent, "{field} of {stated}");
        }
    }
    for fields in [r#""n":"6_4","#, r#""best_of":1e400,"#, r#""n":-1,"#] {
        gateway.send(&chat(fields)).await.error(400, "invalid_request");
    }
    gateway.send(&chat(r#""n_cmpl":64,"#)).await.ok();
    assert!(!replica.last().text().contains("n_cmpl"));
    for fields in [
        r#""stream":"yes","#,
        r#""stream":1,"#,
        r#""stream":true,"stream_options":{"include_usage":true,"Include_Usage":false},"#,
    ] {
        gateway.send(&chat(fields)).await.ok();
        let sent = replica.last().json();
        assert_eq!(
            [&sent["stream"], &sent["stream_options"]],
            [&json!(true), &json!({"include_usage": true})]
        );
    }
}
