//! One line of the access log. Keys come in the order of the fields, and an absent value leaves no key.

use std::cell::Cell;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

use crate::observe::timing::Entry;
use crate::observe::{FailedAttempt, Record};

#[derive(Serialize)]
struct Line<'a> {
    #[serde(serialize_with = "rfc3339")]
    time: SystemTime,
    version: u32,
    id: &'a str,
    trace: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    client: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    class: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    endpoint: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<&'a str>,
    stream: bool,
    status: u16,
    code: &'a str,
    ended_by: &'a str,
    ended_in: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    on_time: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pool: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    replica: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rank: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    route: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_tokens: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cached_tokens: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_tokens: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cost: Option<f64>,
    /// The tokens charged are not all the engine's own count.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    estimated: bool,
    #[serde(skip_serializing_if = "<[_]>::is_empty", serialize_with = "replicas_and_causes")]
    failed_attempts: &'a [FailedAttempt],
    #[serde(skip_serializing_if = "Option::is_none")]
    fallback_model: Option<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    left_pools: Vec<[&'a str; 2]>,
    #[serde(flatten)]
    timings: Timings<'a>,
}

/// Of the format. It changes when a field goes or changes its meaning, not when one is added.
const VERSION: u32 = 1;

/// The record as JSON, with a newline after it.
pub(super) fn encode(record: &Record) -> Vec<u8> {
    let mut trace = [0; 32];
    // The buffer is twice as long as the id, so this cannot fail.
    let _ = hex::encode_to_slice(record.trace.trace, &mut trace);
    let route = record.route.as_ref();
    let (usage, charge) = (record.usage, record.charge);
    let line = Line {
        time: SystemTime::UNIX_EPOCH + Duration::from_micros(record.timeline.epoch),
        version: VERSION,
        id: &record.id,
        trace: std::str::from_utf8(&trace).unwrap_or_default(),
        client: record.address,
        tenant: record.tenant.as_deref(),
        key: record.key.as_deref(),
        class: record.class.as_deref(),
        endpoint: record.endpoint.map(|endpoint| endpoint.name()),
        model: record.model.as_deref(),
        fallback_model: record.fallback_model.as_deref(),
        left_pools: record.left.iter().map(|left| [&*left.pool, left.reason]).collect(),
        stream: record.streamed,
        status: record.outcome.status,
        code: record.outcome.code,
        ended_by: record.outcome.by.name(),
        ended_in: record.ended_in(),
        on_time: record.on_time(),
        cache: record.cache.map(|result| result.name()),
        pool: record.pool.as_deref(),
        replica: route.map(|route| &*route.chosen.replica),
        rank: route.and_then(|route| route.chosen.rank),
        route: route.map(|route| route.reason),
        prompt_tokens: charge.map(|charge| charge.prompt),
        cached_tokens: usage.cached.and(charge).map(|charge| charge.cached),
        output_tokens: charge.map(|charge| charge.output),
        cost: charge.map(|charge| charge.cost),
        estimated: charge
            .is_some_and(|charge| usage.prompt.is_none() || usage.output.unwrap_or(0) != charge.output),
        failed_attempts: &record.failed,
        timings: Timings(record),
    };
    let mut out = Vec::with_capacity(1024);
    // Plain values written to memory cannot fail.
    let _ = serde_json::to_writer(&mut out, &line);
    out.push(b'\n');
    out
}

fn rfc3339<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_rfc3339_millis(*time))
}

fn replicas_and_causes<S: Serializer>(failed: &[FailedAttempt], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(failed.iter().map(|attempt| [&*attempt.replica, attempt.cause]))
}

/// The entries of `server-timing`: their durations as `ms`, and their descriptions, if any, as `notes`.
struct Timings<'a>(&'a Record);

impl Serialize for Timings<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let durations = Durations { record: self.0, saw_description: Cell::new(false) };
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("ms", &durations)?;
        if durations.saw_description.get() {
            map.serialize_entry("notes", &Descriptions(self.0))?;
        }
        map.end()
    }
}

struct Durations<'a> {
    record: &'a Record,
    saw_description: Cell<bool>,
}

impl Serialize for Durations<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        map_of_entries(self.record, serializer, |map, entry| {
            if entry.description.is_some() {
                self.saw_description.set(true);
            }
            // A float is written with the fewest digits that name it, which are these microseconds.
            let millis = entry.duration.map(|duration| duration.as_micros() as f64 / 1e3);
            millis.map_or(Ok(()), |millis| map.serialize_entry(entry.name, &millis))
        })
    }
}

struct Descriptions<'a>(&'a Record);

impl Serialize for Descriptions<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        map_of_entries(self.0, serializer, |map, entry| {
            entry.description.map_or(Ok(()), |text| map.serialize_entry(entry.name, text))
        })
    }
}

/// A map of what `add` makes of each entry. Entries live only while they are visited, so none is collected.
fn map_of_entries<S: Serializer>(
    record: &Record,
    serializer: S,
    mut add: impl FnMut(&mut S::SerializeMap, Entry<'_>) -> Result<(), S::Error>,
) -> Result<S::Ok, S::Error> {
    let mut map = serializer.serialize_map(None)?;
    let mut written = Ok(());
    record.entries(|entry| {
        if written.is_ok() {
            written = add(&mut map, entry);
        }
    });
    written?;
    map.end()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::observe::tests::{seeded, served};

    #[test]
    fn absent_values_leave_no_key() {
        let line: Value = serde_json::from_slice(&encode(&Record::default())).unwrap();
        let keys: Vec<_> = line.as_object().unwrap().keys().map(String::as_str).collect();
        assert_eq!(keys.join(" "), "time version id trace stream status code ended_by ended_in ms");
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_id_stays_inside_one_line_of_json_and_estimates_are_marked(id in "(?s).{0,40}") {
            let line = encode(&Record { id: id.clone(), ..served() });
            prop_assert_eq!(memchr::memchr(b'\n', &line), Some(line.len() - 1));
            let line: Value = serde_json::from_slice(&line).unwrap();
            prop_assert_eq!((&line["id"], &line["notes"]["engine-prefill"]), (&json!(id), &json!("estimate")));
        }

        #[test]
        fn durations_are_exact_to_the_microsecond(micros in prop_oneof![0..2000u64, 0..1u64 << 40]) {
            let line = encode(&Record { stall: Some(Duration::from_micros(micros)), ..served() });
            let line = String::from_utf8(line).unwrap();
            let written = line.split(r#""stall":"#).nth(1).unwrap().split([',', '}']).next().unwrap();
            let (whole, decimals) = written.split_once('.').unwrap();
            prop_assert_eq!(format!("{whole}{decimals:0<3}").parse(), Ok(micros));
        }
    }
}
