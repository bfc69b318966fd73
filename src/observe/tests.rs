use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::api::{Endpoint, EngineTimes, Usage};
use crate::upstream::TcpStats;

pub fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(5),
        failure_persistence: None,
        cases: 256,
        ..Default::default()
    }
}

pub fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A healthy stream from an engine that reports no times: 50 ms at the replica, of which 30 were predicted.
pub fn served() -> Record {
    let chosen =
        Alternative { replica: "a:1".into(), rank: None, cached_tokens: 0, backlog: ms(5), prefill: ms(31) };
    Record {
        id: "id".into(),
        timeline: Timeline::of(
            &[(Phase::Upload, ms(1)), (Phase::Queue, ms(2)), (Phase::Replica, ms(51))],
            ms(100),
        ),
        endpoint: Some(Endpoint::Chat),
        streamed: true,
        replica_link: TcpStats { rtt: Some(ms(1)), ..TcpStats::default() },
        route: Some(PlacementRecord {
            reason: "prefix",
            chosen,
            others: Vec::new(),
            prompt_tokens: 100,
            calibrated: true,
            held: None,
        }),
        usage: Usage { prompt: Some(100), cached: Some(0), output: Some(11) },
        events: 11,
        decode: Some(ms(100)),
        stall: Some(ms(12)),
        outcome: Outcome { status: 200, code: "ok", by: EndedBy::Replica },
        ..Record::default()
    }
}

fn timing(record: &Record) -> String {
    let mut text = Vec::new();
    record.write_timing(&mut text);
    String::from_utf8(text).unwrap()
}

fn stamps(record: &Record, earlier: &str, name: &str) -> String {
    let mut text = Vec::new();
    record.write_stamps(earlier, name, &mut text);
    String::from_utf8(text).unwrap()
}

fn engine(record: &Record) -> [Option<(u128, bool)>; 3] {
    record.engine_times().map(|time| time.map(|time| (time.time.as_millis(), time.estimate)))
}

#[test]
fn what_the_engine_does_not_report_is_estimated_and_marked() {
    let mut record = served();
    assert_eq!(engine(&record), [Some((20, true)), Some((30, true)), None]);
    assert!(timing(&record).contains(r#"engine-prefill;dur=30.000;desc="estimate""#));
    record.streamed = false;
    assert_eq!(engine(&record), [Some((5, true)), Some((30, true)), Some((15, true))]);
    // As llama.cpp reports them.
    record.engine = EngineTimes { queue: None, prefill: Some(ms(10)), decode: Some(ms(33)) };
    assert_eq!(engine(&record), [Some((7, true)), Some((10, false)), Some((33, false))]);
    record.engine.queue = Some(ms(3));
    assert!(!timing(&record).contains("estimate"));
}

#[test]
fn nothing_is_estimated_before_the_replica_is_known() {
    let mut record = served();
    record.route.as_mut().unwrap().calibrated = false;
    assert_eq!(engine(&record), [None; 3]);
}

#[test]
fn only_unusual_conditions_are_stated() {
    let mut record = served();
    let long_ago = record.timeline.start;
    record.timeline.start += COLD_FOR;
    let (waiting, kv_usage, slowness) = (Some(0), Some(0.3), Some(1.1));
    record.conditions = Conditions {
        waiting,
        kv_usage,
        slowness,
        preempted_at: Some(long_ago),
        started_at: Some(long_ago),
        ..Conditions::default()
    };
    assert_eq!(timing(&record), timing(&served()));
    let (waiting, kv_usage, slowness) = (Some(4), Some(0.97), Some(2.0));
    let preempted_at = Some(record.timeline.start + ms(1));
    record.conditions.absorb(Conditions {
        waiting,
        kv_usage,
        slowness,
        preempted_at,
        ..Conditions::default()
    });
    record.conditions.absorb(Conditions::default());
    let stated = r#"replica-waiting;desc="4", replica-kv;desc="0.97", replica-preempted;desc="yes", replica-slow;desc="2.0""#;
    assert!(timing(&record).ends_with(stated));
}

#[test]
fn request_start_is_read_in_every_usual_spelling() {
    for value in [
        "t=1700000000.250",
        "1700000000250",
        "t=1700000000250000",
        "1700000000250000000",
        "t=1700000000250000 D=5",
    ] {
        assert_eq!(parse_request_start(value), Some(1_700_000_000_250_000), "{value}");
    }
    for value in ["", "t=", "now", "-1700000000", "NaN", "inf", "1e400", "12", "t=0", "é"] {
        assert_eq!(parse_request_start(value), None, "{value}");
    }
}

#[test]
fn a_skewed_clock_is_marked_or_left_out_and_never_blamed() {
    let mut record = served();
    let healthy = Account::of(&record).verdict().sentence;
    for (ahead_ms, shown) in [(-30_000, true), (30_000, false), (-3_600_000, false)] {
        record.client_start = record.timeline.epoch.checked_add_signed(ahead_ms * 1000);
        assert_eq!(
            timing(&record).contains(r#"inbound;dur=30000.000;desc="estimate: includes clock skew""#),
            shown
        );
        assert_eq!(timing(&record).contains("inbound"), shown);
        assert_eq!(Account::of(&record).verdict().sentence, healthy);
    }
}

#[test]
fn chained_gateways_each_add_a_hop_and_the_inner_one_can_be_blamed() {
    let phases = [(Phase::Upload, ms(1)), (Phase::Queue, ms(700)), (Phase::Replica, ms(51))];
    let inner = Record { timeline: Timeline::of(&phases, ms(100)), ..served() };
    let outer = Record {
        timeline: Timeline::of(&[(Phase::Upload, ms(1)), (Phase::Replica, ms(760))], ms(100)),
        upstream_timing: timing(&inner),
        upstream_stamps: stamps(&inner, "", "inner"),
        ..served()
    };
    let hops = stamps(&outer, "cdn;received=1.000", "outer");
    assert_eq!(
        hops.split(", ").map(|hop| hop.split(';').next().unwrap()).collect::<Vec<_>>(),
        ["cdn", "outer", "inner"]
    );
    let account = Account::of(&outer);
    let parts: Vec<_> = account.waterfall().iter().map(|part| format!("{} {}", part.name, part.ms)).collect();
    let expected = "upload 1, link 8, up-upload 1, up-queue 700, up-link 1, engine-queue 20, engine-prefill 30, decode 100";
    assert_eq!((parts.join(", "), account.verdict().causes), (expected.into(), vec![Cause::GatewayQueue]));
}

#[test]
fn a_valid_traceparent_is_joined_and_any_other_starts_a_trace() {
    let valid = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
    let joined = TraceContext::new(Some(valid), 0.0);
    let header = String::from_utf8(joined.header().into()).unwrap();
    assert!(joined.sampled && header[..36] == valid[..36] && header != valid && header.ends_with("-01"));
    assert!(TraceContext::new(Some(&format!("01{}-more", &valid[2..])), 0.0).parent.is_some());
    let zeros = valid.replace("00f067aa0ba902b7", "0000000000000000");
    for bad in [
        &valid.to_uppercase(),
        &format!("ff{}", &valid[2..]),
        &format!("{valid}-more"),
        &zeros,
        &valid[..54],
        "",
    ] {
        let fresh = TraceContext::new(Some(bad), 0.0);
        assert!(fresh.parent.is_none() && fresh.trace != joined.trace && !fresh.sampled, "{bad}");
    }
}

#[test]
fn a_huge_upstream_header_is_not_kept_whole() {
    let mut record = Record { upstream_timing: "db;dur=1,".repeat(5000), ..served() };
    let shown = timing(&record);
    record.trim();
    assert!(record.upstream_timing.capacity() <= 2048 && timing(&record) == shown);
}

/// Text near enough to a timing header to get past the first checks.
const NEAR: &str = r#"((up-){0,2}(upload|ttft|total|replica|engine-queue|stall|é)|;dur=|;desc=|[0-9]{1,12}|-1|e99|NaN|[",;= \\\r\n.]){0,60}"#;

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn phases_sum_to_the_first_token_in_any_order(steps in prop::collection::vec((0..9usize, 0..90_000u64), 0..20), answered: bool) {
        let mut record = Record { timeline: Timeline::starting(Instant::now()), ..served() };
        for (step, micros) in steps {
            // Moving the start back is how time passes here.
            record.timeline.start -= Duration::from_micros(micros);
            match Phase::ALL.get(step) {
                Some(phase) => record.timeline.enter(*phase),
                None => drop(record.timeline.fail_attempt()),
            }
        }
        if answered {
            record.timeline.mark_first_token();
            record.timeline.start -= ms(7);
        }
        record.timeline.end();
        let account = Account::of(&record);
        let printed = |name: &str| account.timing.ms(name).map_or(0, |ms| (ms * 1e3).round() as u64);
        let sum: u64 = Phase::ALL.iter().map(|phase| printed(phase.name())).sum();
        prop_assert_eq!(sum, printed(if answered { "ttft" } else { "total" }));
        let drawn: f64 = account.waterfall().iter().map(|part| part.ms).sum();
        prop_assert!((drawn - account.timing.ms("total").unwrap()).abs() < 0.01);
    }

    #[test]
    fn no_header_panics_or_breaks_out_of_ours(text in prop_oneof![NEAR, "(?s).{0,80}"]) {
        let record = Record {
            client_start: parse_request_start(&text),
            trace: TraceContext::new(Some(&text), 1.0),
            upstream_timing: text.clone(),
            upstream_stamps: text.clone(),
            ..served()
        };
        let (timing, stamps) = (timing(&record), stamps(&record, &text, "me"));
        prop_assert!(timing.bytes().chain(stamps.bytes()).all(|byte| (b' '..=b'~').contains(&byte)));
        prop_assert_eq!(Account::of(&record).timing.ms("ttft"), Some(54.0));
        let client = ClientView { first_token_ms: 80.0, total_ms: 90.0, events: 9, bunches: 1, ..Default::default() };
        for account in [Account::of(&record), Account { timing: Timing::parse(&text), client: Some(client), ..Default::default() }] {
            prop_assert!(account.waterfall().iter().all(|part| part.ms >= 0.0 && part.start_ms.is_finite()));
            prop_assert!(!account.verdict().sentence.contains(char::is_control));
        }
    }
}
