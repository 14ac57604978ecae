// Headless Chromium, and pages that note all that a page must never do.

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { delimiter, join } from "node:path";
import { chromium } from "playwright-core";

/** @import { Browser } from "playwright-core" */

/** Only a failing test waits this long. */
export const WAIT_TIMEOUT_MS = 60_000;

export function launch() {
  const folders = (process.env.PATH ?? "").split(delimiter);
  const onPath = ["chromium", "chromium-browser", "google-chrome"].flatMap((name) =>
    folders.map((folder) => join(folder, name)),
  );
  const executablePath = process.env.CHROMIUM ?? onPath.find(existsSync);
  assert.ok(executablePath, "Chromium is not on PATH: run scripts/setup-ui.sh, or set CHROMIUM");
  return chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
}

/**
 * `faults` gathers uncaught errors, breaches of the content policy, and requests to another origin.
 * @param {Browser} browser
 */
export async function openPage(browser) {
  const page = await browser.newPage({ viewport: { width: 1360, height: 900 } });
  /** @type {string[]} */
  const faults = [];
  let origin = "";
  page.setDefaultTimeout(WAIT_TIMEOUT_MS);
  page.on("pageerror", (error) => faults.push(error.stack ?? error.message));
  page.on("console", (message) => {
    // The page shows a refused request by itself.
    if (message.type() === "error" && !message.text().startsWith("Failed to load resource"))
      faults.push(message.text());
  });
  page.on("request", (request) => {
    if (new URL(request.url()).origin !== origin) faults.push(`asked for ${request.url()}`);
  });

  /** @param {string} link It is loaded afresh, also if only its fragment is new. */
  async function load(link) {
    await page.goto("about:blank");
    origin = new URL(link).origin;
    await page.goto(link);
  }
  return { page, faults, load };
}
