// Turns a cell into a script: types go, imports become awaited calls, and exports become plain declarations.
"use strict";

/** The global function that imports from the working folder. */
const IMPORT = "__import";
const ANY_CODE = {
  ecmaVersion: "latest",
  allowAwaitOutsideFunction: true,
  allowImportExportEverywhere: true,
};

const nameOf = (node) => JSON.stringify(node.name ?? node.value);

/** A name that the module lacks is an error, as it is for a real import. */
function declare(specifier, loading) {
  const { type, local, imported } = specifier;
  if (type === "ImportNamespaceSpecifier") return `const ${local.name} = await ${loading};`;
  const name = imported ? nameOf(imported) : '"default"';
  const missing = `new SyntaxError(${JSON.stringify(`the module has no export named ${name}`)})`;
  const pick = `(all) => { if (${name} in all) return all[${name}]; throw ${missing}; }`;
  return `const ${local.name} = await ${loading}.then(${pick});`;
}

/** What to put in the place of which part of the code. Nothing for most nodes. */
function editOf(node) {
  const { start, end } = node;
  switch (node.type) {
    case "ImportDeclaration": {
      const attributes = `{ ${node.attributes.map(({ key, value }) => `${nameOf(key)}: ${value.raw}`)} }`;
      // Node.js 18 knows only the older word.
      const loading = `${IMPORT}(${node.source.raw}, { with: ${attributes}, assert: ${attributes} })`;
      const declarations = node.specifiers.map((specifier) => declare(specifier, loading));
      return { start, end, text: `;${declarations.join(" ") || `void (await ${loading});`}` };
    }
    case "ImportExpression":
      return { start, end: start + "import".length, text: IMPORT };
    case "ExportNamedDeclaration":
    case "ExportDefaultDeclaration":
      return { start, end: node.declaration?.start ?? end, text: ";" };
  }
}

function* editsIn(node) {
  const edit = editOf(node);
  if (edit) yield edit;
  for (const child of Object.values(node).flat()) {
    if (typeof child?.type === "string") yield* editsIn(child);
  }
}

function toScript(code, hasTypes) {
  if (hasTypes) {
    // A later cell may use an import that this one does not.
    const options = { transforms: ["typescript"], disableESTransforms: true, keepUnusedImports: true };
    code = require("sucrase").transform(code, options).code;
  }
  if (!/\b(import|export)\b/.test(code)) return code;
  const edits = [...editsIn(require("acorn").parse(code, ANY_CODE))].sort((a, b) => a.start - b.start);
  let script = "";
  let done = 0;
  for (const { start, end, text } of edits) {
    // Lines keep their numbers, for tracebacks.
    script += code.slice(done, start) + text + code.slice(start, end).replace(/[^\n]/g, "");
    done = end;
  }
  return script + code.slice(done);
}

module.exports = { IMPORT, toScript };
