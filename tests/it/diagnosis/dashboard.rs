//! The dashboard, in a real browser.

use super::browser::Browser;
use super::*;

const MARKUP: &str = "<img src=x onerror=document.title=1></td>";

#[tokio::test]
async fn it_asks_for_the_token_then_shows_live_figures_and_keeps_a_clients_text_as_text() {
    let [replica, candidate] = Mock::several();
    let config = pool("next", &[&candidate])
        + "server.admin_token = 'open-sesame'
           classes.chat = { ttft = '1m', objective = 0.99 }
           tenants.acme.keys = ['sk-acme']
           models.m = { pool = 'main', canary = { pool = 'next', weight = 0.0 } }";
    let gateway = Gateway::from_toml(&(pool("main", &[&replica]) + &config)).await;
    eventually("readiness", async || gateway.admin(&Request::get("/readyz")).await.status == 200).await;
    let Some(mut browser) = Browser::open(&format!("http://{}/", gateway.admin_address)).await else {
        return;
    };
    browser.shows("login", "Admin token").await;
    browser.submit("token", "wrong").await;
    browser.shows("trouble", "did not accept").await;
    browser.submit("token", "open-sesame").await;
    browser.shows("requests", "None yet").await;

    let said = format!("server-timing: db;dur=1;desc=\"{MARKUP}\"\r\n");
    replica.next(Script::stream_with(&said).pause(200).token("a").token("b").finish());
    let request = Request::stream("Hi").key("sk-acme").header("x-hopwise-class", "chat");
    gateway.send(&request.header("x-request-id", MARKUP)).await.ok();
    for (id, text) in [
        ("requests", MARKUP),
        ("request", &format!("up-db 1.0\u{a0}ms ({MARKUP})")),
        ("request", "Why this replica"),
        ("tiles", "100%"),
        ("classes", "99%"),
        ("tenants", "acme"),
        ("replicas", &replica.name()),
        ("canaries", "0% on the candidate"),
        ("phases", "engine"),
        ("ttft", "p99"),
    ] {
        browser.shows(id, text).await;
    }
    browser.submit("wanted", "unknown").await;
    browser.shows("request", "No request with that id").await;
    browser.submit("wanted", MARKUP).await;
    browser.shows("request", "200 ok").await;

    let elsewhere =
        "performance.getEntriesByType('resource').filter(each => !each.name.startsWith(origin)).length";
    let found = browser.evaluate(&format!("[document.title, document.images.length, {elsewhere}]")).await;
    assert_eq!((found, &browser.errors), (json!(["hopwise", 0, 0]), &Vec::new()));
    drop(gateway);
    browser.shows("trouble", "does not answer").await;
}

#[tokio::test]
async fn its_page_may_load_nothing_from_elsewhere_and_its_data_needs_the_token() {
    let gateway =
        Gateway::from_toml(&(pool("main", &[&Mock::start()]) + "server.admin_token = 'open-sesame'")).await;
    let page = gateway.admin(&Request::get("/")).await.ok();
    let policy = page.header("content-security-policy");
    assert!(policy.starts_with("default-src 'none'") && !policy.contains("unsafe"));
    for path in ["/api/overview", "/api/requests", "/api/requests/id", "/api/phases"] {
        assert_eq!(gateway.admin(&Request::get(path)).await.status, 401);
    }
}
