// Problems, which stay until their cause is gone, and short word of what an action did.

import { h, patch } from "./dom.js";

/** @import { ApiError } from "./api.js" */

const TOAST_MS = 6000;

export const problems = h("div", { class: "banners", role: "alert" });
export const toasts = h("div", { class: "toasts", role: "status" });

/** @type {Map<object, ApiError>} */
const bySource = new Map();
let toastTimer = 0;

/**
 * @param {object} source
 * @param {ApiError | null} error Null once the source works again.
 */
export function showProblem(source, error) {
  if (error) bySource.set(source, error);
  else bySource.delete(source);
  // One outage fails every poller, so each status is told once.
  const byStatus = new Map([...bySource.values()].map((error) => [error.status, error.message]));
  patch(
    problems,
    [...byStatus].map(([status, message]) =>
      h("p", { class: `banner ${status === 429 ? "info" : "bad"}` }, message),
    ),
  );
}

/**
 * @param {string} message
 * @param {"good" | "bad"} tone A failure stays until it is dismissed.
 */
export function toast(message, tone) {
  const dismiss = () => toasts.replaceChildren();
  clearTimeout(toastTimer);
  if (tone === "good") toastTimer = window.setTimeout(dismiss, TOAST_MS);
  toasts.replaceChildren(
    h(
      "p",
      { class: `toast ${tone}` },
      message,
      tone === "bad" && h("button", { onclick: dismiss }, "Dismiss"),
    ),
  );
}
