// The stored keys by prefix, or the pending ones.

import { address, go } from "./address.js";
import { withQuery } from "./api.js";
import { count, dateTime, waitsFor } from "./format.js";
import { useLive } from "./live.js";
import { Card, Form, KeyLink, Table, whenLoaded } from "./parts.js";
import { html } from "./template.js";

const PAGE = 50;
/** A search may scan all of Redis. */
const EVERY_MS = 15_000;

/** @param {{prefix: string, isPending: boolean}} props */
export function KeySearch({ prefix, isPending }) {
  /** @type {(values: Record<string, string>, button: string) => void} */
  const submit = ({ text, pending }, button) =>
    button === "search" ? go("keys", { prefix: text || null, pending: pending ? "" : null }) : go("key", { key: text });
  return html`<${Form} key="${isPending} ${prefix}" onSubmit=${submit}>
    <input
      name="text"
      aria-label="Key"
      placeholder="A record's key, or its start"
      spellcheck=${false}
      defaultValue=${prefix}
    />
    <button class="primary">Explain</button>
    <button id="search">Search</button>
    <label><input name="pending" type="checkbox" defaultChecked=${isPending} /> pending only</label>
  <//>`;
}

/** @param {ViewProps} props */
export function Keys({ query }) {
  const filter = Object.fromEntries(["prefix", "pending", "call", "cause"].map((name) => [name, query.get(name)]));
  const path = withQuery("keys", { ...filter, after: query.get("after"), limit: PAGE });
  /** @type {import("./live.js").Live<KeyPage>} */
  const page = useLive(path, filter.prefix ? { everyMs: EVERY_MS } : {});
  const list = (/** @type {KeyPage} */ { keys, next }) => {
    const rows = keys.map(({ key, position, pending, call, cause }) => [
      html`<${KeyLink} name=${key} />`,
      position ? dateTime(position.timestamp) : "–",
      pending && cause ? `${waitsFor(cause)}${call ? ` (${call})` : ""}` : "–",
      count(pending),
    ]);
    const empty = next ? "None so far. The search goes on with the next page." : "No such keys.";
    return html`<${Table}
        headings=${["Key", "Latest record", "Waiting for", "#Pending records"]}
        rows=${rows}
        empty=${empty}
      />
      <div class="row">
        ${query.has("after") && html`<a href=${address("keys", filter)}>First page</a>`}
        ${next && html`<a href=${address("keys", { ...filter, after: next })}>Next page</a>`}
      </div>`;
  };
  const isPending = filter.pending !== null;
  const title = filter.cause ? `Keys that wait for ${waitsFor(filter.cause)}` : isPending ? "Pending keys" : "Keys";
  return html`<${Card} title=${title}>
    <${KeySearch} prefix=${filter.prefix ?? ""} isPending=${isPending} />
    ${whenLoaded(page, list)}
  <//>`;
}
