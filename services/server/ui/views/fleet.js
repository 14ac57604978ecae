// Every worker, as a map or as a table, beside the one that is open.

import { h, patch } from "../core/dom.js";
import { MEASURES, count, percent, spaced } from "../core/format.js";
import { Pager, badge, card, empty, meter, picker, table, workerLink } from "../core/parts.js";
import { go, place } from "../core/place.js";
import { fill, machinesOf } from "../map/machines.js";
import { createMap } from "../map/map.js";
import { MARKS } from "../map/paint.js";
import { createWorkerPanel } from "./worker.js";

/**
 * @import { Context, View } from "../frame/dashboard.js"
 * @import { Machine } from "../map/machines.js"
 * @import { Census, Condition, Measure } from "../replies.js"
 */

const ROWS_IN_PAGE = 50;

/**
 * @param {Context} context
 * @returns {View}
 */
export function createFleet(context) {
  /** @type {Census | null} The census that the two lists were made from. */
  let census = null;
  /** @type {Machine[]} */
  let all = [];
  /** @type {Machine[]} */
  let matching = [];
  /** @type {Condition | ""} */
  let onlyCondition = "";

  const search = h("input", {
    type: "search",
    size: 12,
    placeholder: "Worker or pool",
    "aria-label": "Filter workers",
    oninput: filterAnew,
  });
  const measure = picker("Fill by", [["", "Fullest resource"], ...MEASURES], render);
  const form = picker(
    "Show as",
    [
      ["map", "Map"],
      ["table", "Table"],
    ],
    render,
  );
  const [conditions, rows] = [h("div", { class: "legend" }), h("div")];
  const map = createMap((worker) => go({ worker }));
  const pager = new Pager(render);
  const panel = createWorkerPanel(context, () => (map.element.hidden ? search : map.element).focus());
  const workers = card(
    "Machines",
    [conditions, h("div", { class: "tools" }, search, measure, form)],
    map.element,
    rows,
  );
  const element = h("div", { class: "split" }, workers, panel.element);
  element.onkeydown = (event) => (event.key === "Escape" && place.worker ? panel.close() : undefined);

  function filter() {
    const text = search.value.trim().toLowerCase();
    const hasText = (/** @type {string} */ name) => name.toLowerCase().includes(text);
    matching = all.filter(
      ({ id, pool, condition }) =>
        (!onlyCondition || condition === onlyCondition) && (!text || hasText(id) || hasText(pool)),
    );
  }

  function filterAnew() {
    pager.reset();
    filter();
    render();
  }

  /** The key to the map's colours. Each entry also filters by its condition. */
  function conditionButtons() {
    return /** @type {Condition[]} */ (Object.keys(MARKS)).map((condition) => {
      const number = all.reduce((sum, machine) => sum + Number(machine.condition === condition), 0);
      const isChosen = condition === onlyCondition;
      const onclick = () => {
        onlyCondition = isChosen ? "" : condition;
        filterAnew();
      };
      return h(
        "button",
        {
          class: `key ${condition}`,
          "data-mark": MARKS[condition],
          "aria-pressed": String(isChosen),
          hidden: number === 0 && !isChosen,
          onclick,
        },
        `${spaced(condition)} `,
        h("b", {}, count(number)),
      );
    });
  }

  function tablePage() {
    const first = Math.min(Number(pager.token ?? 0), matching.length - 1);
    const end = first + ROWS_IN_PAGE;
    const use = (/** @type {Measure} */ of) => (/** @type {Machine} */ machine) => [
      meter("In use", fill(machine, of)),
      percent(fill(machine, of)),
    ];
    return [
      table(
        matching.slice(first, end),
        {
          Worker: ({ id }) => workerLink(id),
          Pool: ({ pool }) => pool,
          Condition: ({ condition }) => badge(condition),
          Sandboxes: ({ allocated, capacity }) => `${count(allocated.slots)} of ${count(capacity.slots)}`,
          CPU: use("cpu_millis"),
          Memory: use("memory_mib"),
        },
        "",
      ),
      pager.buttons(end < matching.length ? String(end) : null),
    ];
  }

  function whyEmpty() {
    if (!census) return "Loading…";
    if (all.length > 0) return "No worker matches the filter.";
    return context.censusAt
      ? "There were no workers at this moment."
      : "No worker has joined yet. Start one with: sandfleet agent";
  }

  function render() {
    if (census !== context.census) {
      census = context.census;
      all = census ? machinesOf(census) : [];
      filter();
    }
    panel.render();
    patch(conditions, conditionButtons());
    map.element.hidden = form.value !== "map" || matching.length === 0;
    map.show(matching, /** @type {Measure | ""} */ (measure.value), place.worker);
    patch(rows, matching.length === 0 ? empty(whyEmpty()) : form.value === "table" && tablePage());
  }

  return {
    name: "fleet",
    title: "Fleet",
    followsTime: true,
    element,
    render,
    load: panel.load,
    clear: panel.clear,
  };
}
