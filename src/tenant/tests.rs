use std::path::Path;
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use super::bucket::Bucket;
use super::*;
use crate::api::ApiError;

fn config(tenants: &str) -> Config {
    Config::parse(&format!("pools.a.replicas = ['http://a']\n{tenants}"), Path::new("test")).unwrap()
}

fn load(tenants: &str) -> Tenants {
    let loaded = Tenants::new(None);
    loaded.apply(&config(tenants));
    loaded
}

fn named(tenants: &Tenants, key: &str) -> Arc<Tenant> {
    tenants.identify([key.as_bytes()]).unwrap()
}

fn admit(tenant: &Arc<Tenant>, max_output: Option<u32>) -> Result<(Permit, Seat), ApiError> {
    let need = QuotaRequest {
        counts: true,
        spends_tokens: true,
        max_output,
        sequences: 1,
        ..QuotaRequest::default()
    };
    let intent = Intent { spends_tokens: true, has_upload: false };
    let mut seat = tenant.enter(intent).now_or_never().unwrap().map_err(|refused| refused.0)?;
    Ok((seat.admit(need).now_or_never().unwrap().0?, seat))
}

fn refusal(tenant: &Arc<Tenant>, max_output: u32) -> ApiError {
    admit(tenant, Some(max_output)).err().unwrap()
}

#[test]
fn plain_and_hashed_keys_identify_and_a_hash_is_no_key() {
    let hash = format!("sha256:{}", hex::encode(Secret::digest(b"new")));
    let tenants = load(&format!("tenants.a.keys = ['old', '{hash}']"));
    assert_eq!([&*named(&tenants, "old").name, &*named(&tenants, "new").name], ["a", "a"]);
    assert!(tenants.identify([hash.as_bytes(), b"", b"OLD"]).is_none());
    assert!(load("").identify([]).unwrap().anonymous);
}

#[test]
fn scopes_meet_only_in_a_group_and_follow_the_secret() {
    let text = "tenants.a.keys = ['a']\ntenants.b = { keys = ['b'], prefix_group = 'a' }\ntenants.c = { keys = ['c'], prefix_group = 'a' }";
    let scope = |secret: &str, key, salt| {
        named(&load(&format!("server.secret = '{secret}'\n{text}")), key).prefix_scope(salt)
    };
    assert_eq!(scope("1", "b", None), scope("1", "c", None));
    let distinct = [
        scope("1", "a", None),
        scope("2", "a", None),
        scope("1", "b", None),
        scope("1", "a", Some(b"x")),
        scope("1", "b", Some(b"x")),
    ];
    assert_eq!(std::collections::BTreeSet::from(distinct).len(), distinct.len());
}

#[test]
fn a_request_refused_by_one_limit_spends_nothing_of_another() {
    let limits = "requests_per_minute = 1, request_burst = 3, tokens_per_minute = 1, token_burst = 1000, max_concurrent = 2";
    let tenant = named(&load(&format!("tenants.a = {{ keys = ['a'], {limits} }}")), "a");
    let first = admit(&tenant, Some(600)).unwrap();
    assert!(refusal(&tenant, 600).message.contains("tokens_per_minute"));
    let second = admit(&tenant, Some(100)).unwrap();
    assert!(refusal(&tenant, 100).message.contains("max_concurrent"));
    drop((first, second));
    drop(admit(&tenant, Some(990)).unwrap());
    assert!(refusal(&tenant, 990).message.contains("requests_per_minute"));
    assert_eq!((tenant.in_flight(), tenant.usage()[0].1.requests), ((0, 0), 3));
    assert_eq!(tenant.account.lock().tokens.unwrap().level(Instant::now()), 1000.0);
}

#[test]
fn debt_is_carried_also_through_a_reload() {
    let text =
        |burst| format!("tenants.a = {{ keys = ['a'], tokens_per_minute = 1, token_burst = {burst} }}");
    let tenants = load(&text(100));
    admit(&named(&tenants, "a"), None).unwrap().0.used = TokenUsage { output: 300, ..TokenUsage::default() };
    tenants.apply(&config(&text(200)));
    assert!(refusal(&named(&tenants, "a"), 1).retry_after.unwrap() > Duration::from_secs(100 * 60));
}

#[test]
fn a_changed_request_rate_keeps_what_was_spent() {
    let text =
        |burst| format!("tenants.a = {{ keys = ['a'], requests_per_minute = 1, request_burst = {burst} }}");
    let tenants = load(&text(2));
    let admitted = || (0..9).filter(|_| admit(&named(&tenants, "a"), None).is_ok()).count();
    assert_eq!(admitted(), 2);
    tenants.apply(&config(&text(5)));
    assert_eq!(admitted(), 3);
}

#[test]
fn a_bucket_refills_at_its_rate_up_to_its_burst() {
    let start = Instant::now();
    let mut bucket = Bucket::new(60.0, 10.0, None, start);
    bucket.take(15.0, start);
    assert_eq!(bucket.balance(start).wait_for(1.0), Duration::from_secs(6));
    assert_eq!([7, 99].map(|seconds| bucket.level(start + Duration::from_secs(seconds))), [2.0, 10.0]);
}

#[test]
fn usage_is_priced_and_its_models_are_bounded() {
    let mut account = TenantAccount::default();
    let used = TokenUsage { prompt: 3_000_000, cached: 1_000_000, output: 1_000_000, exact: true };
    let price = config::Price { prompt: 1.0, cached: Some(0.25), output: 4.0 };
    for model in 0..500 {
        account.book(Some(&model.to_string().into()), 1, used, price);
    }
    assert_eq!((account.ledger.len(), account.ledger[0].1.cost), (65, 6.25));
    assert_eq!(account.ledger.iter().map(|(_, totals)| totals.requests).sum::<u64>(), 500);
}

fn with_burst(burst: u32) -> Arc<Tenant> {
    named(
        &load(&format!("tenants.a = {{ keys = ['a'], tokens_per_minute = 1, token_burst = {burst} }}")),
        "a",
    )
}

fn answer(tenant: &Arc<Tenant>, maximum: u32, output: u32) {
    admit(tenant, Some(maximum)).unwrap().0.used = TokenUsage { prompt: 8, output, exact: true, cached: 0 };
}

fn admitted_at_once(tenant: &Arc<Tenant>, maximum: u32) -> usize {
    (0..200).map_while(|_| admit(tenant, Some(maximum)).ok()).collect::<Vec<_>>().len()
}

#[test]
fn a_huge_maximum_reserves_what_the_tenant_is_likely_to_use() {
    let tenant = with_burst(200_000);
    assert_eq!([128_000, 1_000_000].map(|maximum| admitted_at_once(&tenant, maximum)), [7, 7]);
    answer(&tenant, 128_000, 1992);
    assert_eq!(admitted_at_once(&tenant, 128_000), 99);
}

#[test]
fn maxima_that_are_reached_are_reserved_whole_even_after_short_answers() {
    let tenant = with_burst(100_000);
    for _ in 0..20 {
        answer(&tenant, 5000, 2);
    }
    assert_eq!(admitted_at_once(&tenant, 992), 99);
    answer(&tenant, 5000, 5000);
    assert_eq!(admitted_at_once(&tenant, 4992), 18);
    assert!(admitted_at_once(&tenant, 128_000) > 18);
}

#[test]
fn a_growing_answer_takes_more_into_debt_and_is_settled_to_the_token() {
    let tenant = with_burst(8000);
    let (mut permit, seat) = admit(&tenant, Some(128_000)).unwrap();
    permit.grow(900);
    assert_eq!(tenant.in_flight().1, 1008);
    permit.grow(9000);
    assert!(!refusal(&tenant, 1).permanent);
    permit.used = TokenUsage { prompt: 10, output: 2990, exact: true, cached: 0 };
    drop((permit, seat));
    let level = tenant.account.lock().tokens.unwrap().level(Instant::now());
    assert_eq!((level.floor(), tenant.in_flight()), (5000.0, (0, 0)));
}

#[test]
fn a_maximum_within_reach_is_reserved_whole_until_several_answers_have_fallen_short() {
    let tenant = with_burst(10_000);
    answer(&tenant, 1992, 2);
    assert_eq!(admitted_at_once(&tenant, 1992), 4);
    for _ in 0..3 {
        answer(&tenant, 1992, 2);
    }
    assert_eq!(admitted_at_once(&tenant, 1992), 200);
}
