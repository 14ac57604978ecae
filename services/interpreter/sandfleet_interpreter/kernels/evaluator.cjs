// Evaluates the cells of javascript.py as a browser's console does: `await` works at the top, and a later cell may
// declare a name again.
"use strict";

const fs = require("node:fs");
const inspector = require("node:inspector");
const Module = require("node:module");
const net = require("node:net");
const path = require("node:path");
const readline = require("node:readline");
const util = require("node:util");
const vm = require("node:vm");

const { IMPORT, toScript } = require("./transform.cjs");

const [requests, replies] = process.argv.splice(2).map(Number);
// A cell may use these names for its own things.
const { JSON, Promise, Reflect } = globalThis;
const session = new inspector.Session();
session.connect();
let interrupt = () => {};
let count = 0;

/** A module in the working folder, from which cells find their packages. */
function moduleHere() {
  const file = path.resolve("cell.js");
  const here = new Module(file);
  here._compile("exports.load = (name, options) => import(name, options)", file);
  return { require: Module.createRequire(file), load: here.exports.load };
}

/** The inspector answers at once, unless it must wait for a promise. */
function ask(method, parameters) {
  let answer;
  session.post(method, parameters, (_, given) => (answer = given));
  return answer;
}

const mailbox = (globalThis[Symbol.for("mailbox")] = {});
const mailboxId = ask("Runtime.evaluate", { expression: "globalThis[Symbol.for('mailbox')]" }).result
  .objectId;
delete globalThis[Symbol.for("mailbox")];

/** The value itself, for the inspector's description of it. */
function valueOf({ objectId, value, unserializableValue }) {
  const functionDeclaration = "function (value) { this.value = value }";
  const given = [{ objectId, value, unserializableValue }];
  ask("Runtime.callFunctionOn", { objectId: mailboxId, functionDeclaration, arguments: given });
  return mailbox.value;
}

/** Gives the value of the last expression, awaited if it is a promise. */
function evaluate(script) {
  const expression = `${script}\n//# sourceURL=cell-${++count}`;
  return new Promise((resolve, reject) => {
    interrupt = () => reject(new Error("the cell was interrupted"));
    const settle = (error, answer) => {
      if (error) reject(error);
      else if (answer.exceptionDetails) reject(valueOf(answer.exceptionDetails.exception ?? answer.result));
      else Promise.resolve(valueOf(answer.result)).then(resolve, reject);
    };
    const parameters = { expression, replMode: true, awaitPromise: true, objectGroup: "cell" };
    const begin = () => session.post("Runtime.evaluate", parameters, settle);
    // A listener for the signal could not stop a loop that never yields.
    vm.runInNewContext("begin()", { begin }, { breakOnSigint: true });
  });
}

function formatsOf(value) {
  if (typeof value === "string") return { "text/plain": value };
  const formats = { "text/plain": util.inspect(value, { depth: 4 }) };
  const isPlain = typeof value === "object" && value && Reflect.getPrototypeOf(value) === Object.prototype;
  try {
    if (isPlain || Array.isArray(value)) formats["application/json"] = JSON.parse(JSON.stringify(value));
  } catch {
    // It has a cycle or a BigInt.
  }
  return formats;
}

function describe(error) {
  if (!util.types.isNativeError(error) && !(error instanceof Error)) {
    return { ename: "Error", evalue: typeof error === "string" ? error : util.inspect(error), traceback: [] };
  }
  const lines = String(error.stack).split("\n");
  const own = lines.findIndex((line) => /^ +at .*(node:inspector|evaluator\.cjs|transform\.cjs)/.test(line));
  const traceback = own < 0 ? lines : lines.slice(0, own);
  return { ename: String(error.name), evalue: String(error.message), traceback };
}

function setVariables(variables) {
  for (const [name, value] of Object.entries(variables)) {
    if (value === null) delete process.env[name];
    else process.env[name] = value;
  }
}

async function run({ code, has_types, lasting_variables = {}, cell_variables = {} }) {
  setVariables(lasting_variables);
  const before = Object.keys(cell_variables).map((name) => [name, process.env[name] ?? null]);
  setVariables(cell_variables);
  try {
    const value = await evaluate(toScript(code, has_types));
    return value === undefined ? {} : { data: formatsOf(value) };
  } catch (error) {
    return { error: describe(error) };
  } finally {
    setVariables(Object.fromEntries(before));
    ask("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  }
}

const here = moduleHere();
globalThis.require = here.require;
globalThis[IMPORT] = here.load;
// Output must be in its pipe before the reply that follows it.
for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
process.on("SIGINT", () => interrupt());
process.on("uncaughtException", (error) => console.error("Uncaught", error));

const lines = readline.createInterface(new net.Socket({ fd: requests, writable: false }));
lines.on("line", async (line) =>
  fs.writeFileSync(replies, JSON.stringify(await run(JSON.parse(line))) + "\n"),
);
lines.on("close", () => process.exit());
