// The list of requests, with its filters and pages, and which request is chosen. The page's address holds all but the page number.

import { ask, query } from "./api.js";
import { byId, make, offer, show } from "./dom.js";
import { isInUse } from "./patch.js";
import { drawList, drawRequest, keyOf, linkTo } from "./requests.js";

const PAGE = 17;
const FILTERS = ["tenant", "replica", "cause"];

/** `chosen` is null until someone chooses, and the first in the list is shown meanwhile. `asOf` holds later pages still. */
const state = { view: "slowest", filters: {}, offset: 0, asOf: null, chosen: null, requests: [], causes: new Set() };

const addressOf = (request) => `#${query({ view: state.view, ...state.filters, ...(request?.id && linkTo(request)) })}`;

export const listPath = () => `requests?${query({ view: state.view, ...state.filters, limit: PAGE, offset: state.offset, as_of: state.offset ? state.asOf : null })}`;

function drawRows() {
  const shown = state.chosen ?? state.requests[0];
  const empty = FILTERS.some((name) => state.filters[name]) ? "No request in this view fits the filters." : "None yet.";
  drawList(state.requests, shown, { choose: open, addressOf, empty });
  if (!state.chosen || state.chosen.id) drawRequest(shown, addressOf(shown));
}

function choose(request) {
  state.chosen = request;
  history.replaceState(null, "", addressOf(request));
  drawRows();
}

/** On a narrow screen the detail is below the list, out of sight. */
function reveal() {
  const card = byId("request").parentElement;
  const isBelow = card.offsetTop > byId("requests").offsetTop;
  card.scrollIntoView({ block: isBelow ? "start" : "nearest" });
}

function open(request) {
  choose(request);
  reveal();
}

export async function lookUp(id, owner = {}) {
  try {
    open(await ask(`requests/${encodeURIComponent(id)}?${query(owner)}`));
  } catch (error) {
    state.chosen = {};
    show("request", make("p.bad", error.status ? error.message : "The gateway does not answer."));
    reveal();
  }
}

export function drawPage({ requests, total, as_of, endings }, tenants, pools) {
  // A row that someone is using stays, although newer requests have pushed it off the page.
  const busy = [...byId("requests").querySelectorAll("tbody tr")].filter(isInUse).map((row) => row.dataset.key);
  const isKept = (request) => busy.includes(keyOf(request)) && !requests.some((other) => keyOf(other) === keyOf(request));
  Object.assign(state, { requests: [...requests, ...state.requests.filter(isKept).slice(0, PAGE)], asOf: as_of });
  drawRows();
  for (const cause of requests.flatMap((request) => request.verdict.causes)) state.causes.add(cause);
  const causes = [...Object.entries(endings).map(([code, number]) => [code, `${code} (${number})`]), ...[...state.causes].sort()];
  offer("filter-cause", "Any cause", causes, state.filters.cause ?? "");
  offer("filter-tenant", "Any tenant", tenants.map(({ name }) => name).sort(), state.filters.tenant ?? "");
  offer("filter-replica", "Any replica", [...new Set(pools.flatMap((pool) => pool.replicas.map(({ name }) => name)))], state.filters.replica ?? "");
  for (const button of byId("views").children) button.setAttribute("aria-pressed", button.value === state.view);
  show("range", requests.length ? `${state.offset + 1}–${state.offset + requests.length} of ${total}` : "");
  byId("previous").disabled = !state.offset;
  byId("next").disabled = state.offset + PAGE >= total;
}

/** Takes the view and filters from the address. Returns a function that opens the request in it, if there is one. */
export function readAddress() {
  const fields = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  const view = [...byId("views").children].some((button) => button.value === fields.view) ? fields.view : "slowest";
  Object.assign(state, { view, filters: Object.fromEntries(FILTERS.map((name) => [name, fields[name]])), offset: 0, chosen: null, requests: [] });
  return fields.request ? () => lookUp(fields.request, { tenant: fields.owner, time: fields.time }) : null;
}

/** Wires the controls. Returns a function that lists one tenant's requests. */
export function controlList(refresh) {
  const change = (changes) => {
    Object.assign(state, { offset: 0, chosen: null, requests: [] }, changes);
    history.replaceState(null, "", addressOf(state.chosen));
    refresh();
  };
  for (const button of byId("views").children) button.addEventListener("click", () => change({ view: button.value }));
  for (const name of FILTERS) {
    byId(`filter-${name}`).addEventListener("change", (event) => change({ filters: { ...state.filters, [name]: event.target.value } }));
  }
  byId("previous").addEventListener("click", () => change({ offset: Math.max(0, state.offset - PAGE), chosen: state.chosen }));
  byId("next").addEventListener("click", () => change({ offset: state.offset + PAGE, chosen: state.chosen }));
  // Someone who begins to read the detail keeps it.
  for (const event of ["pointerdown", "focusin"]) {
    byId("request").addEventListener(event, () => (state.chosen ??= state.requests[0] ?? null));
  }
  return (tenant) => {
    change({ view: "recent", filters: { tenant } });
    byId("requests").parentElement.scrollIntoView({ block: "start" });
  };
}
