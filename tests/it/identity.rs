//! Who a caller is, what they may ask for, and what of their request an engine must not see.

use crate::support::*;

/// The SHA-256 of "abc", from FIPS 180.
const HASHED: &str = "sha256:ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";

#[tokio::test]
async fn every_form_of_key_works_in_either_header() {
    let (replica, file) = (Mock::start(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, "from-file\r\n").unwrap();
    let keys = json!([HASHED, "env:TEST_KEY", format!("file:{}", file.path().display()), "plain"]);
    let config = format!("{}tenants.a.keys = {keys}", pool("main", &[&replica]));
    let gateway = Served::start_with(&config, |command| command.env("TEST_KEY", "from-env")).await;
    gateway.await_all_up().await;
    for key in ["abc", "from-env", "from-file", "plain"] {
        gateway.send(&Request::chat("Hi").key(key)).await.ok();
        gateway.send(&Request::chat("Hi").header("x-api-key", key)).await.ok();
    }
    for key in [HASHED, &HASHED[7..], "env:TEST_KEY", "plai", "plainer", "PLAIN", ""] {
        let refused = gateway.send(&Request::chat("Hi").key(key)).await;
        refused.error(401, "invalid_api_key");
        assert_eq!(refused.header("www-authenticate"), "Bearer");
    }
    assert_eq!(gateway.metric("tenant_requests_total", &[("tenant", "a")]).await, 8.0);
}

#[tokio::test]
async fn a_key_is_rotated_by_a_reload_that_keeps_what_was_spent() {
    let replica = Mock::start();
    let config = |keys| {
        format!(
            "{}tenants.a = {{ keys = {keys}, requests_per_minute = 1, request_burst = 2 }}",
            pool("main", &[&replica])
        )
    };
    let gateway = Gateway::ready(&config("['old']")).await;
    gateway.send(&Request::chat("Hi").key("old")).await.ok();
    gateway.reload(&config("['new']")).unwrap();
    gateway.send(&Request::chat("Hi").key("old")).await.error(401, "invalid_api_key");
    gateway.send(&Request::chat("Hi").key("new")).await.ok();
    gateway.send(&Request::chat("Hi").key("new")).await.error(429, "rate_limit_exceeded");
}

#[tokio::test]
async fn a_tenants_key_never_reaches_a_replica_and_the_pools_does() {
    for (config, expected) in [("", None), ("pools.main.api_key = 'engine'\n", Some("Bearer engine"))] {
        let replica = Mock::start();
        let gateway = Gateway::start(&[&replica], &(config.to_owned() + &tenant("a", ""))).await;
        let request =
            Request::chat("Hi").by("a").header("x-api-key", "sk-key-of-a").header("api-key", "sk-key-of-a");
        gateway.send(&request).await.ok();
        for seen in [replica.requests(), replica.probes()].concat() {
            assert_eq!(seen.header("authorization"), expected, "{}", seen.path);
            assert!(!format!("{:?}", seen.headers).contains("sk-key"));
        }
    }
}

#[tokio::test]
async fn with_no_tenants_the_callers_key_is_for_the_replica_unless_the_pool_has_one() {
    for (config, expected) in [("", "Bearer mine"), ("pools.main.api_key = 'engine'", "Bearer engine")] {
        let replica = Mock::start();
        let gateway = Gateway::start(&[&replica], config).await;
        gateway.send(&Request::chat("Hi").key("mine")).await.ok();
        let sent = replica.last().headers.0.into_iter().filter(|(name, _)| name == "authorization");
        assert_eq!(sent.map(|(_, value)| value).collect::<Vec<_>>(), [expected]);
        assert_eq!(replica.last().json().get("cache_salt"), None);
    }
}

#[tokio::test]
async fn a_tenant_is_held_to_its_models_and_classes() {
    let replica = Mock::serving("vllm", &[MODEL, "big"]);
    let config = "classes.gold.priority = 9\nclasses.batch.priority = -9\nclasses.bulk.priority = -10\n"
        .to_owned()
        + &tenant("a", "models = ['m'], classes = ['bulk', 'batch'], default_class = 'batch'");
    let gateway = Gateway::start(&[&replica], &config).await;
    let request = Request::chat("Hi").by("a");
    gateway.send(&request).await.ok();
    assert_eq!(gateway.log(1).await[0]["class"], "batch");
    gateway.send(&request.clone().header("x-hopwise-class", "bulk")).await.ok();
    gateway.send(&request.clone().header("x-hopwise-class", "gold")).await.error(403, "not_allowed");
    gateway.send(&request.set("model", "big")).await.error(403, "not_allowed");
    // Engines disagree on which of two spellings counts, so only the one that was checked may go on.
    for body in [
        r#"{"model":"big","model":"m"}"#,
        r#"{"model":"m","Model":"big"}"#,
        r#"{"m\u006fdel":"big","model":"m"}"#,
    ] {
        let response = gateway.send(&Request::chat_body(body).by("a")).await;
        assert!(
            response.status >= 400 || !replica.last().text().contains("big"),
            "{}",
            replica.last().text()
        );
    }
}

#[tokio::test]
async fn the_cap_on_output_holds_however_the_maximum_is_stated() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &tenant("a", "max_output_tokens = 50")).await;
    for (path, field, stated, expected) in [
        ("/v1/chat/completions", "max_tokens", json!(20), 20),
        ("/v1/chat/completions", "max_tokens", json!(5000), 50),
        ("/v1/chat/completions", "max_tokens", json!(null), 50),
        ("/v1/chat/completions", "max_tokens", json!(-1), 50),
        ("/v1/chat/completions", "max_tokens", json!("5000"), 50),
        ("/v1/chat/completions", "max_tokens", json!(5e3), 50),
        ("/v1/chat/completions", "max_completion_tokens", json!(5000), 50),
        ("/v1/completions", "max_tokens", json!(5000), 50),
        ("/v1/messages", "max_tokens", json!(5000), 50),
        ("/v1/responses", "max_output_tokens", json!(5000), 50),
    ] {
        gateway.send(&Request::post(path, json!({"model": MODEL, field: stated})).by("a")).await.ok();
        assert_eq!(replica.last().json()[field], expected, "{path} {field} {stated}");
    }
    gateway.send(&Request::chat("Hi").by("a")).await.ok();
    assert_eq!(replica.last().json()["max_tokens"], 50);
}

const STEERING_FIELDS: &str = "kv_transfer_params ec_transfer_params vllm_xargs priority request_id session_id \
    chat_template prompt_embeds mm_processor_kwargs media_io_kwargs bootstrap_host bootstrap_port bootstrap_room \
    routed_dp_rank disagg_prefill_dp_rank rid extra_key lora_path session_params input_ids custom_logit_processor \
    custom_params custom_labels return_hidden_states id_slot lora verbose n_predict n_cmpl disaggregated_params \
    lora_request prompt_token_ids prompt_token_ids_b64 kv_hints conversation_params _debug_render_only nvext";

const STEERING_HEADERS: &str = "X-Vllm-Priority X-Data-Parallel-Rank X-Session-ID x-override-bootstrap-host \
    x-sglang-x X-Conversation-Id X-TRTLLM-return-metrics x-tenant-id x-dynamo-request-priority \
    x-worker-instance-id x-prefill-instance-id x-dp-rank x-prefill-dp-rank";

#[tokio::test]
async fn what_steers_an_engine_is_removed_unless_the_operator_allows_it() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &tenant("a", "")).await;
    let request =
        STEERING_FIELDS.split(' ').fold(Request::chat("Hi"), |request, field| request.set(field, "STEER"));
    let request = STEERING_HEADERS.split(' ').fold(request, |request, name| request.header(name, "STEER"));
    let request = request.set("last", 1).by("a");
    assert!(gateway.send(&request).await.ok().has("x-hopwise-removed"));
    let seen = replica.last();
    assert!(
        !format!("{:?} {}", seen.headers, seen.text()).contains("STEER"),
        "{:?} {}",
        seen.headers,
        seen.text()
    );
    assert_eq!(seen.json()["last"], 1);

    let allowed = "server = { allow_fields = ['priority'], allow_headers = ['X-Tenant-Id'] }\n";
    gateway.reload(&(pool("main", &[&replica]) + allowed + &tenant("a", ""))).unwrap();
    gateway.send(&request).await.ok();
    let seen = replica.last();
    assert_eq!((&seen.json()["priority"], seen.header("x-tenant-id")), (&json!("STEER"), Some("STEER")));
    assert_eq!(format!("{:?} {}", seen.headers, seen.text()).matches("STEER").count(), 2);
}

#[tokio::test]
async fn removal_leaves_valid_json_wherever_the_field_stood() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], "").await;
    for body in [
        r#"{"priority":1,"model":"m"}"#,
        r#"{ "rid" : "," , "priority":[1,2] , "model":"m" , "nvext":{"a":1} }"#,
        r#"{"model":"m","priority":1,"priority":2,"pri\u006frity":3}"#,
    ] {
        gateway.send(&Request::chat_body(body)).await.ok();
        assert_eq!(replica.last().json(), json!({"model": "m"}), "{body}");
    }
}

#[tokio::test]
async fn a_wrong_pool_key_is_not_blamed_on_the_tenant() {
    let replica = Mock::start();
    replica.always(Script::error(401));
    let gateway = Gateway::start(&[&replica], "").await;
    gateway.send(&Request::chat("Hi").key("mine")).await.error(401, "mock");
    gateway
        .reload(&format!("{}pools.main.api_key = 'old'\n{}", pool("main", &[&replica]), tenant("a", "")))
        .unwrap();
    gateway.send(&Request::chat("Hi").by("a")).await.error(502, "replica_failed");
}
