// The dashboard in a browser, against a real fleet. Each test leaves the fleet as it found it.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { setTimeout as pause } from "node:timers/promises";
import { WAIT_TIMEOUT_MS, launch, openPage } from "./browser.js";
import { startFleet } from "./fleet.js";

/** @import { Browser, Locator, Page } from "playwright-core" */

const WORKERS = 60;
const HOSTILE = `<img src=x onerror="document.title='run'"><script>document.title='run'</script>`;

/** @type {import("./fleet.js").Fleet} */
let fleet;
/** @type {Browser} */
let browser;
/** @type {Awaited<ReturnType<typeof openPage>>} All tests use one tab, since a new one is slow to start. */
let tab;

before(async () => {
  const opening = launch().then(async (launched) => (tab = await openPage((browser = launched))));
  fleet = await startFleet(WORKERS);
  await opening;
});
after(() => Promise.all([browser?.close(), fleet?.stop()]));

/**
 * A test that begins with the link that `dev` printed.
 * @param {string} name
 * @param {(page: Page) => Promise<void>} body
 */
function pageTest(name, body) {
  test(name, async () => {
    await tab.load(fleet.link);
    await figure(tab.page, "Workers", String(WORKERS));
    await body(tab.page).finally(() =>
      fleet.call("DELETE", "sandboxes?state=pending,starting,running,paused"),
    );
    assert.deepEqual(tab.faults.splice(0), []);
  });
}

/** @param {string} what @param {() => Promise<boolean> | boolean} holds */
async function until(what, holds) {
  const giveUpAt = Date.now() + WAIT_TIMEOUT_MS;
  while (!(await holds())) {
    assert.ok(Date.now() < giveUpAt, `gave up waiting until ${what}`);
    await pause(20);
  }
}

/** @param {Page | Locator} within @param {string} name */
const button = (within, name) => within.getByRole("button", { name, exact: true });
/** @param {Page | Locator} within @param {string | RegExp} text */
const row = (within, text) => within.getByRole("row").filter({ hasText: text });
/** @param {Page} page @param {string} name */
const card = (page, name) => page.getByRole("region", { name, exact: true });
/** @param {Page} page */
const panel = (page) => page.getByRole("complementary");
/** @param {Page} page @param {string} name */
const openView = (page, name) => page.getByRole("navigation").getByRole("link", { name }).click();
/** @param {Page} page @param {string} name @param {string} value */
const figure = (page, name, value) =>
  page.getByRole("group", { name }).getByText(value, { exact: true }).waitFor();
/** @param {Page} page @param {string} fragment */
const visit = (page, fragment) => page.goto(`${fleet.origin}/ui/#${fragment}`);
/** @param {Page} page */
const mapPixels = (page) =>
  page.locator("canvas").evaluate((canvas) => /** @type {HTMLCanvasElement} */ (canvas).toDataURL());
/** @param {Locator} element */
const hasFocus = (element) => element.evaluate((node) => node === document.activeElement);
/** @param {string} id */
const workerState = async (id) => (await fleet.call("GET", `workers/${id}`)).status.state;

/** @param {Page} page @param {Locator} element */
async function tabTo(page, element) {
  await element.waitFor();
  for (let presses = 0; !(await hasFocus(element)); presses += 1) {
    assert.ok(presses < 60, `Tab never reaches ${element}`);
    await page.keyboard.press("Tab");
  }
}

/** @param {Page} page @param {string} secret */
async function signInAs(page, secret) {
  await page.getByLabel("Token").fill(secret);
  await page.keyboard.press("Enter");
}

pageTest(
  "the link signs in and leaves the address, and the form takes over after signing out",
  async (page) => {
    assert.equal(page.url(), `${fleet.origin}/ui/`);
    await page.reload();
    await button(page, "Sign out").click();
    await signInAs(page, "wrong");
    await page.getByRole("alert").getByText("The token is not known").waitFor();
    await signInAs(page, fleet.token);
    await figure(page, "Workers", String(WORKERS));
  },
);

pageTest("the map, the figures and the chart follow a claim, and the table says the same", async (page) => {
  const idle = await mapPixels(page);
  const { status } = await fleet.call("POST", "sandboxes", { id: "half", cpu_millis: 16_000 });
  await figure(page, "Sandboxes", "1");
  assert.notEqual(await mapPixels(page), idle);
  await page.getByRole("img", { name: "Demand peaks at 16 CPU, and capacity at 1,920 CPU." }).waitFor();

  await page.locator("canvas").click({ position: { x: 10, y: 40 } });
  await panel(page).getByRole("heading", { name: "sim-1", exact: true }).waitFor();
  await page.getByLabel("Show as").selectOption("Table");
  await button(page, "Next").click();
  await row(page, "sim-60").waitFor();
  await page.getByLabel("Filter workers").fill(status.worker);
  await row(page, "50%").getByRole("link", { name: status.worker }).click();
  await row(panel(page), "half").getByText("running").waitFor();
});

pageTest("the slider shows the past with no controls, and a timeline leads to its moments", async (page) => {
  const { status } = await fleet.call("POST", "sandboxes", { id: "gone" });
  // The slider moves by whole seconds, so the sandbox must live through one.
  const second = Math.ceil(Date.now() / 1000);
  await until("that second has begun", () => Date.now() > second * 1000);
  await fleet.call("DELETE", "sandboxes/gone");
  const slider = page.getByRole("slider", { name: "Moment" });
  await until("the slider reaches it", async () => Number(await slider.getAttribute("max")) > second);
  await figure(page, "Sandboxes", "0");

  await slider.fill(String(second));
  await figure(page, "Sandboxes", "1");
  assert.equal(await button(page, "Pause placement").count(), 0);
  await slider.press("Home");
  await figure(page, "Workers", "0");
  await page.getByText("There were no workers at this moment.").waitFor();
  await slider.press("End");
  await button(page, "Pause placement").waitFor();

  await openView(page, "Sandboxes");
  await page.getByLabel("Sandbox id").fill("gone");
  await page.keyboard.press("Enter");
  await panel(page).getByText("Ended: released").waitFor();
  const titles = await panel(page).locator("li b").allTextContents();
  assert.deepEqual(titles, ["Claimed", `Bound to ${status.worker}`, "Started", "Ended: released"]);
  await panel(page).getByRole("listitem").filter({ hasText: "Started" }).getByRole("link").click();
  await row(panel(page), "gone").getByText("running").waitFor();
  assert.equal(await button(page, "Cordon").count(), 0);
  await button(page, "Back to live").click();
  await panel(page).getByText("It holds no sandboxes.").waitFor();

  await visit(page, "at=2001-01-01T00:00:00Z");
  await page.getByRole("alert").getByText("the log begins at").waitFor();
});

pageTest("the keyboard alone opens a worker on the map, cordons it and takes that back", async (page) => {
  const map = page.getByRole("application");
  await tabTo(page, map);
  const spoken = map.locator("[aria-live]");
  for (const [key, worker] of [
    ["End", "sim-60 "],
    ["Home", "sim-1 "],
    ["ArrowDown", /^sim-\d\d /],
    ["ArrowUp", "sim-1 "],
    ["ArrowRight", "sim-2 "],
  ]) {
    await page.keyboard.press(String(key));
    await spoken.filter({ hasText: worker }).waitFor({ state: "attached" });
  }
  await page.keyboard.press("Enter");
  await tabTo(page, button(page, "Cordon"));
  await page.keyboard.press("Enter");
  await button(page, "Uncordon").waitFor();
  assert.equal(await workerState("sim-2"), "cordoned");
  await button(page, "cordoned 1").waitFor();
  // The focus has outlasted those polls.
  await page.keyboard.press("Enter");
  await button(page, "Cordon").waitFor();
  assert.equal(await workerState("sim-2"), "active");
  await page.keyboard.press("Escape");
  await panel(page).waitFor({ state: "hidden" });
  assert.ok(await hasFocus(map));
});

pageTest("a drain asks first, and shows among the decisions beside the planner's", async (page) => {
  const { status } = await fleet.call("POST", "sandboxes", { id: "drained", movable: false });
  await visit(page, `worker=${status.worker}`);
  await button(page, "Drain…").click();
  await page.keyboard.press("Enter");
  await page.getByRole("dialog").waitFor({ state: "detached" });
  assert.equal(await workerState(status.worker), "active");
  await button(page, "Drain…").click();
  await page.getByLabel("Deadline").selectOption("In 1 hour");
  await button(page, "Drain").click();
  await panel(page).getByText("Drain ends").waitFor();
  assert.equal(await workerState(status.worker), "draining");
  await button(page, "Drain…").click();
  await page.getByRole("dialog").getByText("Only an earlier deadline changes that").waitFor();
  await button(page, "Drain").click();
  await page.getByRole("status").getByText("the earlier deadline holds").waitFor();
  await fleet.call("POST", `workers/${status.worker}/uncordon`);

  await fleet.call("PUT", "pools/ci", {
    min_machines: 3,
    groups: { small: { cpu_millis: 1000, memory_mib: 1024 } },
  });
  await openView(page, "Decisions");
  await row(page, "drain").getByText("an operator asked").waitFor();
  await row(page, "scale out").getByText("for min_machines = 3").waitFor();
  await row(card(page, "Plans"), "3 booting").waitFor();
});

pageTest("a sandbox is paused, hibernated, resumed and moved, and the figures follow", async (page) => {
  const { status } = await fleet.call("POST", "sandboxes", { id: "roams" });
  await visit(page, "view=sandboxes&sandbox=roams");
  await button(page, "Pause…").click();
  await button(page, "Pause").click();
  await row(page, "roams").getByText("memory saved").waitFor();
  await button(page, "Hibernate").click();
  await row(page, "roams").getByText("hibernated").waitFor();
  await openView(page, "Fleet");
  await figure(page, "Hibernated", "1");
  await figure(page, "Sandboxes", "0");
  await figure(page, "Waiting", "0");

  await visit(page, "view=sandboxes&sandbox=roams");
  await button(page, "Resume").click();
  await button(page, "Move…").click();
  const { worker } = (await fleet.call("GET", "sandboxes/roams")).status;
  const target = worker === "sim-7" ? "sim-8" : "sim-7";
  await page.getByLabel("To worker").fill(target);
  await button(page, "Move").click();
  await panel(page).getByText(`Restoring on ${target}`).waitFor();
  await row(page, "running").getByRole("link", { name: target, exact: true }).waitFor();
  const titles = await panel(page).locator("li b").allTextContents();
  assert.deepEqual(
    titles.filter((title) => !["Lease confirmed", "Resumed"].includes(title)),
    [
      ...["Claimed", `Bound to ${status.worker}`, "Started"],
      ...["Paused: request", "Save started", "Saved", "Paused: request", "Hibernated"],
      ...["Woken", `Restoring on ${worker}`],
      ...["Move started: request", "Saved", `Departed from ${worker}`, `Restoring on ${target}`],
    ],
  );
  await openView(page, "Fleet");
  await figure(page, "Sandboxes", "1");
  await figure(page, "Hibernated", "0");

  await fleet.call("POST", "sandboxes/roams/pause?wait=hibernated", { memory: false });
  await visit(page, "view=sandboxes&sandbox=roams");
  await button(page, "Start from its files").click();
  await panel(page).getByText("afresh from its files").waitFor();
});

pageTest("paused placement makes a claim wait and says why, and a sandbox can be released", async (page) => {
  await button(page, "Pause placement").click();
  await button(page, "Pause").click();
  await page.getByText("Placement is paused: new claims wait.").waitFor();
  for (const id of ["kept", "withdrawn"]) await fleet.call("POST", "sandboxes?wait=none", { id });
  await openView(page, "Waiting");
  await row(card(page, "Why claims wait"), /^2default.*paused/).waitFor();
  await button(page, "Release withdrawn").click();
  await button(page, "Release").click();
  await figure(page, "Waiting", "1");
  await button(page, "Resume placement").click();
  await card(page, "Why claims wait").getByText("No claim waits.").waitFor();

  await openView(page, "Sandboxes");
  await row(page, "kept").getByRole("link", { name: "kept" }).click();
  await button(page, "Release…").click();
  await button(page, "Release").click();
  await panel(page).getByText("Ended: released").waitFor();
  for (const id of ["kept", "withdrawn"])
    assert.equal((await fleet.call("GET", `sandboxes/${id}`)).status.reason, "released");
});

pageTest(
  "a viewer has no controls, a tenant only its sandboxes, and a revoked token is signed out",
  async (page) => {
    await fleet.call("POST", "sandboxes", { id: "seen" });
    await fleet.call("POST", "sandboxes?wait=none", { id: "stuck", pool: "none" });
    const viewer = await fleet.call("POST", "tokens", { role: "viewer" });
    await visit(page, `token=${viewer.token}`);
    await page.getByRole("banner").getByText("viewer").waitFor();
    for (const [fragment, text] of [
      ["worker=sim-1", "Epoch"],
      ["view=waiting", "stuck"],
      ["view=sandboxes&sandbox=seen", "Started"],
    ]) {
      await visit(page, fragment);
      await page.getByText(text, { exact: true }).filter({ visible: true }).waitFor();
      assert.equal(
        await page.getByRole("button", { name: /cordon$|drain|release|pause|move|placement/i }).count(),
        0,
      );
    }
    await fleet.call("DELETE", `tokens/${viewer.id}`);

    await signInAs(page, (await fleet.call("POST", "tokens", { role: "tenant", tenant: "acme" })).token);
    await page.getByText("No sandbox is in this state.").waitFor();
    assert.deepEqual(await page.getByRole("navigation").getByRole("link").allTextContents(), ["Sandboxes"]);
    assert.equal(await page.getByRole("alert").count(), 0);
  },
);

pageTest("users' text stays text, and no env value reaches the page", async (page) => {
  const labels = { note: HOSTILE };
  await fleet.call("PUT", "workers/sim-3", { ...(await fleet.call("GET", "workers/sim-3")), labels });
  const claim = {
    id: "odd",
    labels,
    command: [HOSTILE],
    selector: { other: HOSTILE },
    env: { KEY: "hunter2" },
  };
  await fleet.call("POST", "sandboxes?wait=none", claim);
  await visit(page, "worker=sim-3");
  await panel(page).getByText(`note=${HOSTILE}`).waitFor();
  await visit(page, "view=sandboxes&sandbox=odd");
  await row(page, `note=${HOSTILE}`).waitFor();
  await panel(page).getByText(HOSTILE, { exact: true }).waitFor();
  assert.ok(!(await page.content()).includes("hunter2"));
  await visit(page, `worker=${encodeURIComponent(HOSTILE)}`);
  await page.getByRole("alert").getByText("is not an id").waitFor();
  assert.equal(await page.locator("main img, main script").count(), 0);
  assert.equal(await page.title(), "Fleet · sandfleet");
});

pageTest("health shows the servers, and a lone region has no picker", async (page) => {
  await openView(page, "Health");
  await row(card(page, "Servers"), "sandfleet").getByText("leader").first().waitFor();
  await row(card(page, "Servers"), "NATS").first().waitFor();
  await row(card(page, "Regions"), "local").getByText("reachable", { exact: true }).waitFor();
  assert.equal(await page.getByRole("combobox", { name: "Region" }).count(), 0);
});

test("another region is shown and acted on, and one that stops answering is told of", async (context) => {
  const regions = await startFleet(2, ["--regions", "eu,us"]);
  const { server_pid } = regions.describe().regions.us;
  context.after(() => {
    process.kill(server_pid, "SIGCONT");
    return regions.stop();
  });
  const { page, faults, load } = tab;
  await load(regions.link);
  const picker = page.getByRole("combobox", { name: "Region" });
  await picker.selectOption("us");
  await figure(page, "Workers", "2");
  await page.getByRole("application").press("Enter");
  await button(page, "Cordon").click();
  await button(page, "cordoned 1").waitFor();
  const stateIn = async (/** @type {string} */ region) =>
    (await regions.call("GET", `workers?region=${region}`)).items[0].status.state;
  assert.deepEqual([await stateIn("eu"), await stateIn("us")], ["active", "cordoned"]);

  await picker.selectOption("eu");
  await button(page, "active 2").waitFor();
  process.kill(server_pid, "SIGSTOP");
  await openView(page, "Health");
  await row(card(page, "Regions"), "unreachable").getByRole("link", { name: "us" }).click();
  await page
    .getByRole("alert")
    .getByText(/region us/i)
    .waitFor();
  await openView(page, "Fleet");
  await figure(page, "Workers", "–");
  assert.deepEqual(faults.splice(0), []);
});

pageTest("an outage is told, and the page comes back by itself", async (page) => {
  await page.context().setOffline(true);
  await page.getByRole("alert").getByText("The server does not answer").waitFor();
  await page.context().setOffline(false);
  await page.getByRole("alert").waitFor({ state: "hidden" });
});

pageTest("the theme follows the system until it is switched, and no view overflows a phone", async (page) => {
  const isDark = () =>
    page.evaluate(() => Number(getComputedStyle(document.body).backgroundColor.match(/\d+/)?.[0]) < 128);
  const lightMap = await mapPixels(page);
  await page.emulateMedia({ colorScheme: "dark" });
  await until("the page is dark", isDark);
  assert.notEqual(await mapPixels(page), lightMap);
  await button(page, "Switch theme").click();
  await page.setViewportSize({ width: 360, height: 740 });
  await page.reload();
  await figure(page, "Workers", String(WORKERS));
  assert.ok(!(await isDark()));

  await fleet.call("POST", "sandboxes?wait=none", { id: "n".repeat(128), pool: "none" });
  for (const view of [
    "fleet&worker=sim-1",
    "waiting",
    "decisions",
    `sandboxes&sandbox=${"n".repeat(128)}`,
    "health",
  ]) {
    await visit(page, `view=${view}`);
    await page.locator("table, dl").filter({ visible: true }).first().waitFor();
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 360, view);
  }
});
