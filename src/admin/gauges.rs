//! `/metrics`. Gauges are read from the state that they describe, so they cannot drift from it,
//! and a replica or tenant that goes takes its series along.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::State;
use http::StatusCode;
use http::header::{CONTENT_TYPE, HeaderName};
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use super::replicas::{self, PoolView};
use super::spending::aside;
use super::{Admin, Problem, Shared};
use crate::fleet::{Pool, Replica, Role};
use crate::observe::Throttle;
use crate::process::Resource;

pub(super) async fn metrics(
    State(admin): Shared,
) -> Result<([(HeaderName, &'static str); 1], String), Problem> {
    let render = move || {
        let mut sheet = Sheet::default();
        process(&admin, &mut sheet)?;
        for view in replicas::view(&admin) {
            pool(&view, &mut sheet)?;
            replicas_wanted(&view.pool, &mut sheet)?;
            lock_times(&view.pool, &mut sheet)?;
        }
        tenants(&admin, &mut sheet)?;
        identity(&admin, &mut sheet)?;
        TextEncoder.encode_to_string(
            &[admin.observer.metrics.gather(&admin.config.load()), sheet.registry.gather()].concat(),
        )
    };
    let text = aside(render)
        .await?
        .map_err(|error| Problem(StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))?;
    Ok(([(CONTENT_TYPE, prometheus::TEXT_FORMAT)], text))
}

type Written = prometheus::Result<()>;

fn identity(admin: &Admin, sheet: &mut Sheet) -> Written {
    if let Some(status) = admin.tenants.provider_status() {
        let help = "Whether the last fetch of the identity provider's keys succeeded.";
        sheet.put("identity_provider_up", help, &[], f64::from(u8::from(status.error.is_none())))?;
    }
    for (name, tenant) in &admin.config.load().tenants {
        // A key that was replaced under its label is no cause for alarm, so the longest-lived one counts.
        let mut latest = std::collections::BTreeMap::<&str, f64>::new();
        for key in &tenant.known_keys {
            let expires = key.expires.map_or(f64::INFINITY, |at| at.as_second() as f64);
            latest.entry(&key.label).and_modify(|known| *known = known.max(expires)).or_insert(expires);
        }
        for (label, expires) in latest.into_iter().filter(|(_, expires)| expires.is_finite()) {
            let help = "When the last key with this label expires, in seconds since 1970.";
            sheet.put("key_expiry_timestamp_seconds", help, &[("tenant", name), ("key", label)], expires)?;
        }
    }
    Ok(())
}

fn process(admin: &Admin, sheet: &mut Sheet) -> Written {
    let status = &admin.observer.status;
    let flag = |on: bool| f64::from(u8::from(on));
    sheet.put(
        "build_info",
        "The release that is running.",
        &[("version", env!("CARGO_PKG_VERSION"))],
        1.0,
    )?;
    sheet.put("requests_in_flight", "Requests that have not ended.", &[], status.requests.get() as f64)?;
    sheet.put(
        "connections",
        "Open HTTP/1 connections and HTTP/2 streams.",
        &[],
        status.budget.open_connections() as f64,
    )?;
    let (budget, memory) = (&status.budget, Resource::Memory);
    sheet.put("body_bytes", "Memory held for request bodies.", &[], budget.total(Resource::Bodies) as f64)?;
    sheet.put("memory_bytes", "Memory that counts against max_memory.", &[], budget.total(memory) as f64)?;
    sheet.put("memory_limit_bytes", "max_memory, or its default.", &[], budget.limit(memory) as f64)?;
    for (cause, count) in budget.evictions() {
        sheet.put("evictions_total", "What was ended to make room.", &[("cause", cause)], count as f64)?;
    }
    sheet.put(
        "draining",
        "Whether the process is on its way out.",
        &[],
        flag(status.draining.load(Relaxed)),
    )?;
    sheet.put(
        "config_valid",
        "Whether the last reload succeeded.",
        &[],
        flag(status.reload_error.lock().is_none()),
    )?;
    for (name, class) in &admin.config.load().classes {
        sheet.put(
            "class_objective",
            "The share of a class that should be on time.",
            &[("class", name)],
            class.objective,
        )?;
    }
    for card in admin.fleet.rollouts().iter().map(|rollout| rollout.scorecard()) {
        let model = [("model", card.model.as_str())];
        sheet.put("canary_weight", "The share of conversations on the candidate.", &model, card.weight)?;
        sheet.put(
            "canary_rolled_back",
            "Whether a breach set the weight to zero.",
            &model,
            flag(card.rolled_back.is_some()),
        )?;
    }
    if let Some(health) = admin.observer.ledger.as_ref().map(|ledger| ledger.health()) {
        sheet.put(
            "ledger_up",
            "Whether the usage ledger can be written.",
            &[],
            flag(health.error.is_none()),
        )?;
        let (unwritten, lost) = (health.unwritten_rows as f64, health.lost_requests as f64);
        sheet.put("ledger_unwritten_rows", "Rows of usage that are only in memory.", &[], unwritten)?;
        sheet.put("ledger_lost_requests_total", "Requests that the ledger had no room for.", &[], lost)?;
    }
    if let Some(store) = &admin.store {
        sheet.put("store_up", "Whether the shared store is answering.", &[], flag(store.is_up()))?;
        sheet.put(
            "store_fallbacks_total",
            "Requests judged by local limits alone.",
            &[],
            store.fallbacks() as f64,
        )?;
    }
    if let Some(stats) = admin.cache.stats() {
        sheet.put("cache_entries", "Answers in the response cache.", &[], stats.entries as f64)?;
        sheet.put("cache_bytes", "Their size.", &[], stats.bytes as f64)?;
        sheet.put("cache_flights", "Cacheable calls in flight.", &[], stats.flights as f64)?;
        for (cause, count) in stats.evictions {
            sheet.put(
                "cache_evictions_total",
                "Answers dropped from the cache.",
                &[("cause", cause)],
                count as f64,
            )?;
        }
    }
    Ok(())
}

fn pool(PoolView { pool, queue, space, replicas }: &PoolView, sheet: &mut Sheet) -> Written {
    let labels = [("pool", &*pool.name)];
    sheet.put("queue_requests", "Requests waiting in the gateway.", &labels, queue.queued as f64)?;
    sheet.put("queue_bytes", "The size of their bodies.", &labels, queue.queued_bytes as f64)?;
    sheet.put(
        "queue_age_seconds",
        "How long the oldest has waited.",
        &labels,
        queue.oldest_wait.as_secs_f64(),
    )?;
    sheet.put(
        "queue_held_requests",
        "Those of them that are held for cache space.",
        &labels,
        queue.held as f64,
    )?;
    sheet.put(
        "working_set_tokens",
        "The contexts of the conversations under way.",
        &labels,
        space.working_set_tokens as f64,
    )?;
    sheet.put(
        "capacity_tokens",
        "What the available replicas' caches are believed to hold.",
        &labels,
        space.capacity_tokens.map(|tokens| tokens as f64),
    )?;
    sheet.put("prefix_index_bytes", "Memory of the prefix index.", &labels, queue.index_bytes as f64)?;
    for (service, error) in pool.services() {
        let (help, is_up) = ("Whether a Kubernetes Service is being followed.", u8::from(error.is_none()));
        sheet.put("discovery_up", help, &[labels[0], ("service", &service)], f64::from(is_up))?;
    }
    for (replica, learned) in replicas {
        let labels = [labels[0], ("replica", &*replica.name)];
        gpus(replica, labels, sheet)?;
        if pool.settings().has_tenants {
            for (endpoint, isolation) in replica.profile().isolation() {
                sheet.put(
                    "replica_prefixes_shared",
                    "Whether its engine is known to let tenants share cached prefixes on a route.",
                    &[labels[0], labels[1], ("endpoint", endpoint.name())],
                    f64::from(u8::from(isolation.is_shared())),
                )?;
            }
        }
        let ranks = replica.ranks();
        let mut put = |name, help, value: Option<f64>| sheet.put(name, help, &labels, value);
        put("replica_available", "Whether it may get work.", Some(u8::from(replica.is_available()).into()))?;
        put("replica_in_flight", "This gateway's requests on it.", Some(learned.in_flight.into()))?;
        put(
            "replica_backlog_seconds",
            "Its predicted prefill backlog.",
            Some(learned.backlog.as_secs_f64()),
        )?;
        put(
            "replica_prefill_tokens_per_second",
            "Its learned prefill speed.",
            learned.prefill_tokens_per_second,
        )?;
        put(
            "replica_token_gap_seconds",
            "Its recent time between tokens.",
            learned.token_gap.map(|gap| gap.as_secs_f64()),
        )?;
        put(
            "replica_slowness_ratio",
            "How many times as long as its siblings it takes for like requests.",
            replica.conditions().slowness.map(Into::into),
        )?;
        put("replica_hit_ratio", "Its recent share of cached prompt tokens.", learned.hit_rate)?;
        put(
            "replica_kv_usage_ratio",
            "Its KV cache use, as it reports it.",
            ranks.load().kv_usage.map(Into::into),
        )?;
        put("replica_ranks", "Its data-parallel ranks, or 1.", Some(ranks.count().into()))?;
        put(
            "replica_resident_tokens",
            "The contexts of the conversations that live on it.",
            Some(learned.resident_tokens as f64),
        )?;
        put(
            "replica_capacity_tokens",
            "What its caches are believed to hold.",
            learned.capacity_tokens.map(|tokens| tokens as f64),
        )?;
        put(
            "replica_sequence_cap",
            "The most sequences that one of its ranks runs at once.",
            learned.sequence_cap.map(Into::into),
        )?;
    }
    Ok(())
}

fn lock_times(pool: &Pool, sheet: &mut Sheet) -> Written {
    let [main, prefill] = [Role::Main, Role::Prefill].map(|role| pool.scheduler(role).lock_times());
    let (labels, held) = ([("pool", &*pool.name)], (main.held + prefill.held).as_secs_f64());
    let [holds, long] =
        [main.holds + prefill.holds, main.long_holds + prefill.long_holds].map(|count| count as f64);
    sheet.put("pool_lock_holds_total", "Times that its scheduler's lock was taken.", &labels, holds)?;
    sheet.put("pool_lock_seconds_total", "Time for which that lock was held.", &labels, held)?;
    sheet.put("pool_lock_long_holds_total", "Holds of over 100 microseconds.", &labels, long)
}

fn replicas_wanted(pool: &Pool, sheet: &mut Sheet) -> Written {
    let name = ("pool", &*pool.name);
    let (decode, prefill) = pool.replicas_wanted();
    if let Some(prefill) = prefill {
        for (stage, count) in [("prefill", prefill), ("decode", decode)] {
            let help = "The replicas that one stage of a disaggregated pool should have.";
            sheet.put("stage_replicas_wanted", help, &[name, ("stage", stage)], f64::from(count))?;
        }
    }
    sheet.put(
        "replicas_wanted",
        "The replicas that it should have. Scale on this.",
        &[name],
        f64::from(decode + prefill.unwrap_or(0)),
    )
}

fn gpus(replica: &Replica, labels: [(&str, &str); 2], sheet: &mut Sheet) -> Written {
    let Some(gpus) = replica.gpus() else { return Ok(()) };
    let flag = |on: bool| f64::from(u8::from(on));
    sheet.put(
        "replica_gpu_exporter_up",
        "Whether an exporter reports its GPUs.",
        &labels,
        flag(gpus.is_ok()),
    )?;
    let Ok(gpus) = gpus else { return Ok(()) };
    let trouble = replica.conditions().gpu;
    for throttle in Throttle::ALL {
        let labels = [labels[0], labels[1], ("reason", throttle.name())];
        sheet.put(
            "replica_gpu_throttled",
            "Whether any of its GPUs is throttled.",
            &labels,
            flag(trouble.has(throttle)),
        )?;
    }
    let xid = f64::from(trouble.xid.unwrap_or(0));
    sheet.put("replica_gpu_xid", "The code of a recent or lasting XID error, or 0.", &labels, xid)?;
    let hottest = gpus.values().filter_map(|gpu| gpu.celsius).reduce(f64::max);
    sheet.put("replica_gpu_temperature_celsius", "Its hottest GPU.", &labels, hottest)
}

/// Tenants appear once they have sent something. A model that a reload has removed is left out.
fn tenants(admin: &Admin, sheet: &mut Sheet) -> Written {
    for tenant in admin.tenants.all() {
        let ((in_flight, reserved), usage) = (tenant.in_flight(), tenant.usage());
        let name = ("tenant", &*tenant.name);
        if let Some(status) = tenant.budget() {
            let labels = [name, ("unit", status.budget.unit.name()), ("per", status.budget.per.name())];
            sheet.put("tenant_budget_limit", "A tenant's budget.", &labels, status.budget.limit)?;
            sheet.put("tenant_budget_remaining", "What is left of it.", &labels, status.remaining())?;
            sheet.put(
                "tenant_budget_reset_timestamp_seconds",
                "When it is whole again.",
                &labels,
                status.window.end as f64,
            )?;
        }
        if in_flight > 0 || !usage.is_empty() {
            sheet.put("tenant_in_flight", "A tenant's requests in flight.", &[name], f64::from(in_flight))?;
            sheet.put(
                "tenant_reserved_tokens",
                "The tokens that they have reserved.",
                &[name],
                reserved as f64,
            )?;
            let [memory, cache, connections] = [Resource::Memory, Resource::Cache, Resource::Connections]
                .map(|resource| tenant.share.used(resource) as f64);
            sheet.put(
                "tenant_memory_bytes",
                "Its part of max_memory, without the cache.",
                &[name],
                memory,
            )?;
            sheet.put("tenant_cache_bytes", "Its part of the response cache.", &[name], cache)?;
            sheet.put("tenant_connections", "Its part of max_connections.", &[name], connections)?;
        }
        for (model, totals) in
            usage.iter().filter(|(model, _)| &**model == "other" || admin.fleet.has_model(model))
        {
            let model = ("model", &**model);
            sheet.put(
                "tenant_requests_total",
                "Requests that passed a tenant's limits.",
                &[name, model],
                totals.requests as f64,
            )?;
            sheet.put(
                "tenant_cost_total",
                "Their cost at the configured prices.",
                &[name, model],
                totals.cost,
            )?;
            for (kind, tokens) in [
                ("prompt", totals.prompt_tokens),
                ("cached", totals.cached_tokens),
                ("output", totals.output_tokens),
            ] {
                sheet.put(
                    "tenant_tokens_total",
                    "Their tokens; prompt includes cached.",
                    &[name, model, ("kind", kind)],
                    tokens as f64,
                )?;
            }
        }
    }
    Ok(())
}

/// The series of one scrape.
#[derive(Default)]
struct Sheet {
    registry: Registry,
    families: HashMap<&'static str, Family>,
}

enum Family {
    Counter(CounterVec),
    Gauge(GaugeVec),
}

impl Sheet {
    /// A name that ends in `_total` is a counter. No value, no series.
    fn put(
        &mut self,
        name: &'static str,
        help: &str,
        labels: &[(&str, &str)],
        value: impl Into<Option<f64>>,
    ) -> Written {
        let Some(value) = value.into() else { return Ok(()) };
        let (keys, values): (Vec<_>, Vec<_>) = labels.iter().copied().unzip();
        if !self.families.contains_key(name) {
            let options = Opts::new(name, help).namespace("hopwise");
            let family = if name.ends_with("_total") {
                Family::Counter(CounterVec::new(options, &keys)?)
            } else {
                Family::Gauge(GaugeVec::new(options, &keys)?)
            };
            self.registry.register(match &family {
                Family::Counter(counter) => Box::new(counter.clone()),
                Family::Gauge(gauge) => Box::new(gauge.clone()),
            })?;
            self.families.insert(name, family);
        }
        match &self.families[name] {
            Family::Counter(counter) => counter.get_metric_with_label_values(&values)?.inc_by(value),
            Family::Gauge(gauge) => gauge.get_metric_with_label_values(&values)?.set(value),
        }
        Ok(())
    }
}
