// Uses the JavaScript client of E2B's code interpreter. interpreter.py runs this.

import assert from "node:assert/strict";
import { Sandbox, TimeoutError } from "@e2b/code-interpreter";

const sandbox = await Sandbox.create({ allowInternetAccess: false });

const greeted = await sandbox.runCode("import os; print(os.environ['WHO']); 6 * 7", { envs: { WHO: "you" } });
assert.deepEqual([greeted.logs.stdout, greeted.text], [["you\n"], "42"]);
assert.equal((await sandbox.runCode("1 / 0")).error?.name, "ZeroDivisionError");

const [plot] = (await sandbox.runCode("import matplotlib.pyplot as plt\nplt.plot([1, float('nan'), 3]);"))
  .results;
assert.equal(plot.chart?.type, "line");
assert.ok(plot.png);

const context = await sandbox.createCodeContext({ language: "javascript" });
await sandbox.runCode("var n = 1", { context });
await assert.rejects(sandbox.runCode("while (true) {}", { context, timeoutMs: 500 }), TimeoutError);
assert.equal((await sandbox.runCode("n", { context })).text, "1");
await sandbox.removeCodeContext(context);
await sandbox.kill();
