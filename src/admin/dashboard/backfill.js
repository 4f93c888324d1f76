// The backfill: its estimate, its progress and cancelling it.

import { Action, confirmed } from "./actions.js";
import { request } from "./api.js";
import { count, dateTime, plural } from "./format.js";
import { useLive } from "./live.js";
import { Card, Pill, Table, whenLoaded } from "./parts.js";
import { html } from "./template.js";

/**
 * What to say after a change of rules.
 * @param {ChangedRules} changed
 * @returns {Notice}
 */
export function keysLeft({ version, backfill }) {
  const inForce = `Version ${version} is in force.`;
  if (backfill?.is_complete && !backfill.keys_on_old_rules) return { tone: "good", text: inForce };
  const keys = backfill?.keys_on_old_rules
    ? `${backfill.is_complete ? "" : "at least "}${plural(backfill.keys_on_old_rules, "key")}`
    : "an unknown number of keys";
  return { tone: "warn", text: `${inForce} Still on the old rules: ${keys}, until a new record or a backfill.` };
}

/** @param {Estimate} estimate */
function describe({ keys, keys_on_old_rules, requests, is_complete }) {
  const rows = Object.entries(requests).map(([endpoint, number]) => [endpoint, count(number)]);
  return html`${!is_complete && html`<p class="warn">The count ran out of time, so the real figures are higher.</p>`}
    <p>It writes the values of ${plural(keys, "key")} again. On old rules: ${count(keys_on_old_rules)}.</p>
    <${Table} headings=${["Endpoint", "#Requests"]} rows=${rows} empty="It makes no calls." />`;
}

/** @param {Backfill} backfill */
const progress = ({ state, done, failed, keys, started_at, rules_version }) =>
  html`<p>
      <${Pill} state=${state} />
      ${state === "counting" ? `${plural(keys, "key")} so far` : `${count(done)} of ${plural(keys, "key")}`}
    </p>
    ${state === "running" && html`<progress value=${done} max=${keys || 1} aria-label="Progress"></progress>`}
    ${failed > 0 && html`<p class="warn">It failed for ${plural(failed, "key")}. The old values stay.</p>`}
    <small class="muted">Started ${dateTime(started_at)}, under version ${rules_version}.</small>`;

/** @param {{status: Status}} props */
export function BackfillCard({ status }) {
  /** @type {import("./live.js").Live<Backfill>} */
  const live = useLive("backfill");
  const start = async () => {
    if (!(await confirmed("Start a backfill?", describe(await request("POST", "backfill?dry_run")), "Start"))) return;
    await request("POST", "backfill");
    return { tone: "good", text: "The backfill has started." };
  };
  const cancel = async () => {
    const details = html`<p>The keys that it has reached keep their new values.</p>`;
    if (!(await confirmed("Stop the backfill?", details, "Stop"))) return;
    return {
      tone: "good",
      text: `The backfill was stopped after ${plural((await request("DELETE", "backfill")).done, "key")}.`,
    };
  };
  const action = ["counting", "running"].includes(live.data?.state ?? "")
    ? html`<${Action} key="stop" status=${status} name="Stop…" run=${cancel} kind="danger" />`
    : html`<${Action} key="start" status=${status} name="Estimate and start…" run=${start} />`;
  return html`<${Card} title="Backfill" actions=${action}>
    <p class="muted">Brings every stored key under the rules in force, and makes only the calls that changed.</p>
    ${live.error?.status !== 404 && whenLoaded(live, progress)}
  <//>`;
}
