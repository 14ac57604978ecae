// A real dev server in a real sandbox, which a browser opens by its link.

import assert from "node:assert/strict";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { WAIT_TIMEOUT_MS, launch } from "./browser.js";
import { startFleet } from "./fleet.js";

/** @import { Browser, BrowserContext } from "playwright-core" */

const MODULES = join(import.meta.dirname, "node_modules");
/** All else there is Vite's. */
const UNNEEDED = /^(\.|installed-lock|playwright|prettier|@?typescript|@types|undici)/;
const PAGE = `<!doctype html><h1></h1><input><script type="module" src="/src/main.js"></script>`;
const START = `node node_modules/vite/bin/vite.js --port 5173 --strictPort > log 2>&1 &
until grep -q -i "ready\\|error" log; do sleep 0.1; done; cat log`;

/** @type {import("./fleet.js").Fleet} */
let fleet;
/** @type {Browser} */
let browser;
/** @type {BrowserContext} One profile, in which the dashboard is signed in. */
let profile;

/** @param {string} script @param {string} [stdin] @returns {Promise<string>} */
async function shell(script, stdin) {
  const command = ["sh", "-c", `PATH=$HOME:$PATH; ${script}`];
  const result = await fleet.call("POST", "sandboxes/app/exec", { command, stdin });
  assert.equal(result.exit_code, 0, result.stderr);
  return result.stdout;
}

/** @param {string} heading */
const writeModule = (heading) =>
  shell(
    "cat > src/next && mv src/next src/main.js",
    `document.querySelector("h1").textContent = "${heading}"; import.meta.hot.accept();`,
  );

/** @returns {Promise<{id: string, url: string}>} */
const newLink = () => fleet.call("POST", "sandboxes/app/ports/5173/links", { ttl_seconds: 600 });

before(async () => {
  const launching = launch().then(async (launched) => (profile = await (browser = launched).newContext()));
  fleet = await startFleet(1, [], "bubblewrap");
  await fleet.call("POST", "sandboxes", { id: "app", memory_mib: 768, cpu_max_millis: 2000 });
  await shell("mkdir src node_modules; cat > index.html", PAGE);
  await writeModule("first");
  const modules = readdirSync(MODULES).filter((name) => !UNNEEDED.test(name));
  await Promise.all(
    modules.map((name) => fleet.run(`sandbox cp ${join(MODULES, name)} app:node_modules/${name}`)),
  );
  // The sandbox sees only the machine's /usr.
  if (!process.execPath.startsWith("/usr/")) await fleet.run(`sandbox cp ${process.execPath} app:node`);
  assert.match(await shell(START), /ready/);
  await launching;
  profile.setDefaultTimeout(WAIT_TIMEOUT_MS);
});
after(async () => {
  await browser?.close();
  await fleet?.call("DELETE", "sandboxes/app").finally(fleet.stop);
});

test("a link opens a dev server's page, which follows its files until the link is revoked", async () => {
  const link = await newLink();
  const page = await profile.newPage();
  const opening = page.waitForEvent("websocket");
  const connecting = page.waitForEvent("console", (message) => message.text() === "[vite] connected.");
  await page.goto(link.url);
  await page.getByRole("heading", { name: "first" }).waitFor();
  const socket = await opening;
  await connecting;
  assert.equal(new URL(socket.url()).host, new URL(link.url).host);

  await page.getByRole("textbox").fill("kept");
  await writeModule("second");
  await page.getByRole("heading", { name: "second" }).waitFor();
  assert.equal(await page.getByRole("textbox").inputValue(), "kept");
  const reconnecting = page.waitForEvent("websocket");
  await shell("echo '<p>reloaded</p>' >> index.html");
  await page.getByText("reloaded").waitFor();

  const closing = (await reconnecting).waitForEvent("close");
  await fleet.call("DELETE", `sandboxes/app/links/${link.id}`);
  await closing;
  assert.equal((await page.goto(link.url))?.status(), 404);
  await page.getByText("This link has expired, was revoked").waitFor();
  await page.close();
});

test("a link's page can read nothing of the dashboard's or of another link's", async () => {
  const [link, other] = [await newLink(), await newLink()];
  // All in one tab, because that is where the dashboard keeps its token.
  const page = await profile.newPage();
  for (const url of [other.url, fleet.link]) {
    await page.goto(url);
    await page.evaluate(() => {
      localStorage.setItem("own", "1");
      document.cookie = "own=1; path=/";
      document.cookie = "wide=1; path=/; domain=localhost";
    });
  }
  await page.waitForFunction((token) => Object.values(sessionStorage).includes(token), fleet.token);

  await page.goto(link.url);
  const stored = await page.evaluate(() => [sessionStorage.length, localStorage.length, document.cookie]);
  assert.deepEqual(stored, [0, 0, ""]);

  const byName = fleet.origin.replace("127.0.0.1", "localhost");
  for (const url of [`${fleet.origin}/ui/`, `${byName}/ui/`, `${fleet.origin}/healthz`, other.url]) {
    const asking = page.waitForRequest(url);
    const attempts = await page.evaluate(async (url) => {
      const frame = document.body.appendChild(Object.assign(document.createElement("iframe"), { src: url }));
      await new Promise((resolve) => frame.addEventListener("load", resolve));
      const text = await fetch(url).then(
        (response) => response.text(),
        () => null,
      );
      return { framed: frame.contentDocument, fetched: text };
    }, url);
    assert.equal(attempts.framed, null, url);
    // Whether another link's program allows other origins is up to that program, and Vite does for localhost.
    if (url !== other.url) assert.equal(attempts.fetched, null, url);
    assert.ok(!(await (await asking).allHeaders()).referer, url);
  }

  // On its own origin, even the token opens nothing but the program.
  for (const path of ["/v1/whoami", "/ui/", "/healthz"]) {
    const text = await page.evaluate(
      async ([path, token]) => (await fetch(path, { headers: { Authorization: `Bearer ${token}` } })).text(),
      [path, fleet.token],
    );
    assert.match(text, /\/src\/main\.js/, path);
  }
  await page.close();
});
