//! Reads what an engine says of its own load and cache, rank by rank.

use std::collections::BTreeMap;

use serde_json::Value;

use super::ranks::total;
use crate::engine::{Capacity, Gauges};
use crate::schedule::EngineLoad;

/// What one scrape says. Whatever is missing or absurd is `None`, and one that failed is the default.
#[derive(Clone, Debug, Default)]
pub struct Scrape {
    /// By the number that the engine gives each rank, which is 0 if it gives none.
    pub loads: BTreeMap<u32, EngineLoad>,
    /// Whether the engine numbered them.
    pub numbered: bool,
    /// Of one rank.
    pub cache_tokens: Option<u64>,
    /// Changes when the engine restarts.
    pub started: Option<f64>,
    /// Whether any rank is asleep.
    pub asleep: Option<bool>,
}

/// A replica with more ranks is treated as having none, since addressing only some would leave the rest idle.
const MAX_RANKS: usize = 256;

impl Scrape {
    /// Reads Prometheus text.
    pub fn from_metrics(text: &str, gauges: &Gauges, rank_label: Option<&str>) -> Self {
        let page = Page::parse(text, rank_label);
        let [mut waiting, running, preemptions] =
            [gauges.waiting, gauges.running, gauges.preemptions].map(|keys| page.by_rank(keys, |a, b| a + b));
        for queue in gauges.also_waiting {
            for (rank, count) in page.by_rank(&[queue], |a, b| a + b) {
                *waiting.entry(rank).or_default() += count;
            }
        }
        let kv_usage = page.by_rank(gauges.kv_usage, f64::max);
        let sizes: Vec<_> = gauges.capacity.iter().map(|capacity| capacity.factors[0]).collect();
        let sizes = page.by_rank(&sizes, f64::min);

        let all = [&waiting, &running, &preemptions, &kv_usage, &sizes];
        let numbered = all.iter().any(|values| values.keys().any(Option::is_some));
        let mut loads = BTreeMap::new();
        for rank in all.iter().flat_map(|values| values.keys()).filter(|rank| rank.is_some() == numbered) {
            let load = EngineLoad {
                waiting: requests(waiting.get(rank).copied()),
                running: requests(running.get(rank).copied()),
                kv_usage: share(kv_usage.get(rank).copied()),
                preemptions: preemptions.get(rank).map(|count| *count as u64),
            };
            loads.insert(rank.unwrap_or(0), load);
        }
        let cache_tokens = gauges.capacity.iter().find_map(|capacity| page.capacity(capacity, loads.len()));
        let started = page.values("process_start_time_seconds").next().map(|(_, seconds)| seconds);
        let asleep = gauges.awake.as_ref().is_some_and(|awake| {
            page.values(awake.series)
                .any(|(sample, value)| sample.label(awake.label) == Some(awake.value) && value == 0.0)
        });
        Self { loads, numbered, cache_tokens: tokens(cache_tokens), started, asleep: Some(asleep) }.bounded()
    }

    /// Takes the ranks from SGLang's `/v1/loads`, which unlike its metrics has those of other nodes too.
    /// An answer that lists none changes nothing.
    pub fn with_loads(self, answer: &Value) -> Self {
        let (mut loads, mut cache_tokens) = (BTreeMap::new(), None);
        for entry in answer["loads"].as_array().into_iter().flatten() {
            // Some releases give `null` for the only rank.
            let Some(rank) = entry.get("dp_rank") else { continue };
            let Ok(rank) = u32::try_from(rank.as_u64().unwrap_or(0)) else { continue };
            let load = EngineLoad {
                waiting: requests(entry["num_waiting_reqs"].as_f64()),
                running: requests(entry["num_running_reqs"].as_f64()),
                kv_usage: share(entry["token_usage"].as_f64()),
                preemptions: self.loads.get(&rank).and_then(|load| load.preemptions),
            };
            loads.insert(rank, load);
            cache_tokens =
                cache_tokens.into_iter().chain(tokens(entry["max_total_num_tokens"].as_f64())).min();
        }
        if loads.is_empty() {
            return self;
        }
        Self { loads, numbered: true, cache_tokens: cache_tokens.or(self.cache_tokens), ..self }.bounded()
    }

    fn bounded(self) -> Self {
        if self.loads.len() <= MAX_RANKS {
            return self;
        }
        Self {
            loads: BTreeMap::from([(0, total(self.loads.values()))]),
            cache_tokens: self.cache_tokens.map(|each| each.saturating_mul(self.loads.len() as u64)),
            ..self
        }
    }
}

fn requests(count: Option<f64>) -> Option<u32> {
    count.filter(|count| (0.0..1e6).contains(count)).map(|count| count as u32)
}

fn share(usage: Option<f64>) -> Option<f32> {
    usage.filter(|usage| (0.0..=1.0).contains(usage)).map(|usage| usage as f32)
}

fn tokens(count: Option<f64>) -> Option<u64> {
    count.filter(|count| (1.0..1e12).contains(count)).map(|count| count as u64)
}

/// The samples of a page of metrics.
struct Page<'a> {
    samples: Vec<Series<'a>>,
    rank_label: Option<&'a str>,
}

impl<'a> Page<'a> {
    fn parse(text: &'a str, rank_label: Option<&'a str>) -> Self {
        let lines = text.lines().filter(|line| !line.starts_with('#') && !line.contains("_bucket{"));
        Self { samples: lines.filter_map(Series::parse).collect(), rank_label }
    }

    /// The sane values of `series` or `series/label`. SGLang repeats its totals for each priority.
    fn values(&self, key: &str) -> impl Iterator<Item = (&Series<'a>, f64)> {
        let (name, label) = key.split_once('/').map_or((key, None), |(name, label)| (name, Some(label)));
        let samples = self.samples.iter().filter(move |sample| sample.name == name);
        samples.filter(|sample| sample.label("priority").is_none_or(str::is_empty)).filter_map(
            move |sample| {
                let value = label.map_or(Some(sample.value), |label| sample.label(label))?.parse().ok()?;
                (0.0..1e12).contains(&value).then_some((sample, value))
            },
        )
    }

    /// The first of `keys` that has any values, as one value for each rank. Every GPU that holds a
    /// slice of a rank may repeat that rank's figures, so only its first slice counts.
    fn by_rank(&self, keys: &[&str], combine: fn(f64, f64) -> f64) -> BTreeMap<Option<u32>, f64> {
        let mut slices = BTreeMap::new();
        let key = keys.iter().find(|key| self.values(key).next().is_some());
        for (sample, value) in key.into_iter().flat_map(|key| self.values(key)) {
            let rank = self.rank_label.and_then(|label| sample.number(label));
            let slice = [rank, sample.number("pp_rank"), sample.number("tp_rank")];
            slices.entry(slice).and_modify(|known| *known = combine(*known, value)).or_insert(value);
        }
        let mut ranks = BTreeMap::new();
        for ([rank, ..], value) in slices {
            ranks.entry(rank).or_insert(value);
        }
        ranks
    }

    /// The tokens that the smallest rank holds.
    fn capacity(&self, capacity: &Capacity, ranks: usize) -> Option<f64> {
        let least = |key: &&str| self.values(key).map(|(_, value)| value).reduce(f64::min);
        let product: f64 = capacity.factors.iter().map(least).product::<Option<_>>()?;
        Some(if capacity.summed { product / ranks as f64 } else { product })
    }
}

pub(super) struct Series<'a> {
    pub name: &'a str,
    labels: &'a str,
    pub value: &'a str,
}

impl<'a> Series<'a> {
    pub fn parse(line: &'a str) -> Option<Self> {
        let (name, rest) = line.split_at(line.find(['{', ' '])?);
        let (labels, value) = rest.rsplit_once('}').unwrap_or(("", rest));
        Some(Self { name, labels, value: value.split_whitespace().next()? })
    }

    pub fn label(&self, name: &str) -> Option<&'a str> {
        let mut pairs = self.labels.split(['{', ',']).filter_map(|pair| pair.split_once('='));
        pairs.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim_matches('"'))
    }

    pub fn number(&self, label: &str) -> Option<u32> {
        self.label(label)?.parse().ok()
    }
}
