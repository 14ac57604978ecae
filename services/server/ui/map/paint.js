// Paints the map. A large cell fills from the bottom, and a small one deepens in colour.

import { h } from "../core/dom.js";
import { counted, percent } from "../core/format.js";
import { fill } from "./machines.js";

/**
 * @import { Condition, Measure } from "../replies.js"
 * @import { Layout } from "./layout.js"
 * @import { Machine } from "./machines.js"
 * @typedef {ReturnType<typeof readPalette>} Palette
 */

const SMALLEST_GAUGE = 14;
const SMALLEST_WITH_TEXT = 60;
/** Browsers refuse a taller canvas, so a very long map gets fewer pixels. */
const MAX_PIXELS_HIGH = 16_000;

/** @type {Record<Condition, string>} So that colour is not the only sign. */
export const MARKS = {
  active: "",
  cordoned: "–",
  set_aside: "?",
  draining: "↓",
  not_ready: "!",
  lost: "×",
  retired: "·",
};

/** The theme's colours, as the style sheet resolves them now. */
export function readPalette() {
  const probe = document.body.appendChild(h("span", { hidden: true }));
  const read = (/** @type {string} */ name) => {
    probe.style.color = `var(--${name})`;
    return getComputedStyle(probe).color;
  };
  const palette = {
    text: read("text"),
    muted: read("muted"),
    surface: read("surface"),
    track: read("track"),
    conditions: Object.fromEntries(Object.keys(MARKS).map((condition) => [condition, read(condition)])),
    font: getComputedStyle(probe).fontFamily,
  };
  probe.remove();
  return palette;
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {Layout} layout
 * @param {Machine[]} machines
 * @param {Measure | ""} measure
 * @param {Palette} palette
 */
export function paint(canvas, layout, machines, measure, palette) {
  const scale = Math.min(devicePixelRatio, MAX_PIXELS_HIGH / Math.max(1, layout.height));
  Object.assign(canvas, {
    width: Math.round(layout.width * scale),
    height: Math.round(layout.height * scale),
  });
  canvas.style.height = `${layout.height}px`;
  const pen = canvas.getContext("2d");
  if (!pen) return;
  pen.scale(scale, scale);
  const { side } = layout;
  const paintCell = side < SMALLEST_GAUGE ? paintDot : paintGauge;
  for (const block of layout.blocks) {
    Object.assign(pen, {
      globalAlpha: 1,
      textAlign: "left",
      textBaseline: "alphabetic",
      fillStyle: palette.text,
      font: `600 12px ${palette.font}`,
    });
    pen.fillText(block.pool, 0, block.top - 7);
    const after = pen.measureText(block.pool).width + 8;
    Object.assign(pen, { fillStyle: palette.muted, font: `12px ${palette.font}` });
    pen.fillText(counted(block.count, "worker"), after, block.top - 7);
    Object.assign(pen, {
      textAlign: "center",
      textBaseline: "middle",
      font: `600 ${Math.min(13, side - 3)}px ${palette.font}`,
    });
    for (let index = block.first; index < block.first + block.count; index += 1) {
      const machine = machines[index];
      paintCell(pen, layout.corner(index, block), side, machine.condition, fill(machine, measure), palette);
    }
  }
}

/**
 * @typedef {(pen: CanvasRenderingContext2D, corner: {x: number, y: number}, side: number,
 *   condition: Condition, share: number, palette: Palette) => void} CellPainter
 */

/** @type {CellPainter} */
function paintDot(pen, { x, y }, side, condition, share, palette) {
  const isActive = condition === "active";
  const isIdle = isActive && share === 0;
  pen.globalAlpha = isActive && !isIdle ? 0.3 + 0.7 * share : 1;
  pen.fillStyle = isIdle ? palette.track : palette.conditions[condition];
  pen.fillRect(x, y, side, side);
}

/** @type {CellPainter} */
function paintGauge(pen, { x, y }, side, condition, share, palette) {
  const [colour, isActive, hasText] = [
    palette.conditions[condition],
    condition === "active",
    side >= SMALLEST_WITH_TEXT,
  ];
  const [radius, level] = [side / 8, share > 0 ? Math.max(2, Math.round(share * side)) : 0];
  /** @param {string} style @param {number} alpha @param {number} height */
  const pour = (style, alpha, height) => {
    const topRadius = Math.max(0, radius - (side - height));
    Object.assign(pen, { fillStyle: style, globalAlpha: alpha });
    pen.beginPath();
    pen.roundRect(x, y + side - height, side, height, [topRadius, topRadius, radius, radius]);
    pen.fill();
  };
  pour(isActive ? palette.track : colour, isActive ? 1 : 0.3, side);
  // Text must stay legible over the level.
  if (level > 0) pour(colour, isActive && !hasText ? 0.9 : 0.5, level);
  Object.assign(pen, { fillStyle: isActive && share === 0 ? palette.muted : palette.text, globalAlpha: 1 });
  const [middleX, middleY] = [x + side / 2, y + side / 2 + 1];
  if (hasText) pen.fillText(percent(share), middleX, middleY);
  if (!isActive)
    pen.fillText(MARKS[condition], hasText ? x + side - 11 : middleX, hasText ? y + 11 : middleY);
}
