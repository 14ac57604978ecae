// Asks before an action that ends or holds up someone's work.

import { h } from "./dom.js";

/** @import { Child } from "./dom.js" */

/**
 * Cancel has the focus, so a second press of Enter does no harm.
 * @param {string} question
 * @param {string} verb
 * @param {Child[]} consequences
 * @returns {Promise<boolean>}
 */
export function confirm(question, verb, ...consequences) {
  const dialog = h("dialog", { "aria-label": question }, h("h2", {}, question), ...consequences);
  dialog.append(
    h(
      "div",
      { class: "buttons" },
      h("button", { autofocus: true, onclick: () => dialog.close() }, "Cancel"),
      h("button", { class: "danger", onclick: () => dialog.close(verb) }, verb),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === verb);
    };
  });
}
