// The chart, and the controls that choose which moment the page shows.

import { call } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { MEASURES, clock } from "../core/format.js";
import { card, empty, picker } from "../core/parts.js";
import { go, place } from "../core/place.js";
import { refreshAll } from "../core/poller.js";
import { extent, legend, plot, ticks } from "./chart.js";

/** @import { Measure, Series } from "../replies.js" */

/** @type {[string, string][]} In seconds. */
const SPANS = [
  ["900", "15 minutes"],
  ["3600", "1 hour"],
  ["21600", "6 hours"],
  ["86400", "1 day"],
  ["604800", "1 week"],
  ["", "The whole log"],
];

/**
 * As a `datetime-local` field has it.
 * @param {number} millis
 */
function localTime(millis) {
  return new Date(millis - new Date(millis).getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
}

export function createTimeTravel() {
  /** @type {Series | null} */
  let series = null;
  /** @type {number | null} The second under the pointer. */
  let hovered = null;
  /** While the thumb is held, the scale must not move under it. */
  let isDragging = false;

  const measure = picker("Chart measure", MEASURES, render);
  const span = picker("Chart span", SPANS, refreshAll);
  const slider = h("input", {
    type: "range",
    "aria-label": "Moment",
  });
  const exact = h("input", { type: "datetime-local", step: 1, "aria-label": "Exact moment" });
  const live = h("button", { class: "live", onclick: () => go({ at: "" }) });
  const [key, drawing, axis] = [
    h("div", { class: "legend", title: "The highest values within one step of the chart" }),
    h("div", { class: "plot" }),
    h("div", { class: "ticks", "aria-hidden": "true" }),
  ];
  const element = card(
    "Demand and fleet size",
    [key, h("div", { class: "tools" }, measure, span, exact, live)],
    h("div", { class: "chart" }, drawing, slider, axis),
  );

  slider.oninput = () => travel(slider.valueAsNumber);
  slider.onpointerdown = () => (isDragging = true);
  slider.onpointerup = slider.onpointercancel = slider.onblur = () => (isDragging = false);
  exact.onchange = () => {
    const moment = new Date(exact.value);
    go({ at: moment.getTime() < Date.now() ? moment.toISOString() : "" });
  };
  drawing.onpointermove = (event) => hover(secondUnder(event));
  drawing.onpointerleave = () => hover(null);
  drawing.onclick = (event) => series && travel(secondUnder(event));

  /** @param {MouseEvent} event */
  function secondUnder({ clientX }) {
    const { left, width } = drawing.getBoundingClientRect();
    const { start, end } = series ? extent(series) : { start: 0, end: 0 };
    return Math.round(start + Math.max(0, (clientX - left) / width) * (end - start));
  }

  /** @param {number | null} second */
  function hover(second) {
    hovered = second;
    render();
  }

  /** @param {number} second The slider's right end is the present. */
  function travel(second) {
    if (!series) return;
    const moment = Math.max(second * 1000, Date.parse(series.begins_at));
    go({ at: second >= extent(series).end ? "" : new Date(moment).toISOString() });
  }

  function render() {
    const chosen = place.at ? Date.parse(place.at) / 1000 : null;
    patch(live, place.at ? "Back to live" : "Live");
    live.setAttribute("aria-disabled", String(!place.at));
    if (document.activeElement !== exact)
      exact.value = localTime(Date.parse(place.at || series?.to || "") || Date.now());
    slider.disabled = !series;
    slider.setAttribute("aria-valuetext", place.at ? clock(place.at) : "Live");
    if (!series) {
      [key, axis].forEach((part) => patch(part));
      return patch(drawing, empty("Reading the log…"));
    }
    const { start, end } = extent(series);
    const shown = /** @type {Measure} */ (measure.value);
    Object.assign(slider, { min: start, max: end, value: Math.floor(chosen ?? end) });
    patch(drawing, plot(series, shown, hovered ?? chosen));
    patch(key, legend(series, shown, hovered ?? chosen ?? end));
    patch(axis, ticks(series));
  }

  async function load() {
    if (isDragging) return;
    const { region } = place;
    // A moment from a link or the field may lie before the span.
    const age = place.at && series ? (Date.parse(series.to) - Date.parse(place.at)) / 1000 : 0;
    if (span.value && age > Number(span.value))
      span.value = SPANS.find(([seconds]) => Number(seconds) > age)?.[0] ?? "";
    /** @type {Series} */
    const loaded = await call("history", { region, span: span.value && `${span.value}s` });
    if (region !== place.region || isDragging) return;
    series = loaded;
    exact.title = `The log ${series.is_trimmed ? "is trimmed up to" : "begins at"} ${clock(series.begins_at)}`;
    render();
  }

  return { element, render, load, clear: () => void (series = null) };
}
