// Buttons that change something: they ask first where that matters, run once, and say what came of it.

import { reloadAll } from "./live.js";
import { Text } from "./parts.js";
import { html } from "./template.js";
import { render, useState } from "./vendor/preact.js";

const SUCCESS_MS = 8000;

const dialog = /** @type {HTMLDialogElement} */ (document.getElementById("question"));
const notices = /** @type {HTMLElement} */ (document.getElementById("notices"));
let timer = 0;

/**
 * A success goes away by itself, and anything else stays until it is dismissed.
 * @param {Notice | null} notice
 */
export function notify(notice) {
  clearTimeout(timer);
  if (notice?.tone === "good") timer = setTimeout(() => notify(null), SUCCESS_MS);
  const shown =
    notice &&
    html`<div class="card row tinted ${notice.tone}" role=${notice.tone === "bad" ? "alert" : "status"}>
      <p><${Text} text=${notice.text} /></p>
      <button onClick=${() => notify(null)}>Dismiss</button>
    </div>`;
  render(shown, notices);
}

/** The second click of a double click lands on whatever the first has put there. */
const isRepeat = (/** @type {MouseEvent} */ event) => event.detail > 1;

/**
 * @param {string} title
 * @param {Content} details
 * @param {string} verb the label of the button that agrees
 * @returns {Promise<boolean>}
 */
export function confirmed(title, details, verb) {
  const answer = (/** @type {string} */ value) => (/** @type {MouseEvent} */ event) => {
    if (!isRepeat(event)) dialog.close(value);
  };
  render(null, dialog);
  render(
    html`<div class="stack">
      <h2 id="question-title">${title}</h2>
      <div class="stack">${details}</div>
      <div class="row end">
        <button autofocus onClick=${answer("")}>Cancel</button>
        <button class="primary" onClick=${answer("yes")}>${verb}</button>
      </div>
    </div>`,
    dialog,
  );
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) =>
    dialog.addEventListener("close", () => resolve(!!dialog.returnValue), { once: true }),
  );
}

/** For when what the question was about is no longer shown. */
export const cancelQuestion = () => dialog.close("");

/**
 * @param {{status: Status, name: string, run: () => Promise<Notice | void>, kind?: string, disabled?: boolean}} props
 *   `name` is its label, with `…` if it asks first.
 */
export function Action({ status, name, run, kind, disabled }) {
  const [isBusy, setBusy] = useState(false);
  const click = async (/** @type {MouseEvent} */ event) => {
    if (isBusy || isRepeat(event)) return;
    setBusy(true);
    notify(null);
    try {
      notify((await run()) ?? null);
    } catch (error) {
      notify({ tone: "bad", text: `${name.replace("…", "")} failed: ${/** @type {Error} */ (error).message}` });
    }
    setBusy(false);
    reloadAll();
  };
  const why = status.can_write ? undefined : "This token can only read";
  return html`<button
    class=${kind}
    title=${why}
    disabled=${disabled || !status.can_write}
    aria-busy=${isBusy}
    onClick=${click}
  >
    ${name}
  </button>`;
}
