// Every tenant: its traffic, and its spend against its budget.

import { ask, query } from "./api.js";
import { spendLine } from "./chart.js";
import { NONE, badge, button, byId, count, make, meter, money, show, sum, table, time, titled } from "./dom.js";

const PAGE = 25;
const DAY_MS = 86_400_000;
/** Summing the ledger is dearer than the other questions, so it is asked less often. */
const USAGE_INTERVAL_MS = 10000;

/** `usage` maps a tenant to its rows by day, and is null without a ledger. */
const state = { tenants: [], usage: null, usageAt: 0, usageError: "", sort: "Requests", descending: true, page: 0, onChoose: null };

const dayName = (ms) => new Date(ms).toISOString().slice(0, 10);

/** The first day of the running day, week or month in UTC, and how many days it has. */
function period(per) {
  const now = new Date();
  const [year, month, today] = [now.getUTCFullYear(), now.getUTCMonth(), now - (now % DAY_MS)];
  if (per === "day") return { start: today, days: 1 };
  if (per === "week") return { start: today - ((now.getUTCDay() + 6) % 7) * DAY_MS, days: 7 };
  return { start: Date.UTC(year, month), days: new Date(Date.UTC(year, month + 1, 0)).getUTCDate() };
}

/** Never fails, since the rest of the page needs no ledger. */
export async function loadUsage() {
  if (Date.now() - state.usageAt < USAGE_INTERVAL_MS) return;
  state.usageAt = Date.now();
  const rows = async (start, by) => (await ask(`usage?${query({ since: dayName(start), by })}`)).rows;
  try {
    const hasDailyBudget = state.tenants.some((tenant) => tenant.budget?.per === "day");
    const days = await rows(Math.min(period("week").start, period("month").start), "tenant,day");
    const hours = hasDailyBudget ? await rows(period("day").start, "tenant,hour") : [];
    state.usage = { days: Map.groupBy(days, (row) => row.tenant), hours: Map.groupBy(hours, (row) => row.tenant) };
    state.usageError = "";
  } catch (error) {
    Object.assign(state, { usage: null, usageError: error.status ? error.message : "" });
  }
  draw();
}

const tokensOf = (row) => row.prompt_tokens + row.output_tokens;

/** Adds what the ledger knows: this month's sums, and the running total over the budget's period. */
function withUsage(tenant) {
  if (!state.usage) return tenant;
  const days = state.usage.days.get(tenant.name) ?? [];
  const month = days.filter((row) => row.day >= dayName(period("month").start));
  const { start, days: length } = period(tenant.budget?.per);
  const [rows, stepMs] = length === 1 ? [state.usage.hours.get(tenant.name) ?? [], DAY_MS / 24] : [days, DAY_MS];
  const amounts = Array(Math.floor((Date.now() - start) / stepMs) + 1).fill(0);
  for (const row of rows) {
    const step = length === 1 ? Number(row.hour.slice(11, 13)) : (Date.parse(row.day) - start) / DAY_MS;
    if (step in amounts) amounts[step] += tenant.budget?.unit === "tokens" ? tokensOf(row) : row.cost;
  }
  const line = { amounts, steps: (length * DAY_MS) / stepMs };
  return { ...tenant, tokens: sum(month, tokensOf), cost: sum(month, (row) => row.cost), line };
}

const used = ({ budget }) => (budget?.spent == null ? null : budget.spent / budget.limit);

function budgetCell(tenant) {
  const { budget } = tenant;
  if (!budget) return NONE;
  const [share, spell] = [used(tenant), budget.unit === "tokens" ? count : money];
  const words = `${spell(budget.spent)} of ${spell(budget.limit)}${budget.unit === "tokens" ? " tokens" : ""} a ${budget.per} `;
  return titled(`It resets at ${budget.resets}.`, make("span", make("small", words), share >= 1 ? badge("spent", "bad") : meter(share, share >= 0.8 ? "warn" : "good")));
}

const p99 = (tenant) => tenant.ttft_ms.p99 ?? tenant.answer_ms.p99;

function p99Cell(tenant) {
  const [times, what] = tenant.ttft_ms.p99 == null ? [tenant.answer_ms, "Whole answer"] : [tenant.ttft_ms, "First token"];
  return titled(`${what}, over its recent requests. The median is ${time(times.p50)}.`, make("span", time(times.p99)));
}

const counted = (field, tone = "") => ({ value: (tenant) => tenant[field], cell: (tenant) => make(`span.${tenant[field] ? tone : ""}`, count(tenant[field])) });

const COLUMNS = {
  Tenant: { value: (tenant) => tenant.name, cell: ({ name }) => titled(`Show the requests of ${name}`, button(name, () => state.onChoose(name))) },
  "In flight": counted("in_flight"),
  Requests: counted("requests"),
  Limited: counted("limited", "warn"),
  Failed: counted("failed", "bad"),
  p99: { value: p99, cell: p99Cell },
  Tokens: counted("tokens"),
  Cost: { value: (tenant) => tenant.cost, cell: (tenant) => money(tenant.cost) },
  "Spend over time": { cell: ({ line, budget }) => line && spendLine(line.amounts, line.steps, budget?.limit, `Spend in this ${budget?.per ?? "month"}, on this gateway`) },
  Budget: { value: used, cell: budgetCell },
};

/** Those with no value come last in either direction. */
function order(one, other) {
  const [a, b] = [one, other].map(COLUMNS[state.sort].value);
  if (a === b) return one.name.localeCompare(other.name);
  if (a == null || b == null) return (a == null) - (b == null);
  return (typeof a === "string" ? a.localeCompare(b) : a - b) * (state.descending ? -1 : 1);
}

function change(changes) {
  Object.assign(state, changes);
  draw();
}

function heading(name) {
  if (!COLUMNS[name].value) return name;
  const isSorted = state.sort === name;
  const element = button(name, () => change({ sort: name, descending: isSorted ? !state.descending : name !== "Tenant", page: 0 }));
  if (isSorted) element.className = state.descending ? "descending" : "ascending";
  return element;
}

function draw() {
  const wanted = byId("tenant-search").value.trim().toLowerCase();
  const tenants = state.tenants.filter(({ name }) => name.toLowerCase().includes(wanted)).map(withUsage).sort(order);
  state.page = Math.max(0, Math.min(state.page, Math.ceil(tenants.length / PAGE) - 1));
  const first = state.page * PAGE;
  const names = Object.keys(COLUMNS).filter((name) => state.usage || name !== "Spend over time");
  const rows = tenants.slice(first, first + PAGE).map((tenant) => names.map((name) => COLUMNS[name].cell(tenant)));
  show("tenants", table(names.map(heading), rows, "No tenant has such a name."));
  show("tenant-span", `requests of the last hour; tokens and cost ${state.usage ? "of this month" : "since the gateway started"}`);
  show("usage-note", state.usageError && `No spend over time: ${state.usageError}`);
  show("tenant-range", `${first + 1}–${first + rows.length} of ${tenants.length}`);
  byId("tenant-pages").hidden = tenants.length <= PAGE;
  byId("tenants-previous").disabled = !first;
  byId("tenants-next").disabled = first + PAGE >= tenants.length;
}

export function drawTenants({ tenants }, accounts, onChoose) {
  const budgets = new Map(accounts.map(({ name, budget }) => [name, budget]));
  change({ tenants: tenants.map((tenant) => ({ ...tenant, budget: budgets.get(tenant.name) })), onChoose });
}

byId("tenant-search").addEventListener("input", () => change({ page: 0 }));
byId("tenants-previous").addEventListener("click", () => change({ page: state.page - 1 }));
byId("tenants-next").addEventListener("click", () => change({ page: state.page + 1 }));
