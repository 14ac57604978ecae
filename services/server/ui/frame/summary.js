// The fleet in six figures.

import { h } from "../core/dom.js";
import { bytes, count, counted, duration, outOf, percent } from "../core/format.js";
import { meter } from "../core/parts.js";
import { place } from "../core/place.js";

/**
 * @import { Child } from "../core/dom.js"
 * @import { Census, Measure } from "../replies.js"
 */

/**
 * @param {string} name
 * @param {Child} figure
 * @param {string} detail
 */
function tile(name, figure, detail) {
  return h(
    "div",
    { class: "card tile", role: "group", "aria-label": name },
    h("span", {}, name),
    h("strong", {}, figure),
    h("small", {}, detail),
  );
}

/**
 * How long something had waited at the moment shown.
 * @param {string} since
 */
export const waited = (since) => duration((place.at ? Date.parse(place.at) : Date.now()) - Date.parse(since));

/** @param {Census | null} census */
export function summary(census) {
  if (!census) {
    return h(
      "div",
      { class: "tiles" },
      ["Workers", "Sandboxes", "Hibernated", "Waiting", "CPU", "Memory"].map((name) =>
        tile(name, "–", "loading"),
      ),
    );
  }
  const { workers, capacity, allocated, waiting, hibernated, checkpoint_bytes } = census.totals;
  const others = census.pools.reduce((sum, pool) => sum + pool.ids.length, 0) - workers;
  const [oldest] = census.waiting_claims;
  /** @param {string} name @param {Measure} measure */
  const use = (name, measure) => {
    const share = allocated[measure] / Math.max(capacity[measure], allocated[measure], 1);
    return tile(
      name,
      [percent(share), meter(`${name} in use`, share)],
      outOf(measure, allocated[measure], capacity[measure]),
    );
  };
  return h(
    "div",
    { class: "tiles" },
    tile(
      "Workers",
      count(workers),
      others > 0 ? `and ${count(others)} out of service` : `in ${counted(census.pools.length, "pool")}`,
    ),
    tile("Sandboxes", count(allocated.slots), `in ${counted(capacity.slots, "slot")}`),
    tile(
      "Hibernated",
      count(hibernated),
      checkpoint_bytes > 0 ? `checkpoints take ${bytes(checkpoint_bytes)}` : "no bytes in checkpoints",
    ),
    tile("Waiting", count(waiting), oldest ? `the oldest for ${waited(oldest.since)}` : "no claim waits"),
    use("CPU", "cpu_millis"),
    use("Memory", "memory_mib"),
  );
}
