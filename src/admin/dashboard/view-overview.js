// What matters now: what blocks, how stale Redis is, what is pending and why, and what was spent today.

import { Action, confirmed } from "./actions.js";
import { address } from "./address.js";
import { request } from "./api.js";
import { Charts } from "./charts.js";
import { UNKNOWN, compact, count, duration, plural, sum, waitsFor } from "./format.js";
import { useLive } from "./live.js";
import { Card, Table, Text, note } from "./parts.js";
import { html } from "./template.js";
import { Blockers, Calls } from "./view-instances.js";
import { WaysOn } from "./view-replay.js";

const STALE_SECONDS = 60;

/** @param {{status: Status}} props */
function Problems({ status }) {
  const { totals, instances } = status;
  // The gate and an emptied Redis have cards of their own.
  const causes = (totals?.blocked ?? status.blocked).filter(({ subject }) => !["gate", "position"].includes(subject));
  // That the oldest record waits is only news if nothing else says why.
  const blocked = causes.length > 1 ? causes.filter(({ subject }) => subject !== "oldest record") : causes;
  // Without Redis, everything that needs it fails in the same way.
  const ofRedis = blocked.find(({ subject }) => subject.startsWith("redis"));
  const failing = Object.entries(totals?.calls ?? {}).filter(
    ([name, call]) => call.health !== "up" && !blocked.some(({ subject }) => subject === `call ${name}`),
  );
  const isIdle = totals && !totals.needs_replay && !instances.some((it) => it.role === "active" && !it.silent_seconds);
  const remarks = [
    ...(totals
      ? []
      : ["The instance that answers has not been able to read Redis, so the pipeline's state is unknown."]),
    ...(isIdle ? ["No instance is active."] : []),
    ...instances
      .filter((instance) => instance.silent_seconds)
      .map(({ name, silent_seconds }) => `Instance ${name} has been silent for ${duration(silent_seconds)}.`),
    ...failing.map(([name, call]) => `Call ${name} is ${call.health}: ${call.error}`),
  ];
  if (!blocked.length && !remarks.length) return null;
  return html`<${Card} title="Needs attention" tone="bad">
    ${remarks.map((remark) => html`<p><${Text} text=${remark} /></p>`)}
    <${Blockers} blocked=${!totals && ofRedis ? [ofRedis] : blocked} status=${status} />
  <//>`;
}

/** @param {{label: string, value: string, note: string, tone?: Tone, href: string}} props */
const Tile = ({ label, value, note, tone, href }) =>
  html`<a class="card tile" href=${href} data-tile=${label}>
    <span class="muted">${label}</span>
    <b class=${value === UNKNOWN ? "muted" : tone}>${value}</b>
    <small class="muted">${note}</small>
  </a>`;

/** @param {{status: Status}} props */
function Tiles({ status }) {
  const { totals } = status;
  /** @type {import("./live.js").Live<Spend>} */
  const spend = useLive("spend?days=1");
  const today = totals && spend.data && !spend.error ? Object.values(spend.data.total) : null;
  const total = (/** @type {"requests" | "avoided" | "cost"} */ name) => sum(today?.map((call) => call[name]) ?? []);
  const share = Math.floor((100 * total("avoided")) / (total("avoided") + total("requests") || 1));
  // A topic that cannot be seen may hold changes of any age.
  const isBlind = status.can_replay && totals?.lag === null;
  const seconds = totals?.staleness_seconds;
  const known = (/** @type {number} */ number) => (totals ? count(number) : UNKNOWN);
  return html`<div class="tiles">
    <${Tile}
      label="Staleness"
      href=${address("keys", { pending: "" })}
      value=${seconds === undefined || (isBlind && !seconds) ? UNKNOWN : `${isBlind ? "≥ " : ""}${duration(seconds)}`}
      tone=${(seconds ?? 0) > STALE_SECONDS ? "bad" : ""}
      note="the oldest change not in Redis"
    />
    <${Tile}
      label="Pending keys"
      href=${address("keys", { pending: "" })}
      value=${known(status.pending.keys)}
      tone=${status.pending.keys ? "warn" : ""}
      note="wait for a call"
    />
    <${Tile}
      label="Lag"
      href=${address("instances")}
      value=${count(totals?.lag)}
      note=${status.can_replay ? "records still in the topic" : "this source does not tell"}
    />
    <${Tile}
      label="Dead letters"
      href=${address("letters")}
      value=${known(status.dead_letters)}
      tone=${status.dead_letters ? "bad" : ""}
      note="records that failed for good"
    />
    <${Tile}
      label="Requests today"
      href=${address("spend")}
      value=${today ? count(total("requests")) : UNKNOWN}
      note=${total("cost") ? `at a cost of ${compact(total("cost"))}` : "since 00:00 UTC"}
    />
    <${Tile}
      label="Avoided today"
      href=${address("spend")}
      value=${today ? count(total("avoided")) : UNKNOWN}
      tone=${share ? "good" : ""}
      note=${today ? `${share}% of all calls` : "since 00:00 UTC"}
    />
  </div>`;
}

/** @param {{status: Status}} props */
function Gate({ status }) {
  const isKnown = status.totals && status.role !== "starting";
  const isEmptied = status.totals?.needs_replay;
  const set = (/** @type {string} */ state) => async () => {
    const warning = html`<p>Records, a backlog too, are then read and skipped. To hold them instead, pause.</p>`;
    if (state === "DISABLED" && !(await confirmed(`Disable ${status.name}?`, warning, "Disable"))) return;
    return { tone: "good", text: `The gate is ${(await request("PUT", "control", { body: { state } })).state}.` };
  };
  const button = (/** @type {string} */ name, /** @type {string} */ state) =>
    html`<${Action}
      status=${status}
      name=${name}
      run=${set(state)}
      disabled=${isEmptied || (isKnown && status.gate === state)}
    />`;
  const reason = isEmptied ? "Redis was emptied" : status.gate_reason;
  return html`<section class="card row ${isKnown && status.gate !== "ENABLED" ? "tinted warn" : ""}" aria-label="Gate">
    <h2 class="fixed">Gate</h2>
    <p><${Text} text=${isKnown ? `${status.gate}: ${reason}` : UNKNOWN} /></p>
    <div class="row">${button("Enable", "ENABLED")}${button("Pause", "PAUSED")}${button("Disable…", "DISABLED")}</div>
  </section>`;
}

/** @param {{status: Status}} props */
function Pending({ status: { pending, coalescing } }) {
  const rows = pending.groups.map(({ call, cause, keys }) => [
    html`<a href=${address("keys", { pending: "", call, cause })}>${waitsFor(cause)}</a>`,
    call,
    count(keys),
  ]);
  return html`<${Card} title="Pending">
    <${Table} headings=${["Waiting for", "Call", "#Keys"]} rows=${rows} empty="No key waits." />
    ${coalescing && note(`Coalescing is ${coalescing.is_on ? "on" : "off"}, because ${coalescing.reason}.`)}
  <//>`;
}

/** @param {ViewProps} props */
export function Overview({ status, samples }) {
  const { totals, instances } = status;
  const outcome = (/** @type {[string, number]} */ [name, records]) =>
    html`<div>
      <dt>${name}</dt>
      <dd class=${name === "dead" && records ? "bad" : ""}>${count(records)}</dd>
    </div>`;
  return html`<${Problems} status=${status} />
    <${WaysOn} status=${status} />
    <${Tiles} status=${status} />
    <${Gate} status=${status} />
    <${Charts} samples=${samples} />
    ${
      totals &&
      html`<div class="halves">
          <${Pending} status=${status} />
          <${Card}
            title="Records"
            actions=${html`<a href=${address("instances")}>${plural(instances.length, "instance")}</a>`}
          >
            <dl>${Object.entries(totals.records).map(outcome)}</dl>
            <small class="muted">Since each instance started.</small>
          <//>
        </div>
        ${status.rules_version > 0 && html`<${Card} title="Calls"><${Calls} calls=${totals.calls} /><//>`}`
    }`;
}
