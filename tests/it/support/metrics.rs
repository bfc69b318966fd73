//! A scrape of `/metrics`.

use std::collections::BTreeSet;

/// Series are named without their `hopwise_` prefix.
#[derive(Debug)]
pub struct Metrics(pub String);

/// What a request holds while it lasts.
const HELD: [&str; 9] = [
    "requests_in_flight",
    "body_bytes",
    "queue_requests",
    "queue_held_requests",
    "queue_bytes",
    "replica_in_flight",
    "tenant_in_flight",
    "tenant_reserved_tokens",
    "cache_flights",
];

impl Metrics {
    /// The values of the series called `name` that have all of `labels`.
    pub fn values(&self, name: &str, labels: &[(&str, &str)]) -> Vec<f64> {
        let value = |line: &str| {
            let (series, value) = line.strip_prefix("hopwise_")?.strip_prefix(name)?.rsplit_once(' ')?;
            let has = |(key, value): &(&str, &str)| {
                ['{', ','].iter().any(|before| series.contains(&format!("{before}{key}=\"{value}\"")))
            };
            let is_named = series.is_empty() || series.starts_with('{');
            (is_named && labels.iter().all(has)).then(|| value.parse().unwrap())
        };
        self.0.lines().filter_map(value).collect()
    }

    /// Their sum, which is 0 if there are none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.values(name, labels).iter().sum::<f64>() + 0.0
    }

    pub fn families(&self) -> Vec<Family> {
        let family = |text: &str| {
            let [kind, series] = [0, 1].map(|line| text.lines().nth(line).unwrap());
            let (name, kind) = kind.split_once(' ').unwrap();
            let labels = series.split(['{', ',']).filter_map(|pair| Some(pair.split_once("=\"")?.0));
            Family::new(name, kind, labels.filter(|label| *label != "le"))
        };
        self.0.split("# TYPE hopwise_").skip(1).map(family).collect()
    }

    /// The gauges that show a request still holding something.
    pub fn held(&self) -> Vec<(&'static str, f64)> {
        assert_eq!(self.values(HELD[0], &[]).len(), 1, "not the gateway's metrics: {}", self.0);
        let gauges = HELD.iter().map(|name| (*name, self.sum(name, &[])));
        gauges.filter(|(_, value)| *value != 0.0).collect()
    }
}

/// What a query relies on in a metric.
#[derive(Debug, PartialEq, Eq)]
pub struct Family {
    pub name: String,
    kind: String,
    labels: BTreeSet<String>,
}

impl Family {
    fn new<'a>(name: &str, kind: &str, labels: impl Iterator<Item = &'a str>) -> Self {
        Self { name: name.into(), kind: kind.into(), labels: labels.map(str::to_owned).collect() }
    }

    /// The metrics in a manual's tables.
    pub fn listed(manual: &str) -> Vec<Self> {
        let row = |line: &str| {
            let cells: Vec<_> = line
                .strip_prefix("| `hopwise_")?
                .split('|')
                .map(|cell| cell.trim_matches([' ', '`']))
                .collect();
            Some(Self::new(cells[0], cells[1], cells[2].split("`, `").filter(|label| !label.is_empty())))
        };
        manual.lines().filter_map(row).collect()
    }
}
