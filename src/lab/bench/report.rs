//! The results, as they are stored.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::figures::sorted;
use super::metric::number;
use crate::input::json;
use crate::lab::workload::file::read_text;

pub(super) const FORMAT: &str = "hopwise-bench";
/// Rises when a field goes or changes its meaning, not when one is added.
pub(super) const VERSION: u32 = 1;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct BenchReport {
    pub format: String,
    pub version: u32,
    pub hopwise: String,
    pub started: String,
    pub url: String,
    pub model: String,
    pub deadlines_sent: bool,
    #[serde(default)]
    pub session_ids_sent: bool,
    pub settings: Settings,
    pub capacity: Option<Capacity>,
    /// By rising load.
    pub points: Vec<Point>,
}

/// What two results must share to be comparable.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Settings {
    pub workload: String,
    pub arrivals: String,
    pub requests: Option<u32>,
    pub duration_s: Option<f64>,
    pub max_prompt_tokens: Option<u32>,
    pub max_output_tokens: Option<u32>,
    pub speed: f64,
    pub ttft_ms: f64,
    pub tpot_ms: f64,
    pub prefill_us_per_token: f64,
    pub profile: Option<String>,
    /// In a closed loop there is none, because no client hangs up.
    pub patience: Option<f64>,
    pub warm_up: f64,
    pub objective: f64,
    /// These two are for a closed loop.
    pub length_scale: Option<f64>,
    pub max_pause_s: Option<f64>,
}

/// The two rates between which capacity lies. One is missing if no rate fell on that side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Capacity {
    pub met: Option<f64>,
    pub missed: Option<f64>,
}

/// All the runs at one level of load.
#[derive(Serialize, Deserialize)]
pub(super) struct Point {
    #[serde(flatten)]
    pub level: Level,
    pub summary: BTreeMap<String, Spread>,
    pub runs: Vec<Run>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Level {
    /// Requests a second, in an open loop.
    Rate(f64),
    /// Agents in a closed loop.
    Users(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Run {
    /// Those after the warm-up, which is all that any field but `timeline` covers.
    pub requests: usize,
    pub events: u64,
    pub metrics: BTreeMap<String, f64>,
    pub errors: BTreeMap<String, Errors>,
    pub kept_schedule: bool,
    pub warnings: Vec<String>,
    /// In milliseconds, for each percent from 0 to 100.
    pub ttft_percentiles: Vec<f64>,
    pub timeline: Vec<Slice>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Errors {
    pub count: usize,
    pub example: String,
}

/// The requests that arrived around one time.
#[derive(Serialize, Deserialize)]
pub(super) struct Slice {
    pub second: f64,
    pub requests: usize,
    pub served: usize,
    pub on_time: usize,
    pub ttft_p50: Option<f64>,
    pub ttft_p95: Option<f64>,
}

impl BenchReport {
    pub fn new(settings: Settings) -> Self {
        Self {
            format: FORMAT.to_owned(),
            version: VERSION,
            hopwise: env!("CARGO_PKG_VERSION").to_owned(),
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            settings,
            ..Self::default()
        }
    }

    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let text = read_text(path)?;
            let json: Value = json::object(&text)?;
            ensure!(json["format"] == FORMAT, "it was not written by `hopwise bench --json`");
            ensure!(json["version"] == VERSION, "it has format version {}, not {VERSION}", json["version"]);
            Ok(json::object(&text)?)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn add(&mut self, point: Point) {
        let place = self.points.partition_point(|other| other.level.value() <= point.level.value());
        self.points.insert(place, point);
    }

    pub fn is_closed_loop(&self) -> bool {
        self.points.iter().any(|point| matches!(point.level, Level::Users(_)))
    }
}

impl Level {
    pub fn value(self) -> f64 {
        match self {
            Self::Rate(rate) => rate,
            Self::Users(users) => users.into(),
        }
    }
}

impl fmt::Display for Level {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rate(rate) => write!(out, "{} requests/s", number(*rate)),
            Self::Users(1) => write!(out, "1 user"),
            Self::Users(users) => write!(out, "{users} users"),
        }
    }
}

impl Point {
    pub fn new(level: Level, runs: Vec<Run>) -> Self {
        let keys: BTreeSet<&String> = runs.iter().flat_map(|run| run.metrics.keys()).collect();
        let spread = |key: &String| {
            let values = sorted(runs.iter().filter_map(|run| run.metrics.get(key).copied()));
            let last = values.len() - 1;
            let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
            (key.clone(), Spread { median, min: values[0], max: values[last] })
        };
        Self { level, summary: keys.into_iter().map(spread).collect(), runs }
    }

    pub fn median(&self, key: &str) -> Option<f64> {
        self.summary.get(key).map(|spread| spread.median)
    }
}

#[cfg(test)]
impl Point {
    /// A run for each value of one metric.
    pub fn of(rate: f64, key: &str, values: &[f64]) -> Self {
        let run = |value: &f64| Run {
            metrics: [(key.to_owned(), *value)].into(),
            kept_schedule: true,
            ..Run::default()
        };
        Self::new(Level::Rate(rate), values.iter().map(run).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_give_a_median_and_a_range() {
        assert_eq!(
            Point::of(1.0, "a", &[9.0, 1.0, 2.0]).summary["a"],
            Spread { median: 2.0, min: 1.0, max: 9.0 }
        );
        assert_eq!(Point::of(1.0, "a", &[1.0, 2.0]).median("a"), Some(1.5));
    }

    #[test]
    fn a_result_stored_by_the_first_release_still_opens() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, include_str!("version-1.json")).unwrap();
        let report = BenchReport::read(file.path()).unwrap();
        assert_eq!(
            (report.points[0].level, report.points[0].median("on_time")),
            (Level::Rate(2.0), Some(1.0))
        );
        let today = crate::lab::bench::tests::args("url --requests 2 --max-output-tokens 2");
        let today = crate::lab::bench::plan::Plan::new(&today).unwrap().settings();
        assert_eq!(serde_json::to_value(report.settings).unwrap(), serde_json::to_value(today).unwrap());
    }

    #[test]
    fn a_damaged_result_is_an_error_that_names_the_key() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = include_str!("version-1.json").replace(r#""events":"#, r#""events":-"#);
        std::fs::write(&file, text).unwrap();
        let error = format!("{:#}", BenchReport::read(file.path()).err().unwrap());
        assert!(
            error.ends_with("line 1: points[0].runs[0].events: expected a whole number from 0 up"),
            "{error}"
        );
    }

    #[test]
    fn another_version_is_refused() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, r#"{"format":"hopwise-bench","version":2}"#).unwrap();
        assert!(format!("{:#}", BenchReport::read(file.path()).err().unwrap()).contains("format version 2"));
    }
}
