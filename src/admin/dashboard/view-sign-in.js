// Signing in and out. A token is tried before it is kept.

import { address } from "./address.js";
import { ApiError, request, token } from "./api.js";
import { reloadAll } from "./live.js";
import { Card, Form } from "./parts.js";
import { html } from "./template.js";
import { useState } from "./vendor/preact.js";

export function signOut() {
  // Drafts of rules go too, and so does whatever the page has in memory.
  sessionStorage.clear();
  location.reload();
}

/** @param {{canCancel: boolean}} props */
export function SignIn({ canCancel }) {
  const [error, setError] = useState(token.get() && !canCancel ? "The token is no longer accepted." : "");
  const signIn = async (/** @type {Record<string, string>} */ values) => {
    const bearer = values.token.trim();
    try {
      await request("GET", "status", { bearer });
    } catch (error) {
      const { status, message } = /** @type {ApiError} */ (error);
      return setError(status === 401 ? "That token was not accepted." : message);
    }
    token.set(bearer);
    if (location.hash === address("sign-in")) location.replace(address("overview"));
    reloadAll();
  };
  return html`<div class="narrow">
    <${Card} title="Sign in">
      <p class="muted">Give this pipeline's admin token, or its read token to look without changing anything.</p>
      <${Form} onSubmit=${signIn}>
        <input
          name="token"
          type="password"
          aria-label="Token"
          required
          pattern="[ -~]+"
          title="ASCII characters"
          autofocus
        />
        <button class="primary">Sign in</button>
        ${canCancel && html`<a href=${address("overview")}>Cancel</a>`}
      <//>
      ${error && html`<p class="bad" role="alert">${error}</p>`}
    <//>
  </div>`;
}
