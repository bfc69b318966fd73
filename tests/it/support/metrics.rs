//! A scrape of `/metrics`.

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

    /// The gauges that show a request still holding something.
    pub fn held(&self) -> Vec<(&'static str, f64)> {
        assert_eq!(self.values(HELD[0], &[]).len(), 1, "not the gateway's metrics: {}", self.0);
        let gauges = HELD.iter().map(|name| (*name, self.sum(name, &[])));
        gauges.filter(|(_, value)| *value != 0.0).collect()
    }
}
