// Uses E2B's JavaScript SDK against the fleet in the three E2B_ variables: node drive.js old|new

import assert from "node:assert/strict";

/** @type {typeof import("e2b-new")} */
const { Sandbox, TimeoutError, NotFoundError } = await import(`e2b-${process.argv[2]}`);

// Other runs share the fleet. The characters are those that a filter's encoding could lose.
const metadata = { "run & id": `a+b=100% ${crypto.randomUUID()}` };
const sandbox = await Sandbox.create({ metadata, envs: { GREETING: "hello" } });
const { commands, files, pty, sandboxId } = sandbox;

assert.equal((await commands.run("echo $GREETING")).stdout, "hello\n");
await assert.rejects(commands.run("exit 3"), { exitCode: 3 });
const reader = await commands.run("cat", { background: true, stdin: true });
await commands.sendStdin(reader.pid, "typed");
await commands.closeStdin(reader.pid);
assert.equal((await reader.wait()).stdout, "typed");

let shown = "";
const terminal = await pty.create({
  rows: 31,
  cols: 97,
  onData: (data) => void (shown += Buffer.from(data)),
});
await pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
await terminal.wait();
assert.match(shown, /31 97/);

await files.makeDir("work");
const events = new EventTarget();
const watcher = await files.watchDir("work", ({ name }) => void events.dispatchEvent(new Event(name)));
const seen = new Promise((resolve) => events.addEventListener("a b+c", resolve));
await files.write([
  { path: "work/a b+c", data: "one" },
  { path: "work/deep/é", data: "two" },
]);
await seen;
await watcher.stop();
const names = (await files.list("work", { depth: 2 })).map((entry) => entry.name);
assert.deepEqual(names, ["a b+c", "deep", "é"]);
assert.equal(await (await fetch(await sandbox.downloadUrl("work/a b+c"))).text(), "one");
await assert.rejects(files.read("missing"), NotFoundError);

const [fork] = await sandbox.fork();
assert.ok(fork instanceof Sandbox, String(fork));
assert.equal(await fork.files.read("work/deep/é"), "two");
await fork.kill();

assert.ok(await sandbox.pause());
const paused = await Sandbox.list({ query: { metadata, state: ["paused"] } }).nextItems();
assert.deepEqual(
  paused.map((info) => [info.sandboxId, info.metadata]),
  [[sandboxId, metadata]],
);
await Sandbox.connect(sandboxId);
assert.ok((await sandbox.getMetrics()).length >= 1);
await assert.rejects(Sandbox.create({ network: { allowOut: ["example.com"] } }), /all else would stay open/);

const sleeper = await commands.run("sleep 999", { background: true });
assert.ok(await sandbox.kill());
await assert.rejects(sleeper.wait(), TimeoutError);
assert.equal(await sandbox.isRunning(), false);
console.log("passed");
