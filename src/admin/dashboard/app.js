// Asks the admin API, redraws, and says plainly when what is drawn is old.

import { ask } from "./api.js";
import { drawCache, purge } from "./cache.js";
import { badge, byId, show } from "./dom.js";
import { drawCanaries, drawClasses, drawReplicas } from "./fleet.js";
import { controlList, drawPage, listPath, lookUp, readAddress } from "./list.js";
import { drawCharts, drawTiles } from "./overview.js";
import { drawPhases } from "./requests.js";
import { drawTenants, loadUsage } from "./tenants.js";

const INTERVAL_MS = 2000;
/** Figures count as old after this long, even while the question is still open. */
const STALE_MS = 3 * INTERVAL_MS;
/** A press that lasts longer is no click, and holds nothing back. */
const LONGEST_CLICK_MS = 1500;

const state = { status: null, drawnAt: null, failure: null, paused: false, pressedAt: 0, round: 0, timer: 0, openLinked: readAddress() };
const showTenant = controlList(refresh);

function warn(message) {
  byId("trouble").hidden = !message;
  show("trouble", message);
}

/** The header, which stays in view. It claims nothing about the gateway unless the figures are fresh. */
function drawState() {
  if (!byId("login").hidden) return;
  const { status, drawnAt, failure, paused } = state;
  const isOld = paused || failure != null || (drawnAt != null && Date.now() - drawnAt > STALE_MS);
  document.body.classList.toggle("old", isOld);
  if (isOld) {
    const age = drawnAt ? ` These figures are from ${new Date(drawnAt).toLocaleTimeString("en-GB")}.` : "";
    show("state", paused ? badge("paused", "warn") : badge("stale", "bad"));
    warn(`${paused ? "Paused." : (failure ?? "Waiting for the gateway.")}${age}`);
  } else if (status) {
    show(
      "state",
      status.draining ? badge("draining", "warn") : status.ready ? badge("ready", "good") : badge("no replica is ready", "bad"),
      status.store_up === false && badge("shared store is down", "bad"),
      status.ledger?.error && badge("usage is not being saved", "bad", status.ledger?.error),
    );
    warn(status.reload_error && `The last reload changed nothing: ${status.reload_error}`);
  }
  document.documentElement.style.scrollPaddingTop = `${byId("top").offsetHeight + 8}px`;
}

function draw([status, overview, { pools }, { canaries }, phases, { tenants }, cache, page]) {
  Object.assign(state, { status, drawnAt: Date.now(), failure: null });
  byId("login").hidden = true;
  byId("board").hidden = false;
  show("gateway", status.name === "hopwise" ? status.version : `${status.version} · ${status.name}`);
  drawState();
  drawTiles(overview, pools, status);
  drawCharts(overview);
  drawClasses(overview);
  drawTenants(overview, tenants, showTenant);
  drawReplicas(pools, refresh);
  drawCanaries(canaries);
  drawPhases(phases);
  drawCache(cache, overview);
  drawPage(page, tenants, pools);
  loadUsage();
  state.openLinked?.();
  state.openLinked = null;
}

function askForToken() {
  warn(sessionStorage.getItem("token") && "The gateway did not accept that token.");
  sessionStorage.removeItem("token");
  show("state");
  document.body.classList.remove("old");
  byId("board").hidden = true;
  byId("login").hidden = false;
  byId("token").focus();
}

async function refresh() {
  clearTimeout(state.timer);
  const round = ++state.round;
  const paths = ["status", "overview", "replicas", "canaries", "phases", "tenants", "cache", listPath()];
  const answers = await Promise.all(paths.map((path) => ask(path))).catch((error) => error);
  // Rows must not move between a press and its release.
  while (Date.now() - state.pressedAt < LONGEST_CLICK_MS) await new Promise((resume) => setTimeout(resume, 50));
  // A click has begun a later round meanwhile.
  if (round !== state.round) return;
  if (answers.status === 401) return askForToken();
  state.timer = setTimeout(tick, INTERVAL_MS);
  if (Array.isArray(answers)) return draw(answers);
  state.failure = answers.status ? answers.message : "The gateway does not answer. Still trying.";
  if (byId("login").hidden) drawState();
  else warn(state.failure);
}

function tick() {
  if (state.paused || document.hidden) state.timer = setTimeout(tick, INTERVAL_MS);
  else refresh();
}

function onSubmit(id, act) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

onSubmit("login", () => {
  sessionStorage.setItem("token", byId("token").value.trim());
  byId("login").reset();
  refresh();
});
onSubmit("lookup", () => lookUp(byId("wanted").value.trim()));
onSubmit("purge", () => purge().then(refresh));

byId("pause").addEventListener("click", (event) => {
  state.paused = !state.paused;
  event.target.setAttribute("aria-pressed", state.paused);
  drawState();
  // A round that is under way must not redraw a paused page.
  if (state.paused) state.round++;
  else refresh();
});

addEventListener("hashchange", () => {
  state.openLinked = readAddress();
  refresh();
});
addEventListener("pointerdown", () => (state.pressedAt = Date.now()));
for (const event of ["pointerup", "pointercancel"]) addEventListener(event, () => (state.pressedAt = 0));
document.addEventListener("visibilitychange", () => {
  drawState();
  if (!document.hidden && !state.paused && byId("login").hidden) refresh();
});

setInterval(drawState, 1000);
refresh();
