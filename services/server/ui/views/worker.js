// One worker: its state, its room, its sandboxes, and what an admin can do to it.

import { drain, setCordon } from "../core/actions.js";
import { call, segment, unlessMissing } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { MEASURES, count, outOf } from "../core/format.js";
import {
  badge,
  chips,
  empty,
  facts,
  meter,
  note,
  panelHead,
  sandboxLink,
  table,
  when,
} from "../core/parts.js";
import { go, place } from "../core/place.js";
import { fill } from "../map/machines.js";

/**
 * @import { Context } from "../frame/dashboard.js"
 * @import { Worker, WorkerReport } from "../replies.js"
 */

const MAX_SANDBOXES_SHOWN = 200;

/** @param {Worker} worker */
function controls(worker) {
  const verb = worker.status.state === "active" ? "cordon" : "uncordon";
  return h(
    "div",
    { class: "buttons" },
    h("button", { onclick: () => setCordon(worker, verb) }, verb === "cordon" ? "Cordon" : "Uncordon"),
    worker.status.state !== "retired" && h("button", { onclick: () => drain(worker) }, "Drain…"),
  );
}

/** @param {WorkerReport} report */
function details({ worker, sandboxes }) {
  const { status } = worker;
  const room = MEASURES.map(([measure, name]) => [
    name,
    [
      meter(`${name} in use`, fill(status, measure)),
      outOf(measure, status.allocated[measure], status.capacity[measure]),
    ],
  ]);
  return [
    facts({
      State: [
        badge(status.state),
        !status.ready && badge(status.lost ? "lost" : "not_ready"),
        status.cordoned_by && `by the ${status.cordoned_by}`,
      ],
      "Drain ends": status.drain_deadline && when(status.drain_deadline),
      Drain: status.message,
      "Set aside until": status.set_aside_until && when(status.set_aside_until),
      Pool: worker.group ? `${worker.pool}, group ${worker.group}` : worker.pool,
      Epoch: String(worker.epoch),
      ...Object.fromEntries(room),
      Labels: chips({ ...status.labels, ...worker.labels }),
    }),
    table(
      sandboxes.slice(0, MAX_SANDBOXES_SHOWN),
      {
        Sandbox: sandboxLink,
        State: ({ state }) => badge(state),
        "Lease ends": ({ deadline }) => when(deadline),
      },
      "It holds no sandboxes.",
    ),
    status.sandboxes > MAX_SANDBOXES_SHOWN &&
      note(`And ${count(status.sandboxes - MAX_SANDBOXES_SHOWN)} more.`),
  ];
}

/**
 * @param {Context} context
 * @param {() => void} takeFocus Called when the panel closes.
 */
export function createWorkerPanel(context, takeFocus) {
  /** @type {{id: string, at: string, report: WorkerReport | null} | null} */
  let loaded = null;
  const element = h("aside", { class: "card panel", "aria-label": "Worker", hidden: true });

  function close() {
    go({ worker: "" });
    takeFocus();
  }

  function render() {
    const isOpening = element.hidden && place.worker;
    element.hidden = !place.worker;
    const shown = loaded?.id === place.worker ? loaded : null;
    const missing = shown?.at ? "It did not exist at this moment." : "There is no such worker.";
    patch(
      element,
      panelHead(place.worker, close),
      shown?.report && context.isAdmin && !shown.at && !place.at && controls(shown.report.worker),
      shown?.report ? details(shown.report) : empty(shown ? missing : "Loading…"),
    );
    if (isOpening) element.scrollIntoView({ block: "nearest" });
  }

  async function load() {
    const { worker: id, region, at } = place;
    if (!id || (at && loaded?.id === id && loaded.at === at)) return;
    const report = await unlessMissing(call(`fleet/workers/${segment(id)}`, { region, at }));
    if (region === place.region) loaded = { id, at, report };
    render();
  }

  return { element, render, load, close, clear: () => void (loaded = null) };
}
