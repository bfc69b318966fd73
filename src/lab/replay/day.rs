//! `hopwise replay --autoscale`: a day's rise and fall of traffic, under each rule for the fleet's size.

use std::f64::consts::TAU;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use serde::Serialize;

use super::args::{Args, MAX_REQUESTS};
use super::autoscale::{Autoscaler, Bill, Rule};
use super::score::Score;
use super::traffic::Traffic;
use super::{Setup, world};
use crate::lab::workload::{Request, Yardstick, trace};

/// The rate at night, as a share of that at noon.
const NIGHT: f64 = 0.15;

#[derive(Debug, Serialize)]
pub(super) struct Row {
    autoscale: String,
    rate: f64,
    pub requests: Score,
    #[serde(flatten)]
    pub bill: Bill,
}

pub(super) fn run(args: &Args, setup: &Setup) -> anyhow::Result<ExitCode> {
    for rule in &args.autoscale {
        let fits = !matches!(rule, Rule::Fixed(count) if *count > args.replicas.into());
        ensure!(fits, "{rule} is more than --replicas, which is {}", args.replicas);
    }
    let expected =
        args.rate.iter().copied().fold(0.0, f64::max) * args.day.as_secs_f64() * NIGHT.midpoint(1.0);
    ensure!(
        expected <= MAX_REQUESTS as f64,
        "that day has {expected:.0} requests, and the most is {MAX_REQUESTS}; lower --rate or --day"
    );
    let recorded = args.trace.as_deref().map(|path| trace::read(path, trace::BLOCK_TOKENS)).transpose()?;
    let mut out = std::io::stdout().lock();
    if !args.json {
        let [day, startup] = [args.day, setup.startup].map(humantime::format_duration);
        writeln!(
            out,
            "Simulated: a day of {day} on up to {} replicas that start in {startup}.\n",
            args.replicas
        )?;
        writeln!(
            out,
            "autoscale          peak rate  on time  refused  replica-hours  most replicas  starts"
        )?;
    }
    for &rate in &args.rate {
        let times = arrivals(rate, args.day, setup.seed);
        let requests = match &recorded {
            Some(recorded) => repeated(recorded, times.len()),
            None => args.workload.requests(times.len(), setup.seed),
        };
        let traffic = traffic(requests, times);
        for &rule in &args.autoscale {
            let row = play(setup, &traffic, rule, rate);
            writeln!(out, "{}", if args.json { serde_json::to_string(&row)? } else { row.line() })?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// The whole day counts, with no warm-up.
pub(super) fn play(setup: &Setup, traffic: &Traffic, rule: Rule, rate: f64) -> Row {
    let mut autoscaler = Autoscaler::new(rule, setup);
    let outcomes = world::play_scaled(setup, traffic, &mut autoscaler);
    let requests = Score::new(&Yardstick { warm_up: 0.0, ..setup.yardstick }, &outcomes, 0);
    Row { autoscale: rule.to_string(), rate, requests, bill: autoscaler.bill }
}

/// Independent arrivals whose rate follows a cosine from night to a `peak` at noon and back.
pub(super) fn arrivals(peak: f64, day: Duration, seed: u64) -> Vec<Duration> {
    let mut random = fastrand::Rng::with_seed(seed ^ 0xda11);
    let (mut times, mut now) = (Vec::new(), 0.0);
    loop {
        now -= (1.0 - random.f64()).ln() / peak;
        if now >= day.as_secs_f64() {
            return times;
        }
        let height = (1.0 - (TAU * now / day.as_secs_f64()).cos()) / 2.0;
        if random.f64() < NIGHT + (1.0 - NIGHT) * height {
            times.push(Duration::from_secs_f64(now));
        }
    }
}

pub(super) fn traffic(mut requests: Vec<Request>, times: Vec<Duration>) -> Traffic {
    for (request, time) in requests.iter_mut().zip(times) {
        request.arrival = time;
        request.tenant = 0;
    }
    Traffic { requests, ..Traffic::default() }
}

/// A trace over and over. No round shares a prefix with another.
fn repeated(recorded: &[Request], count: usize) -> Vec<Request> {
    let mut requests: Vec<_> = recorded.iter().cycle().take(count).cloned().collect();
    for (at, request) in requests.iter_mut().enumerate() {
        let scope = ((at / recorded.len()) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        for segment in &mut request.prompt {
            segment.id ^= scope;
        }
    }
    requests
}

impl Row {
    fn line(&self) -> String {
        let Bill { replica_hours, most_replicas, starts } = self.bill;
        let [on_time, refused] = [self.requests.on_time, self.requests.refused].map(|share| 100.0 * share);
        format!(
            "{:<18} {:>9} {on_time:>7.1}% {refused:>7.1}% {replica_hours:>14.1} {most_replicas:>14} {starts:>7}",
            self.autoscale, self.rate
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lab::sim::engine::{Profile, Spec};
    use crate::lab::workload::Builtin;

    #[test]
    fn following_the_gauge_is_on_time_for_less_than_a_fixed_fleet() {
        let spec = Spec { block_tokens: 512, ..Profile::Qwen32bRtx6000.spec() };
        let (yardstick, startup) = (Yardstick::for_engine(spec), Duration::from_secs(60));
        let setup =
            Setup { engines: vec![spec; 8], yardstick, startup, tokens_per_event: 4, ..Setup::default() };
        let times = arrivals(4.0, 20 * startup, 1);
        let traffic = traffic(Builtin::Unique.requests(times.len(), 1), times);
        let [wanted, fixed] = [Rule::Wanted, Rule::Fixed(3)].map(|rule| play(&setup, &traffic, rule, 4.0));
        assert!(wanted.requests.on_time >= 0.95, "{wanted:?}");
        // Three are too few at noon, so a fixed fleet needs four.
        assert!(fixed.requests.on_time < 0.95, "{fixed:?}");
        assert!(wanted.bill.replica_hours < fixed.bill.replica_hours * 4.0 / 3.0, "{wanted:?}");
        assert!(wanted.bill.starts <= wanted.bill.most_replicas, "it flaps: {wanted:?}");
    }

    #[test]
    fn noon_is_busier_than_night() {
        let times = arrivals(10.0, Duration::from_secs(2400), 1);
        let within =
            |from: u64| times.iter().filter(|time| (from..from + 100).contains(&time.as_secs())).count();
        assert!((120..200).contains(&within(0)) && (900..1100).contains(&within(1150)));
    }

    #[test]
    fn rules_are_read_or_refused() {
        assert_eq!("queue:0.5:10m".parse(), Ok(Rule::Queue(0.5, Duration::from_secs(600))));
        for bad in ["", "fixed", "fixed:0", "queue:0", "queue:nan", "queue:1:soon", "wanted:1"] {
            assert!(bad.parse::<Rule>().is_err(), "{bad}");
        }
    }
}
