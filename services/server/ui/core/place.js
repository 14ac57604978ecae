// What the page shows. It is kept in the address, so that any view of any moment can be linked to.

const FIELDS = /** @type {const} */ (["view", "region", "at", "worker", "sandbox", "tenant"]);
/** Browsers refuse an address that changes as fast as a slider does. */
const ADDRESS_DELAY_MS = 200;

/** @typedef {Record<typeof FIELDS[number], string>} Place A field that is not set is empty. */

/** @type {Set<() => void>} */
const listeners = new Set();
let addressTimer = 0;

/** @returns {Place} */
function fromAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const found = /** @type {Place} */ (
    Object.fromEntries(FIELDS.map((name) => [name, given.get(name) ?? ""]))
  );
  const moment = new Date(found.at);
  return { ...found, at: Number.isNaN(moment.getTime()) ? "" : moment.toISOString() };
}

/** It is replaced at each change, so a view can tell that an answer is for an earlier place. */
export let place = fromAddress();

/** @param {Partial<Place>} changes */
export function href(changes) {
  return `#${new URLSearchParams(Object.entries({ ...place, ...changes }).filter(([, value]) => value))}`;
}

/**
 * Moves with no new entry in the browser's history. A link makes one.
 * @param {Partial<Place>} changes
 */
export function go(changes) {
  arrive({ ...place, ...changes });
  const left = location.hash;
  // A link may have been followed meanwhile, and its `hashchange` be yet to come.
  const write = () => location.hash === left && history.replaceState(null, "", href({}));
  if (changes.at) addressTimer = window.setTimeout(write, ADDRESS_DELAY_MS);
  else write();
}

/** @param {() => void} listener */
export function onMove(listener) {
  listeners.add(listener);
}

/** @param {Place} next */
function arrive(next) {
  clearTimeout(addressTimer);
  place = next;
  listeners.forEach((listener) => listener());
}

addEventListener("hashchange", () => arrive(fromAddress()));
