// What an admin can do. Each acts in the region that was shown when it was asked for.

import { ApiError, call } from "./api.js";
import { confirm } from "./confirm.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { toast } from "./notices.js";
import { picker, when } from "./parts.js";
import { place } from "./place.js";
import { refreshAll } from "./poller.js";

/** @import { Sandbox, Worker } from "../replies.js" */

/** @type {[string, string][]} */
const DRAIN_DEADLINES = [
  ["", "No deadline"],
  ["3600", "In 1 hour"],
  ["300", "In 5 minutes"],
  ["0", "Now"],
];
/** Less than the page waits for an answer. The server then answers 202, and the work goes on. */
const ACTION_TIMEOUT = "20s";

/**
 * An answer with a warning did less than was asked, so the warning is shown in the place of `done`.
 * @param {Promise<{status?: {warning?: string}}>} request
 * @param {string} done
 */
async function report(request, done) {
  try {
    const warning = (await request).status?.warning;
    toast(warning ?? done, warning ? "bad" : "good");
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    toast(error.message, "bad");
  }
  refreshAll();
}

/** @param {string} region */
const inRegion = (region) => (region ? ` in ${region}` : "");

/**
 * The uid keeps it from acting on another worker that has since taken the id.
 * @param {Worker} worker
 * @param {"cordon" | "uncordon"} verb
 */
export function setCordon({ id, uid }, verb) {
  return report(
    call(`workers/${id}/${verb}`, { region: place.region }, { method: "POST", body: { uid } }),
    `Worker ${id} is ${verb}ed.`,
  );
}

/** @param {Worker} worker */
export async function drain({ id, uid, status }) {
  const { region } = place;
  const deadline = picker("Deadline", DRAIN_DEADLINES, () => {});
  const effect = `It holds ${counted(status.sandboxes, "sandbox", "sandboxes")}, and gets no more. Those that can be saved move or hibernate, and the deadline ends any that are left. Once it is empty it is retired, and its machine may be removed.`;
  const earlier =
    status.drain_deadline &&
    h(
      "p",
      {},
      "It is being drained until ",
      when(status.drain_deadline),
      ". Only an earlier deadline changes that.",
    );
  const text = h("div", {}, h("p", {}, effect), earlier);
  if (!(await confirm(`Drain ${id}${inRegion(region)}?`, "Drain", text, deadline))) return;
  const body = { uid, deadline_seconds: deadline.value ? Number(deadline.value) : undefined };
  await report(
    call(`workers/${id}/drain`, { region }, { method: "POST", body }),
    `Worker ${id} is draining.`,
  );
}

/** @param {{id: string, tenant: string}} sandbox */
export async function release({ id, tenant }) {
  const { region } = place;
  const effect = `This ends the sandbox of tenant ${tenant}, with its processes and files. It cannot be undone.`;
  if (!(await confirm(`Release ${id}${inRegion(region)}?`, "Release", h("p", {}, effect)))) return;
  await report(
    call(`sandboxes/${id}`, { region, tenant }, { method: "DELETE" }),
    `Sandbox ${id} is released.`,
  );
}

/**
 * @param {Sandbox} sandbox
 * @param {string} region
 * @param {"pause" | "resume" | "move"} verb
 * @param {{wait?: string, body?: object}} options
 */
function change({ id, tenant }, region, verb, { wait, body = {} } = {}) {
  const query = { region, tenant, wait, timeout: ACTION_TIMEOUT };
  return report(
    call(`sandboxes/${id}/${verb}`, query, { method: "POST", body }),
    `Sandbox ${id} is asked to ${wait === "hibernated" ? "hibernate" : verb}.`,
  );
}

/** @param {Sandbox} sandbox */
export async function pause(sandbox) {
  const { region } = place;
  const effect = `This freezes the sandbox of tenant ${sandbox.tenant}, and saves it, so that it can give up its room.`;
  if (!(await confirm(`Pause ${sandbox.id}${inRegion(region)}?`, "Pause", h("p", {}, effect)))) return;
  await change(sandbox, region, "pause");
}

/** @param {Sandbox} sandbox */
export const hibernate = (sandbox) => change(sandbox, place.region, "pause", { wait: "hibernated" });

/** @param {Sandbox} sandbox */
export const resume = (sandbox) => change(sandbox, place.region, "resume");

/** @param {Sandbox} sandbox */
export const restart = (sandbox) => change(sandbox, place.region, "resume", { body: { memory: false } });

/** @param {Sandbox} sandbox */
export async function move(sandbox) {
  const { region } = place;
  const target = h("input", { "aria-label": "To worker", placeholder: "Any worker with room" });
  const effect = "Its processes stand still for a moment, and its connections to the outside are cut.";
  if (!(await confirm(`Move ${sandbox.id}${inRegion(region)}?`, "Move", h("p", {}, effect), target))) return;
  await change(sandbox, region, "move", { body: { worker: target.value.trim() || undefined } });
}

/** @param {boolean} isPaused */
export async function setPlacementPaused(isPaused) {
  const { region } = place;
  const effect = "Every new claim waits until placement is resumed. Running sandboxes go on.";
  if (isPaused && !(await confirm(`Pause placement${inRegion(region)}?`, "Pause", h("p", {}, effect))))
    return;
  const request = { method: "PUT", body: { pause_placement: isPaused } };
  await report(
    call("operator/scheduler/configuration", { region }, request),
    `Placement is ${isPaused ? "paused" : "resumed"}.`,
  );
}
