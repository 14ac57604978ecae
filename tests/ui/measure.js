// Measures the dashboard and its routes on a large fleet with a long log.
//     node measure.js [WORKERS] [ROUNDS]    each round logs 200,000 events

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { launch, openPage } from "./browser.js";
import { startFleet } from "./fleet.js";

const [workers = 10_000, rounds = 5] = process.argv.slice(2).map(Number);
const SAMPLES = 20;

/** @param {string} what @param {number[]} millis */
function report(what, millis) {
  const sorted = millis.toSorted((a, b) => a - b);
  const at = (/** @type {number} */ share) => sorted[Math.ceil(share * sorted.length) - 1].toFixed(1);
  console.log(`${what}: median ${at(0.5)} ms, p99 ${at(0.99)} ms, of ${sorted.length}`);
}

/** @param {() => Promise<unknown>} work */
async function time(work) {
  const began = performance.now();
  await work();
  return performance.now() - began;
}

/** @param {string} what @param {(number: number) => Promise<unknown>} work */
async function sample(what, work, samples = SAMPLES) {
  const millis = [];
  for (let number = 0; number < samples; number += 1) millis.push(await time(() => work(number)));
  report(what, millis);
}

/** @param {string} path It is asked again for as long as the server is reading the log. */
async function recall(path) {
  for (;;) {
    const response = await fetch(`${fleet.origin}/v1/${path}`, {
      headers: { Authorization: `Bearer ${fleet.token}` },
    });
    const text = await response.text();
    if (response.ok) return text;
    assert.equal(response.status, 429, text);
  }
}

function serverMemory() {
  const { server_pid } = fleet.describe();
  return Math.round(
    Number(readFileSync(`/proc/${server_pid}/status`, "utf8").match(/VmRSS:\s*(\d+)/)?.[1]) / 1024,
  );
}

async function fillTheFleet() {
  await fleet.call("POST", "sandboxes", { id: "first", ttl_seconds: 86_400 });
  if (rounds > 0) await fleet.run(`bench --attach --sandboxes 50000 --rounds ${rounds}`);
  await fleet.call("PUT", "operator/scheduler/configuration", { algorithm: "spread" });
  let left = workers;
  const client = async () => {
    while (left-- > 0)
      await fleet.call("POST", "sandboxes", { cpu_millis: 1000 * (1 + (left & 31)), ttl_seconds: 86_400 });
  };
  await Promise.all(Array.from({ length: 32 }, client));
}

async function measureRoutes() {
  const census = await recall("fleet");
  console.log(`${workers} workers, ${JSON.parse(census).index} events, /v1/fleet has ${census.length} bytes`);
  await sample("the fleet now", () => recall("fleet"));
  const claim = () => fleet.call("POST", "sandboxes?wait=placed", { ttl_seconds: 3600 });
  await sample("a claim", claim, 300);
  const memory = serverMemory();
  const [firstRead] = await Promise.all([
    time(() => recall("history")),
    sample("a claim while the log is read", claim, 300),
  ]);
  console.log(
    `first read of the log: ${(firstRead / 1000).toFixed(1)} s. Server: ${memory} to ${serverMemory()} MiB`,
  );
  await sample("the series", () => recall("history"));
  const series = JSON.parse(await recall("history"));
  const [from, to] = [Date.parse(series.begins_at), Date.parse(series.to)];
  // Going backwards, no answer can build on the one before.
  await sample("a past moment", (number) =>
    recall(`fleet?at=${new Date(to - ((to - from) * number) / SAMPLES).toISOString()}`),
  );
  await sample("the oldest sandbox's timeline", () => recall("sandboxes/first/timeline"));
}

/** @param {import("playwright-core").Page} page */
async function measurePage(page) {
  await page.locator("canvas").waitFor();
  // Unlike the time on the clock, this does not grow with what else the machine does.
  const devtools = await page.context().newCDPSession(page);
  await devtools.send("Performance.enable", { timeDomain: "threadTicks" });
  const cpuMillis = async () =>
    1000 *
    Number(
      (await devtools.send("Performance.getMetrics")).metrics.find(({ name }) => name === "TaskDuration")
        ?.value,
    );
  const cpuBefore = await cpuMillis();
  const repaints = await page.getByLabel("Fill by").evaluate(async (element, samples) => {
    const select = /** @type {HTMLSelectElement} */ (element);
    const millis = [];
    while (millis.length < samples) {
      await new Promise(requestAnimationFrame);
      const began = performance.now();
      select.selectedIndex = 1 - select.selectedIndex;
      select.dispatchEvent(new Event("change"));
      // Reading a pixel makes the browser really draw.
      document.querySelector("canvas")?.getContext("2d")?.getImageData(0, 0, 1, 1);
      millis.push(performance.now() - began);
    }
    return millis;
  }, SAMPLES);
  report("painting the whole map", repaints);
  console.log(`the page's CPU time for each: ${(((await cpuMillis()) - cpuBefore) / SAMPLES).toFixed(1)} ms`);

  for (const name of /** @type {const} */ (["application", "slider"])) {
    await page.getByRole(name).focus();
    const watching = page.evaluate(async () => {
      /** @type {number[]} */
      const times = [];
      while (times.length < 600) times.push(await new Promise(requestAnimationFrame));
      return times.slice(1).map((time, frame) => time - times[frame]);
    });
    let isWatching = true;
    watching.finally(() => (isWatching = false));
    while (isWatching)
      await page.keyboard.press(name === "slider" ? "ArrowLeft" : "ArrowRight", { delay: 30 });
    report(`a frame while a key moves the ${name === "slider" ? "slider" : "map's cursor"}`, await watching);
  }
}

const fleet = await startFleet(workers);
try {
  await fillTheFleet();
  await measureRoutes();
  const browser = await launch();
  const { page, faults, load } = await openPage(browser);
  await load(fleet.link)
    .then(() => measurePage(page))
    .finally(() => browser.close());
  assert.deepEqual(faults, []);
} finally {
  await fleet.stop();
}
