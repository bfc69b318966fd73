// The gateway as a whole: its figures, classes, replicas, tenants and canaries.

import { chart } from "./chart.js";
import { NONE, badge, byId, count, make, meter, percent, show, sum, table, time, titled } from "./dom.js";

export function drawTiles({ minute, classes }, pools, status) {
  const tile = (name, value, note, tone = "") => make("div.card", make("span.faint", name), make(`b.${tone}`, value), make("small", note));
  const judged = sum(classes, (each) => each.requests);
  const onTime = judged ? sum(classes, (each) => each.requests * (each.on_time ?? 0)) / judged : null;
  const [queued, oldest] = [sum(pools, (pool) => pool.queued), Math.max(0, ...pools.map((pool) => pool.oldest_wait_ms))];
  const replicas = pools.flatMap((pool) => pool.replicas);
  const available = replicas.filter((replica) => replica.available).length;
  const [held, needed, capacity] = ["held", "working_set_tokens", "capacity_tokens"].map((key) => sum(pools, (pool) => pool[key] ?? 0));
  const isOverspent = classes.some((each) => each.budget_left < 0);
  show(
    "tiles",
    tile("First token, p50", time(minute.ttft_ms.p50), `p99 ${time(minute.ttft_ms.p99)}, last minute`),
    tile("Token gap, p50", time(minute.tpot_ms.p50), `p99 ${time(minute.tpot_ms.p99)}, last minute`),
    tile("On time", percent(onTime), judged ? `of ${count(judged)}, last hour` : "no request had a target", isOverspent ? "bad" : ""),
    tile("Requests a second", count(minute.per_second), `${count(status.requests)} in flight, ${count(minute.failed)} failed`),
    tile("Queue", count(queued), queued ? `the oldest for ${time(oldest)}` : "nothing waits"),
    tile("Held for cache space", count(held), `working set ${count(needed)} of ${count(capacity || null)} tokens`, held ? "warn" : ""),
    tile("Replicas", `${available} of ${replicas.length}`, "available", available < replicas.length ? "warn" : ""),
  );
}

export function drawCharts({ steps, step_seconds }) {
  for (const kind of ["ttft", "tpot"]) {
    const line = (name) => [name, steps.map((step) => step[`${kind}_ms`][name])];
    chart(kind, Object.fromEntries(["p50", "p95", "p99"].map(line)), step_seconds, time);
  }
  const rates = { all: steps.map((step) => step.per_second), failed: steps.map((step) => step.failed / step_seconds) };
  chart("rate", rates, step_seconds, count);
}

export function drawClasses({ classes }) {
  const tone = (left) => (left < 0 ? "bad" : left < 0.25 ? "warn" : "good");
  const row = (each) => [
    each.name || "(no class)",
    `${time(each.ttft_target_ms)} / ${time(each.tpot_target_ms)}`,
    count(each.requests),
    percent(each.on_time),
    percent(each.objective, 2),
    each.budget_left < 0 ? make("span.bad", "spent") : meter(each.budget_left, tone(each.budget_left)),
    each.burn_rate == null
      ? NONE
      : titled("Over five minutes. At 1, the budget is just used up.", make(each.burn_rate > 1 ? "span.bad" : "span", `${each.burn_rate.toFixed(1)}×`)),
  ];
  const headings = ["Class", "Targets", "Requests", "On time", "Objective", "Budget left", "Burn"];
  show("classes", table(headings, classes.map(row), "No class is configured, and no request has stated a target."));
}

const rankLoad = ({ rank, running, waiting, kv_usage }) => `Rank ${rank}: ${count(running)} running, ${count(waiting)} waiting, KV ${percent(kv_usage, 0)}`;

export function drawReplicas(pools) {
  const badges = (replica) => [
    replica.draining ? badge("draining", "warn") : badge(replica.state, replica.available ? "good" : "bad", replica.reason),
    replica.role === "prefill" && badge("prefill", "faint"),
    replica.ranks > 1 && badge(`${replica.ranks} ranks`, "faint", replica.reported.ranks.map(rankLoad).join("\n")),
    replica.cold && badge("cold", "warn", `It started ${replica.up_seconds} s ago.`),
    replica.slow && badge(`slow ${replica.slowness.toFixed(1)}×`, "bad", "Its prefill, against its siblings' median."),
  ];
  const row = (replica) => [
    titled(`${replica.name}, ${replica.engine}`, make("span", replica.name)),
    badges(replica),
    titled(replica.sequence_cap && `It runs at most ${replica.sequence_cap} at once on a rank.`, make("span", count(replica.in_flight))),
    time(replica.backlog_ms),
    meter(replica.hit_rate),
    percent(replica.reported.kv_usage, 0),
    titled("The tokens of the conversations that live on it, against what its caches hold.", make("span", `${count(replica.resident_tokens)} / ${count(replica.capacity_tokens)}`)),
    replica.prefill_tokens_per_second == null ? NONE : `${count(replica.prefill_tokens_per_second)}/s`,
    time(replica.token_gap_ms),
  ];
  const headings = ["Replica", "<State", "In flight", "Backlog", "Prefix hits", "KV", "Resident", "Prefill", "Token gap"];
  const section = (pool) => [
    pools.length > 1 && make("h3", pool.name, " ", make("small", `${pool.queued} queued, ${pool.held} held for cache space`)),
    table(headings, pool.replicas.map(row), "This pool has no replicas."),
  ];
  show("replicas", pools.map(section));
}

export function drawTenants({ tenants }) {
  const row = (tenant) => [
    tenant.name,
    count(tenant.in_flight),
    count(tenant.requests),
    make(tenant.limited ? "span.warn" : "span", count(tenant.limited)),
    make(tenant.failed ? "span.bad" : "span", count(tenant.failed)),
    titled(`First token. The median is ${time(tenant.ttft_ms.p50)}.`, make("span", time(tenant.ttft_ms.p99))),
    titled("Since the gateway started.", make("span", count(tenant.tokens))),
    titled("Since the gateway started.", make("span", Math.abs(tenant.cost).toFixed(2))),
  ];
  const headings = ["Tenant", "In flight", "Requests", "Limited", "Failed", "p99", "Tokens", "Cost"];
  show("tenants", table(headings, tenants.map(row), "No requests yet."));
}

export function drawCanaries(canaries) {
  const spread = (times) => (times ? `${time(times.p50)} / ${time(times.p95)}` : NONE);
  const row = (name, score) => [name, count(score.samples), percent(score.error_rate), ...[score.ttft_ms, score.tpot_ms, score.total_ms].map(spread)];
  const headings = ["Side", "Requests", "Errors", "First token p50 / p95", "Token gap p50 / p95", "Total p50 / p95"];
  const section = (card) => [
    make("p", make("b", card.model), " ", card.rolled_back ? [badge("rolled back", "bad"), card.rolled_back] : badge(`${percent(card.weight)} on the candidate`, "good")),
    table(headings, [row("baseline", card.baseline), row("candidate", card.candidate)]),
  ];
  byId("rollouts").hidden = !canaries.length;
  show("canaries", canaries.map(section));
}
