//! The access log has one record a request. Prompts and keys are in no log and no metric.

use crate::support::*;

#[tokio::test]
async fn the_access_log_and_the_headers_tell_the_same_story() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &tenant("a", "")).await;
    let id = r#"quo"te\ <b>"#;
    let response = gateway.send(&Request::stream("Hi").by("a").header("x-request-id", id)).await.ok();
    let line = gateway.log(1).await.remove(0);
    let expected = json!({"id": id, "tenant": "a", "model": MODEL, "status": 200, "replica": replica.name(),
                          "route": response.route(), "prompt_tokens": 10, "output_tokens": 2});
    expected.as_object().unwrap().iter().for_each(|(key, value)| assert_eq!(&line[key], value, "{key}"));
    for (name, millis, _) in response.final_timing().unwrap().0 {
        assert_eq!(line["ms"][&name].as_f64(), millis, "{name}");
    }
}

#[tokio::test]
async fn prompts_answers_and_keys_are_in_no_output() {
    let [one, other] = Mock::several();
    let config = format!(
        "server.secret = 'HUSH-secret'\ncache = {{}}\ntenants.a.keys = ['sk-HUSH-tenant']
         pools.main = {{ replicas = ['{}'], api_key = 'HUSH-engine' }}
         pools.spare.replicas = ['http://user:HUSH-password@{}']",
        one.url(),
        other.name()
    );
    let mut gateway = Served::start_with(&config, |command| command.env("HOPWISE_LOG", "trace")).await;
    gateway.await_all_up().await;
    let quoting = json!({"error": {"message": "cannot read HUSH-prompt"}});
    let good = Request::stream("HUSH-prompt").set("user", "HUSH-user").key("sk-HUSH-tenant");
    let cases = [
        (good.clone().set("temperature", 0), Script::stream().token("HUSH-answer").finish()),
        (good.clone(), Script::json(400, quoting.clone())),
        (good.clone(), Script::json(500, quoting.clone())),
        (good.clone(), Script::stream().token("HUSH-answer").send(event(quoting)).end()),
        (good.clone(), Script::new().raw("HUSH-garbage\r\n\r\n").close()),
        (good.clone().key("sk-HUSH-wrong"), Script::new()),
        (good.clone().header("bad name", "HUSH-header"), Script::new()),
        (Request::chat_body(r#"{"messages": HUSH-prompt"#).key("sk-HUSH-tenant"), Script::new()),
        (Request::get("/v1/nothing?api_key=HUSH-query"), Script::new()),
    ];
    for (request, script) in &cases {
        one.always(script.clone());
        other.always(script.clone());
        gateway.send(request).await;
    }
    other.kill().await;
    gateway.await_available(&other, false).await;
    let mut outputs = vec![gateway.metrics().await.0];
    for path in ["/api/status", "/api/replicas", "/api/tenants", "/api/cache"] {
        outputs.push(gateway.api(path).await.to_string());
    }
    gateway.process.signal("TERM");
    assert!(gateway.process.exit().await.success());
    assert_eq!(gateway.process.stdout().lines().count(), cases.len(), "one line a request");
    for output in outputs.into_iter().chain([gateway.process.stdout(), gateway.process.stderr()]) {
        assert!(!output.is_empty() && !output.contains("HUSH"), "{output}");
    }
}
