// One sandbox's life, from the log.

import { hibernate, move, pause, release, restart, resume } from "../core/actions.js";
import { call, segment, unlessMissing } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { bytes, clock, count, duration, size, spaced } from "../core/format.js";
import { chips, empty, facts, note, panelHead, sandboxState, when, workerLink } from "../core/parts.js";
import { go, href, place } from "../core/place.js";

/**
 * @import { Context } from "../frame/dashboard.js"
 * @import { Sandbox, SandboxEvent, Timeline } from "../replies.js"
 * @typedef {{id: string, tenant: string, sandbox: Sandbox | null, timeline: Timeline | null}} Story
 */

/** @type {Record<string, string | undefined>} */
const TONES = {
  SandboxStarted: "good",
  SandboxResumed: "good",
  SandboxSaved: "good",
  SandboxPaused: "leaving",
  SandboxHibernated: "leaving",
  SandboxDeparted: "leaving",
  SandboxSaveFailed: "bad",
  SandboxWaiting: "warn",
  SandboxRequeued: "warn",
  SandboxCrashed: "bad",
  ClaimRefused: "bad",
  ClaimSpilled: "warn",
  SandboxEnded: "plain",
};

/**
 * Such as "Lease confirmed" or "Bound to w1". A type from a later release gets a title too.
 * @param {SandboxEvent} event
 */
function title({ type, worker, reason, is_restore, pause, save, failure }) {
  if (type === "SandboxBound") return is_restore ? `Restoring on ${worker}` : `Bound to ${worker}`;
  if (type === "SandboxDeparted") return `Departed from ${worker}`;
  if (save?.move) return `Move started: ${save.move.reason}`;
  const name = type.replace(/^Sandbox/, "").replace(/(?<=.)[A-Z]/g, (letter) => ` ${letter.toLowerCase()}`);
  const why = reason ?? pause?.cause ?? failure?.cause;
  return why ? `${name}: ${spaced(why)}` : name;
}

/** @param {NonNullable<SandboxEvent["checkpoint"]>} checkpoint */
function contents({ id, parts, memory }) {
  const total = parts.reduce((sum, part) => sum + part.bytes, 0);
  const own = parts.find((part) => part.id === id)?.bytes ?? 0;
  const kept = memory ? "memory and files" : "files only";
  return total > 0 ? `${kept}, ${bytes(total)}, of which ${bytes(own)} are new` : kept;
}

/** @param {SandboxEvent} event */
function particulars(event) {
  const { type, message, error, exit_code, deadline, asked_by, save, checkpoint, failure } = event;
  const isKept = type === "SandboxPaused" || type === "SandboxHibernated";
  const parts = [
    message ?? error?.message ?? failure?.message,
    exit_code !== undefined && `exit code ${exit_code}`,
    save && (save.move ? save.move.to && `to ${save.move.to}` : `of its ${save.keeps}`),
    event.pause?.hibernates && "to hibernate once it is saved",
    checkpoint && (type === "SandboxSaved" ? contents(checkpoint) : "as a copy"),
    event.resumption?.keeps === "files" && "afresh from its files",
    deadline && !event.is_restore && `${isKept ? "kept until" : "lease ends at"} ${clock(deadline)}`,
    asked_by && `asked by token ${asked_by}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

/**
 * @param {SandboxEvent[]} events
 * @param {boolean} seesFleet Then each time leads to the map of that moment.
 */
function steps(events, seesFleet) {
  const step = (/** @type {SandboxEvent} */ event, /** @type {number} */ number) => {
    const { at, worker = "" } = event;
    const gap = number > 0 && `+${duration(Date.parse(at) - Date.parse(events[number - 1].at))}`;
    const time = seesFleet
      ? h(
          "a",
          { href: href({ view: "fleet", at, worker }), title: "Show the fleet at this moment" },
          clock(at),
        )
      : when(at);
    return h(
      "li",
      { class: TONES[event.type] ?? "info" },
      h("b", {}, title(event)),
      h("span", { class: "moment" }, h("small", {}, gap), time),
      h("p", {}, particulars(event)),
    );
  };
  return h("ol", { class: "steps" }, events.map(step));
}

/** @param {Sandbox} sandbox */
function controls(sandbox) {
  const { state, worker, saved } = sandbox.status;
  /** @param {string} text @param {(sandbox: Sandbox) => unknown} act */
  const button = (text, act) => h("button", { onclick: () => act(sandbox) }, text);
  return h(
    "div",
    { class: "buttons" },
    state === "running" && button("Pause…", pause),
    state === "running" && worker && sandbox.spec.movable !== false && button("Move…", move),
    state === "paused" &&
      (!worker && saved === "files" ? button("Start from its files", restart) : button("Resume", resume)),
    // With only its files saved, giving up its room would end its processes.
    state === "paused" && worker && saved === "memory" && button("Hibernate", hibernate),
    button("Release…", release),
  );
}

/**
 * @param {Story} story
 * @param {Context} context
 */
function details({ sandbox, timeline, tenant }, { isAdmin, seesFleet }) {
  if (!sandbox && !timeline) return empty(`The log keeps no sandbox of this id in tenant ${tenant}.`);
  const spec = sandbox?.spec ?? timeline?.events.findLast((event) => event.spec)?.spec;
  const status = sandbox?.status;
  const isLive = sandbox !== null && !["ended", "crashed"].includes(sandbox.status.state);
  return [
    isAdmin && isLive && controls(sandbox),
    facts({
      State: status && sandboxState(status),
      Message: status?.message,
      Worker: isLive && status?.worker && (seesFleet ? workerLink(status.worker) : status.worker),
      Moves: spec?.movable === false ? "never" : !!status?.moves && count(status.moves),
      "Pauses when idle": !!spec?.idle_pause_seconds && `for ${duration(spec.idle_pause_seconds * 1000)}`,
      Tenant: tenant,
      Pool: spec?.pool,
      Size: spec && size(spec),
      "Bursts to": !!spec?.cpu_max_millis && `${spec.cpu_max_millis / 1000} CPU`,
      Ports: !!spec?.ingress?.public && "public",
      Priority: spec && String(spec.priority),
      Command: spec?.command && h("code", {}, spec.command.join(" ")),
      Selector: chips(spec?.selector),
      Labels: chips(spec?.labels),
    }),
    timeline?.cut_at && note("Events before ", when(timeline.cut_at), " are not shown."),
    timeline ? steps(timeline.events, seesFleet) : empty("The log keeps none of its events."),
  ];
}

/**
 * @param {Context} context
 * @param {() => void} takeFocus Called when the panel closes.
 */
export function createTimelinePanel(context, takeFocus) {
  /** @type {Story | null} */
  let story = null;
  const element = h("aside", { class: "card panel", "aria-label": "Timeline", tabindex: -1, hidden: true });
  const wanted = () => ({ id: place.sandbox, tenant: context.caller.tenant ?? (place.tenant || "default") });
  const storyOfPlace = () => (story?.id === wanted().id && story.tenant === wanted().tenant ? story : null);
  let openId = "";

  function close() {
    go({ sandbox: "", tenant: "" });
    takeFocus();
  }

  function render() {
    const shown = storyOfPlace();
    element.hidden = !place.sandbox;
    patch(element, panelHead(place.sandbox, close), shown ? details(shown, context) : empty("Loading…"));
    // Otherwise the keyboard would reach it only after every link of the list.
    if (place.sandbox && place.sandbox !== openId) element.focus();
    openId = place.sandbox;
  }

  async function load() {
    const [{ id, tenant }, { region }] = [wanted(), place];
    if (!id) return;
    const read = (/** @type {string} */ part) =>
      unlessMissing(call(`sandboxes/${segment(id)}${part}`, { region, tenant }));
    /** @type {Sandbox | null} */
    const sandbox = await read("");
    // Every event changes the sandbox, so the log is read only when there is more in it.
    const known = storyOfPlace();
    if (known?.timeline && JSON.stringify(known.sandbox) === JSON.stringify(sandbox)) return;
    const timeline = await read("/timeline");
    if (region === place.region) story = { id, tenant, sandbox, timeline };
    render();
  }

  return { element, render, load, close, clear: () => void (story = null) };
}
