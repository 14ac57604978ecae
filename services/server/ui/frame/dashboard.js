// Puts the page together, and keeps what it shows up to date.

import { ApiError, call } from "../core/api.js";
import { h, patch } from "../core/dom.js";
import { problems, toasts } from "../core/notices.js";
import { onMove, place } from "../core/place.js";
import { Poller, refreshAll } from "../core/poller.js";
import { signOut } from "../core/session.js";
import { createDecisions } from "../views/decisions.js";
import { createFleet } from "../views/fleet.js";
import { createHealth } from "../views/health.js";
import { createSandboxes } from "../views/sandboxes.js";
import { createWaiting } from "../views/waiting.js";
import { createHeader } from "./header.js";
import { summary } from "./summary.js";
import { createTimeTravel } from "./time-travel.js";

/**
 * @import { Census, Page, Region, Token } from "../replies.js"
 *
 * @typedef {object} Context What all views share.
 * @property {Token} caller
 * @property {boolean} isAdmin
 * @property {boolean} seesFleet A tenant's token sees only its sandboxes.
 * @property {Census | null} census
 * @property {string} censusAt The moment that `census` was asked for. Empty for the present.
 * @property {Region[]} regions
 *
 * @typedef {object} View
 * @property {string} name
 * @property {string} title
 * @property {boolean} followsTime Whether it shows the slider's moment.
 * @property {HTMLElement} element
 * @property {() => void} [render] Shows the context.
 * @property {() => Promise<void>} [load] Fetches and shows what only this view needs.
 * @property {() => void} [clear] Forgets what it has loaded.
 */

const CENSUS_INTERVAL_MS = 1000;
const VIEW_INTERVAL_MS = 2000;
const REGIONS_INTERVAL_MS = 5000;

/** @param {Token} caller */
export function startDashboard(caller) {
  const isAdmin = caller.role === "admin";
  /** @type {Context} */
  const context = { caller, isAdmin, seesFleet: !caller.tenant, census: null, censusAt: "", regions: [] };
  const makers = context.seesFleet
    ? [createFleet, createWaiting, createDecisions, createSandboxes, createHealth]
    : [createSandboxes];
  const views = makers.map((create) => create(context));
  const current = () => views.find((view) => view.name === place.view) ?? views[0];

  const header = createHeader(context, views);
  const timeTravel = createTimeTravel();
  const [heading, pauseBanner, tiles] = [
    h("h1", { class: "unseen" }),
    h("div", { class: "banners" }),
    h("div"),
  ];
  const overview = h("div", { class: "overview" }, tiles, timeTravel.element);
  const main = h(
    "main",
    { tabindex: -1 },
    heading,
    problems,
    pauseBanner,
    overview,
    views.map((view) => view.element),
  );
  const skip = h("button", { class: "skip", onclick: () => main.focus() }, "Skip to content");
  document.body.replaceChildren(skip, header.element, main, toasts);

  function render() {
    const view = current();
    document.title = `${view.title} · sandfleet`;
    patch(heading, view.title);
    header.render(view);
    views.forEach((other) => (other.element.hidden = other !== view));
    overview.hidden = !view.followsTime;
    main.classList.toggle("outdated", context.censusAt !== place.at);
    patch(
      pauseBanner,
      context.census?.is_placement_paused &&
        h(
          "p",
          { class: "banner warn" },
          context.censusAt ? "Placement was paused at this moment." : "Placement is paused: new claims wait.",
        ),
    );
    patch(tiles, summary(context.census));
    timeTravel.render();
    view.render?.();
  }

  new Poller(() => loadCensus(context).then(render), CENSUS_INTERVAL_MS);
  new Poller(() => loadRegions(context).then(render), REGIONS_INTERVAL_MS);
  new Poller(async () => (current().followsTime ? timeTravel.load() : undefined), VIEW_INTERVAL_MS);
  new Poller(async () => current().load?.(), VIEW_INTERVAL_MS);

  let { region } = place;
  onMove(() => {
    // One region's workers must never stand under another's name, or its buttons.
    if (region !== place.region) {
      [region, context.census] = [place.region, null];
      [timeTravel, ...views].forEach((part) => part.clear?.());
    }
    render();
    refreshAll();
  });
  render();
  refreshAll();
}

/** @param {Context} context */
async function loadCensus(context) {
  const { region, at } = place;
  const isSameMoment = context.census !== null && context.censusAt === at;
  if (isSameMoment && at) return;
  if (!at) {
    // The status is a few bytes, and says whether anything has changed.
    const { index } = await call("status", { region }).catch(signOutIfRefused(region));
    if (!context.seesFleet || (isSameMoment && index === context.census?.index)) return;
  }
  if (!context.seesFleet) return;
  /** @type {Census} */
  const census = await call("fleet", { region, at });
  if (region === place.region) [context.census, context.censusAt] = [census, at];
}

/** @param {string} region Another region may refuse a token that this one knows. */
function signOutIfRefused(region) {
  return (/** @type {unknown} */ error) => {
    if (error instanceof ApiError && error.status === 401 && !region) signOut();
    throw error;
  };
}

/** @param {Context} context */
async function loadRegions(context) {
  /** @type {Page<Region>} */
  const page = await call("regions");
  context.regions = page.items;
}
