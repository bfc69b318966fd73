// The response cache's card, and purging it.

import { ask } from "./api.js";
import { byId, count, make, meter, offer, show } from "./dom.js";

function size(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(bytes || 1) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export function drawCache(cache, { cache: { cacheable, cached }, tenants }) {
  byId("purge").hidden = !cache.enabled;
  if (!cache.enabled) return show("cache", make("p.faint", "The response cache is off. A [cache] table in the config turns it on."));
  const evictions = Object.entries(cache.evictions).map(([cause, number]) => `${count(number)} ${cause}`);
  const figures = [
    ["Hits, last hour", cacheable ? [`${count(cached)} of ${count(cacheable)}, `, meter(cached / cacheable)] : "no request was cacheable"],
    ["Answers kept here", `${count(cache.entries)} in ${size(cache.bytes)}`],
    ["Calls that may be shared", count(cache.flights)],
    ["Dropped", evictions.join(", ")],
  ];
  show("cache", make("dl", figures.map(([name, value]) => [make("dt", name), make("dd", value)])));
  offer("purge-tenant", "Every tenant", tenants.map(({ name }) => name).sort());
}

/** Asks first. Resolves once the card says how it went. */
export async function purge() {
  const [tenant, model] = ["purge-tenant", "purge-model"].map((id) => byId(id).value.trim() || undefined);
  const which = `${tenant ? `tenant ${tenant}` : "every tenant"} for ${model ? `model ${model}` : "every model"}`;
  if (!confirm(`Purge the cached answers of ${which}?\n\nGateways that share a store drop them too. This cannot be undone.`)) return;
  try {
    const { purged, shared } = await ask("cache/purge", { method: "POST", body: { tenant, model } });
    const rest = shared === false && make("span.warn", " The shared store is down, so other gateways keep theirs until it is back.");
    show("purged", `Purged ${purged} ${purged === 1 ? "answer" : "answers"} of ${which}.`, rest);
  } catch (error) {
    show("purged", make("span.bad", error.status ? error.message : "The gateway did not answer, so the purge may not have happened."));
  }
}
