// The headline figures and their charts.

import { chart } from "./chart.js";
import { byId, count, make, percent, show, sum, time } from "./dom.js";

export function drawTiles({ minute, classes }, pools, status) {
  const tile = (name, value, note, tone = "") => make("div.card", make("span.faint", name), make(`b.${tone}`, value), make("small", note));
  const latency = (name, { p50, p99 }, none) => tile(`${name}, p50`, time(p50), p50 == null ? none : `p99 ${time(p99)}, last minute`);
  const judged = sum(classes, (each) => each.requests);
  const onTime = judged ? sum(classes, (each) => each.requests * (each.on_time ?? 0)) / judged : null;
  const [queued, oldest] = [sum(pools, (pool) => pool.queued), Math.max(0, ...pools.map((pool) => pool.oldest_wait_ms))];
  const replicas = pools.flatMap((pool) => pool.replicas);
  const available = replicas.filter((replica) => replica.available).length;
  const [held, needed, capacity] = ["held", "working_set_tokens", "capacity_tokens"].map((key) => sum(pools, (pool) => pool[key] ?? 0));
  const isOverspent = classes.some((each) => each.budget_left < 0);
  const hasAnswers = minute.answer_ms.p50 != null;
  const showsStreams = minute.ttft_ms.p50 != null || !hasAnswers;
  show(
    "tiles",
    showsStreams && latency("First token", minute.ttft_ms, "no stream in the last minute"),
    showsStreams && latency("Token gap", minute.tpot_ms, "no stream in the last minute"),
    hasAnswers && latency("Whole answer", minute.answer_ms),
    tile("On time", percent(onTime), judged ? `of ${count(judged)}, last hour` : "no request had a target", isOverspent ? "bad" : ""),
    tile("Requests a second", count(minute.per_second), `${count(status.requests)} in flight, ${count(minute.failed)} failed`),
    tile("Queue", count(queued), queued ? `the oldest for ${time(oldest)}` : "nothing waits"),
    tile("Held for cache space", count(held), `working set ${count(needed)} of ${count(capacity || null)} tokens`, held ? "warn" : ""),
    tile("Replicas", `${available} of ${replicas.length}`, `available, ${sum(pools, (pool) => pool.replicas_wanted)} wanted`, available < replicas.length ? "warn" : ""),
  );
}

export function drawCharts({ minute, steps, step_seconds }) {
  const has = (kind) => [minute, ...steps].some((step) => step[`${kind}_ms`].p50 != null);
  const showsStreams = has("ttft") || !has("answer");
  const shown = { ttft: showsStreams, tpot: showsStreams, answer: has("answer") };
  // A chart is as wide as its card, so all cards take their places first.
  for (const kind in shown) byId(kind).parentElement.hidden = !shown[kind];
  for (const kind in shown) {
    const line = (name) => [name, steps.map((step) => step[`${kind}_ms`][name])];
    chart(kind, Object.fromEntries(["p50", "p95", "p99"].map(line)), step_seconds, time);
  }
  const rates = { all: steps.map((step) => step.per_second), failed: steps.map((step) => step.failed / step_seconds) };
  chart("rate", rates, step_seconds, count);
}
