// Asks the admin API, and redraws.

import { badge, byId, make, show } from "./dom.js";
import { drawCanaries, drawCharts, drawClasses, drawReplicas, drawTenants, drawTiles } from "./fleet.js";
import { drawList, drawPhases, drawRequest } from "./requests.js";

const INTERVAL_MS = 2000;
const PATIENCE_MS = 10000;
const LISTED = 17;

/** `chosen` is null until someone chooses, and the first in the list is shown meanwhile. */
const state = { view: "slowest", chosen: null, requests: [], paused: false, round: 0, timer: 0 };

async function ask(path) {
  const token = sessionStorage.getItem("token");
  // A header holds bytes, so a token that is not ASCII goes as UTF-8.
  const headers = token ? { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}` } : {};
  const response = await fetch(`api/${path}`, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
  const body = await response.json();
  if (!response.ok) throw Object.assign(new Error(body.error?.message), { status: response.status });
  return body;
}

function warn(message) {
  byId("trouble").hidden = !message;
  show("trouble", message);
}

function choose(request) {
  state.chosen = request;
  drawList(state.requests, request, choose);
  drawRequest(request);
}

function draw([status, overview, { pools }, { canaries }, phases, { requests }]) {
  byId("login").hidden = true;
  byId("board").hidden = false;
  show("gateway", status.name === "hopwise" ? status.version : `${status.version} · ${status.name}`);
  show(
    "state",
    status.draining ? badge("draining", "warn") : status.ready ? badge("ready", "good") : badge("no replica is ready", "bad"),
    status.store_up === false && badge("shared store is down", "bad"),
  );
  warn(status.reload_error && `The last reload changed nothing: ${status.reload_error}`);
  drawTiles(overview, pools, status);
  drawCharts(overview);
  drawClasses(overview);
  drawTenants(overview);
  drawReplicas(pools);
  drawCanaries(canaries);
  drawPhases(phases);
  state.requests = requests;
  drawList(requests, state.chosen ?? requests[0], choose);
  if (!state.chosen) drawRequest(requests[0]);
}

function askForToken() {
  warn(sessionStorage.getItem("token") && "The gateway did not accept that token.");
  sessionStorage.removeItem("token");
  byId("board").hidden = true;
  byId("login").hidden = false;
  byId("token").focus();
}

async function refresh() {
  clearTimeout(state.timer);
  const round = ++state.round;
  const paths = ["status", "overview", "replicas", "canaries", "phases", `requests?view=${state.view}&limit=${LISTED}`];
  const answers = await Promise.all(paths.map(ask)).catch((error) => error);
  // A click has begun a later round meanwhile.
  if (round !== state.round) return;
  if (answers.status === 401) return askForToken();
  state.timer = setTimeout(tick, INTERVAL_MS);
  if (Array.isArray(answers)) return draw(answers);
  show("state", badge("no data", "bad"));
  warn(answers.status ? answers.message : "The gateway does not answer, so these figures are old. Still trying.");
}

function tick() {
  if (state.paused || document.hidden) state.timer = setTimeout(tick, INTERVAL_MS);
  else refresh();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", byId("token").value.trim());
  event.target.reset();
  refresh();
});

byId("lookup").addEventListener("submit", async (event) => {
  event.preventDefault();
  const found = await ask(`requests/${encodeURIComponent(byId("wanted").value.trim())}`).catch((error) => error);
  if (found instanceof Error) {
    state.chosen = {};
    show("request", make("p.bad", found.message));
  } else {
    choose(found);
  }
  byId("request").scrollIntoView({ block: "nearest" });
});

byId("pause").addEventListener("click", (event) => {
  state.paused = !state.paused;
  event.target.setAttribute("aria-pressed", state.paused);
});

for (const button of byId("views").children) {
  button.addEventListener("click", () => {
    for (const other of byId("views").children) other.setAttribute("aria-pressed", other === button);
    Object.assign(state, { view: button.value, chosen: null });
    refresh();
  });
}

refresh();
