// Calls to the HTTP API.

import { token } from "./session.js";

/** Longer than the server takes to give up on a question about the past. */
const TIMEOUT_MS = 35_000;

export class ApiError extends Error {
  /**
   * @param {number} status 0 if no answer came.
   * @param {string} message
   */
  constructor(status, message) {
    super(message.charAt(0).toUpperCase() + message.slice(1));
    this.status = status;
  }
}

/**
 * @typedef {Record<string, string | number | undefined>} Query Empty values are left out.
 * @param {string} path Under `/v1/`.
 * @param {Query} query
 * @param {{method?: string, body?: object}} request
 * @returns {Promise<any>}
 */
export async function call(path, query = {}, { method = "GET", body } = {}) {
  const url = new URL(`../v1/${path}`, location.href);
  for (const [name, value] of Object.entries(query)) {
    if (value) url.searchParams.set(name, String(value));
  }
  const secret = token.get() ?? "";
  if (!/^[!-~]+$/.test(secret))
    throw new ApiError(401, "a token is printable ASCII with no space: copy it again");
  const headers = { Authorization: `Bearer ${secret}` };
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  const response = await fetch(url, {
    method,
    headers,
    body: JSON.stringify(body),
    cache: "no-store",
    signal,
  }).catch(() => {
    throw new ApiError(0, "the server does not answer: check that it runs, and the network");
  });
  const reply = await response.json().catch(() => ({
    error: { message: `the answer, with status ${response.status}, is cut short or is not sandfleet's` },
  }));
  // The body decides, since an unhealthy cluster sends its health with status 429.
  if (reply.error) throw new ApiError(response.status, reply.error.message);
  return reply;
}

/**
 * Gives null for a 404.
 * @template Reply
 * @param {Promise<Reply>} asking
 */
export async function unlessMissing(asking) {
  try {
    return await asking;
  } catch (error) {
    if (error instanceof ApiError && error.status === 404) return null;
    throw error;
  }
}

/**
 * An id as one segment of a path. Ids also come from links, and `..` would name another route.
 * @param {string} id
 */
export function segment(id) {
  if (/^[A-Za-z0-9][\w-]{0,127}$/.test(id)) return id;
  throw new ApiError(400, `"${id.slice(0, 130)}" is not an id: use up to 128 letters, digits, _ or -`);
}
