//! `/api/overview`: the last few minutes in figures, for the dashboard.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;
use serde_json::{Value, json};

use super::spending::aside;
use super::{Admin, Answer, Shared, millis};
use crate::observe::Record;
use crate::observe::history::{STEP, Score, Step, Times};

/// The headline figures are over this many steps, the running one included.
const HEADLINE_STEPS: usize = 12;

/// Only the busiest tenants are listed.
const MAX_TENANTS: usize = 20;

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
    json!({
        "minute": figures(&headline, length),
        "step_seconds": STEP.as_secs(),
        "steps": whole_steps.iter().map(|step| figures(step, STEP)).collect::<Vec<_>>(),
        "classes": classes(admin, now),
        "tenants": tenants(admin),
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

/// From the recent requests, since a histogram for each tenant would have no bound.
fn tenants(admin: &Admin) -> Vec<Value> {
    let recent = admin.observer.history.recent();
    let mut by_name = BTreeMap::<_, Vec<_>>::new();
    for record in &recent {
        if let Some(name) = record.tenant.as_deref() {
            by_name.entry(name).or_default().push(&**record);
        }
    }
    let mut busiest: Vec<_> = by_name.into_iter().collect();
    busiest.sort_by_key(|(_, records)| std::cmp::Reverse(records.len()));
    let accounts = admin.tenants.all();
    let describe = |(name, records): (&str, Vec<&Record>)| {
        let streams = records.iter().filter(|record| record.streamed);
        let mut waits: Vec<_> = streams.filter_map(|record| record.timeline.first_token).collect();
        waits.sort_unstable();
        let at = |percent: usize| Some(millis(waits[(waits.len().checked_sub(1)? * percent).div_ceil(100)]));
        let account = accounts.iter().find(|tenant| &*tenant.name == name);
        let usage = account.map(|tenant| tenant.usage()).unwrap_or_default();
        json!({
            "name": name,
            "in_flight": account.map(|tenant| tenant.in_flight().0),
            "requests": records.len(),
            "limited": records.iter().filter(|record| record.outcome.status == 429).count(),
            "failed": records.iter().filter(|record| record.outcome.is_failure()).count(),
            "ttft_ms": {"p50": at(50), "p99": at(99)},
            "tokens": usage.iter().map(|(_, used)| used.prompt_tokens + used.output_tokens).sum::<u64>(),
            "cost": usage.iter().map(|(_, used)| used.cost).sum::<f64>(),
        })
    };
    busiest.into_iter().take(MAX_TENANTS).map(describe).collect()
}
