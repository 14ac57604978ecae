// What was decided about machines and why, and what each scaled pool plans now.

import { call } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { count } from "../core/format.js";
import { Pager, badge, card, note, table, when, workerLink } from "../core/parts.js";
import { place } from "../core/place.js";
import { refreshAll } from "../core/poller.js";

/**
 * @import { View } from "../frame/dashboard.js"
 * @import { Decision, Page, Plan, Pool } from "../replies.js"
 */

const PAGE_SIZE = 50;
const MAX_PLANS = 12;
const MACHINES_NAMED = 2;

/** @param {Decision} decision */
function machines({ machines, machine_count }) {
  const more = machine_count - MACHINES_NAMED;
  return h(
    "span",
    { class: "list" },
    machines.slice(0, MACHINES_NAMED).map(workerLink),
    more > 0 && h("span", {}, `and ${count(more)} more`),
  );
}

/** @param {Plan} plan */
function standings({ machines }) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  machines.forEach(({ standing }) => counts.set(standing, (counts.get(standing) ?? 0) + 1));
  return [...counts].map(([standing, number]) => `${count(number)} ${standing}`).join(", ") || "none";
}

/** @param {string} region */
async function plansCard(region) {
  /** @type {Page<Pool>} */
  const pools = await call("pools", { region });
  const scaled = pools.items.filter(({ groups }) => Object.keys(groups ?? {}).length > 0);
  /** @type {Plan[]} */
  const plans = await Promise.all(
    scaled.slice(0, MAX_PLANS).map(({ id }) => call(`pools/${id}/plan`, { region })),
  );
  return card(
    "Plans",
    null,
    table(
      plans,
      {
        Pool: ({ pool }) => pool,
        Wants: ({ desired }) => count(desired),
        Has: standings,
        Reason: ({ reason, warnings }) =>
          h(
            "span",
            { class: "prose" },
            reason,
            warnings.map((warning) => h("span", { class: "warning" }, warning)),
          ),
      },
      "No pool has groups of machines, so none is scaled.",
    ),
    scaled.length > MAX_PLANS &&
      note(
        `These are the first ${MAX_PLANS} of ${count(scaled.length)}. See the others with: sandfleet pool plan`,
      ),
  );
}

/** @returns {View} */
export function createDecisions() {
  const [plans, decisions] = [h("div"), h("div")];
  const pager = new Pager(refreshAll);
  let pagedAt = "";

  async function loadDecisions() {
    const { region, at } = place;
    if (pagedAt !== at) pager.reset();
    pagedAt = at;
    /** @type {Page<Decision>} */
    const page = await call("history/decisions", {
      region,
      to: at,
      page_size: PAGE_SIZE,
      page_token: pager.token,
    });
    if (region !== place.region) return;
    patch(
      decisions,
      card(
        "Decisions",
        null,
        table(
          page.items,
          {
            Time: (decision) => when(decision.at),
            Decision: ({ kind }) => badge(kind),
            Pool: ({ pool, group }) => (group ? `${pool}, group ${group}` : pool),
            Machines: machines,
            Reason: ({ reason }) => h("span", { class: "prose" }, reason),
            By: ({ asked_by }) => (asked_by ? `token ${asked_by}` : "the planner"),
          },
          "No machine has been added, removed, cordoned or drained.",
        ),
        pager.buttons(page.next_page_token),
      ),
    );
  }

  /** Plans are not logged, so the past has none. */
  async function loadPlans() {
    const { region, at } = place;
    plans.hidden = at !== "";
    if (at) return;
    const loaded = await plansCard(region);
    if (region === place.region) patch(plans, loaded);
  }

  return {
    name: "decisions",
    title: "Decisions",
    followsTime: true,
    element: h("div", { class: "stack" }, plans, decisions),
    load: async () => void (await Promise.all([loadDecisions(), loadPlans()])),
    clear() {
      pager.reset();
      [plans, decisions].forEach((part) => patch(part));
    },
  };
}
