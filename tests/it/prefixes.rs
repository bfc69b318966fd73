//! Cached prefixes are kept apart by tenant, in the gateway's index and in the engine, and pinned ones are warmed.

use std::collections::HashSet;

use crate::support::*;

/// The salt that the replica got, and whether the gateway expected it to have the prompt.
async fn salted(gateway: &Gateway, replica: &Mock, request: Request) -> (String, bool) {
    let matched =
        gateway.send(&request).await.ok().parameter("x-hopwise-route", "cached-tokens") != Some("0");
    (replica.last().json()["cache_salt"].as_str().unwrap().to_owned(), matched)
}

fn long() -> Request {
    Request::chat(&prose(1, 8000))
}

#[tokio::test]
async fn tenants_share_no_prefix_unless_they_are_in_one_group() {
    let replica = Mock::start();
    let tenants = [("a", ""), ("b", ""), ("c", "prefix_group = 'a'"), ("d", "prefix_group = 'a'")];
    let gateway = Gateway::start(&[&replica], &tenants.map(|(name, more)| tenant(name, more)).concat()).await;
    let send = async |name| salted(&gateway, &replica, long().by(name)).await;
    let [a, b, c] = [send("a").await, send("b").await, send("c").await];
    assert!(!a.1 && !b.1 && !c.1 && HashSet::from([&a.0, &b.0, &c.0]).len() == 3);
    assert_eq!(send("a").await, (a.0.clone(), true));
    assert_eq!(send("d").await, (c.0, true));
    // What vLLM accepts as a salt.
    assert!((16..=128).contains(&a.0.len()) && !a.0.contains(['@', '/', '\\', '\0']), "{}", a.0);
}

#[tokio::test]
async fn a_callers_own_salt_only_subdivides_its_tenants_scope() {
    let replica = Mock::start();
    let gateway = Gateway::start(&[&replica], &(tenant("a", "") + &tenant("b", ""))).await;
    let (of_a, _) = salted(&gateway, &replica, long().by("a")).await;
    let mut salts = HashSet::from([of_a.clone()]);
    for (name, own) in [("a", "x"), ("a", "y"), ("b", "x"), ("b", &of_a), ("b", "")] {
        let request = long().set("cache_salt", own).by(name);
        let (salt, matched) = salted(&gateway, &replica, request.clone()).await;
        assert!(!matched && salts.insert(salt.clone()), "{name} with {own:?}");
        assert_eq!(salted(&gateway, &replica, request).await, (salt, true));
    }
    let twice = format!(r#"{{"cache_salt":"{of_a}","model":"m","cache_salt":"{of_a}"}}"#);
    gateway.send(&Request::chat_body(twice).by("b")).await.ok();
    assert!(!replica.last().text().contains(&of_a));
}

#[tokio::test]
async fn salts_depend_on_the_secret_and_are_equal_across_gateways() {
    let (replica, mut salts) = (Mock::start(), Vec::new());
    for secret in ["one", "one", "two"] {
        let gateway =
            Gateway::start(&[&replica], &format!("server.secret = '{secret}'\n{}", tenant("a", ""))).await;
        salts.push(salted(&gateway, &replica, Request::chat("Hi").by("a")).await.0);
    }
    assert!(salts[0] == salts[1] && salts[0] != salts[2], "{salts:?}");
}

fn pinning(text: &str, more: &str) -> String {
    tenant("a", &format!("pinned = [{{ model = 'm', text = '{text}'{more} }}]"))
}

#[tokio::test]
async fn a_pinned_prefix_is_loaded_onto_every_replica_of_its_model_and_onto_a_new_one() {
    let ([first, joins], unrelated) = (Mock::several(), Mock::serving("vllm", &["other"]));
    let text = prose(1, 8000);
    let gateway = Gateway::start(&[&first, &unrelated], &pinning(&text, "")).await;
    first.await_deliveries(1).await;
    gateway.await_idle().await;
    let warming = first.last().json();
    assert_eq!(
        (&warming["messages"][0], &warming["max_tokens"]),
        (&json!({"role": "system", "content": text}), &json!(1))
    );
    let messages = json!([warming["messages"][0], {"role": "user", "content": "A real question"}]);
    let real = salted(&gateway, &first, Request::chat("").set("messages", messages).by("a")).await;
    assert_eq!(
        real,
        (warming["cache_salt"].as_str().unwrap().into(), true),
        "it was warmed in the tenant's scope"
    );

    gateway.reload(&(pool("main", &[&first, &unrelated, &joins]) + &pinning(&text, ""))).unwrap();
    joins.await_deliveries(1).await;
    assert_eq!((joins.last().json(), unrelated.deliveries()), (warming, 0));
    assert_eq!(gateway.charged("a").await, (10, 2), "warming is not charged");
}

#[tokio::test]
async fn a_pinned_prefix_is_kept_warm_but_waits_for_real_work() {
    let (replica, gate) = (Mock::start(), Gate::new());
    let held = gate.clone();
    replica.answer(
        move |seen| if seen.json()["stream"] == true { Script::held(&held) } else { seen.answer(".", 1, 1) },
    );
    let config = format!("pools.main.max_in_flight = 1\n{}", pinning("Be brief.", ", every = '1s'"));
    let gateway = Gateway::start(&[&replica], &config).await;
    replica.await_deliveries(1).await;
    let _running = gateway.begin(&Request::stream("first").by("a")).await;
    gateway.await_queued(1).await;
    let before = replica.deliveries();
    let _real = gateway.enqueue(&Request::stream("second").by("a"), 2).await;
    gate.open();
    replica.await_deliveries(before + 2).await;
    let served: Vec<_> = replica.requests()[before..]
        .iter()
        .map(|seen| seen.json()["messages"][0]["content"].take())
        .collect();
    assert_eq!(served[..2], ["second", "Be brief."]);
}
