//! Checks that a profile learned at half load behaves like the engine that it was learned from.

use std::time::Duration;

use clap::ValueEnum;

use super::score::Score;
use super::traffic::Traffic;
use super::{Setup, world};
use crate::lab::sim::engine::{Profile, Spec};
use crate::lab::workload::{Arrivals, Builtin, Yardstick};

fn traffic(rate: f64, seed: u64) -> Traffic {
    let mut requests = Builtin::Chat.requests(400, seed);
    Arrivals::Poisson.apply(&mut requests, rate, seed);
    Traffic { requests, ..Traffic::default() }
}

fn setup(engine: Profile, judged_as: Profile) -> Setup {
    let engines = vec![Spec { block_tokens: 64, ..engine.spec() }];
    Setup { engines, yardstick: Yardstick::for_engine(judged_as.spec()), ..Setup::default() }
}

/// The highest rate at which nine requests in ten are on time, to within 3%.
fn capacity(setup: &Setup, mut low: f64, mut high: f64) -> f64 {
    while high > 1.03 * low {
        let rate = (low * high).sqrt();
        let score = Score::new(&setup.yardstick, &world::play(setup, &traffic(rate, 1)), 0);
        if score.on_time >= 0.9 { low = rate } else { high = rate }
    }
    low
}

fn check(profile: Profile) -> bool {
    let real = setup(profile, profile);
    let expected = capacity(&real, 0.5, 128.0);
    let learned = world::learn_profile(&real, &traffic(expected / 2.0, 2));
    let predicted = capacity(&setup(Profile::Learned(learned), profile), expected / 1.5, expected * 1.5);
    println!("{profile:?}: {expected:.2} a second, and {predicted:.2} from {learned:?}");
    (predicted / expected - 1.0).abs() < 0.15
}

#[test]
fn a_profile_learned_at_half_load_has_its_engines_capacity() {
    assert!(check(Profile::Reference));
}

#[test]
fn time_on_the_network_is_not_taken_for_the_engines() {
    for (profile, rate) in [(Profile::Reference, 10.0), (Profile::Moe, 3.0)] {
        let far = Setup { jitter: Duration::from_millis(10), ..setup(profile, profile) };
        let learned = world::learn_profile(&far, &traffic(rate, 2)).prefill.step;
        let error = learned - profile.spec().cost.prefill_step;
        assert!(error.abs() < 0.004, "{profile:?} has a step of {learned} s");
    }
}

#[test]
fn several_tokens_in_an_event_are_not_taken_for_a_slow_step() {
    let setup = Setup { tokens_per_event: 4, ..setup(Profile::Reference, Profile::Reference) };
    let decode = world::learn_profile(&setup, &traffic(10.0, 2)).decode;
    let learned = Profile::Learned(crate::schedule::HardwareProfile { decode, ..Default::default() });
    let [step, true_step] = [learned, Profile::Reference]
        .map(|profile| profile.spec().cost)
        .map(|cost| cost.whole_step(0, 64, 64.0 * cost.decode(2000)));
    assert!((step / true_step - 1.0).abs() < 0.1, "{decode:?}");
}

#[test]
#[ignore = "takes a minute in a debug build"]
fn every_built_in_profile_is_learned_at_half_load() {
    let missed: Vec<_> = Profile::value_variants().iter().filter(|profile| !check(**profile)).collect();
    assert!(missed.is_empty(), "{missed:?}");
}
