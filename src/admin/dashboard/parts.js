// Building blocks of the views.

import { address } from "./address.js";
import { clock, count, visible } from "./format.js";
import { html } from "./template.js";
import { useState } from "./vendor/preact.js";

const SHOWN_CHARACTERS = 600;
/** A reply that is older than this says so. */
const FRESH_MS = 6000;

/** @type {Record<string, Tone>} */
const TONES = {
  ...{ ENABLED: "good", up: "good", active: "good", done: "good", running: "good" },
  ...{ PAUSED: "warn", WAITING: "warn", failing: "warn", starting: "warn", stopping: "warn" },
  ...{ DISABLED: "bad", down: "bad", broken: "bad", silent: "bad" },
};

/** @param {{state: string}} props */
export const Pill = ({ state }) => html`<span class="pill ${TONES[state] ?? "muted"}">${state}</span>`;

/**
 * Text from a record, a reply or an error.
 * @param {{text: string}} props
 */
export function Text({ text }) {
  const [isWhole, setWhole] = useState(false);
  const hidden = isWhole ? 0 : text.length - SHOWN_CHARACTERS;
  if (hidden <= 0) return html`<bdi dir="ltr">${visible(text)}</bdi>`;
  return html`<bdi dir="ltr">${visible(text.slice(0, SHOWN_CHARACTERS))}</bdi>${" "}
    <button class="link" onClick=${() => setWhole(true)}>show ${count(hidden)} more characters</button>`;
}

/** @param {{text: string}} props */
export const Code = ({ text }) => html`<code><${Text} key=${text} text=${text} /></code>`;

/** @param {string} key */
export const keyName = (key) => (key === "" ? "(the empty key)" : visible(key).replaceAll("\n", "\\n"));

/** @param {{name: string}} props */
export const KeyLink = ({ name }) =>
  html`<a href=${address("key", { key: name })}
    ><code><bdi dir="ltr">${keyName(name)}</bdi></code></a
  >`;

/** @param {{title: string, tone?: Tone, actions?: Content, children: Content}} props */
export const Card = ({ title, tone, actions, children }) =>
  html`<section class="card ${tone ? `tinted ${tone}` : ""}" aria-label=${title}>
    <div class="row">
      <h2>${title}</h2>
      ${actions}
    </div>
    ${children}
  </section>`;

/**
 * On a narrow screen each row becomes a card.
 * @param {{headings: string[], rows: Content[][], ids?: string[], empty?: string}} props
 *   A heading that starts with `#` is that of numbers. With `ids`, a row's buttons stay with it when others go.
 */
export function Table({ headings, rows, ids, empty }) {
  if (!rows.length) return html`<p class="muted">${empty}</p>`;
  const columns = headings.map((it) => ({ label: it.replace("#", ""), kind: it.startsWith("#") ? "number" : "" }));
  /** @type {(cell: Content, at: number) => Content} */
  const cell = (cell, at) =>
    html`<td class=${columns[at].kind} data-label=${columns[at].label}><div>${cell}</div></td>`;
  return html`<table>
    <thead>
      <tr>
        ${columns.map(({ label, kind }) => html`<th class=${kind}>${label}</th>`)}
      </tr>
    </thead>
    <tbody>
      ${rows.map(
        (cells, at) =>
          html`<tr key=${ids?.[at]}>
            ${cells.map(cell)}
          </tr>`,
      )}
    </tbody>
  </table>`;
}

/**
 * Shows a reply once there is one, and says so if it is old.
 * @template T
 * @param {import("./live.js").Live<T>} live
 * @param {(data: T) => Content} show
 */
export function whenLoaded({ data, at = 0, error }, show) {
  const failure = error && html`<p class="bad">Could not be read: <${Text} text=${error.message} /></p>`;
  if (!data) return failure ?? html`<p class="muted">Loading…</p>`;
  const isOld = error || Date.now() - at > FRESH_MS;
  return html`${failure}
    <div class="stack ${error ? "stale" : ""}">${show(data)}</div>
    ${isOld ? html`<small class="muted">As of ${clock(at)}.</small>` : null}`;
}

/** @param {string} text */
export const note = (text) => html`<small class="muted">${text}</small>`;

/** @param {{diff: string}} props */
export function Diff({ diff }) {
  /** @type {Record<string, Tone>} */
  const tones = { "+": "good", "-": "bad", "@": "muted" };
  const line = (/** @type {string} */ text) => html`<div class=${tones[text[0]]}>${visible(text)}</div>`;
  return diff
    ? html`<pre tabindex="0">${diff.trimEnd().split("\n").map(line)}</pre>`
    : html`<p class="muted">No difference.</p>`;
}

/**
 * Calls `onSubmit` with the values of the named inputs. What is being typed is left alone by updates.
 * @param {{onSubmit: (values: Record<string, string>, button: string) => void, children: Content}} props
 */
export function Form({ onSubmit, children }) {
  const submit = (/** @type {SubmitEvent} */ event) => {
    event.preventDefault();
    const values = [...new FormData(/** @type {HTMLFormElement} */ (event.target))];
    onSubmit(Object.fromEntries(values.map(([name, value]) => [name, String(value)])), event.submitter?.id ?? "");
  };
  return html`<form class="row" autocomplete="off" onSubmit=${submit}>${children}</form>`;
}
