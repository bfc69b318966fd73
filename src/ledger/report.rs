//! The answer to a query: sums by the names that it asked for, and their form as JSON.

use std::collections::BTreeMap;

use anyhow::Context;
use serde::Deserialize;
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::Value;

use super::{Dimension, Entry, Query, Usage};

/// A report of this many rows takes about 40 MB to make and send.
const MAX_ROWS: usize = 100_000;

#[derive(Debug, thiserror::Error)]
#[error("the answer has more than {MAX_ROWS} rows: ask for a shorter time, one tenant, or fewer names in by")]
pub struct TooManyRows;

/// It serialises as its list of rows.
#[derive(Debug)]
pub struct Report {
    pub by: Vec<Dimension>,
    /// Each key has a name for each of `by`.
    rows: BTreeMap<Vec<String>, Usage>,
}

impl Report {
    pub fn new(by: Vec<Dimension>) -> Self {
        Self { by, rows: BTreeMap::new() }
    }

    /// Reads the rows that another process serialised.
    pub fn from_json(by: Vec<Dimension>, rows: &[Value]) -> anyhow::Result<Self> {
        let mut report = Self::new(by);
        for row in rows {
            let names = report.by.iter().map(|dimension| Some(row[dimension.name()].as_str()?.to_owned()));
            let names = names.collect::<Option<_>>().context("a row lacks a name that was asked for")?;
            report.add(names, Usage::deserialize(row)?)?;
        }
        Ok(report)
    }

    /// In the order of their names.
    pub fn rows(&self) -> impl Iterator<Item = (&[String], Usage)> {
        self.rows.iter().map(|(names, usage)| (names.as_slice(), rounded(*usage)))
    }

    pub fn total(&self) -> Usage {
        let mut total = Usage::default();
        for usage in self.rows.values() {
            total += *usage;
        }
        rounded(total)
    }

    pub fn merge(&mut self, other: Self) -> Result<(), TooManyRows> {
        other.rows.into_iter().try_for_each(|(names, usage)| self.add(names, usage))
    }

    pub(super) fn add_entries(
        &mut self,
        rows: Vec<(Entry, Usage)>,
        query: &Query,
    ) -> Result<(), TooManyRows> {
        for (entry, usage) in rows {
            if query.tenant.as_deref().is_none_or(|tenant| *tenant == *entry.tenant) {
                self.add(self.by.iter().map(|dimension| dimension.of(&entry)).collect(), usage)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, names: Vec<String>, usage: Usage) -> Result<(), TooManyRows> {
        *self.rows.entry(names).or_default() += usage;
        if self.rows.len() > MAX_ROWS { Err(TooManyRows) } else { Ok(()) }
    }
}

/// Hides the noise of adding floats, so that 0.1 and 0.2 come to 0.3.
fn rounded(usage: Usage) -> Usage {
    Usage { cost: format!("{:.12e}", usage.cost).parse().unwrap_or(usage.cost), ..usage }
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.rows().map(|(names, usage)| Row { names: Names(&self.by, names), usage }))
    }
}

#[derive(serde::Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    names: Names<'a>,
    #[serde(flatten)]
    usage: Usage,
}

struct Names<'a>(&'a [Dimension], &'a [String]);

impl Serialize for Names<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (dimension, name) in self.0.iter().zip(self.1) {
            map.serialize_entry(dimension.name(), name)?;
        }
        map.end()
    }
}
