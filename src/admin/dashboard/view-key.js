// One key, kept up to date: its pending record, its results, what Redis really holds, and the repairs.

import { Action, confirmed } from "./actions.js";
import { address } from "./address.js";
import { keyPath, parseExplanation, request, withQuery } from "./api.js";
import { count, duration, place, plural } from "./format.js";
import { useLive } from "./live.js";
import { Card, Code, Table, Text, keyName, note, whenLoaded } from "./parts.js";
import { html } from "./template.js";
import { KeySearch } from "./view-keys.js";

const WRITES_SHOWN = 100;
const VALUE_BYTES = 1000;

/** @param {{value: unknown}} props */
const Json = ({ value }) => html`<${Code} text=${JSON.stringify(value)} />`;

/** @param {{status: Status, name: string, explanation?: Explanation}} props */
function Repairs({ status, name, explanation }) {
  const quoted = `“${keyName(name)}”`;
  const refresh = async () => {
    const details = html`<p>All its calls are made and paid for again. If one fails, its values stay.</p>`;
    if (!(await confirmed(`Refresh ${quoted}?`, details, "Refresh"))) return;
    return (await request("POST", keyPath(name, "/refresh"))).done
      ? { tone: "good", text: `${quoted} was refreshed.` }
      : { tone: "warn", text: `The refresh of ${quoted} has not finished yet. The key's page shows how it ends.` };
  };
  const abandon = async () => {
    const { pending, position, unfinished = 0 } = explanation ?? {};
    if (!pending) return;
    const details = html`<p>
        ${unfinished > 1 ? `This record and the ${count(unfinished - 1)} behind it die` : "This record dies"}, as if the
        call had failed for good:
      </p>
      <p><${Json} value=${pending.record} /></p>
      <p class="muted">${place(pending.position)}</p>`;
    if (!(await confirmed(`Abandon ${plural(unfinished, "record")} of ${quoted}?`, details, "Abandon"))) return;
    const seen =
      position && Number.isSafeInteger(position.offset)
        ? { partition: position.partition, offset: position.offset }
        : {};
    const { done, records } = await request("POST", keyPath(name, "/abandon", seen));
    return done
      ? { tone: "good", text: `Abandoned ${plural(records, "record")} of ${quoted}.` }
      : { tone: "warn", text: `The request waits for the instance that owns ${quoted}.` };
  };
  const erase = async () => {
    const details = html`<p>
        Its values, state, pending records and dead letters are deleted, and no replay brings them back.
      </p>
      <p class="muted">
        A dead letter whose key could not be read is not found this way, and may still hold its data.
      </p>`;
    if (!(await confirmed(`Erase ${quoted}?`, details, "Erase"))) return;
    return (await request("DELETE", keyPath(name))).done
      ? { tone: "good", text: `${quoted} was erased.` }
      : { tone: "warn", text: `${quoted} is not erased yet: the request waits for the instance that owns it.` };
  };
  return html`<div class="row">
    <${Action} status=${status} name="Refresh…" run=${refresh} disabled=${!explanation?.position} />
    <${Action} status=${status} name="Abandon…" run=${abandon} disabled=${!explanation?.pending} />
    <${Action} status=${status} name="Erase…" run=${erase} kind="danger" />
  </div>`;
}

/** @param {Write} write */
function writeRow({ key, type, field, stored }) {
  const isCut = stored && stored.size_bytes > VALUE_BYTES;
  const value = !stored
    ? html`<span class="muted">not read</span>`
    : stored.value === null
      ? html`<span class="bad">missing from Redis</span>`
      : html`<${Code} text=${stored.value || (["set", "vset"].includes(type) ? "(a member)" : "(empty)")} />
          ${isCut && html` <span class="muted">… of ${count(stored.size_bytes)} bytes</span>`}`;
  return [html`<${Code} text=${key} />`, type, field === null ? "–" : html`<${Code} text=${field} />`, value];
}

/** @param {Explanation} explanation */
function details({ previous, position, pending, unfinished, waiting_for, refresh_error, calls, writes }) {
  const results = Object.entries(calls).map(([name, call]) => [
    call.is_fallback ? `${name} (by its fallback)` : name,
    duration(call.age_seconds),
    call.reason,
    call.error ? html`<span class="bad"><${Text} text=${call.error} /></span>` : html`<${Json} value=${call.result} />`,
  ]);
  return html`${
      unfinished > 0 &&
      html`<${Card} title="Pending" tone="warn">
        <p>${plural(unfinished, "record")}, waiting for <${Text} text=${waiting_for ?? "its turn"} />.</p>
        ${
          pending &&
          html`<p><${Json} value=${pending.record} /></p>
            <small class="muted">
              ${place(pending.position)} · ${duration(pending.age_seconds)} old
              ${pending.due_in_seconds !== null && ` · next tried in ${duration(pending.due_in_seconds)}`}
            </small>`
        }
      <//>`
    }
    ${
      refresh_error &&
      html`<${Card} title="The last refresh failed" tone="bad">
        <p><${Text} text=${refresh_error} /></p>
        <small class="muted">The values are those from before it.</small>
      <//>`
    }
    <${Card} title="In Redis now">
      <${Table}
        headings=${["Name", "Type", "Field or member", "Value"]}
        rows=${writes.slice(0, WRITES_SHOWN).map(writeRow)}
        empty="Nothing."
      />
      ${writes.length > WRITES_SHOWN && note(`And ${count(writes.length - WRITES_SHOWN)} more.`)}
    <//>
    <${Card} title="Latest record">
      ${
        position
          ? html`<p><${Json} value=${previous} /></p>
              <small class="muted">${place(position)}</small>`
          : html`<p class="muted">None is saved: the key's state has expired, or it has had only dead records.</p>`
      }
    <//>
    <${Card} title="Results">
      <${Table} headings=${["Call", "Age", "Why it ran", "Result"]} rows=${results} empty="None." />
    <//>`;
}

/** @param {ViewProps} props */
export function Key({ status, query }) {
  const name = query.get("key") ?? "";
  /** @type {import("./live.js").Live<Explanation>} */
  const live = useLive(keyPath(name), { parse: parseExplanation });
  /** @type {import("./live.js").Live<LetterPage>} */
  const letters = useLive(status.dead_letters ? withQuery("dead-letters", { key: name, limit: 1 }) : null);
  const total = letters.data?.total;
  const isUnknown = live.error?.status === 404;
  return html`<div class="card"><${KeySearch} prefix=${name} isPending=${false} /></div>
    <${Card}
      key=${name}
      title="Key “${keyName(name)}”"
      actions=${html`<${Repairs} status=${status} name=${name} explanation=${live.data} />`}
    >
      ${total ? html`<p><a href=${address("letters", { key: name })}>${plural(total, "dead letter")}</a></p>` : null}
      ${isUnknown && html`<p class="muted">There is no such key. Give the record's key, not a name in Redis.</p>`}
    <//>
    ${!isUnknown && whenLoaded(live, details)}`;
}
