use super::*;

const BASELINE: bool = false;
const CANDIDATE: bool = true;

fn rollout(limits: &str) -> Rollout {
    Rollout::new(
        "m",
        toml::from_str(&format!("pool = 'b'\nweight = 0.25\nmin_samples = 20\n{limits}")).unwrap(),
    )
}

/// A request of a new conversation that takes `ms`, or fails if that is `None`.
fn sample(tenant: u64, ms: Option<u64>) -> Sample {
    let times = [ms.map(Duration::from_millis); 3];
    Sample { tenant, conversation: fastrand::u64(..), ended: Instant::now(), failed: ms.is_none(), times }
}

/// Sends `rounds` times each of the requests: a tenant, a side and how it goes.
fn feed(rollout: &Rollout, rounds: usize, requests: &[(u64, bool, Option<u64>)]) {
    for _ in 0..rounds {
        for &(tenant, side, ms) in requests {
            rollout.add(side, sample(tenant, ms));
        }
    }
}

fn is_rolled_back(rollout: &Rollout) -> bool {
    rollout.scorecard().rolled_back.is_some()
}

#[test]
fn a_slow_candidate_is_rolled_back_only_on_enough_samples() {
    let rollout = rollout("max_ttft_ratio = 1.5");
    feed(&rollout, 40, &[(1, BASELINE, Some(100))]);
    feed(&rollout, 19, &[(1, CANDIDATE, Some(200))]);
    assert_eq!(rollout.scorecard().weight, 0.25);
    feed(&rollout, 4, &[(1, CANDIDATE, Some(200))]);
    assert!(rollout.scorecard().rolled_back.unwrap().starts_with("max_ttft_ratio"));
    assert!(!rollout.takes(0));
    rollout.set_weight(0.5);
    assert_eq!((rollout.scorecard().rolled_back, rollout.scorecard().candidate.samples), (None, 0));
}

#[test]
fn errors_count_only_beyond_the_baselines_and_nothing_promotes() {
    let rollout = rollout("max_error_rate = 0.1");
    let both = [(1, BASELINE, None), (1, BASELINE, Some(10)), (1, CANDIDATE, None), (1, CANDIDATE, Some(1))];
    feed(&rollout, 50, &both);
    assert_eq!(rollout.scorecard().weight, 0.25);
    feed(&rollout, 60, &[(1, CANDIDATE, None)]);
    assert_eq!(rollout.scorecard().weight, 0.0);
}

#[test]
fn one_tenant_cannot_condemn_a_candidate_that_serves_another_well() {
    let attacks: [&[_]; 4] = [
        &[(1, CANDIDATE, None)],
        &[(1, CANDIDATE, Some(9000))],
        &[(1, CANDIDATE, Some(9000)), (1, BASELINE, Some(1))],
        &[(1, BASELINE, Some(1))],
    ];
    for attack in attacks {
        let rollout = rollout("max_error_rate = 0.1\nmax_ttft_ratio = 1.5");
        feed(&rollout, 25, &[(2, BASELINE, Some(100)), (2, CANDIDATE, Some(100))]);
        feed(&rollout, 3 * WINDOW, attack);
        assert!(!is_rolled_back(&rollout), "{attack:?}");
    }
}

#[test]
fn one_tenant_cannot_hide_what_the_candidate_does_to_others() {
    let covers = [(1, CANDIDATE, Some(100)), (1, BASELINE, None), (1, BASELINE, Some(9000))];
    for (cover, trouble) in covers.into_iter().flat_map(|cover| [(cover, None), (cover, Some(900))]) {
        let rollout = rollout("max_error_rate = 0.1\nmax_ttft_ratio = 1.5");
        for _ in 0..25 {
            for tenant in [2, 3] {
                feed(&rollout, 1, &[(tenant, BASELINE, Some(100)), (tenant, CANDIDATE, trouble)]);
            }
            feed(&rollout, 100, &[cover]);
        }
        assert!(is_rolled_back(&rollout), "{cover:?} hid {trouble:?}");
    }
}

#[test]
fn a_flood_of_answers_does_not_drown_out_the_only_other_tenants_failures() {
    let rollout = rollout("max_error_rate = 0.1");
    for _ in 0..25 {
        feed(&rollout, 100, &[(1, CANDIDATE, Some(100))]);
        feed(&rollout, 1, &[(2, BASELINE, Some(100)), (2, CANDIDATE, None)]);
    }
    assert!(is_rolled_back(&rollout));
}

#[test]
fn a_candidate_that_breaks_is_rolled_back_though_only_one_tenant_is_there_to_see_it() {
    let rollout = rollout("max_error_rate = 0.1");
    feed(&rollout, 25, &[(2, CANDIDATE, Some(100)), (1, CANDIDATE, Some(100))]);
    feed(&rollout, 25, &[(2, CANDIDATE, None), (2, BASELINE, Some(100))]);
    assert!(is_rolled_back(&rollout));
}

#[test]
fn a_conversation_that_always_fails_counts_once() {
    let rollout = rollout("max_error_rate = 0.1");
    feed(&rollout, 25, &[(1, CANDIDATE, Some(100))]);
    for _ in 0..100 {
        rollout.add(CANDIDATE, Sample { conversation: 7, ..sample(1, None) });
    }
    assert_eq!((is_rolled_back(&rollout), rollout.scorecard().candidate.samples), (false, 26));
}
