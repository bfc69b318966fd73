//! Takes the series of classes, pools and tenants out of the metrics when the config no longer has them.

use std::collections::HashMap;

use prometheus::core::{Collector, MetricVec, MetricVecBuilder};
use prometheus::proto::Metric;

use crate::config::Config;

/// A family of series that has a label from the config.
pub(super) trait Labelled: Send + Sync {
    fn prune(&self, config: &Config);
}

impl<T: MetricVecBuilder> Labelled for MetricVec<T> {
    fn prune(&self, config: &Config) {
        for family in self.collect() {
            for series in family.get_metric().iter().filter(|series| !is_current(series, config)) {
                let labels: HashMap<_, _> =
                    series.get_label().iter().map(|label| (label.name(), label.value())).collect();
                // It fails only if a scrape has just removed the same series.
                let _ = self.remove(&labels);
            }
        }
    }
}

pub(super) fn is_current(series: &Metric, config: &Config) -> bool {
    series.get_label().iter().all(|label| match (label.name(), label.value()) {
        (_, "") => true,
        ("pool", name) => config.pools.contains_key(name),
        ("class", name) => config.classes.contains_key(name),
        ("tenant", name) => config.tenants.contains_key(name),
        _ => true,
    })
}
