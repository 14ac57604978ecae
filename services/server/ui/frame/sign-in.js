// The form that asks for a token.

import { h } from "../core/dom.js";
import { note } from "../core/parts.js";
import { brand } from "./header.js";

/**
 * @param {string} problem What was wrong with the last one, if anything.
 * @returns {Promise<string>}
 */
export function askForToken(problem) {
  const field = h("input", { type: "password", required: true, autocomplete: "off" });
  const form = h(
    "form",
    { class: "card" },
    brand(),
    h("h1", {}, "Sign in"),
    problem && h("p", { class: "banner bad", role: "alert" }, problem),
    h("label", {}, "Token", field),
    h("button", { class: "primary" }, "Sign in"),
    note(
      "An admin makes one with ",
      h("code", {}, "sandfleet token create --role viewer"),
      ". It is kept until this tab closes.",
    ),
  );
  document.body.replaceChildren(h("main", { class: "sign-in" }, form));
  field.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve(field.value.trim());
    };
  });
}
