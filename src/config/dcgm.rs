//! `[[pools.NAME.dcgm]]`: the exporters that know the replicas' GPUs.

use std::num::NonZeroU16;

use serde::Deserialize;

use super::ReplicaUrl;
use super::problem::Problem;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Dcgm {
    /// One exporter, or a Service with one on each node.
    pub url: Option<ReplicaUrl>,
    /// In place of `url`: each replica's own host has an exporter on this port.
    pub port: Option<NonZeroU16>,
    /// The replicas that it is for, by name. Empty means those on the exporter's host or node.
    pub replicas: Vec<String>,
    /// Their GPUs' indices. Empty means those of the replica's pod, or else all.
    pub gpus: Vec<u32>,
}

impl Dcgm {
    pub(super) fn check(&mut self, pool: &str) -> Result<(), Problem> {
        let bad = |what: &str| Problem::at(format!("{pool}.dcgm"), what);
        if self.url.is_some() == self.port.is_some() {
            return Err(bad("an exporter needs either `url` or `port`"));
        }
        if let Some(url) = &mut self.url {
            if url.each_address {
                return Err(bad("an exporter cannot be a dns+ name; `port` finds one beside each replica"));
            }
            url.prefix = url.prefix.strip_suffix("/metrics").unwrap_or(&url.prefix).to_owned();
        }
        // People copy a replica's URL as readily as its name.
        for name in self.replicas.iter_mut().filter(|name| name.contains("://")) {
            *name = name.parse::<ReplicaUrl>().map_err(|error| bad(&error))?.name();
        }
        Ok(())
    }
}
