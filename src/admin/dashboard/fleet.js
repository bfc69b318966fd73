// Classes, replicas and canaries, and draining a replica.

import { ask } from "./api.js";
import { NONE, badge, button, byId, count, make, meter, percent, show, table, time, titled } from "./dom.js";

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

const gpuReading = ({ index, celsius, sm_clock_mhz, watts }) => `GPU ${index}: ${count(celsius)} °C, ${count(sm_clock_mhz)} MHz, ${count(watts)} W`;

/** One badge for each thing that is wrong with any of a replica's GPUs. */
function gpuBadges({ gpus = [], gpus_error, slow }) {
  if (gpus_error) return [badge("GPU unknown", "faint", gpus_error)];
  const troubles = (gpu) => [...gpu.throttled, ...(gpu.xid ? [`XID ${gpu.xid}`] : [])];
  // A power cap is usual under load.
  const tone = (trouble) => (trouble === "power-cap" && !slow ? "faint" : trouble === "hot" ? "warn" : "bad");
  const readings = (trouble) => gpus.filter((gpu) => troubles(gpu).includes(trouble)).map(gpuReading).join("\n");
  return [...new Set(gpus.flatMap(troubles))].map((trouble) => badge(`GPU ${trouble}`, tone(trouble), readings(trouble)));
}

/** Drains or resumes a replica, after asking. */
async function steer(replica, pools) {
  const { name, draining } = replica;
  const isAlone = (pool) => {
    const own = pool.replicas.find((each) => each.name === name);
    return own?.available && !pool.replicas.some((each) => each !== own && each.role === own.role && each.available);
  };
  const warning = pools.filter(isAlone).map((pool) => `\n\nIt is the last available replica of pool ${pool.name}.`);
  const question = draining
    ? `Resume ${name}?\n\nThis gateway will send it new requests again.`
    : `Drain ${name}?\n\nThis gateway will send it no new requests. Those in flight run to their end.${warning.join("")}`;
  if (!confirm(question)) return;
  try {
    await ask(`replicas/${encodeURIComponent(name)}/drain`, { method: draining ? "DELETE" : "POST" });
    show("steered");
  } catch (error) {
    show("steered", error.status ? error.message : `The gateway did not answer, so ${name} may not have changed.`);
  }
}

export function drawReplicas(pools, refresh) {
  const badges = (replica) => [
    // A drain hides no trouble, and a replica of last resort is available without being well.
    replica.state !== "up" ? badge(replica.state, "bad", replica.reason) : !replica.draining && badge("up", replica.available ? "good" : "bad"),
    replica.draining && badge(replica.handing_over ? "handing over" : replica.in_flight ? "draining" : "drained", "warn"),
    replica.ejected_models.length > 0 && badge("partly ejected", "bad", `It fails requests for ${replica.ejected_models.join(", ")}.`),
    replica.role === "prefill" && badge("prefill", "faint"),
    replica.ranks > 1 && badge(`${replica.ranks} ranks`, "faint", replica.reported.ranks.map(rankLoad).join("\n")),
    replica.cold && badge("cold", "warn", `It started ${replica.up_seconds} s ago.`),
    replica.slow && badge(`slow ${replica.slowness.toFixed(1)}×`, "bad", "Its times, against its siblings' for like requests."),
    ...gpuBadges(replica),
  ];
  const row = (replica) => [
    titled([replica.name, replica.pod, replica.engine].filter(Boolean).join(", "), make("span", replica.name)),
    badges(replica),
    titled(replica.sequence_cap && `It runs at most ${replica.sequence_cap} at once on a rank.`, make("span", count(replica.in_flight))),
    time(replica.backlog_ms),
    meter(replica.hit_rate),
    percent(replica.reported.kv_usage, 0),
    titled("The tokens of the conversations that live on it, against what its caches hold.", make("span", `${count(replica.resident_tokens)} / ${count(replica.capacity_tokens)}`)),
    replica.prefill_tokens_per_second == null ? NONE : `${count(replica.prefill_tokens_per_second)}/s`,
    time(replica.token_gap_ms),
    button(replica.draining ? "Resume" : "Drain", () => steer(replica, pools).then(refresh)),
  ];
  const headings = ["Replica", "<State", "In flight", "Backlog", "Prefix hits", "KV", "Resident", "Prefill", "Token gap", "Action"];
  const section = (pool) => [
    pools.length > 1 && make("h3", pool.name, " ", make("small", `${pool.queued} queued, ${pool.held} held for cache space`)),
    ...pool.services.filter((service) => service.error).map(({ name, error }) => make("p", badge("out of date", "warn"), ` ${name}: ${error}`)),
    table(headings, pool.replicas.map(row), "This pool has no replicas."),
  ];
  show("replicas", pools.map(section));
}

export function drawCanaries(canaries) {
  const spread = (times) => (times ? `${time(times.p50)} / ${time(times.p95)}` : NONE);
  const row = (name, score) => [name, count(score.samples), percent(score.error_rate), ...[score.ttft_ms, score.tpot_ms, score.total_ms].map(spread)];
  const headings = ["Side", "Requests", "Errors", "First token p50 / p95", "Token gap p50 / p95", "Total p50 / p95"];
  const state = ({ rolled_back, candidate_ready, weight }) => {
    if (rolled_back) return [badge("rolled back", "bad"), rolled_back];
    if (!candidate_ready) return [badge("candidate unavailable", weight ? "bad" : "warn"), `Its weight is ${percent(weight)}, but none of its replicas is ready.`];
    return badge(`${percent(weight)} on the candidate`, "good");
  };
  const section = (card) => [
    make("p", make("b", card.model), " ", state(card)),
    table(headings, [row("baseline", card.baseline), row("candidate", card.candidate)]),
  ];
  byId("rollouts").hidden = !canaries.length;
  show("canaries", canaries.map(section));
}
