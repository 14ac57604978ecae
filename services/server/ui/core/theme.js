// Light or dark: the system's choice, until the user makes one.

const KEY = "sandfleet.theme";
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

/** Sends `change`, for what is painted and not styled. */
export const themeChanges = new EventTarget();

function isDark() {
  const chosen = localStorage.getItem(KEY);
  return chosen ? chosen === "dark" : systemIsDark.matches;
}

export function applyTheme() {
  document.documentElement.style.colorScheme = isDark() ? "dark" : "light";
  themeChanges.dispatchEvent(new Event("change"));
}

/** Switching back to the system's theme follows the system again. */
export function switchTheme() {
  if (isDark() === systemIsDark.matches) localStorage.setItem(KEY, isDark() ? "light" : "dark");
  else localStorage.removeItem(KEY);
  applyTheme();
}

systemIsDark.addEventListener("change", applyTheme);
