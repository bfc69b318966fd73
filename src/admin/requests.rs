//! Finished requests: lists of them, one by its id, and the median against the p99.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::spending::aside;
use super::{Admin, Answer, Problem, Shared, millis, trouble};
use crate::input;
use crate::observe::{Account, Alternative, Part, Record, spoken};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Selection {
    #[serde(default)]
    view: View,
    limit: Option<usize>,
    #[serde(default)]
    offset: usize,
    /// Leaves out what ended later, in Unix microseconds, so that new requests do not shift the pages.
    as_of: Option<u64>,
    /// An ending's code, `late`, or a cause that a verdict names.
    cause: Option<String>,
    stream: Option<bool>,
    tenant: Option<String>,
    class: Option<String>,
    model: Option<String>,
    replica: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum View {
    #[default]
    Recent,
    Slowest,
    Troubled,
}

const DEFAULT_LIMIT: usize = 50;
const MAX_LIMIT: usize = 1000;

/// A percentile is the mean of this many requests around it at most, so that its phases add up and one oddity does not decide.
const BAND: usize = 41;

type Selected = Result<Query<Selection>, QueryRejection>;

pub(super) async fn list(State(admin): Shared, selection: Selected) -> Answer {
    let selection = read(selection)?;
    let describe_all = move || {
        let limit = selection.limit.unwrap_or(DEFAULT_LIMIT).min(MAX_LIMIT);
        let mut records = selection.of_any_cause(&admin);
        let as_of = selection.as_of.or(records.iter().map(|record| ended(record)).max());
        let mut endings = BTreeMap::<_, usize>::new();
        for record in &records {
            *endings.entry(ending(record)).or_default() += 1;
        }
        records.retain(|record| selection.fits_cause(record));
        let page = records.iter().skip(selection.offset).take(limit).map(|record| describe(record));
        json!({"requests": page.collect::<Vec<_>>(), "total": records.len(), "as_of": as_of, "endings": endings})
    };
    aside(describe_all).await.map(Json)
}

/// Whose request is meant, where several tenants have used one id.
#[derive(Deserialize)]
pub(super) struct Owner {
    tenant: Option<String>,
    /// The request's `time`, where one tenant has used the id again.
    time: Option<String>,
}

pub(super) async fn one(State(admin): Shared, Path(id): Path<String>, Query(owner): Query<Owner>) -> Answer {
    let found = aside(move || {
        let mut records = admin.observer.history.find(&id, Instant::now());
        let is_meant = |record: &Arc<Record>| match owner.tenant.as_deref() {
            None => true,
            wanted => record.tenant.as_deref() == wanted,
        };
        let meant = match &owner.time {
            Some(time) => {
                let mut all = admin.observer.history.all_with_id(&id, Instant::now()).into_iter();
                all.find(|record| is_meant(record) && arrival(record) == *time)?
            }
            None => records.iter().find(|record| is_meant(record))?.clone(),
        };
        records.retain(|record| record.tenant != meant.tenant);
        let mut described = describe(&meant);
        described["also_used_by"] = records.iter().map(|record| json!(record.tenant)).collect();
        Some(described)
    });
    let message = "No request with that id is kept here. It may still be running, have gone to another gateway, or be left only in the access log.";
    found.await?.map(Json).ok_or(Problem(StatusCode::NOT_FOUND, message.into()))
}

/// Where the median request waits for its first token, and where the p99 does.
pub(super) async fn phases(State(admin): Shared, selection: Selected) -> Answer {
    let selection = read(selection)?;
    aside(move || compare(selection.of(&admin))).await.map(Json)
}

fn read(selection: Selected) -> Result<Selection, Problem> {
    selection
        .map(|query| query.0)
        .map_err(|error| Problem(StatusCode::BAD_REQUEST, input::plain(&error.body_text())))
}

impl Selection {
    fn of(&self, admin: &Admin) -> Vec<Arc<Record>> {
        self.of_any_cause(admin).into_iter().filter(|record| self.fits_cause(record)).collect()
    }

    fn fits_cause(&self, record: &Record) -> bool {
        self.cause.as_deref().is_none_or(|wanted| {
            ending(record) == wanted
                || Account::of(record).verdict().causes.iter().any(|cause| cause.name() == wanted)
        })
    }

    fn of_any_cause(&self, admin: &Admin) -> Vec<Arc<Record>> {
        let history = &admin.observer.history;
        let mut records = match self.view {
            View::Recent => history.recent(),
            View::Slowest => history.slowest(Instant::now()),
            View::Troubled => history.troubled(),
        };
        let fits =
            |wanted: &Option<String>, value: Option<&str>| wanted.is_none() || wanted.as_deref() == value;
        records.retain(|record| {
            self.stream.is_none_or(|stream| stream == record.streamed)
                && self.as_of.is_none_or(|as_of| ended(record) <= as_of)
                && fits(&self.tenant, record.tenant.as_deref())
                && fits(&self.class, record.class.as_deref())
                && fits(&self.model, record.model.as_deref())
                && fits(&self.replica, record.route.as_ref().map(|route| &*route.chosen.replica))
        });
        records
    }
}

/// Its code, or `late` for an answer that missed a target.
fn ending(record: &Record) -> &'static str {
    if record.outcome.is_ok() && record.on_time() == Some(false) { "late" } else { record.outcome.code }
}

/// In Unix microseconds.
fn ended(record: &Record) -> u64 {
    record.timeline.epoch + record.timeline.total.unwrap_or_default().as_micros() as u64
}

fn arrival(record: &Record) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_micros(record.timeline.epoch))
        .to_string()
}

fn describe(record: &Record) -> Value {
    let account = Account::of(record);
    let cost = |choice: &Alternative| {
        json!({
            "replica": choice.replica,
            "rank": choice.rank,
            "cached_tokens": choice.cached_tokens,
            "backlog_ms": millis(choice.backlog),
            "prefill_ms": millis(choice.prefill),
            "predicted_ms": millis(choice.backlog + choice.prefill),
        })
    };
    let route = record.route.as_ref().map(|route| {
        json!({
            "reason": route.reason,
            "calibrated": route.calibrated,
            "prompt_tokens": route.prompt_tokens,
            "chosen": cost(&route.chosen),
            "others": route.others.iter().map(cost).collect::<Vec<_>>(),
            "actual_ms": record.prediction().map(|(_, actual)| millis(actual)),
        })
    });
    let failed = record.failed.iter().map(
        |attempt| json!({"replica": attempt.replica, "cause": attempt.cause, "ms": millis(attempt.took)}),
    );
    json!({
        "id": record.id,
        "trace": hex::encode(record.trace.trace),
        "time": arrival(record),
        "tenant": record.tenant,
        "class": record.class,
        "endpoint": record.endpoint.map(|endpoint| endpoint.name()),
        "model": record.model,
        "pool": record.pool,
        "replica": record.route.as_ref().map(|route| &route.chosen.replica),
        "rank": record.route.as_ref().and_then(|route| route.chosen.rank),
        "held_ms": record.held().map(millis),
        "stream": record.streamed,
        "status": record.outcome.status,
        "code": record.outcome.code,
        "ended_by": record.outcome.by.name(),
        "ended_in": record.ended_in(),
        "on_time": record.on_time(),
        "trouble": trouble::explain(record),
        "cost": record.charge.map(|charge| charge.cost),
        "cache": record.cache.map(|result| result.name()),
        "tokens": record.usage,
        "ttft_ms": record.timeline.first_token.map(millis),
        "ttft_target_ms": record.ttft_target.map(millis),
        "tpot_ms": record.tpot().map(millis),
        "tpot_target_ms": record.tpot_target.map(millis),
        "total_ms": record.timeline.total.map(millis),
        "verdict": account.verdict(),
        "waterfall": account.waterfall(),
        "timing": account.timing,
        "route": route,
        "refused_prediction_ms": record.refused_prediction.map(millis),
        "failed_attempts": failed.collect::<Vec<_>>(),
    })
}

fn compare(mut records: Vec<Arc<Record>>) -> Value {
    records.retain(|record| record.timeline.first_token.is_some());
    // A whole answer's wait includes its decode, so the two kinds are never mixed.
    let streams = records.iter().any(|record| record.streamed);
    records.retain(|record| record.streamed == streams);
    records.sort_by_key(|record| record.timeline.first_token);
    let Some(last) = records.len().checked_sub(1) else {
        return json!({"requests": 0, "phases": []});
    };
    let mut phases: Vec<(Part, [f64; 2])> = Vec::new();
    for (side, (percent, reach)) in [(50, last / 20), (99, last / 200)].into_iter().enumerate() {
        let (middle, reach) = ((last * percent).div_ceil(100), reach.min(BAND / 2));
        let band = &records[middle - reach..=(middle + reach).min(last)];
        for record in band {
            let parts = Account::of(record).waterfall().into_iter();
            let mut next = 0;
            for part in parts.filter(|part| !["decode", "download", "blocked"].contains(&part.kind())) {
                let at = phases.iter().position(|(known, _)| known.name == part.name).unwrap_or_else(|| {
                    phases.insert(next, (part.clone(), [0.0; 2]));
                    next
                });
                let (phase, means) = &mut phases[at];
                phase.estimate |= part.estimate;
                means[side] += part.ms / band.len() as f64;
                next = at + 1;
            }
        }
    }
    let [median, p99] = [0, 1].map(|side| phases.iter().map(|(_, ms)| ms[side]).sum::<f64>());
    let growth = phases.iter().map(|(part, [median, p99])| (&part.name, p99 - median));
    let sentence = growth
        .max_by(|(_, one), (_, other)| one.total_cmp(other))
        .filter(|(_, more)| *more > 0.0)
        .map(|(name, more)| {
            let [median, p99, more] = [median, p99, more].map(spoken);
            format!("The p99 waits {p99} and the median {median}. They differ most in {name}, by {more}.")
        });
    let round = |ms: f64| (ms * 1e3).round() / 1e3;
    let phases = phases.iter().map(|(part, [median, p99])| {
        json!({
            "name": part.name,
            "place": part.place,
            "estimate": part.estimate,
            "median_ms": round(*median),
            "p99_ms": round(*p99),
        })
    });
    json!({
        "requests": records.len(),
        "stream": streams,
        "median_ms": round(median),
        "p99_ms": round(p99),
        "sentence": sentence,
        "phases": phases.collect::<Vec<_>>(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::observe::{Phase, Timeline};

    #[test]
    fn the_p99_is_put_down_to_the_phase_that_grows() {
        let request = |number: u64| {
            let queue = Duration::from_millis(if number.is_multiple_of(40) { 800 } else { 1 });
            let phases = [
                (Phase::Upload, Duration::ZERO),
                (Phase::Queue, queue),
                (Phase::Replica, Duration::from_millis(50)),
            ];
            let timeline = Timeline::of(&phases, Duration::from_secs(9));
            Arc::new(Record { timeline, streamed: number != 7, ..Record::default() })
        };
        let compared = compare((0..1000).map(request).collect());
        assert_eq!(
            compared["sentence"],
            "The p99 waits 850 ms and the median 51 ms. They differ most in queue, by 799 ms."
        );
        assert_eq!(compared["requests"], 999);
        for count in 0..4 {
            assert_eq!(compare((0..count).map(request).collect())["requests"], count);
        }
    }
}
