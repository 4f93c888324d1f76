// The page's frame. It asks for `/status` every second, and hands it to the view that the address names.

import { cancelQuestion } from "./actions.js";
import { address, useAddress } from "./address.js";
import { token } from "./api.js";
import { useSamples } from "./charts.js";
import { UNKNOWN, clock, compact } from "./format.js";
import { useLive } from "./live.js";
import { Card, Pill, Text } from "./parts.js";
import { html } from "./template.js";
import { render, useEffect, useState } from "./vendor/preact.js";
import { Instances } from "./view-instances.js";
import { Key } from "./view-key.js";
import { Keys } from "./view-keys.js";
import { Letters } from "./view-letters.js";
import { Overview } from "./view-overview.js";
import { Replay } from "./view-replay.js";
import { Rules } from "./view-rules.js";
import { SignIn, signOut } from "./view-sign-in.js";
import { Spending } from "./view-spend.js";

const EVERY_MS = 1000;
const STALE_MS = 4000;

/** @type {Record<string, {label?: string, View: (props: ViewProps) => Content}>} */
const VIEWS = {
  overview: { label: "Overview", View: Overview },
  instances: { label: "Instances", View: Instances },
  keys: { label: "Keys", View: Keys },
  key: { View: Key },
  letters: { label: "Dead letters", View: Letters },
  rules: { label: "Rules", View: Rules },
  spend: { label: "Spend", View: Spending },
  replay: { label: "Replay", View: Replay },
};

const root = document.documentElement;
root.dataset.theme = localStorage.getItem("theme") ?? "";

function switchTheme() {
  const isDark = root.dataset.theme
    ? root.dataset.theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", root.dataset.theme);
}

/** Draws the page again every second, so that it notices when no reply comes. */
function useNow() {
  const [, setNow] = useState(0);
  useEffect(() => {
    const timer = setInterval(() => setNow(Date.now()), EVERY_MS);
    return () => clearInterval(timer);
  }, []);
  return Date.now();
}

/** @param {{status?: Status, view: string, gate: string}} props */
function Header({ status, view, gate }) {
  const letters = status?.totals ? status.dead_letters : 0;
  const badge = letters > 0 && html`<span class="pill bad">${compact(letters)}</span>`;
  const readOnly = html`<span class="pill muted">read-only</span><a href=${address("sign-in")}>Change token</a>`;
  const tab = (/** @type {string} */ name) =>
    html`<a href=${address(name)} aria-current=${name === (view === "key" ? "keys" : view) ? "page" : undefined}>
      ${VIEWS[name].label} ${name === "letters" && badge}
    </a>`;
  return html`<header>
    <div class="row">
      <img src="assets/icon.svg" alt="" width="26" height="26" />
      <h1>${status?.name ?? "sluicebox"} ${status && html`<span id="gate"><${Pill} state=${gate} /></span>`}</h1>
      ${status?.can_write === false && readOnly}
      ${status && token.get() && html`<button onClick=${signOut}>Sign out</button>`}
      <button onClick=${switchTheme}>Theme</button>
    </div>
    ${
      status &&
      html`<nav>
        ${Object.keys(VIEWS)
          .filter((name) => VIEWS[name].label)
          .map(tab)}
      </nav>`
    }
  </header>`;
}

function App() {
  const { view, query } = useAddress();
  /** @type {import("./live.js").Live<Status>} */
  const live = useLive("status", { everyMs: EVERY_MS, timeoutMs: STALE_MS });
  const isRefused = live.error?.status === 401;
  const status = isRefused ? undefined : live.data;
  const isStale = useNow() - (live.at ?? 0) > STALE_MS;
  const samples = useSamples(status);
  const gate = status?.totals && !isStale && status.role !== "starting" ? status.gate : UNKNOWN;
  document.title = status ? `${status.name} · ${gate} · sluicebox` : "sluicebox";
  useEffect(() => cancelQuestion, [status?.name, location.hash]);

  const { View } = Object.hasOwn(VIEWS, view) ? VIEWS[view] : VIEWS.overview;
  const isSigningIn = isRefused || view === "sign-in";
  const silence =
    !isSigningIn &&
    isStale &&
    (status || live.error) &&
    html`<div role="alert">
      <${Card} title="No status" tone="bad">
        <p>
          <${Text} text=${live.error?.message ?? "The server does not answer."} />
          ${live.at && ` What is shown is from ${clock(live.at)}, and may no longer be true.`}
        </p>
      <//>
    </div>`;
  return html`<${Header} status=${status} view=${view} gate=${gate} />
    <main class="stack">
      ${silence} ${isSigningIn && html`<${SignIn} canCancel=${!isRefused} />`}
      ${
        !isSigningIn &&
        status &&
        html`<div class="stack ${isStale ? "stale" : ""}" key=${status.name}>
          <${View} status=${status} query=${query} samples=${samples} />
        </div>`
      }
    </main>`;
}

render(html`<${App} />`, /** @type {HTMLElement} */ (document.getElementById("app")));
