// Reading the topic again, and the ways on after Redis was emptied or records were skipped.

import { Action, confirmed } from "./actions.js";
import { request } from "./api.js";
import { dateTime, plural } from "./format.js";
import { Card } from "./parts.js";
import { html } from "./template.js";
import { useState } from "./vendor/preact.js";

const FROM_THE_START = "The whole topic is read again. Calls are made wherever Redis has no saved result that matches.";

/** @param {{status: Status, name: string, from: string, details: string, disabled?: boolean}} props */
function ReplayButton({ status, name, from, details, disabled }) {
  const run = async () => {
    if (!(await confirmed(`${name}?`, html`<p>${details}</p>`, name))) return;
    await request("POST", "replay", { body: { from } });
    const isHeld = status.gate !== "ENABLED" && !status.totals?.needs_replay;
    return isHeld
      ? {
          tone: "warn",
          text: `The replay is stored, but the gate is ${status.gate}: enable it for records to be processed.`,
        }
      : { tone: "good", text: "The replay is stored. The lag shows its progress." };
  };
  return html`<${Action} status=${status} name="${name}…" run=${run} disabled=${disabled} />`;
}

/** @param {{status: Status}} props */
export function WaysOn({ status }) {
  const { needs_replay, skipped = 0 } = status.totals ?? {};
  if (needs_replay) {
    return html`<${Card} title="Redis was emptied" tone="bad">
      <p>This pipeline has run before, and Redis no longer knows how far. Nothing is read until you choose.</p>
      <div class="row">
        <${ReplayButton}
          status=${status}
          name="Rebuild from the start"
          from="earliest"
          details="The whole topic is read again, and every key's calls are made and paid for again."
        />
        <${ReplayButton}
          status=${status}
          name="Go on without the past"
          from="committed"
          details="Reading goes on from the consumer group's offsets. A key has no values until its next record."
        />
      </div>
    <//>`;
  }
  if (!skipped || !status.can_replay) return null;
  const isDisabled = status.gate === "DISABLED";
  return html`<${Card} title="Skipped records" tone="warn">
    <div class="row">
      <p>
        The gate has skipped ${plural(skipped, "record")} while it was
        disabled.${isDisabled && " Enable it to read them again."}
      </p>
      <${ReplayButton}
        status=${status}
        name="Replay the skipped records"
        from="skipped"
        disabled=${isDisabled}
        details="The topic is read again from the first skipped record. No key goes back to an older value."
      />
    </div>
  <//>`;
}

/** @param {ViewProps} props */
export function Replay({ status }) {
  const [time, setTime] = useState("");
  if (!status.can_replay) {
    return html`<${Card} title="Replay"><p class="muted">Only a Kafka source can be read again.</p><//>`;
  }
  const ms = Date.parse(`${time}Z`);
  const from = Number.isNaN(ms) ? "" : new Date(ms).toISOString();
  const type = (/** @type {Event} */ event) => setTime(/** @type {HTMLInputElement} */ (event.target).value);
  return html`<${WaysOn} status=${status} />
    <${Card} title="Replay">
      <p class="muted">
        A replay reads the topic again, for a new sink or for records that were missed. To bring the stored keys under
        new rules, a backfill is cheaper.
      </p>
      <div class="row">
        <${ReplayButton} status=${status} name="Replay from the start" from="earliest" details=${FROM_THE_START} />
      </div>
      <div class="row">
        <label>From (UTC) <input type="datetime-local" step="1" onInput=${type} /></label>
        <${ReplayButton}
          status=${status}
          name="Replay from this time"
          from=${from}
          disabled=${!from}
          details=${from && `The topic is read again from ${dateTime(from)}.`}
        />
      </div>
    <//>`;
}
