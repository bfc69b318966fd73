//! The admin API, the dashboard and `check` say only what is so.

use super::browser::Browser;
use crate::support::*;

fn drain(method: &str, replica: &Mock, query: &str) -> Request {
    Request::new(method, &format!("/api/replicas/{}/drain{query}", replica.name()))
}

async fn check(config: &str, flags: &[&str]) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config).unwrap();
    let command = [&["check", "--connect", "--config", file.path().to_str().unwrap()], flags].concat();
    let (passed, process) = Process::run(&command).await;
    assert!(passed, "{}", process.stderr());
    process.stdout()
}

#[tokio::test]
async fn a_wait_for_a_drain_succeeds_only_once_the_replica_is_empty() {
    let (replica, gate) = (Mock::start(), Gate::new());
    let gateway = Gateway::start(&[&replica], "").await;
    replica.next(Script::stream().token("a").wait(&gate).finish().end());
    let mut stream = gateway.begin(&Request::stream("Hi")).await;
    for query in ["?wait=soon", "?wait=1h"] {
        assert_eq!(gateway.admin(&drain("POST", &replica, query)).await.status, 400);
    }
    assert_eq!(gateway.replica(&replica).await["draining"], false);
    let late = gateway.admin(&drain("POST", &replica, "?wait=50ms")).await;
    assert!(late.status == 504 && late.text().contains("1 in flight"), "{late:?}");

    let (wait, resume) = (drain("POST", &replica, "?wait=1m"), drain("DELETE", &replica, ""));
    let began =
        async || eventually("the drain", async || gateway.replica(&replica).await["draining"] == true).await;
    gateway.admin(&resume).await.ok();
    let (resumed, _) = tokio::join!(gateway.admin(&wait), async {
        began().await;
        gateway.admin(&resume).await.ok()
    });
    assert_eq!(resumed.status, 409);
    let (drained, _) = tokio::join!(gateway.admin(&wait), async {
        began().await;
        gate.open();
        stream.response().await.ok()
    });
    assert_eq!(drained.ok().json()["in_flight"], 0);
}

#[tokio::test]
async fn a_purge_of_an_unknown_tenant_says_so() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &tenant("search", "")).await;
    let purge =
        async |name: &str| gateway.admin(&Request::post("/api/cache/purge", json!({"tenant": name}))).await;
    let unknown = purge("serach").await;
    assert!(unknown.status == 404 && unknown.text().contains("search"), "{unknown:?}");
    assert_eq!(purge("search").await.ok().json()["purged"], 0);
}

#[tokio::test]
async fn a_canary_says_when_its_candidate_cannot_serve() {
    let [old, new] = Mock::several();
    let canary = "models.m.canary = { pool = 'next', weight = 0.1 }";
    let gateway = Gateway::ready(&(pool("main", &[&old]) + &pool("next", &[&new]) + canary)).await;
    let is_ready = async || gateway.api("/api/canaries").await["canaries"][0]["candidate_ready"] == true;
    assert!(is_ready().await);
    gateway.admin(&drain("POST", &new, "")).await.ok();
    assert!(!is_ready().await);
    gateway.admin(&drain("DELETE", &new, "")).await.ok();
    assert!(is_ready().await);
    new.kill().await;
    eventually("the candidate to be down", async || !is_ready().await).await;
}

#[tokio::test]
async fn check_advises_only_the_flags_that_a_sample_shows_to_be_off() {
    let replica = Mock::serving("vllm", &[MODEL]);
    let usage = json!({"prompt_tokens": 700, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 640}});
    replica.always(Script::json(200, json!({"choices": [], "usage": usage})));
    let config = pool("main", &[&replica]);
    let unsampled = check(&config, &[]).await;
    assert!(!unsampled.contains("--enable") && replica.deliveries() == 0, "{unsampled}");
    let sampled = check(&config, &["--sample"]).await;
    assert!(sampled.contains("it reports cached tokens") && !sampled.contains("tokens-details"), "{sampled}");
    assert!(sampled.contains("--enable-per-request-metrics"), "{sampled}");
}

#[tokio::test]
async fn check_names_a_price_for_a_model_that_nobody_serves() {
    let replica = Mock::serving("vllm", &["llama-3"]);
    let models = "models.lama-3.price = { prompt = 1 }\nmodels.'llama-*'.price = { prompt = 1 }\n\
                  models.chat = { model = 'llama-3', price = { prompt = 1 } }";
    let output = check(&(pool("main", &[&replica]) + models), &[]).await;
    let warnings: Vec<_> = output.lines().filter(|line| line.starts_with("warning")).collect();
    let expected =
        r#"warning: models.lama-3 has a price, but no replica serves "lama-3": did you mean "llama-3"?"#;
    assert_eq!(warnings, [expected]);
}

#[tokio::test]
async fn the_dashboard_drains_after_asking_and_shows_a_drained_replicas_death() {
    let [old, new] = Mock::several();
    let canary = "models.m.canary = { pool = 'next', weight = 0.1 }";
    let gateway = Gateway::ready(&(pool("main", &[&old]) + &pool("next", &[&new]) + canary)).await;
    let Some(mut browser) = Browser::open(&format!("http://{}/", gateway.admin_address)).await else {
        return;
    };
    browser.shows("canaries", "10% on the candidate").await;
    let button = format!("#replicas tr[data-key=\"{}\"] button", new.name());
    let press = format!("document.querySelector('{button}').click()");
    browser.evaluate("window.confirm = (question) => { window.asked = question; return false }").await;
    browser.evaluate(&press).await;
    browser.until("window.asked?.includes('last available replica of pool next')").await;
    assert_eq!(gateway.replica(&new).await["draining"], false);

    browser.evaluate("window.confirm = () => true").await;
    browser.evaluate(&press).await;
    browser.shows("replicas", "drained").await;
    new.kill().await;
    browser.shows("replicas", "down").await;
    browser.evaluate(&press).await;
    eventually("it to be resumed", async || gateway.replica(&new).await["draining"] == false).await;
    browser.shows("canaries", "candidate unavailable").await;
    assert_eq!(browser.errors, Vec::<String>::new());
}
