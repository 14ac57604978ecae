// A real `sandfleet dev`, in a folder of its own and on free ports.

import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { mkdtemp, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { createInterface } from "node:readline";
import { promisify } from "node:util";

const REPOSITORY = resolve(import.meta.dirname, "../..");
const SANDFLEET =
  process.env.SANDFLEET_BINARY ??
  resolve(REPOSITORY, process.env.CARGO_TARGET_DIR ?? "target", "debug/sandfleet");

/** @typedef {Awaited<ReturnType<typeof startFleet>>} Fleet */

/**
 * @param {number} workers
 * @param {string[]} more Further options for `dev`.
 * @param {string} driver
 */
export async function startFleet(workers, more = [], driver = "simulated") {
  const home = await mkdtemp(join(tmpdir(), "sandfleet-ui-"));
  const nats = process.env.SANDFLEET_NATS_SERVER ?? join(REPOSITORY, ".tools/nats-server");
  const env = { PATH: process.env.PATH, HOME: home, SANDFLEET_NATS_SERVER: nats, SANDFLEET_LOG: "error" };
  const options = `dev --driver ${driver} --workers ${workers} --listen 127.0.0.1:0 --nats-listen 127.0.0.1:0`;
  const dev = spawn(SANDFLEET, [...options.split(" "), ...more], {
    env,
    stdio: ["ignore", "pipe", "inherit"],
  });
  await once(dev, "spawn").catch(() => assert.fail(`${SANDFLEET} cannot be run: run \`cargo build\``));
  const exited = once(dev, "exit");

  let link = "";
  for await (const line of createInterface(dev.stdout)) {
    link = line.match(/http:\S+#token=\S+/)?.[0] ?? "";
    if (link) break;
  }
  assert.ok(link, "dev ended and printed no link");
  const [{ origin }, token] = [new URL(link), link.split("#token=")[1]];

  return {
    link,
    origin,
    token,

    /** Its `dev.json`. */
    describe: () => JSON.parse(readFileSync(join(home, ".local/state/sandfleet/dev/dev.json"), "utf8")),

    /** @param {string} words Another command against this fleet. They are split at spaces. */
    run: (words) => promisify(execFile)(SANDFLEET, words.split(" "), { env }),

    /**
     * As admin. It fails unless the call succeeds.
     * @param {string} method
     * @param {string} path Under `/v1/`.
     * @param {object} [body]
     * @returns {Promise<any>}
     */
    async call(method, path, body) {
      const headers = { Authorization: `Bearer ${token}` };
      const response = await fetch(`${origin}/v1/${path}`, { method, headers, body: JSON.stringify(body) });
      const reply = await response.json();
      assert.ok(response.ok, `${method} ${path}: ${JSON.stringify(reply)}`);
      return reply;
    },

    async stop() {
      dev.kill();
      await exited;
      await rm(home, { recursive: true, force: true });
    },
  };
}
