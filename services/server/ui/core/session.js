// The token lasts as long as the tab. No cookie holds it, so no other site can act with it.

const KEY = "sandfleet.token";

export const token = {
  get: () => sessionStorage.getItem(KEY),
  /** @param {string} secret */
  set: (secret) => sessionStorage.setItem(KEY, secret),
  forget: () => sessionStorage.removeItem(KEY),
};

/** Keeps the token of a `#token=…` link, and takes it out of the address bar. Says whether there was one. */
export function takeTokenFromLink() {
  const secret = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("token");
  if (secret === null) return false;
  history.replaceState(null, "", location.pathname);
  token.set(secret);
  return true;
}

export function signOut() {
  token.forget();
  location.reload();
}
