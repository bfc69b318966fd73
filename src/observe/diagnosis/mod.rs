//! From what was measured to whom to blame. The probe and the admin API both come here with the
//! text of `server-timing`, so they cannot disagree. Nothing here runs in a request's path.
//!
//! Times are in milliseconds. Each is a duration on one host's monotonic clock or a difference of
//! two such, so skew between hosts cannot enter.

mod blame;
mod cause;
#[cfg(test)]
mod tests;
mod verdict;
mod waterfall;

use serde::Serialize;

pub use cause::Cause;
pub use verdict::{Verdict, spoken};
pub use waterfall::{Part, Place};

use super::timing::members;
use super::{CacheResult, Record};
use crate::api::Usage;

/// The evidence about one request.
#[derive(Clone, Debug, Default)]
pub struct Account {
    /// The client got no response head, so it cannot know whether a gateway was on the way.
    pub unanswered: bool,
    /// Empty for a server that sends none.
    pub timing: Timing,
    pub usage: Usage,
    pub streamed: bool,
    pub tpot_target: Option<f64>,
    /// It missed a target, so even a short delay matters.
    pub late: bool,
    /// The code of an ending other than `ok`.
    pub failure: Option<String>,
    /// It shared another request's call, so the phases of that call are not here.
    pub joined: bool,
    pub client: Option<ClientView>,
}

/// What only the client can measure.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct ClientView {
    pub dns_ms: Option<f64>,
    pub tcp_ms: f64,
    pub tls_ms: Option<f64>,
    /// These two count from the request's first byte. With no token, the first is the second.
    pub first_token_ms: f64,
    pub total_ms: f64,
    pub longest_gap_ms: f64,
    /// Output events, and the number of bunches in which they came.
    pub events: u32,
    pub bunches: u32,
}

/// The entries of a `server-timing`.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Timing(Vec<Measure>);

#[derive(Clone, Debug, Serialize)]
struct Measure {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    desc: Option<String>,
}

/// Entries beyond this many bytes are ignored.
const MAX_TIMING_BYTES: usize = 8 << 10;

/// A longer duration, about a year, is garbage.
const MAX_MILLIS: f64 = 3e10;

impl Account {
    pub fn of(record: &Record) -> Self {
        let mut text = Vec::with_capacity(512);
        record.write_timing(&mut text);
        Self {
            unanswered: false,
            timing: Timing::parse(&String::from_utf8_lossy(&text)),
            usage: Usage { output: record.usage.output.or(Some(record.events)), ..record.usage },
            streamed: record.streamed,
            tpot_target: record.tpot_target.map(|target| target.as_secs_f64() * 1e3),
            late: record.on_time() == Some(false),
            failure: (!record.outcome.is_ok()).then(|| record.outcome.code.to_owned()),
            joined: record.cache == Some(CacheResult::Joined),
            client: None,
        }
    }

    /// Whether a gateway has told its part.
    pub fn has_gateway(&self) -> bool {
        self.timing.ms("upload").is_some()
    }

    /// How much longer the first token took to reach the client than the last did, if that is because
    /// something gathered the stream into bunches.
    pub fn buffered(&self) -> Option<f64> {
        let client = self.client?;
        let sent_over = self.timing.ms("total")? - self.timing.ms("ttft")?;
        let delay = sent_over - (client.total_ms - client.first_token_ms);
        // A replica that itself sends in bunches has gaps that are as long as the delay. Those
        // would show, so they cannot explain a stream that came all at once.
        let own_gaps = match client.bunches {
            1 if client.events > 1 => 0.0,
            bunches if bunches.saturating_mul(3) <= client.events => 2.0 * self.timing.ms("stall")?,
            _ => return None,
        };
        (delay > own_gaps.max(20.0)).then_some(delay)
    }

    /// `None` where only a gateway's own times could tell.
    pub fn is_buffered(&self) -> Option<bool> {
        self.timing.ms("stall").map(|_| self.buffered().is_some()).or(self.is_one_bunch().then_some(true))
    }

    /// With no gateway to say how the tokens were sent, this is the only sign of buffering.
    fn is_one_bunch(&self) -> bool {
        !self.has_gateway() && self.client.is_some_and(|client| client.events >= 8 && client.bunches == 1)
    }

    /// The prefixes of the gateways that it passed, outermost first: none, `up-`, `up-up-`.
    fn hops(&self) -> impl Iterator<Item = String> {
        let is_gateway = |prefix: &String| self.timing.ms(&format!("{prefix}upload")).is_some();
        (0..8).map(|depth| "up-".repeat(depth)).take_while(is_gateway)
    }

    /// An entry of the gateway nearest to the engine that has it.
    fn innermost(&self, name: &str) -> Option<&Measure> {
        let found = self.hops().filter_map(|prefix| self.timing.find(&format!("{prefix}{name}"))).last();
        found.or(self.timing.find(name))
    }

    fn gauge(&self, name: &str) -> Option<f64> {
        self.innermost(name)?.desc.as_ref()?.parse().ok().filter(|value: &f64| value.is_finite())
    }
}

impl Timing {
    /// Whatever is malformed is left out.
    pub fn parse(text: &str) -> Self {
        let measure = |member: &str| {
            let (name, parameters) = member.split_once(';').unwrap_or((member, ""));
            let parameter = |key: &str| {
                let pairs = parameters.split(';').filter_map(|pair| pair.split_once('='));
                let mut found = pairs.filter(|(name, _)| name.trim().eq_ignore_ascii_case(key));
                found.next().map(|(_, value)| value.trim().trim_matches('"'))
            };
            let ms = parameter("dur").and_then(|ms| ms.parse().ok());
            Measure {
                name: name.trim().to_owned(),
                ms: ms.filter(|ms| (0.0..MAX_MILLIS).contains(ms)),
                desc: parameter("desc").map(str::to_owned),
            }
        };
        Self(members(text, MAX_TIMING_BYTES).map(measure).collect())
    }

    /// Adds a time that was learned in another way, unless there is one of that name.
    pub fn supply(&mut self, name: &str, ms: f64) {
        if self.find(name).is_none() {
            self.0.push(Measure { name: name.to_owned(), ms: Some(ms), desc: None });
        }
    }

    pub fn ms(&self, name: &str) -> Option<f64> {
        self.find(name)?.ms
    }

    fn find(&self, name: &str) -> Option<&Measure> {
        self.0.iter().find(|measure| measure.name == name)
    }
}
