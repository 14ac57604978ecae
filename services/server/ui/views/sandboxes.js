// The sandboxes of the present, beside the timeline of the one that is open.

import { call } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { size } from "../core/format.js";
import {
  Pager,
  card,
  chips,
  picker,
  sandboxLink,
  sandboxState,
  table,
  when,
  workerLink,
} from "../core/parts.js";
import { go, place } from "../core/place.js";
import { refreshAll } from "../core/poller.js";
import { createTimelinePanel } from "./timeline.js";

/**
 * @import { Context, View } from "../frame/dashboard.js"
 * @import { Page, Sandbox } from "../replies.js"
 */

const PAGE_SIZE = 50;
/** @type {[string, string][]} */
const STATES = [
  ["", "Live"],
  ["pending", "Pending"],
  ["starting", "Starting"],
  ["running", "Running"],
  ["paused", "Paused or hibernated"],
  ["crashed", "Crashed lately"],
  ["ended", "Ended lately"],
];

/**
 * @param {Context} context
 * @returns {View}
 */
export function createSandboxes(context) {
  const pager = new Pager(refreshAll);
  const state = picker("State", STATES, () => {
    pager.reset();
    refreshAll();
  });
  const id = h("input", {
    placeholder: "Any sandbox in the log",
    "aria-label": "Sandbox id",
    required: true,
  });
  const tenant = h("input", {
    placeholder: "Tenant",
    "aria-label": "Tenant",
    size: 8,
    hidden: !context.seesFleet,
  });
  const lookup = h("form", { class: "tools" }, id, tenant, h("button", {}, "Show timeline"));
  lookup.onsubmit = (event) => {
    event.preventDefault();
    go({ sandbox: id.value.trim(), tenant: tenant.value.trim() });
  };
  const rows = h("div");
  const panel = createTimelinePanel(context, () => id.focus());
  const element = h("div", { class: "split" }, card("Sandboxes", [state, lookup], rows), panel.element);
  element.onkeydown = (event) => (event.key === "Escape" && place.sandbox ? panel.close() : undefined);

  async function loadList() {
    const { region } = place;
    /** @type {Page<Sandbox>} */
    const page = await call("sandboxes", {
      region,
      state: state.value,
      page_size: PAGE_SIZE,
      page_token: pager.token,
    });
    if (region !== place.region) return;
    patch(
      rows,
      table(
        page.items,
        {
          Sandbox: sandboxLink,
          Tenant: (sandbox) => sandbox.tenant,
          State: ({ status }) => sandboxState(status),
          Worker: ({ status }) =>
            status.worker && (context.seesFleet ? workerLink(status.worker) : status.worker),
          Size: ({ spec }) => size(spec),
          Claimed: ({ created_at }) => when(created_at),
          Labels: ({ spec }) => h("span", { class: "prose" }, chips(spec.labels)),
        },
        "No sandbox is in this state.",
      ),
      pager.buttons(page.next_page_token),
    );
  }

  return {
    name: "sandboxes",
    title: "Sandboxes",
    followsTime: false,
    element,
    render: panel.render,
    load: async () => void (await Promise.all([loadList(), panel.load()])),
    clear() {
      pager.reset();
      panel.clear();
      patch(rows);
    },
  };
}
