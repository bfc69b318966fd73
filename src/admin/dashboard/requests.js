// Requests: the list, one request's waterfall, and the median against the p99.

import { NONE, badge, byId, count, keyed, make, money, show, table, time, titled } from "./dom.js";

const REASONS = {
  prefix: "it had the prompt's prefix cached",
  "least-queue": "no replica with room had less work ahead",
  spill: "a replica with more of the prefix was too busy",
  quickest: "its first token was predicted to come soonest",
  balance: "it was the best choice for the pool's load and caches, though not the quickest",
  retry: "an earlier attempt failed",
  fallback: "the model's own pool refused or failed it",
  overflow: "the class's own pool had no room",
};

/** A part that is shorter than this share of the p99 in both columns gets no row. */
const LEAST_SHARE = 0.002;

const colour = (part) => (["engine-queue", "engine-other"].includes(part.name) ? part.name : part.place);

/** Parts at their places on a line that is `whole` milliseconds long. */
function track(parts, whole) {
  const bar = (part) => {
    const element = titled(`${part.name} ${time(part.ms)}`, make(`i.${colour(part)}.${part.estimate ? "estimate" : ""}`));
    element.style.left = `${Math.min(99.5, (100 * part.start_ms) / (whole || 1))}%`;
    element.style.width = `${(100 * part.ms) / (whole || 1)}%`;
    return element;
  };
  return make("span.track", parts.map(bar));
}

const marked = (part, ms) => `${part.estimate ? "≈ " : ""}${time(ms)}`;

function outcome(request) {
  if (request.code !== "ok") return badge(request.code, request.ended_by === "client" ? "warn" : "bad");
  if (request.on_time === false) return badge("late", "bad");
  return request.cache === "hit" ? badge("cached", "good") : make("span.faint", request.verdict.causes.join(request.verdict.certain ? ", " : " or ") || NONE);
}

/** Clients choose ids, so it takes all three to name one request. */
export const linkTo = ({ id, tenant, time }) => ({ request: id, owner: tenant, time });

export const keyOf = (request) => JSON.stringify(linkTo(request));

const link = (text, href) => Object.assign(make("a", text), { href });

export function drawList(requests, chosen, { choose, addressOf, empty }) {
  const longest = Math.max(...requests.map((request) => request.total_ms));
  const row = (request) => [
    titled(request.id, link(request.id, addressOf(request))),
    outcome(request),
    new Date(request.time).toLocaleTimeString("en-GB"),
    titled(request.class && `Class ${request.class}`, make("span", request.tenant ?? NONE)),
    time(request.stream ? request.ttft_ms : null),
    time(request.total_ms),
    track(request.waterfall, longest),
  ];
  const list = table(["Id", "<Cause", "Time", "<Tenant", "First token", "Total", "<Waterfall"], requests.map(row), empty);
  list.querySelectorAll("tbody tr").forEach((element, at) => {
    const request = requests[at];
    keyed(keyOf(request), element).classList.toggle("chosen", chosen != null && keyOf(request) === keyOf(chosen));
    element.onclick = (event) => {
      // With one of these keys, the link opens elsewhere.
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      choose(request);
    };
  });
  show("requests", list);
}

export function drawRequest(request, address) {
  if (!request) return show("request", make("p.faint", "Choose a request, or look one up by its id."));
  const { tokens, verdict, waterfall } = request;
  const facts = [
    `${request.status} ${request.code}`,
    request.tenant,
    request.class,
    request.model,
    tokens.prompt != null && `${count(tokens.prompt)} tokens in (${count(tokens.cached ?? 0)} cached), ${count(tokens.output)} out`,
    request.cost > 0 && `cost ${money(request.cost)}`,
  ];
  const row = (part) => [make("span", part.name), track([part], request.total_ms), make("span", marked(part, part.ms))];
  const drawn = new Set([...waterfall.map((part) => part.name), "replica", "total"]);
  const note = (entry) => [entry.name, entry.ms != null && time(entry.ms).replace(" ", "\u00a0"), entry.desc && `(${entry.desc})`].filter(Boolean).join(" ");
  show(
    "request",
    make("p", titled("A link to this request", link(make("b", request.id), address)), make("br"), make("small", facts.filter(Boolean).join(" · "))),
    request.trouble.length > 0 && make("ul.trouble", request.trouble.map((sentence) => make("li", sentence))),
    make("p.verdict", verdict.sentence, verdict.advice.map((advice) => [make("br"), make("small", advice)])),
    make("div.rows", waterfall.map(row)),
    make("p.faint", request.timing.filter((entry) => !drawn.has(entry.name)).map(note).join(" · ")),
    request.route && route(request.route),
    request.refused_prediction_ms != null && make("p", `Its first token was predicted in ${time(request.refused_prediction_ms)}.`),
  );
}

function route({ reason, chosen, others, actual_ms, calibrated }) {
  const row = (choice) => [
    make(choice === chosen ? "b" : "span", choice.replica, choice.rank != null && ` rank ${choice.rank}`),
    count(choice.cached_tokens),
    ...[choice.backlog_ms, choice.prefill_ms, choice.predicted_ms, choice === chosen ? actual_ms : null].map(time),
  ];
  const why = `${REASONS[reason] ?? reason}${calibrated ? "" : "; its speed was still being learned"}`;
  return [
    make("h3", "Why this replica ", make("small", why)),
    table(["Replica", "Cached", "Backlog", "Prefill", "Predicted", "Actual"], [chosen, ...others].map(row)),
  ];
}

export function drawPhases({ requests, stream, phases, median_ms, p99_ms, sentence }) {
  show("compared", requests ? `to the ${stream ? "first token" : "answer"}, last ${count(requests)} requests` : "");
  if (!requests) return show("phases", make("p.faint", "No answers yet."));
  const stacked = (side) => {
    let end = 0;
    return phases.map((phase) => ({ ...phase, ms: phase[side], start_ms: (end += phase[side]) - phase[side] })).filter((part) => part.ms > 0);
  };
  const bar = (name, side, whole) => [make("span", name), track(stacked(side), p99_ms), make("span", time(whole))];
  const row = (phase) => [make(`span.key.${colour(phase)}`, phase.name), marked(phase, phase.median_ms), marked(phase, phase.p99_ms)];
  const matters = (phase) => Math.max(phase.median_ms, phase.p99_ms) >= LEAST_SHARE * p99_ms;
  show(
    "phases",
    make("div.rows", bar("median", "median_ms", median_ms), bar("p99", "p99_ms", p99_ms)),
    table(["Phase", "Median", "p99"], phases.filter(matters).map(row), ""),
    make("p.faint", sentence),
  );
}
