//! `/api/overview`: the last few minutes in figures, for the dashboard.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::spending::aside;
use super::{Admin, Answer, Shared, millis};
use crate::observe::history::{STEP, Score, Step, Tally, Times};
use crate::observe::tenant_key;
use crate::tenant::Tenant;

/// The headline figures are over this many steps, the running one included.
const HEADLINE_STEPS: usize = 12;

pub(super) async fn overview(State(admin): Shared) -> Answer {
    aside(move || describe(&admin, Instant::now())).await.map(Json)
}

fn describe(admin: &Admin, now: Instant) -> Value {
    let (steps, running) = admin.observer.history.steps(now);
    let (mut headline, mut length) = (Step::default(), running);
    for (place, step) in steps.iter().rev().take(HEADLINE_STEPS).enumerate() {
        headline.merge(step);
        length = running + STEP * place as u32;
    }
    let whole_steps = steps.split_last().map_or(&[][..], |(_, whole)| whole);
    let (tallies, mut hour) = (admin.observer.history.tallies(now), Tally::default());
    for tally in tallies.values() {
        hour.add(*tally);
    }
    json!({
        "minute": figures(&headline, length),
        "step_seconds": STEP.as_secs(),
        "steps": whole_steps.iter().map(|step| figures(step, STEP)).collect::<Vec<_>>(),
        "classes": classes(admin, now),
        "tenants": tenants(admin, &tallies),
        "cache": {"cacheable": hour.cacheable, "cached": hour.cached},
    })
}

fn figures(step: &Step, length: Duration) -> Value {
    let spread = |times: &Times| {
        let [p50, p95, p99] = [0.5, 0.95, 0.99].map(|quantile| times.quantile(quantile).map(millis));
        json!({"p50": p50, "p95": p95, "p99": p99})
    };
    json!({
        "requests": step.requests,
        "failed": step.failed,
        "per_second": step.requests as f64 / length.as_secs_f64().max(1.0),
        "ttft_ms": spread(&step.first_token),
        "tpot_ms": spread(&step.token_gap),
        "answer_ms": spread(&step.answer),
    })
}

fn classes(admin: &Admin, now: Instant) -> Vec<Value> {
    let (config, history) = (admin.config.load(), &admin.observer.history);
    let (hour, lately) = (history.scores(now, 60), history.scores(now, 5));
    let classless = hour.iter().any(|score| score.class.is_empty()).then_some("");
    let describe = |name: &str| {
        let class = config.classes.get(name);
        let find = |scores: &[Score]| scores.iter().find(|score| score.class == name).cloned();
        let late_share = |scores| find(scores).map(|score| score.late as f64 / score.judged as f64);
        let objective = class.and_then(|class| class.objective);
        let burn =
            |scores| Some(late_share(scores)? / (1.0 - objective.filter(|objective| *objective < 1.0)?));
        json!({
            "name": name,
            "ttft_target_ms": class.and_then(|class| class.ttft).map(|time| millis(time.0)),
            "tpot_target_ms": class.and_then(|class| class.tpot).map(|time| millis(time.0)),
            "objective": objective,
            "requests": find(&hour).map_or(0, |score| score.judged),
            "on_time": late_share(&hour).map(|late| 1.0 - late),
            "budget_left": burn(&hour).map(|spent| 1.0 - spent),
            "burn_rate": burn(&lately),
        })
    };
    config.classes.keys().map(String::as_str).chain(classless).map(describe).collect()
}

/// Every tenant, the busiest first. Percentiles are of the recent requests, since a histogram each would be large.
fn tenants(admin: &Admin, tallies: &FxHashMap<u64, Tally>) -> Vec<Value> {
    let recent = admin.observer.history.recent();
    let mut waits = FxHashMap::<(u64, bool), Vec<Duration>>::default();
    for record in recent.iter().filter(|record| record.streamed || record.outcome.is_ok()) {
        waits.entry((record.tenant_key(), record.streamed)).or_default().extend(record.timeline.first_token);
    }
    let tally = |tenant: &Tenant| tallies.get(&tenant_key(&tenant.name)).copied().unwrap_or_default();
    let mut tenants = admin.tenants.all();
    tenants.sort_by_cached_key(|tenant| Reverse(tally(tenant).requests));
    let describe = |tenant: &Arc<Tenant>| {
        let [ttft, answer] = [true, false].map(|streamed| {
            let mut waits = waits.remove(&(tenant_key(&tenant.name), streamed)).unwrap_or_default();
            waits.sort_unstable();
            let at =
                |percent: usize| Some(millis(waits[(waits.len().checked_sub(1)? * percent).div_ceil(100)]));
            json!({"p50": at(50), "p99": at(99)})
        });
        let (tally, usage) = (tally(tenant), tenant.usage());
        json!({
            "name": tenant.name,
            "in_flight": tenant.in_flight().0,
            "requests": tally.requests,
            "limited": tally.limited,
            "failed": tally.failed,
            "ttft_ms": ttft,
            "answer_ms": answer,
            "tokens": usage.iter().map(|(_, used)| used.prompt_tokens + used.output_tokens).sum::<u64>(),
            "cost": usage.iter().map(|(_, used)| used.cost).sum::<f64>(),
        })
    };
    tenants.iter().map(describe).collect()
}
