// The bar at the top: views, region, pausing placement, theme and the caller.

import { setPlacementPaused } from "../core/actions.js";
import { h, patch } from "../core/dom.js";
import { count } from "../core/format.js";
import { picker } from "../core/parts.js";
import { go, href, place } from "../core/place.js";
import { signOut } from "../core/session.js";
import { switchTheme } from "../core/theme.js";

/** @import { Context, View } from "./dashboard.js" */

export function brand() {
  return h(
    "span",
    { class: "brand" },
    h("img", { src: "icon.svg", alt: "", width: 20, height: 20 }),
    "sandfleet",
  );
}

/**
 * @param {Context} context
 * @param {View[]} views
 */
export function createHeader(context, views) {
  const { role, name, tenant } = context.caller;
  const links = h("nav", { "aria-label": "Views" });
  const placement = h("span");
  const regions = picker("Region", [], (region) => go({ region, worker: "", sandbox: "", tenant: "" }));
  const element = h(
    "header",
    {},
    brand(),
    links,
    h(
      "div",
      { class: "tools" },
      regions,
      placement,
      h("button", {
        class: "theme",
        "aria-label": "Switch theme",
        title: "Switch theme",
        onclick: switchTheme,
      }),
      h("bdi", { class: "caller" }, [name, role, tenant].filter(Boolean).join(" · ")),
      h("button", { onclick: signOut }, "Sign out"),
    ),
  );

  /** @param {View} current */
  function render(current) {
    const waiting = context.census?.totals.waiting ?? 0;
    const link = (/** @type {View} */ view) =>
      h(
        "a",
        {
          href: href({ view: view.name, at: view.followsTime ? place.at : "" }),
          "aria-current": view === current && "page",
        },
        view.title,
        view.name === "waiting" && waiting > 0 && h("span", { class: "badge warn" }, count(waiting)),
      );
    patch(links, views.map(link));

    const choices = context.regions.map(({ name, local, reachable }) =>
      h("option", { value: local ? "" : name }, reachable ? name : `${name} (unreachable)`),
    );
    const isKnown = context.regions.some(({ name, local }) => place.region === (local ? "" : name));
    patch(regions, choices, !isKnown && h("option", { value: place.region }, place.region || "this region"));
    regions.hidden = choices.length < 2 && !place.region;
    regions.value = place.region;

    const isPaused = context.census?.is_placement_paused;
    patch(
      placement,
      context.isAdmin &&
        !place.at &&
        context.census &&
        h(
          "button",
          { onclick: () => setPlacementPaused(!isPaused) },
          isPaused ? "Resume placement" : "Pause placement",
        ),
    );
  }

  return { element, render };
}
