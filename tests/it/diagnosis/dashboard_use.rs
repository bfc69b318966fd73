//! What an operator does on the dashboard: filter, follow a link, sort, purge and pause.

use super::browser::Browser;
use super::*;

async fn open(gateway: &Gateway, fragment: &str) -> Option<Browser> {
    Browser::open(&format!("http://{}/{fragment}", gateway.admin_address)).await
}

/// A script that tells whether the top of the element with this id is on the screen.
fn is_in_view(id: &str) -> String {
    format!(
        "(box => box.top >= 0 && box.top < innerHeight)(document.getElementById('{id}').getBoundingClientRect())"
    )
}

#[tokio::test]
async fn a_failure_is_found_under_refusals_and_has_a_link_and_a_refresh_disturbs_nothing() {
    let replica = Mock::start();
    let gateway =
        Gateway::start(&[&replica], "tenants.t = { keys = ['sk-t'], requests_per_minute = 1 }").await;
    replica.next(Script::stream().token("a").pause(50).end());
    gateway.send(&Request::stream("Hi").key("sk-t").header("x-request-id", "broken/1")).await;
    let flood = async || {
        for _ in 0..20 {
            gateway.send(&Request::chat("Hi").key("sk-t")).await.error(429, "rate_limit_exceeded");
        }
    };
    flood().await;
    let Some(mut browser) = open(&gateway, "#view=troubled").await else { return };
    browser.become_a_phone().await;
    browser.shows("range", "1–17 of 21").await;
    browser.shows("request", "limit of requests_per_minute = 1").await;
    browser.click("#next").await;
    browser.shows("requests", "broken/1").await;
    browser.choose("filter-cause", "replica_failed").await;
    browser.shows("range", "1–1 of 1").await;
    browser.click("#requests a").await;
    browser.shows("request", &format!("{} broke off the stream", replica.name())).await;
    browser.until(&is_in_view("request")).await;
    assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= 390").await, true);

    browser.evaluate("window.isBeforeReload = true; location.reload()").await;
    browser.until("!window.isBeforeReload").await;
    browser.shows("request", "broke off the stream").await;
    browser.choose("filter-cause", "").await;
    browser.shows("range", "of 21").await;
    let hold = "window.held = document.querySelector('#requests a'); held.focus(); getSelection().selectAllChildren(held); held.textContent";
    let id = browser.evaluate(hold).await;
    flood().await;
    browser.shows("range", "of 41").await;
    let kept = browser.evaluate("[document.activeElement === held, getSelection().toString()]").await;
    assert_eq!(kept, json!([true, id]));

    browser.click("#pause").await;
    browser.evaluate("scrollTo(0, document.body.scrollHeight)").await;
    browser.shows("trouble", "Paused. These figures are from").await;
    browser.until(&is_in_view("trouble")).await;
    assert_eq!(browser.evaluate("document.getElementById('state').textContent").await, "paused");
    drop(gateway);
    browser.click("#pause").await;
    browser.shows("trouble", "does not answer").await;
    assert_eq!(browser.evaluate("document.getElementById('state').textContent").await, "stale");
    assert_eq!(browser.errors, Vec::<String>::new());
}

#[tokio::test]
async fn every_tenant_is_listed_and_sorted_and_a_purge_asks_first() {
    let replica = Mock::start();
    let tenants: String = (10..40).map(|n| format!("tenants.t{n}.keys = ['sk-{n}']\n")).collect();
    let config = tenants + "cache = {}\nmodels.m.price = { prompt = 1000, output = 1000 }";
    let gateway = Gateway::start(&[&replica], &config).await;
    replica.next(Script::completion("a", 1, 1));
    let request = Request::chat("Hi").key("sk-25").set("temperature", 0);
    for _ in 0..2 {
        gateway.send(&request).await.ok();
    }
    let Some(mut browser) = open(&gateway, "").await else { return };
    browser.shows("tiles", "Whole answer, p50").await;
    browser.shows("tenant-range", "1–25 of 30").await;
    browser.shows("tenants", "0.002").await;
    let first_is = |name| format!("document.querySelector('#tenants td').textContent === '{name}'");
    browser.until(&first_is("t25")).await;
    for name in ["t10", "t39"] {
        browser.click("#tenants th button").await;
        browser.until(&first_is(name)).await;
    }

    browser.shows("cache", "1 of 2").await;
    browser.choose("purge-tenant", "t25").await;
    browser.evaluate("window.confirm = (question) => { window.asked = question; return false }").await;
    browser.click("#purge button").await;
    browser.until("asked.includes('tenant t25')").await;
    assert_eq!(gateway.api("/api/cache").await["entries"], 1);
    browser.evaluate("window.confirm = () => true").await;
    browser.click("#purge button").await;
    browser.shows("purged", "Purged 1 answer of tenant t25").await;
    assert_eq!(browser.errors, Vec::<String>::new());
}

#[tokio::test]
async fn spend_is_drawn_against_each_budget_behind_a_token_with_accents() {
    let (replica, state) = (Mock::start(), tempfile::TempDir::new().unwrap());
    let config = format!(
        "server.state_dir = {}
         server.admin_token = 'sésame-ouvre-toi-€'
         models.m.price = {{ prompt = 1000, output = 1000 }}
         tenants.money = {{ keys = ['sk-money'], budget = {{ cost = 500, per = 'month' }} }}
         tenants.tokens = {{ keys = ['sk-tokens'], budget = {{ tokens = 9000, per = 'day' }} }}",
        json!(state.path())
    );
    let gateway = Gateway::from_toml(&(pool("main", &[&replica]) + &config)).await;
    eventually("readiness", async || gateway.admin(&Request::get("/readyz")).await.status == 200).await;
    replica.always(Script::completion("a", 1, 1));
    for key in ["sk-money", "sk-tokens"] {
        gateway.send(&Request::chat("Hi").key(key)).await.ok();
    }
    let Some(mut browser) = open(&gateway, "").await else { return };
    browser.shows("login", "Admin token").await;
    browser.submit("token", "sésame-ouvre-toi-€").await;
    browser.shows("tenants", "0.002 of 500.00 a month").await;
    browser.shows("tenants", "2 of 9K tokens a day").await;
    browser.shows("tenant-span", "of this month").await;
    browser.until("document.querySelectorAll('#tenants svg .limit').length === 2").await;
    assert_eq!(browser.errors, Vec::<String>::new());
}
