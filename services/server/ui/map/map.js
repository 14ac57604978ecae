// The map of machines: one canvas, with a cursor that the pointer or the keys move.

import { h, patch } from "../core/dom.js";
import { themeChanges } from "../core/theme.js";
import { Layout } from "./layout.js";
import { describe } from "./machines.js";
import { paint, readPalette } from "./paint.js";

/**
 * @import { Measure } from "../replies.js"
 * @import { Machine } from "./machines.js"
 */

/** @param {(id: string) => void} open */
export function createMap(open) {
  /** @type {Machine[]} */
  let machines = [];
  /** @type {Measure | ""} */
  let measure = "";
  let layout = new Layout([], 0);
  let palette = readPalette();
  // Both are ids, since a worker's place changes as others come and go.
  let [cursorId, openId] = ["", ""];
  const indexOf = (/** @type {string} */ id) =>
    id ? machines.findIndex((machine) => machine.id === id) : -1;

  // The rings and the tip lie over the canvas, so that moving them paints nothing.
  const canvas = h("canvas", { "aria-hidden": "true" });
  const [cursorRing, openRing] = [
    h("div", { class: "ring", hidden: true }),
    h("div", { class: "ring open", hidden: true }),
  ];
  const tip = h("div", { class: "tip", hidden: true, "aria-hidden": "true" });
  const spoken = h("div", { class: "unseen", "aria-live": "polite" });
  const label = "Map of workers. Arrow keys, Home and End move, and Enter opens a worker.";
  const element = h(
    "div",
    { class: "map", tabindex: 0, role: "application", "aria-label": label },
    canvas,
    openRing,
    cursorRing,
    tip,
    spoken,
  );

  /** @param {HTMLElement} ring @param {number} index */
  function placeRing(ring, index) {
    ring.hidden = index < 0;
    if (index < 0) return;
    const { x, y } = layout.corner(index);
    Object.assign(ring.style, {
      translate: `${x}px ${y}px`,
      width: `${layout.side}px`,
      height: `${layout.side}px`,
    });
  }

  function placeOverlays() {
    const index = indexOf(cursorId);
    placeRing(openRing, indexOf(openId));
    placeRing(cursorRing, index);
    tip.hidden = index < 0;
    if (index < 0) return;
    const { x, y } = layout.corner(index);
    patch(tip, h("b", {}, cursorId), describe(machines[index]));
    tip.style.translate = `${Math.max(0, Math.min(x, layout.width - tip.offsetWidth))}px ${y - tip.offsetHeight - 8}px`;
  }

  function repaint() {
    layout = new Layout(machines, element.clientWidth);
    // A hidden map has no width. It is painted once it has one again.
    if (layout.width > 0) paint(canvas, layout, machines, measure, palette);
    placeOverlays();
  }

  /** @param {number} index Or -1 for none. */
  function moveCursor(index) {
    cursorId = index < 0 ? "" : machines[index].id;
    placeOverlays();
  }

  /** @param {number} index */
  function stepTo(index) {
    if (machines.length === 0) return;
    const machine = machines[Math.max(0, Math.min(index, machines.length - 1))];
    moveCursor(indexOf(machine.id));
    cursorRing.scrollIntoView({ block: "nearest" });
    patch(spoken, `${machine.id} of pool ${machine.pool}: ${describe(machine)}`);
  }

  /** @param {MouseEvent} event */
  const indexUnder = ({ offsetX, offsetY }) => layout.indexAt(offsetX, offsetY);
  canvas.onpointermove = (event) => moveCursor(indexUnder(event));
  canvas.onpointerleave = element.onblur = () => moveCursor(-1);
  canvas.onclick = (event) => open(machines[indexUnder(event)]?.id ?? "");
  element.onfocus = () => element.matches(":focus-visible") && stepTo(indexOf(openId));
  element.onkeydown = (event) => {
    if (machines.length === 0 || event.altKey || event.ctrlKey || event.metaKey) return;
    const index = Math.max(0, indexOf(cursorId || openId));
    /** @type {Record<string, (() => void) | undefined>} */
    const keys = {
      ArrowLeft: () => stepTo(index - 1),
      ArrowRight: () => stepTo(index + 1),
      ArrowUp: () => stepTo(layout.vertical(index, -1)),
      ArrowDown: () => stepTo(layout.vertical(index, 1)),
      Home: () => stepTo(0),
      End: () => stepTo(machines.length - 1),
      Enter: () => open(machines[index].id),
      " ": () => open(machines[index].id),
    };
    if (keys[event.key]) event.preventDefault();
    keys[event.key]?.();
  };

  // Painting sets the height, which must not happen while sizes are being observed.
  new ResizeObserver(() => element.clientWidth !== layout.width && requestAnimationFrame(repaint)).observe(
    element,
  );
  themeChanges.addEventListener("change", () => {
    palette = readPalette();
    repaint();
  });

  /**
   * @param {Machine[]} newMachines
   * @param {Measure | ""} newMeasure
   * @param {string} newOpenId
   */
  function show(newMachines, newMeasure, newOpenId) {
    const isSame = newMachines === machines && newMeasure === measure && layout.width === element.clientWidth;
    [machines, measure, openId] = [newMachines, newMeasure, newOpenId];
    if (isSame) placeOverlays();
    else repaint();
  }

  return { element, show };
}
