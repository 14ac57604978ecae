// Claims that wait, and why.

import { release } from "../core/actions.js";
import { h, patch } from "../core/dom.js";
import { count, size } from "../core/format.js";
import { card, empty, note, sandboxLink, table } from "../core/parts.js";
import { place } from "../core/place.js";
import { waited } from "../frame/summary.js";

/**
 * @import { Context, View } from "../frame/dashboard.js"
 * @import { Census } from "../replies.js"
 */

/** @param {{message: string | null}} claim */
const why = ({ message }) => h("span", { class: "prose" }, message ?? "the planner has yet to look at it");

/** @param {{id: string, tenant: string}} sandbox */
function releaseButton(sandbox) {
  return h(
    "button",
    { class: "small", "aria-label": `Release ${sandbox.id}`, onclick: () => release(sandbox) },
    "Release…",
  );
}

/**
 * @param {Census} census
 * @param {boolean} mayAct
 */
function cards({ waiting_reasons: reasons, waiting_claims: claims, totals }, mayAct) {
  return [
    card(
      "Why claims wait",
      null,
      table(
        reasons,
        {
          Claims: (reason) => count(reason.count),
          Pool: ({ pool }) => pool,
          Reason: why,
          "Longest wait": ({ since }) => waited(since),
        },
        "No claim waits.",
      ),
    ),
    claims.length > 0 &&
      card(
        "Waiting claims",
        null,
        table(
          claims,
          {
            Sandbox: sandboxLink,
            Tenant: ({ tenant }) => tenant,
            Pool: ({ pool }) => pool,
            Size: (claim) => size(claim.size),
            Priority: ({ priority }) => String(priority),
            Waited: ({ since }) => waited(since),
            Reason: why,
            ...(mayAct && { Action: releaseButton }),
          },
          "",
        ),
        totals.waiting > claims.length &&
          note(`These are the oldest ${count(claims.length)} of ${count(totals.waiting)}.`),
      ),
  ];
}

/**
 * @param {Context} context
 * @returns {View}
 */
export function createWaiting(context) {
  const element = h("div", { class: "stack" });
  const mayAct = () => context.isAdmin && !place.at && !context.censusAt;
  const render = () => patch(element, context.census ? cards(context.census, mayAct()) : empty("Loading…"));
  return { name: "waiting", title: "Waiting", followsTime: true, element, render };
}
