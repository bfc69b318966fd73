//! A question for the ledger, as the admin API and the command line spell it.

use std::ops::Range;

use anyhow::{Context, bail, ensure};
use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use jiff::{Timestamp, ToSpan};

use super::{Entry, hour_of};

/// Times are Unix seconds. An hour counts if any of it is from `since` and before `until`.
#[derive(Clone, Debug, PartialEq)]
pub struct Query {
    pub since: Option<i64>,
    pub until: Option<i64>,
    pub by: Vec<Dimension>,
    pub tenant: Option<String>,
}

/// What rows can be grouped by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dimension {
    Tenant,
    Key,
    Model,
    Pool,
    Month,
    Day,
    Hour,
}

/// A span of the calendar, in UTC. Weeks start on Monday.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Period {
    Today,
    Yesterday,
    ThisWeek,
    LastWeek,
    ThisMonth,
    LastMonth,
}

impl Query {
    /// An empty text is one that was not given.
    pub fn parse(since: &str, until: &str, by: &str, tenant: &str) -> anyhow::Result<Self> {
        let now = Timestamp::now();
        let (since, until) = (time("since", since, now)?, time("until", until, now)?);
        if let (Some(since), Some(until)) = (since, until) {
            ensure!(since < until, "since must be before until, which is not included");
        }
        let mut dimensions = Vec::new();
        for name in by.split(',').map(str::trim).filter(|name| !name.is_empty()) {
            let Some(dimension) = Dimension::ALL.into_iter().find(|known| known.name() == name) else {
                bail!("by takes {}, not {name:?}", Dimension::ALL.map(Dimension::name).join(", "));
            };
            if !dimensions.contains(&dimension) {
                dimensions.push(dimension);
            }
        }
        if dimensions.is_empty() {
            dimensions.push(Dimension::Tenant);
        }
        Ok(Self { since, until, by: dimensions, tenant: (!tenant.is_empty()).then(|| tenant.to_owned()) })
    }

    pub(super) fn hours(&self) -> Range<i64> {
        self.since.map_or(i64::MIN, hour_of)..self.until.unwrap_or(i64::MAX)
    }
}

fn time(name: &str, text: &str, now: Timestamp) -> anyhow::Result<Option<i64>> {
    let text = text.trim();
    if text.is_empty() {
        return Ok(None);
    }
    // The plus sign of an offset becomes a space in a URL that was not escaped.
    let exact = text.parse::<Timestamp>().or_else(|_| text.replace(' ', "+").parse()).ok();
    let in_utc = || Offset::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let ago = || now.checked_sub(humantime::parse_duration(text).ok().filter(|ago| !ago.is_zero())?).ok();
    let time = exact.or_else(in_utc).or_else(ago).with_context(|| {
        format!(
            "{name} takes a date (2026-03-01), a time (2026-03-01T09:00:00Z) or an age (7d), not {text:?}"
        )
    })?;
    Ok(Some(time.as_second()))
}

impl Dimension {
    const ALL: [Self; 7] =
        [Self::Tenant, Self::Key, Self::Model, Self::Pool, Self::Month, Self::Day, Self::Hour];

    pub fn name(self) -> &'static str {
        ["tenant", "key", "model", "pool", "month", "day", "hour"][self as usize]
    }

    pub(super) fn of(self, entry: &Entry) -> String {
        let time =
            |format| Timestamp::from_second(entry.hour).unwrap_or_default().strftime(format).to_string();
        match self {
            Self::Tenant => entry.tenant.to_string(),
            Self::Key => entry.key.to_string(),
            Self::Model => entry.model.to_string(),
            Self::Pool => entry.pool.to_string(),
            Self::Month => time("%Y-%m"),
            Self::Day => time("%Y-%m-%d"),
            Self::Hour => time("%Y-%m-%dT%H:00:00Z"),
        }
    }
}

impl Period {
    /// Its first day, and the day after its last.
    pub fn dates(self, today: Date) -> (Date, Date) {
        let monday = today - i64::from(today.weekday().to_monday_zero_offset()).days();
        let first = today.first_of_month();
        match self {
            Self::Today => (today, today + 1.day()),
            Self::Yesterday => (today - 1.day(), today),
            Self::ThisWeek => (monday, monday + 1.week()),
            Self::LastWeek => (monday - 1.week(), monday),
            Self::ThisMonth => (first, first + 1.month()),
            Self::LastMonth => (first - 1.month(), first),
        }
    }
}
