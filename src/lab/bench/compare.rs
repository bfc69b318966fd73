//! `hopwise bench compare`: is a new result acceptable beside an old one?

use std::path::PathBuf;
use std::process::ExitCode;

use anstream::eprintln;
use anyhow::{bail, ensure};

use super::metric::{Better, CAPACITY, METRICS, Metric};
use super::report::BenchReport;
use super::text;

/// Apart from 1, an error, and 2, a bad command line.
const EXCEEDED: u8 = 3;
const DEFAULT_LIMITS: [&str; 6] = [
    "on_time=0.02",
    "failed=0.01",
    "ttft_p95=10%",
    "tpot_p95=10%",
    "capacity=5%",
    "turns_on_time_per_minute=5%",
];

#[derive(clap::Args)]
#[group(id = "compare")]
pub(super) struct Args {
    /// A file written by --json
    baseline: PathBuf,
    /// The result to judge
    candidate: PathBuf,
    /// How much worse a figure may be: in its own unit, or as a percentage of the baseline [default:
    /// on_time=0.02 failed=0.01 ttft_p95=10% tpot_p95=10% capacity=5% turns_on_time_per_minute=5%]
    #[arg(long, value_name = "FIGURE=AMOUNT", value_parser = Limit::parse)]
    limit: Vec<Limit>,
}

pub(super) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let (baseline, candidate) = (BenchReport::read(&args.baseline)?, BenchReport::read(&args.candidate)?);
    let checks = compare(&baseline, &candidate, &args.limit)?;
    let mut rows = vec![["", "baseline", "candidate", "worst allowed", ""].map(String::from).to_vec()];
    rows.extend(checks.iter().map(Check::row));
    text::print(&text::table(&rows));
    for (name, report) in [("baseline", &baseline), ("candidate", &candidate)] {
        if report.points.iter().flat_map(|point| &point.runs).any(|run| !run.kept_schedule) {
            eprintln!("warning: the generator did not keep its schedule in the {name}");
        }
    }
    let exceeded = checks.iter().filter(|check| !check.passed()).count();
    text::print(&format!("\n{exceeded} of {} limits exceeded\n", checks.len()));
    Ok(if exceeded == 0 { ExitCode::SUCCESS } else { ExitCode::from(EXCEEDED) })
}

fn compare(baseline: &BenchReport, candidate: &BenchReport, asked: &[Limit]) -> anyhow::Result<Vec<Check>> {
    let (old, new) = (serde_json::to_value(&baseline.settings)?, serde_json::to_value(&candidate.settings)?);
    if let Some((name, value)) =
        old.as_object().into_iter().flatten().find(|(name, value)| new[name] != **value)
    {
        bail!("the results cannot be compared: {name} is {value} in one and {} in the other", new[name]);
    }
    let defaults: Vec<_> = DEFAULT_LIMITS.into_iter().flat_map(Limit::parse).collect();
    let mut checks = Vec::new();
    for limit in if asked.is_empty() { &defaults } else { asked } {
        let before = checks.len();
        let Metric { key, label, .. } = *limit.metric;
        let mut check = |title, baseline: Option<f64>, candidate| {
            checks.extend(baseline.map(|baseline| Check { title, limit: *limit, baseline, candidate }));
        };
        if key == CAPACITY.key {
            let met = |report: &BenchReport| report.capacity?.met;
            check(label.to_owned(), met(baseline), met(candidate));
        }
        for old in &baseline.points {
            if let Some(new) = candidate.points.iter().find(|new| new.level == old.level) {
                check(format!("{label} at {}", old.level), old.median(key), new.median(key));
            }
        }
        ensure!(
            asked.is_empty() || checks.len() > before,
            "the baseline has no {key} at a rate or number of users that both results have"
        );
    }
    ensure!(!checks.is_empty(), "the results have no rate or number of users in common");
    Ok(checks)
}

#[derive(Clone, Copy)]
struct Limit {
    metric: &'static Metric,
    amount: f64,
    relative: bool,
}

impl Limit {
    fn parse(text: &str) -> Result<Self, String> {
        let (key, amount) = text.split_once('=').ok_or("write it as ttft_p95=10% or on_time=0.02")?;
        let all = || METRICS.iter().chain([&CAPACITY]);
        let metric = all().find(|metric| metric.key == key).ok_or_else(|| {
            format!("the figures are {}", all().map(|metric| metric.key).collect::<Vec<_>>().join(", "))
        })?;
        let (amount, relative) = amount.strip_suffix('%').map_or((amount, false), |percent| (percent, true));
        let amount = amount.parse().ok().filter(|amount: &f64| amount.is_finite() && *amount >= 0.0);
        Ok(Self { metric, amount: amount.ok_or("the amount must be a number from 0 up")?, relative })
    }
}

struct Check {
    title: String,
    limit: Limit,
    baseline: f64,
    candidate: Option<f64>,
}

impl Check {
    fn worst_allowed(&self) -> f64 {
        let Limit { metric, amount, relative } = self.limit;
        let slack = if relative { self.baseline * amount / 100.0 } else { amount };
        if metric.better == Better::Higher { self.baseline - slack } else { self.baseline + slack }
    }

    /// A figure that the candidate lacks fails: it has no latency when every request failed.
    fn passed(&self) -> bool {
        let rounding = self.baseline.abs() * 1e-9;
        self.candidate.is_some_and(|value| match self.limit.metric.better {
            Better::Higher => value >= self.worst_allowed() - rounding,
            Better::Lower => value <= self.worst_allowed() + rounding,
        })
    }

    fn row(&self) -> Vec<String> {
        let show = |value| self.limit.metric.unit.show(value);
        vec![
            self.title.clone(),
            show(self.baseline),
            self.candidate.map_or("none".into(), show),
            show(self.worst_allowed()),
            if self.passed() { "ok" } else { "EXCEEDED" }.into(),
        ]
    }
}

#[cfg(test)]
mod tests {
    use super::super::report::Point;
    use super::*;

    fn report(rate: f64, key: &str, value: f64) -> BenchReport {
        BenchReport { points: vec![Point::of(rate, key, &[value])], ..BenchReport::default() }
    }

    fn passes(baseline: &BenchReport, candidate: &BenchReport, limit: &str) -> anyhow::Result<bool> {
        Ok(compare(baseline, candidate, &[Limit::parse(limit).unwrap()])?.iter().all(Check::passed))
    }

    #[test]
    fn a_limit_bounds_only_the_worse_direction() {
        for (key, amount, old, new, expected) in [
            ("on_time", "0.02", 0.95, 0.93, true),
            ("on_time", "0.02", 0.95, 0.92, false),
            ("on_time", "0", 0.5, 1.0, true),
            ("ttft_p95", "10%", 200.0, 220.0, true),
            ("ttft_p95", "10%", 200.0, 221.0, false),
            ("ttft_p95", "0", 200.0, 1.0, true),
        ] {
            let passed = passes(&report(1.0, key, old), &report(1.0, key, new), &format!("{key}={amount}"));
            assert_eq!(passed.unwrap(), expected, "{key} from {old} to {new}");
        }
    }

    #[test]
    fn nothing_passes_for_lack_of_figures() {
        let baseline = report(1.0, "ttft_p95", 1.0);
        assert!(!passes(&baseline, &report(1.0, "failed", 1.0), "ttft_p95=10%").unwrap());
        assert!(passes(&baseline, &baseline, "hit_rate=0").is_err());
        assert!(compare(&baseline, &report(2.0, "ttft_p95", 1.0), &[]).is_err());
    }

    #[test]
    fn different_workloads_are_not_compared() {
        let mut other = report(1.0, "on_time", 1.0);
        other.settings.workload = "rag".into();
        let error = passes(&report(1.0, "on_time", 1.0), &other, "on_time=0").unwrap_err();
        assert!(error.to_string().contains("workload"));
    }

    #[test]
    fn the_default_limits_are_valid() {
        assert!(DEFAULT_LIMITS.into_iter().all(|limit| Limit::parse(limit).is_ok()));
    }
}
