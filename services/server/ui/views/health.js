// Regions, and the servers and NATS nodes of the one that is shown.

import { call } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { count, counted, duration } from "../core/format.js";
import { badge, card, table, when } from "../core/parts.js";
import { href, place } from "../core/place.js";

/**
 * @import { Context, View } from "../frame/dashboard.js"
 * @import { Health, Region } from "../replies.js"
 */

/** @param {Region[]} regions */
function regionsCard(regions) {
  return card(
    "Regions",
    null,
    table(
      regions,
      {
        Region: ({ name, local }) =>
          h(
            "a",
            { href: href({ region: local ? "" : name, worker: "", sandbox: "", tenant: "" }) },
            local ? `${name} (this server's)` : name,
          ),
        Reach: ({ reachable, stale }) => [
          badge(reachable ? "reachable" : "unreachable"),
          stale && badge("stale"),
        ],
        Leader: ({ leader }) => (leader ? h("span", { class: "id" }, leader) : "none"),
        "Last event": ({ index }) => (typeof index === "number" ? count(index) : "–"),
        "Mirror lag": ({ local, lag_events, lag_seconds }) =>
          local || typeof lag_events !== "number"
            ? "–"
            : `${counted(lag_events, "event")}, ${duration((lag_seconds ?? 0) * 1000)}`,
        "Last heard": ({ last_heard_at }) => (last_heard_at ? when(last_heard_at) : "–"),
      },
      "",
    ),
  );
}

/** @param {Health} health */
function serversCard({ healthy, failure_tolerance, servers, warnings }) {
  const verdict = h(
    "div",
    { class: "legend" },
    badge(healthy ? "healthy" : "unhealthy"),
    failure_tolerance > 0
      ? `writes outlast the loss of ${counted(failure_tolerance, "replica")} of the log`
      : "writes stop if a replica of the log is lost",
  );
  return card(
    "Servers",
    verdict,
    h(
      "div",
      { class: "banners" },
      warnings.map((warning) => h("p", { class: "banner warn" }, warning)),
    ),
    table(
      servers,
      {
        Name: ({ name }) => h("bdi", { class: "id", title: name }, name),
        Kind: ({ kind }) => (kind === "nats" ? "NATS" : kind),
        Role: ({ kind, leader, voter }) =>
          leader ? badge("leader") : voter ? "replica" : kind === "nats" ? "spare" : "standby",
        Health: (server) => [
          badge(server.healthy ? "healthy" : "unhealthy"),
          "since ",
          when(server.stable_since),
        ],
        Address: ({ address }) => address ?? "–",
        Version: ({ version }) => version ?? "–",
        "Last frame": ({ index }) => (index === null ? "–" : count(index)),
      },
      "No server has been heard from yet.",
    ),
  );
}

/**
 * @param {Context} context
 * @returns {View}
 */
export function createHealth(context) {
  const [regions, servers] = [h("div"), h("div")];
  return {
    name: "health",
    title: "Health",
    followsTime: false,
    element: h("div", { class: "stack" }, regions, servers),
    render: () => patch(regions, context.regions.length > 0 && regionsCard(context.regions)),
    async load() {
      const { region } = place;
      const health = await call("operator/autopilot/health", { region });
      if (region === place.region) patch(servers, serversCard(health));
    },
    clear: () => patch(servers),
  };
}
