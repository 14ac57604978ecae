// The pieces that views are made of.

import { h } from "./dom.js";
import { clock, spaced } from "./format.js";
import { href } from "./place.js";

/**
 * @import { Child } from "./dom.js"
 * @import { Labels, Sandbox } from "../replies.js"
 */

const TONES = {
  good: ["active", "running", "healthy", "reachable", "uncordon"],
  info: ["starting", "scale_out", "leader", "moving"],
  warn: ["pending", "cordoned", "cordon", "set_aside", "stale"],
  leaving: ["draining", "drain", "scale_in", "paused", "hibernated"],
  bad: ["crashed", "not_ready", "lost", "unhealthy", "unreachable"],
};

/** @param {string} word A state, or a kind of decision. */
export function badge(word) {
  const [tone] = Object.entries(TONES).find(([, words]) => words.includes(word)) ?? ["plain"];
  return h("span", { class: `badge ${tone}` }, spaced(word));
}

/**
 * The API has no state of its own for a sandbox that lives on no worker.
 * @param {Sandbox["status"]} status
 */
export function sandboxState({ state, worker, reason, saved }) {
  const word = worker ? state : ({ paused: "hibernated", running: "moving" }[state] ?? state);
  const detail = reason ? spaced(reason) : state === "paused" && (saved ? `${saved} saved` : "not saved");
  return [badge(word), detail];
}

/**
 * @param {string} title
 * @param {Child} tools They stand beside the title.
 * @param {Child[]} body
 */
export function card(title, tools, ...body) {
  return h(
    "section",
    { class: "card", "aria-label": title },
    h("div", { class: "card-head" }, h("h2", {}, title), tools),
    ...body,
  );
}

/**
 * @param {Child} id What the panel is about.
 * @param {() => void} close
 */
export function panelHead(id, close) {
  return h(
    "div",
    { class: "card-head" },
    h("h2", { class: "id" }, id),
    h("button", { class: "close", "aria-label": "Close", onclick: close }, "×"),
  );
}

/** @param {string} text */
export const empty = (text) => h("p", { class: "empty" }, text);

/** @param {Child[]} text */
export const note = (...text) => h("p", { class: "note" }, ...text);

/** @param {string} time */
export const when = (time) => h("time", { datetime: time, title: time }, clock(time));

/**
 * @template Row
 * @param {Row[]} rows
 * @param {Record<string, (row: Row) => Child>} columns By their headings.
 * @param {string} ifEmpty
 */
export function table(rows, columns, ifEmpty) {
  if (rows.length === 0) return empty(ifEmpty);
  const headings = Object.keys(columns).map((heading) => h("th", { scope: "col" }, heading));
  const line = (/** @type {Row} */ row) =>
    h(
      "tr",
      {},
      Object.values(columns).map((cell) => h("td", {}, cell(row))),
    );
  return h(
    "div",
    { class: "scroller" },
    h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, rows.map(line))),
  );
}

/** @param {Record<string, Child>} values By their names. Empty ones are left out. */
export function facts(values) {
  const known = Object.entries(values).filter(([, value]) => value);
  return h(
    "dl",
    { class: "facts" },
    known.flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );
}

/** @param {Labels} labels */
export function chips(labels = {}) {
  const all = Object.entries(labels).map(([key, value]) => h("bdi", { class: "chip" }, `${key}=${value}`));
  return all.length > 0 && all;
}

/**
 * @param {string} name
 * @param {number} share
 */
export const meter = (name, share) => h("progress", { "aria-label": name, value: share, max: 1 });

/**
 * @param {string} name
 * @param {[string, string][]} options Each a value and its text.
 * @param {(value: any) => void} choose
 */
export function picker(name, options, choose) {
  const select = h(
    "select",
    { "aria-label": name },
    options.map(([value, text]) => h("option", { value }, text)),
  );
  select.onchange = () => choose(select.value);
  return select;
}

/** @param {string} worker */
export const workerLink = (worker) => h("a", { class: "id", href: href({ view: "fleet", worker }) }, worker);

/** @param {{id: string, tenant: string}} sandbox */
export const sandboxLink = ({ id, tenant }) =>
  h("a", { class: "id", href: href({ view: "sandboxes", at: "", sandbox: id, tenant }) }, id);

/** Walks a list by its page tokens, forward and back. */
export class Pager {
  /** @type {string[]} */
  #tokens = [];
  #turn;

  /** @param {() => void} turn Called when the page has changed. */
  constructor(turn) {
    this.#turn = turn;
  }

  get token() {
    return this.#tokens.at(-1);
  }

  reset() {
    this.#tokens = [];
  }

  /** @param {string | null} next */
  buttons(next) {
    const present = this.token;
    /** @param {string} text @param {string[] | false} tokens */
    const button = (text, tokens) => {
      const onclick = () => {
        if (!tokens) return;
        this.#tokens = tokens;
        this.#turn();
      };
      // A button that became `disabled` would drop the focus.
      return h("button", { "aria-disabled": String(!tokens), onclick }, text);
    };
    return (
      (present || next) &&
      h(
        "div",
        { class: "pager" },
        button("Previous", !!present && this.#tokens.slice(0, -1)),
        button("Next", !!next && [...this.#tokens, next]),
      )
    );
  }
}
