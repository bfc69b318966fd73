//! Regression tests for the scheduler's policy. They assert shares, never wall time.

use super::score::{AgentScore, RequestResult, Score};
use super::traffic::{Agents, Traffic};
use super::*;
use crate::lab::sim::engine::Profile;
use crate::lab::workload::sessions::{self, Rules};
use crate::lab::workload::{Arrivals, Builtin, Request, as_tenants};
use crate::schedule::Mechanism;

/// Half the reference fleet, to keep a debug build quick.
fn fleet() -> Setup {
    let mut setup = Setup::default();
    setup.engines.truncate(4);
    for spec in &mut setup.engines {
        spec.block_tokens = 256;
    }
    setup
}

fn load(workload: Builtin, rate: f64, seconds: f64) -> Vec<Request> {
    let mut requests = workload.requests((rate * seconds) as usize, 1);
    Arrivals::Poisson.apply(&mut requests, rate, 1);
    requests
}

fn play(setup: &Setup, requests: &[Request]) -> Vec<RequestResult> {
    world::play(setup, &Traffic { requests: requests.to_vec(), ..Traffic::default() })
}

/// Two engines, each with room for about seven agents.
fn agents_fleet() -> Setup {
    let spec = Spec { block_tokens: 512, ..Profile::Moe.spec() };
    Setup { engines: vec![spec; 2], deadlines: false, tokens_per_event: 8, ..Setup::default() }
}

fn agents(setup: &Setup, users: usize, slowdown: f64) -> AgentScore {
    let rules = Rules::default().lasting(Duration::from_secs(750));
    let agents = Agents { sessions: sessions::builtin(1).into(), users, rules, slowdown };
    let mut setup = Setup { yardstick: setup.yardstick.slowed(slowdown), ..setup.clone() };
    setup.slow_down(usize::MAX, slowdown);
    let traffic = Traffic { agents: Some(agents), ..Traffic::default() };
    let outcomes = world::play(&setup, &traffic);
    AgentScore::new(&setup.yardstick, traffic.agents.as_ref().unwrap(), &outcomes)
}

fn score(setup: &Setup, requests: &[Request]) -> Score {
    Score::new(&setup.yardstick, &play(setup, requests), 0)
}

fn baseline(setup: &Setup, requests: &[Request]) -> Score {
    score(&Setup { policy: Policy::LeastConnections, ..setup.clone() }, requests)
}

#[test]
fn a_run_is_repeatable() {
    let (setup, requests) = (Setup { gateways: 2, ..fleet() }, load(Builtin::Agent, 30.0, 3.0));
    assert_eq!(play(&setup, &requests), play(&setup, &requests));
}

#[test]
fn light_load_is_on_time_and_predicted_well() {
    for workload in [Builtin::Chat, Builtin::Agent, Builtin::Rag, Builtin::Unique] {
        let score = score(&fleet(), &load(workload, 3.0, 50.0));
        assert!(score.on_time == 1.0 && score.prediction_error.unwrap() < 0.2, "{workload:?}: {score:?}");
    }
}

#[test]
fn affinity_serves_a_load_that_least_connections_cannot() {
    let (setup, requests) = (fleet(), load(Builtin::Agent, 19.0, 30.0));
    let (ours, theirs) = (score(&setup, &requests), baseline(&setup, &requests));
    assert!(ours.on_time > 0.95 && theirs.on_time < 0.7, "{ours:?} {theirs:?}");
    assert!(ours.hit_rate > theirs.hit_rate + 0.05, "{ours:?} {theirs:?}");
}

#[test]
fn overload_refuses_the_excess_and_serves_the_rest_on_time() {
    let [full, over] = [50.0, 75.0].map(|rate| score(&fleet(), &load(Builtin::Unique, rate, 14.0)));
    assert!(full.on_time > 0.9 && over.served_on_time > 0.95, "{full:?} {over:?}");
    assert!(75.0 * over.on_time >= 50.0 * full.on_time, "{full:?} {over:?}");
}

#[test]
fn slow_replicas_get_less_work() {
    let mut setup = fleet();
    setup.slow_down(2, 2.0);
    let requests = load(Builtin::Unique, 34.0, 20.0);
    let round_robin = score(&Setup { policy: Policy::RoundRobin, ..setup.clone() }, &requests);
    let ours = score(&setup, &requests);
    assert!(ours.on_time > 0.95 && round_robin.on_time < 0.7, "{ours:?} {round_robin:?}");
}

#[test]
fn the_policy_holds_with_less_to_go_on() {
    let requests = load(Builtin::Rag, 18.0, 20.0);
    let setups = [
        Setup { deadlines: false, ..fleet() },
        Setup { streamed: false, ..fleet() },
        Setup { reports: false, cached_counts: CachedCounts::Absent, ..fleet() },
        Setup { tokens_per_event: 16, ..fleet() },
        Setup { gateways: 2, ..fleet() },
    ];
    let informed = score(&fleet(), &requests);
    for setup in setups {
        let score = score(&setup, &requests);
        assert!(score.on_time > 0.95 && score.hit_rate > informed.hit_rate - 0.04, "{setup:?}: {score:?}");
    }
}

#[test]
fn a_slower_fleet_with_a_smaller_cache_needs_no_settings() {
    let mut setup = fleet();
    setup.slow_down(4, 5.0);
    setup.yardstick = setup.yardstick.slowed(5.0);
    for spec in &mut setup.engines {
        spec.cache_tokens /= 4;
    }
    let requests = load(Builtin::Rag, 4.0, 100.0);
    let (ours, theirs) = (score(&setup, &requests), baseline(&setup, &requests));
    assert!(ours.on_time > 0.95 && ours.hit_rate > theirs.hit_rate + 0.05, "{ours:?} {theirs:?}");
}

#[test]
fn a_tenant_inside_its_share_is_on_time_during_a_flood() {
    let mut setup = fleet();
    setup.engines.truncate(2);
    let requests = as_tenants([load(Builtin::Chat, 8.0, 12.0), load(Builtin::Unique, 250.0, 12.0)]);
    let score = score(&setup, &requests);
    assert!(score.on_time >= 0.95, "{score:?}");
}

#[test]
fn a_disaggregated_pool_keeps_prefill_out_of_the_token_gap() {
    let requests = load(Builtin::Unique, 35.0, 10.0);
    let (split, mixed) =
        (score(&Setup { prefill_engines: 3, ..fleet() }, &requests), score(&fleet(), &requests));
    assert!(split.on_time > 0.95 && split.token_gap < mixed.token_gap, "{split:?} {mixed:?}");
}

#[test]
fn agents_that_outgrow_the_caches_meet_no_cliff() {
    let unheld = agents(
        &Setup { mechanisms: Mechanisms::default().without(Mechanism::Hold), ..agents_fleet() },
        30,
        1.0,
    );
    let cases = [
        (agents_fleet(), 1.0),
        (agents_fleet(), 0.1),
        (Setup { gateways: 2, ..agents_fleet() }, 1.0),
        (Setup { ranks: 2, ..agents_fleet() }, 1.0),
        (Setup { reports: false, cached_counts: CachedCounts::Absent, ..agents_fleet() }, 1.0),
    ];
    for (setup, slowdown) in cases {
        let held = agents(&setup, 30, slowdown);
        assert!(held.on_time_per_minute > 2.0 * unheld.on_time_per_minute, "{setup:?}: {held:?} {unheld:?}");
        assert!(held.turns_per_minute > unheld.turns_per_minute, "{setup:?}: {held:?} {unheld:?}");
        assert!(held.longest_wait < 330.0, "{setup:?}: {held:?}");
    }
}

#[test]
fn a_host_tier_that_no_metric_shows_is_used() {
    let mut setup = agents_fleet();
    for spec in &mut setup.engines {
        spec.host_tokens = 2_100_000;
    }
    let (ours, sticky) =
        (agents(&setup, 30, 1.0), agents(&Setup { policy: Policy::Sticky, ..setup }, 30, 1.0));
    assert!(
        ours.held == 0.0 && ours.on_time_per_minute > 0.95 * sticky.on_time_per_minute,
        "{ours:?} {sticky:?}"
    );
}

#[test]
fn the_cache_aware_baselines_keep_more_prefixes_than_least_connections() {
    let hit_rate = |policy| agents(&Setup { policy, ..agents_fleet() }, 10, 1.0).hit_rate;
    let blind = hit_rate(Policy::LeastConnections);
    assert!(hit_rate(Policy::Sticky) > blind && hit_rate(Policy::Lmetric) > blind);
}
