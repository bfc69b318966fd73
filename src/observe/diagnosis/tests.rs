use super::Cause::*;
use super::*;

/// A healthy stream of 21 tokens, with `changes` in place of its entries of the same name.
fn account(changes: &str) -> Account {
    let healthy =
        "upload;dur=1, queue;dur=1, replica;dur=31, client-rtt;dur=1, replica-rtt;dur=1, stall;dur=12";
    let mut timing = Timing::parse(&format!("{changes}, {healthy}"));
    let ttft = crate::observe::Phase::ALL.iter().filter_map(|phase| timing.ms(phase.name())).sum();
    timing.supply("ttft", ttft);
    timing.supply("total", ttft + 200.0);
    let usage = Usage { prompt: Some(200), cached: Some(0), output: Some(21) };
    Account { timing, usage, streamed: true, ..Account::default() }
}

fn seen(account: Account, tcp_ms: f64, first_token_ms: f64, total_ms: f64, bunches: u32) -> Account {
    let client =
        ClientView { tcp_ms, first_token_ms, total_ms, events: 21, bunches, ..ClientView::default() };
    Account { client: Some(client), ..account }
}

#[track_caller]
fn names(account: &Account, causes: &[Cause], certain: bool) {
    let verdict = account.verdict();
    assert_eq!((&verdict.causes[..], verdict.certain), (causes, certain), "{}", verdict.sentence);
    assert_eq!(verdict.advice.len(), causes.len());
}

#[test]
fn a_healthy_request_blames_nobody_unless_it_missed_a_target() {
    let healthy = account("engine-queue;dur=2, engine-prefill;dur=27");
    names(&healthy, &[], true);
    names(&Account { late: true, ..healthy }, &[Prefill], true);
}

#[test]
fn a_hold_is_told_with_the_working_set_and_never_outgrows_the_queue() {
    let held = account("queue;dur=9000, held;dur=9999, working-set;desc=900000, cache-capacity;desc=600000");
    let expected = "being held for cache space cost 9.00 s (the working set was 900000 tokens, against a capacity of 600000)";
    assert_eq!(held.verdict().sentence, format!("Of 9.23 s, {expected}."));
    let refused = Account { failure: Some("deadline_unreachable".into()), ..account("held;dur=1") };
    names(&refused, &[HeldForCacheSpace], true);
}

#[test]
fn each_cause_that_the_gateway_measures_is_named_alone() {
    for (changes, cause) in [
        ("client-rtt;dur=150, upload;dur=151", ClientLink),
        ("upload;dur=900", Upload),
        ("gateway;dur=900", Gateway),
        ("queue;dur=900", GatewayQueue),
        ("queue;dur=900, held;dur=890", HeldForCacheSpace),
        ("queue;dur=900, held;dur=50", GatewayQueue),
        ("retry;dur=900", Retry),
        ("replica;dur=330, replica-rtt;dur=300", ReplicaLink),
        ("replica;dur=930, engine-queue;dur=900, engine-prefill;dur=25", EngineQueue),
        ("replica;dur=930, up-server_queue;dur=900, up-server_ttft;dur=925", EngineQueue),
        ("replica;dur=930, engine-queue;dur=2, engine-prefill;dur=900", Prefill),
        ("total;dur=3000, stall;dur=160", Decode),
        ("total;dur=1200, stall;dur=900, replica-preempted;desc=yes", Preemption),
        ("total;dur=3000, blocked;dur=2700", SlowReader),
        ("replica;dur=930, engine-prefill;dur=900, replica-age;dur=4000, replica-slow;desc=3", ColdReplica),
    ] {
        names(&account(changes), &[cause], true);
    }
}

#[test]
fn where_the_evidence_fits_two_causes_both_are_named() {
    for (changes, causes) in [
        ("replica;dur=900", [EngineQueue, Prefill]),
        (
            "replica;dur=900, engine-queue;dur=1;desc=estimate, engine-prefill;dur=898;desc=estimate",
            [EngineQueue, Prefill],
        ),
        (
            "replica;dur=900, engine-queue;dur=1, engine-prefill;dur=20, replica-retransmits;desc=2",
            [EngineFrontEnd, ReplicaLink],
        ),
        ("replica;dur=900, engine-prefill;dur=890, replica-age;dur=4000", [ColdReplica, Prefill]),
        ("replica;dur=900, engine-prefill;dur=890, replica-slow;desc=2", [SlowReplica, Prefill]),
        ("total;dur=1200, stall;dur=900", [Interference, Preemption]),
        ("total;dur=3000, blocked;dur=2700, client-retransmits;desc=9", [SlowReader, ClientLink]),
    ] {
        names(&account(changes), &causes, false);
        assert!(account(changes).verdict().sentence.contains("either"));
    }
}

#[test]
fn a_gpu_is_blamed_only_for_time_in_the_engine() {
    let prefill = |more: &str| account(&format!("replica;dur=900, engine-prefill;dur=890, {more}"));
    let slow = prefill("replica-slow;desc=2, replica-gpu;desc=power-cap");
    names(&slow, &[GpuThrottled, SlowReplica, Prefill], false);
    assert!(slow.verdict().sentence.ends_with("The replica's GPU was throttled at its power cap."));
    names(&prefill("replica-gpu;desc=power-cap"), &[Prefill], true);
    names(&prefill("replica-gpu;desc=\"thermal xid-79\""), &[Prefill, GpuError, GpuThrottled], false);
    names(&account("total;dur=3000, blocked;dur=2700, replica-gpu;desc=thermal"), &[SlowReader], true);
}

#[test]
fn an_estimate_decides_only_with_the_engines_own_queue_length_behind_it() {
    let estimated = "replica;dur=900, engine-queue;dur=9;desc=estimate, engine-prefill;dur=890;desc=estimate";
    let long = |more: &str| {
        let mut account = account(&format!("{estimated}, {more}"));
        account.usage.prompt = Some(20_000);
        account
    };
    names(&long("replica-waiting;desc=0"), &[Prefill], true);
    names(&long("replica-waiting;desc=3"), &[EngineQueue, Prefill], false);
    names(&long(""), &[EngineQueue, Prefill], false);
    names(&account(&format!("{estimated}, replica-waiting;desc=3")), &[EngineQueue], true);
    names(&account(&format!("{estimated}, replica-waiting;desc=0")), &[EngineQueue, Prefill], false);
}

#[test]
fn a_link_that_was_measured_as_fast_is_no_suspect() {
    names(&account("replica;dur=900, engine-queue;dur=1, engine-prefill;dur=20"), &[EngineFrontEnd], true);
    let idle = "replica;dur=900, replica-waiting;desc=0";
    names(&account(&format!("{idle}, replica-rtt;dur=0.02")), &[EngineQueue, Prefill], false);
    for doubt in ["replica-rtt;dur=40", "replica-retransmits;desc=3"] {
        names(&account(&format!("{idle}, {doubt}")), &[EngineQueue, Prefill, ReplicaLink], false);
    }
    names(&seen(account("client-retransmits;desc=3"), 1.0, 533.0, 733.0, 21), &[Proxy, ClientLink], false);
}

#[test]
fn a_replicas_own_rate_limit_is_not_the_tenants() {
    names(&Account { failure: Some("rate_limit_exceeded".into()), ..account("") }, &[], true);
}

#[test]
fn two_large_causes_are_both_certain() {
    let account = account("queue;dur=900, retry;dur=800, attempt-1;dur=800;desc=\"a:1 server_error\"");
    names(&account, &[GatewayQueue, Retry], true);
    let sentence = "Of 1.93 s, the gateway's queue cost 900 ms, and a failed attempt on a replica cost 800 ms (a:1 server_error).";
    assert_eq!(account.verdict().sentence, sentence);
}

#[test]
fn a_client_tells_its_link_from_a_proxy_that_delays_or_buffers() {
    names(&seen(account(""), 100.0, 133.0, 333.0, 21), &[ClientLink], true);
    names(&seen(account(""), 1.0, 533.0, 733.0, 21), &[Proxy], true);
    let buffered = seen(account(""), 1.0, 234.0, 234.0, 1);
    names(&buffered, &[BufferingProxy], true);
    assert_eq!(buffered.buffered(), Some(200.0));
    // The replica sent bunches, and they came as they were sent.
    assert_eq!(seen(account("stall;dur=90"), 1.0, 34.0, 234.0, 3).buffered(), None);
}

#[test]
fn a_server_that_says_nothing_still_gets_the_clients_phases() {
    let silent = Account { streamed: true, ..Account::default() };
    let account = seen(silent.clone(), 5.0, 905.0, 1100.0, 21);
    let parts: Vec<_> = account.waterfall().into_iter().map(|part| (part.name, part.ms)).collect();
    assert_eq!(
        parts,
        [("tcp", 5.0), ("transit", 5.0), ("server", 900.0), ("decode", 195.0)]
            .map(|(name, ms)| (name.into(), ms))
    );
    names(&account, &[EngineQueue, Prefill], false);
    names(&seen(silent, 5.0, 905.0, 905.0, 1), &[BufferingProxy, Prefill], false);
}

#[test]
fn a_refusal_names_its_cause_however_quick() {
    for (code, causes) in
        [("rate_limit_exceeded", &[TenantLimit][..]), ("queue_full", &[GatewayQueue]), ("not_found", &[])]
    {
        let refused = Account {
            timing: Timing::parse("upload;dur=1"),
            failure: Some(code.into()),
            ..Account::default()
        };
        names(&refused, causes, true);
        assert!(refused.verdict().sentence.contains(code));
    }
}
