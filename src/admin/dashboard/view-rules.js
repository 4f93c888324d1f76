// The rules: an editor that checks, previews and applies; the history, with rollback; and the backfill.

import { Action, confirmed } from "./actions.js";
import { address } from "./address.js";
import { ApiError, request, withQuery } from "./api.js";
import { BackfillCard, keysLeft } from "./backfill.js";
import { Editor } from "./editor.js";
import { count, dateTime, listCounts, plural, sum } from "./format.js";
import { useLive } from "./live.js";
import { Card, Code, Diff, Table, Text, whenLoaded } from "./parts.js";
import { html } from "./template.js";
import { useEffect, useState } from "./vendor/preact.js";

const CHECK_AFTER_MS = 400;

/** @typedef {{text: string, version: number}} Draft the text in the editor, and the version that it began from */

/**
 * A draft outlasts a reload, and a visit to another view.
 * @param {string} pipeline
 * @returns {[Draft | null, (draft: Draft | null) => void]}
 */
function useDraft(pipeline) {
  const name = `draft of ${pipeline}`;
  const [draft, setDraft] = useState(() => JSON.parse(sessionStorage.getItem(name) ?? "null"));
  useEffect(() => sessionStorage.setItem(name, JSON.stringify(draft)), [draft]);
  return [draft, setDraft];
}

/**
 * What the server says of a text, once the typing has paused.
 * @param {string | undefined} text
 * @param {number} version
 * @returns {{diff?: string, error?: ApiError}}
 */
function useCheck(text, version) {
  const [checked, setChecked] = useState({ text: /** @type {string | undefined} */ (undefined) });
  useEffect(() => {
    if (text === undefined) return;
    let isCurrent = true;
    const check = async () => {
      const result = await request("POST", "rules/check", { body: text }).catch((error) => ({ error }));
      if (isCurrent) setChecked({ text, ...result });
    };
    const timer = setTimeout(check, CHECK_AFTER_MS);
    return () => {
      isCurrent = false;
      clearTimeout(timer);
    };
  }, [text, version]);
  return checked.text === text ? /** @type {any} */ (checked) : {};
}

/**
 * @param {string | undefined} diff
 * @param {ApiError | undefined} error
 */
function judge(diff, error) {
  if (error) return `${error.line ? `Line ${error.line}: ` : ""}${error.message.replace(/^body(:\d+)?: /, "")}`;
  if (diff === undefined) return "Checking…";
  return diff ? "Valid, and not applied yet." : "The same as the rules in force.";
}

/** @param {{dryRun: DryRun}} props */
function Bill({ dryRun: { redefined, proposed, current } }) {
  const names = Object.keys({ ...current?.calls, ...proposed?.calls });
  const requests = (/** @type {Preview | null} */ preview, /** @type {string} */ name) => {
    const call = preview?.calls[name];
    return call ? `${call.at_most ? "at most " : ""}${count(call.requests)}` : "–";
  };
  const rows = names.map((name) => [
    name,
    requests(current, name),
    requests(proposed, name),
    html`<${Code} text=${proposed?.calls[name]?.samples[0] ?? ""} />`,
  ]);
  const repeated = `At its next record, every key would call: ${redefined.join(", ")}.`;
  const dying = (/** @type {[string, number]} */ [cause, records]) =>
    html`<p class="bad">${count(records)} would die: <${Text} text=${cause} /></p>`;
  return html`<section class="stack" aria-label="The bill">
    <p>${redefined.length ? repeated : "No saved result would be given up."}</p>
    ${
      proposed
        ? html`<p>
              On the topic's last ${plural(sum(Object.values(proposed.records)), "record")}:
              ${listCounts(proposed.records)}.
            </p>
            <${Table}
              headings=${["Call", "#Requests now", "#With these rules", "For example"]}
              rows=${rows}
              empty="No calls."
            />
            ${proposed.causes.map(dying)}
            ${proposed.blocked && html`<p class="bad">The rest would wait: <${Text} text=${proposed.blocked} /></p>`}`
        : html`<p class="muted">Only a topic's records can be previewed.</p>`
    }
  </section>`;
}

/** @param {{status: Status, rules: Rules}} props */
function Editing({ status, rules }) {
  const [draft, setDraft] = useDraft(status.name);
  const [bill, setBill] = useState(/** @type {{text: string, dryRun: DryRun} | null} */ (null));
  const { text, version } = draft ?? { text: rules.toml, version: rules.version };
  const { diff, error } = useCheck(draft?.text, rules.version);
  useEffect(() => setBill(null), [rules.version]);
  const isOvertaken = version < rules.version;

  const preview = async () => setBill({ text, dryRun: await request("PUT", "rules?dry_run", { body: text }) });
  const apply = async () => {
    const { diff } = await request("POST", "rules/check", { body: text });
    if (!(await confirmed(`Replace version ${version} on every instance?`, html`<${Diff} diff=${diff} />`, "Apply")))
      return;
    /** @type {ChangedRules} */
    const changed = await request("PUT", withQuery("rules", { version }), { body: text });
    setDraft(null);
    return keysLeft(changed);
  };
  const isInvalid = error?.status === 422;
  const verdict = draft ? judge(diff, error) : "These are in force.";
  return html`<${Editor}
      text=${text}
      isReadOnly=${!status.can_write}
      mistake=${error}
      onChange=${(/** @type {string} */ text) => setDraft({ text, version })}
    />
    ${
      isOvertaken &&
      html`<div class="card row tinted warn">
        <p>
          Version ${rules.version} has come into force since you began from version ${version}. Applying would undo it.
        </p>
        <button onClick=${() => setDraft({ text, version: rules.version })}>Keep my text anyway</button>
      </div>`
    }
    <div class="row">
      <p id="verdict" aria-live="polite" class=${error ? "bad" : "muted"}><${Text} text=${verdict} /></p>
      <button disabled=${!draft} onClick=${() => setDraft(null)}>Drop my changes</button>
      <${Action} status=${status} name="Preview the bill" run=${preview} disabled=${isInvalid} />
      <${Action}
        status=${status}
        name="Apply…"
        run=${apply}
        kind="primary"
        disabled=${!draft || diff === "" || isInvalid || isOvertaken}
      />
    </div>
    ${bill?.text === text && html`<${Bill} dryRun=${bill.dryRun} />`}`;
}

/** @param {{status: Status, rules: Rules, opened: number}} props */
function History({ status, rules, opened }) {
  const has = (/** @type {number} */ wanted) => rules.history.some(({ version }) => version === wanted);
  /** @type {import("./live.js").Live<{diff: string}>} */
  const change = useLive(
    has(opened) && has(opened - 1) ? withQuery("rules/diff", { from: opened - 1, to: opened }) : null,
  );
  const rollBack = (/** @type {number} */ to) => async () => {
    const { diff } = await request("GET", withQuery("rules/diff", { from: rules.version, to }));
    const title = `Roll back from version ${rules.version} to version ${to}?`;
    if (!(await confirmed(title, html`<${Diff} diff=${diff} />`, "Roll back"))) return;
    return keysLeft(await request("POST", withQuery("rules/rollback", { to, version: rules.version })));
  };
  const rows = rules.history.map(({ version, at, from }) => [
    has(version - 1) ? html`<a href=${address("rules", { version })}>Version ${version}</a>` : `Version ${version}`,
    html`${from}<br /><small class="muted">${dateTime(at)}</small>`,
    version === rules.version
      ? html`<span class="pill good">in force</span>`
      : html`<${Action} status=${status} name="Roll back…" run=${rollBack(version)} />`,
  ]);
  return html`<${Card} title="History">
    ${
      change.path &&
      html`<h3>What version ${opened} changed</h3>
        ${whenLoaded(change, ({ diff }) => html`<${Diff} diff=${diff} />`)}`
    }
    <${Table}
      headings=${["", "From", "#"]}
      rows=${rows}
      ids=${rules.history.map(({ version }) => String(version))}
      empty="Not read from Redis yet."
    />
  <//>`;
}

/** @param {ViewProps} props */
export function Rules({ status, query }) {
  /** @type {import("./live.js").Live<Rules>} */
  const live = useLive("rules");
  const rules = live.data;
  return html`<div class="halves wide-left">
    <${Card} title=${rules?.version ? `Rules, version ${rules.version}` : "Rules"}>
      ${whenLoaded(live, (rules) => html`<${Editing} status=${status} rules=${rules} />`)}
    <//>
    <div class="stack">
      <${BackfillCard} status=${status} />
      ${rules && html`<${History} status=${status} rules=${rules} opened=${Number(query.get("version"))} />`}
    </div>
  </div>`;
}
