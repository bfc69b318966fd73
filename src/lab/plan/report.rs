//! A plan's findings. This is also the JSON: a field may be added within a version, but not changed.

use serde::Serialize;

use super::change::{Change, Resource};
use crate::lab::replay::TrialScore;

pub(super) const FORMAT: &str = "hopwise-plan";
pub(super) const VERSION: u32 = 1;

/// Below this gain from doubling it, a resource is not the limit: seeds alone move capacity as much.
const LEAST_GAIN: f64 = 0.08;

#[derive(Debug, Serialize)]
pub(super) struct Report {
    pub format: &'static str,
    pub version: u32,
    pub settings: Settings,
    pub replicas: Estimate,
    /// Of the fleet that was asked about, or else of the one that is needed.
    pub capacity: Capacity,
    pub limit: Option<Resource>,
    pub limits: Vec<Limit>,
    /// The first is the fleet as it is.
    pub options: Vec<Choice>,
    pub by_replicas: Vec<Point>,
    pub by_load: Vec<Point>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize)]
pub(super) struct Settings {
    pub traffic: String,
    pub profile: String,
    /// How far the profile's speeds may be off, as a share.
    pub profile_doubt: f64,
    /// Of every load in the report.
    pub unit: &'static str,
    pub present_load: f64,
    pub growth: f64,
    pub planned_load: f64,
    /// Some requests were judged by targets of their own, in place of the next two.
    pub recorded_targets: bool,
    pub ttft_ms: f64,
    pub tpot_ms: f64,
    pub objective: f64,
    pub seeds: u32,
    pub replica_hour_price: Option<f64>,
}

/// The median over the seeds, and the range over them and over the doubt in the profile. An end that lies
/// outside the search is absent.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub(super) struct Estimate {
    pub value: f64,
    pub low: Option<f64>,
    pub high: Option<f64>,
}

#[derive(Debug, Serialize)]
pub(super) struct Capacity {
    pub replicas: u32,
    pub load: Option<Estimate>,
}

#[derive(Debug, Serialize)]
pub(super) struct Limit {
    pub resource: Resource,
    /// The share by which capacity grows with twice as much of it.
    pub gain: Option<f64>,
}

#[derive(Debug, Serialize)]
pub(super) struct Choice {
    pub change: Change,
    /// Absent if no fleet within the search keeps the objective.
    pub fleet: Option<Fleet>,
}

#[derive(Debug, Serialize)]
pub(super) struct Fleet {
    pub replicas: u32,
    pub prefill_replicas: u32,
    /// At the planned load.
    #[serde(flatten)]
    pub score: TrialScore,
    pub capacity: Option<f64>,
    pub cost_per_request: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(super) struct Point {
    pub replicas: u32,
    pub load: f64,
    #[serde(flatten)]
    pub score: TrialScore,
}

impl Estimate {
    /// From what each seed found, and what a faster and a slower profile did. A search that found nothing
    /// counts as the highest if `missing_is_high`, and otherwise as the lowest.
    pub fn of(seeds: &[Option<f64>], doubted: &[Option<f64>], missing_is_high: bool) -> Option<Self> {
        let missing = if missing_is_high { f64::INFINITY } else { f64::NEG_INFINITY };
        let sorted = |values: &[Option<f64>]| {
            let mut values: Vec<f64> = values.iter().map(|value| value.unwrap_or(missing)).collect();
            values.sort_by(f64::total_cmp);
            values
        };
        let finite = |value: Option<&f64>| value.copied().filter(|value| value.is_finite());
        let all = sorted(&[seeds, doubted].concat());
        let value = finite(sorted(seeds).get(seeds.len() / 2))?;
        Some(Self { value, low: finite(all.first()), high: finite(all.last()) })
    }
}

impl Limit {
    pub fn tightest(limits: &[Self]) -> Option<Resource> {
        let gains = limits.iter().filter_map(|limit| Some((limit.gain?, limit.resource)));
        let (gain, resource) = gains.max_by(|a, b| a.0.total_cmp(&b.0))?;
        (gain >= LEAST_GAIN).then_some(resource)
    }
}
