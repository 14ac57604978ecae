// Signs in, by a link, by this tab's token or by the form, and then starts the dashboard.

import { ApiError, call } from "./core/api.js";
import { takeTokenFromLink, token } from "./core/session.js";
import { applyTheme } from "./core/theme.js";
import { startDashboard } from "./frame/dashboard.js";
import { askForToken } from "./frame/sign-in.js";

/** @import { Token } from "./replies.js" */

/** @returns {Promise<Token>} */
async function signIn() {
  let problem = "";
  for (;;) {
    if (!token.get() || problem) token.set(await askForToken(problem));
    try {
      /** @type {Token} */
      const caller = await call("whoami");
      if (["admin", "viewer", "tenant"].includes(caller.role)) return caller;
      problem = `A token of role ${caller.role} can see nothing here: use an admin, viewer or tenant token.`;
      token.forget();
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      problem = error.message;
      if ([401, 403].includes(error.status)) token.forget();
    }
  }
}

takeTokenFromLink();
// A link that is opened in a tab which already shows the dashboard loads nothing by itself.
addEventListener("hashchange", () => takeTokenFromLink() && location.reload());
applyTheme();
startDashboard(await signIn());
