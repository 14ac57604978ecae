// Draws demand against the fleet's capacity.

import { h, svg } from "../core/dom.js";
import { amount, clock, count, counted } from "../core/format.js";

/** @import { Measure, Series, Totals } from "../replies.js" */

/** The drawing's own units. It is stretched to fit. */
const SIDE = 1000;
const HEADROOM = 1.08;

/**
 * The whole seconds that the series spans.
 * @param {Series} series
 */
export function extent({ points, to }) {
  const end = Math.floor(Date.parse(to) / 1000) + 1;
  return { start: points.length > 0 ? Date.parse(points[0].at) / 1000 : end - 1, end };
}

/**
 * The step that a moment ends or falls in.
 * @param {Series} series
 * @param {number} second
 */
function pointAt({ points }, second) {
  return points.findLast((point) => Date.parse(point.at) < second * 1000) ?? points.at(0);
}

/**
 * @param {Series} series
 * @param {Measure} measure
 * @param {number | null} second Where the cursor stands.
 */
export function plot(series, measure, second) {
  const { start, end } = extent(series);
  const highest = (/** @type {"demand" | "capacity"} */ total) =>
    Math.max(0, ...series.points.map((point) => point[total][measure]));
  const top = Math.max(highest("demand"), highest("capacity"));
  const x = (/** @type {number} */ time) => (((time - start) / (end - start)) * SIDE).toFixed(1);
  const y = (/** @type {number} */ value) => (SIDE - (value / (top * HEADROOM || 1)) * SIDE).toFixed(1);
  const steps = (/** @type {(point: Totals) => number} */ value) =>
    series.points
      .map(
        (point, place) =>
          `${place ? "H" : "M"}${x(Date.parse(point.at) / 1000)}${place ? "V" : " "}${y(value(point))}`,
      )
      .join("") + `H${SIDE}`;
  const [capacity, demand, placed] = /** @type {const} */ (["capacity", "demand", "allocated"]).map((total) =>
    steps((point) => point[total][measure]),
  );
  const label = `Demand peaks at ${amount(measure, highest("demand"))}, and capacity at ${amount(measure, highest("capacity"))}.`;
  const area = (/** @type {string} */ line) => `${line}V${SIDE}H0Z`;
  return [
    h(
      "div",
      { class: "scale", "aria-hidden": "true" },
      [top, top / 2, 0].map((value) => h("span", {}, value ? amount(measure, Math.round(value)) : "0")),
    ),
    svg(
      "svg",
      { viewBox: `0 0 ${SIDE} ${SIDE}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
      svg("path", { class: "grid", d: [top, top / 2, 0].map((value) => `M0 ${y(value)}H${SIDE}`).join("") }),
      series.points.length > 0 && [
        svg("path", { class: "capacity-area", d: area(capacity) }),
        svg("path", { class: "waiting-area", d: area(demand) }),
        svg("path", { class: "placed-area", d: area(placed) }),
        svg("path", { class: "placed-line", d: placed }),
        svg("path", { class: "capacity-line", d: capacity }),
      ],
      second !== null && svg("path", { class: "cursor", d: `M${x(second)} 0V${SIDE}` }),
    ),
  ];
}

/** @param {Series} series */
export function ticks(series) {
  const { start, end } = extent(series);
  return [0, 0.25, 0.5, 0.75, 1].map((share) => h("span", {}, clock((start + share * (end - start)) * 1000)));
}

/**
 * The key to the colours, with each one's value at a moment.
 * @param {Series} series
 * @param {Measure} measure
 * @param {number} second
 */
export function legend(series, measure, second) {
  const point = pointAt(series, second);
  if (!point) return [];
  return [
    ["capacity", "Fleet", `${counted(point.workers, "worker")}, ${amount(measure, point.capacity[measure])}`],
    ["placed", "Placed", amount(measure, point.allocated[measure])],
    ["waiting", "Most waiting", count(point.waiting)],
  ].map(([kind, name, value]) => h("span", { class: `key ${kind}` }, `${name} `, h("b", {}, value)));
}
