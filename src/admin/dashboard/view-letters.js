// Dead letters: counted by cause, searched, and redriven or discarded one by one or as a group.

import { Action, confirmed } from "./actions.js";
import { address, go } from "./address.js";
import { request, withQuery } from "./api.js";
import { count, listCounts, place, plural } from "./format.js";
import { useLive } from "./live.js";
import { Card, Code, Form, KeyLink, Table, Text, note, whenLoaded } from "./parts.js";
import { html } from "./template.js";
import { useState } from "./vendor/preact.js";

const PAGE = 25;

/**
 * @param {Redriven} redriven
 * @returns {Notice}
 */
function describe({ count: letters, succeeded, waiting, died_again, cause }) {
  const fates = listCounts({ succeeded, "still under way": waiting, "died again": died_again });
  const text = `Redrive of ${plural(letters, "letter")}: ${fates}.${cause ? ` The cause: ${cause}` : ""}`;
  return { tone: died_again ? "bad" : waiting ? "warn" : "good", text };
}

/**
 * Buttons for these ids, or else for the letters that match the filter when the question is asked.
 * @param {{status: Status, what?: string, filter?: Query, ids?: string[], disabled?: boolean}} props
 */
function Actions({ status, what = "", filter = {}, ids, disabled }) {
  /** @type {(verb: string, consequence: string, method: string, path: string) => Promise<any>} */
  const send = async (verb, consequence, method, path) => {
    // Every cause contains the empty text, and a list by cause tells its newest letter.
    const all = filter.cause || filter.exact_cause ? filter : { ...filter, cause: "" };
    /** @type {{total: number, newest: string | null}} */
    const { total, newest } = ids
      ? { total: ids.length, newest: null }
      : await request("GET", withQuery("dead-letters", { ...all, limit: 1 }));
    if (!total) throw new Error("there are no such letters any more");
    const conditions = [
      ["Cause", filter.exact_cause],
      ["Cause contains", filter.cause],
      ["Key", filter.key],
    ].filter(([, text]) => typeof text === "string");
    const details = html`${conditions.map(([name, text]) => html`<p>${name}: <${Code} text=${text} /></p>`)}
      <p>${consequence}</p>`;
    if (!(await confirmed(`${verb} ${plural(total, "dead letter")}?`, details, verb))) return null;
    return request(method, withQuery(path, { ...filter, until: newest }), { body: ids && { ids } });
  };
  const redrive = async () => {
    const redriven = await send("Redrive", "The calls that failed are made again.", "POST", "dead-letters/redrive");
    return redriven && describe(redriven);
  };
  const discard = async () => {
    const discarded = await send(
      "Discard",
      "This cannot be undone. Their redrives are cancelled.",
      "DELETE",
      "dead-letters",
    );
    return discarded && { tone: "good", text: `Discarded ${plural(discarded.count, "letter")}.` };
  };
  return html`<div class="row buttons">
    <${Action} status=${status} name="Redrive${what}…" run=${redrive} disabled=${disabled} />
    <${Action} status=${status} name="Discard${what}…" run=${discard} disabled=${disabled} kind="danger" />
  </div>`;
}

/** @param {{status: Status}} props */
function ByCause({ status }) {
  /** @type {import("./live.js").Live<Causes>} */
  const live = useLive("dead-letters/causes?quick");
  const table = (/** @type {Causes} */ { causes, total, without_key, is_complete }) => {
    const rows = causes.map(({ cause, count: letters, is_prefix }) => {
      const filter = is_prefix ? { cause } : { exact_cause: cause };
      return [
        html`<a href=${address("letters", filter)}>${count(letters)}</a>`,
        html`<${Text} text=${is_prefix ? `${cause}…` : cause} />`,
        html`<${Actions} status=${status} filter=${filter} />`,
      ];
    });
    const others = causes.reduce((left, cause) => left - cause.count, total);
    return html`${!is_complete && html`<p class="warn">Still counting: ${plural(total, "letter")} so far.</p>`}
      <${Table}
        headings=${["#Letters", "Cause", ""]}
        rows=${rows}
        ids=${causes.map(({ cause }) => cause)}
        empty="There are no dead letters."
      />
      ${others > 0 && note(`And ${plural(others, "letter")} with rarer causes.`)}
      ${without_key > 0 && note(`Without a key, so that no erasure reaches them: ${count(without_key)}.`)}`;
  };
  const all = html`<${Actions} status=${status} what=" all" disabled=${!status.dead_letters} />`;
  return html`<${Card} title="Causes" actions=${all}>${whenLoaded(live, table)}<//>`;
}

/** @param {{status: Status, filter: Query, number: number}} props */
function List({ status, filter, number }) {
  /** @type {import("./live.js").Live<LetterPage>} */
  const live = useLive(withQuery("dead-letters", { ...filter, skip: (number - 1) * PAGE, limit: PAGE }));
  const [ticked, setTicked] = useState(/** @type {string[]} */ ([]));
  return whenLoaded(live, ({ dead_letters: letters, total }) => {
    const shown = letters.map(({ id }) => id);
    const ids = shown.filter((id) => ticked.includes(id));
    const toggle = (/** @type {string} */ id) =>
      setTicked(ids.includes(id) ? ids.filter((it) => it !== id) : [...ids, id]);
    const rows = letters.map((letter) => [
      html`<input
        type="checkbox"
        aria-label="Select ${letter.id}"
        checked=${ids.includes(letter.id)}
        onChange=${() => toggle(letter.id)}
      />`,
      letter.key === null ? html`<span class="muted">no key</span>` : html`<${KeyLink} name=${letter.key} />`,
      html`<${Text} text=${letter.cause} />`,
      html`${letter.record === null ? "a tombstone" : html`<${Code} text=${letter.escaped_record ?? letter.record} />`}
        <br /><small class="muted">${place(letter)}</small>`,
    ]);
    const [pages, isAll] = [Math.max(1, Math.ceil(total / PAGE)), ids.length > 0 && ids.length === shown.length];
    const link = (/** @type {number} */ page, /** @type {string} */ label) =>
      html`<a href=${address("letters", { ...filter, page })}>${label}</a>`;
    const isFiltered = Object.values(filter).some((value) => value !== null);
    return html`<div class="row">
        <label
          ><input type="checkbox" checked=${isAll} onChange=${() => setTicked(isAll ? [] : shown)} /> this page</label
        >
        <${Actions} status=${status} what=" selected" ids=${ids} disabled=${!ids.length} />
        ${isFiltered && html`<${Actions} status=${status} what=" matches" filter=${filter} disabled=${!total} />`}
      </div>
      <div class="letters">
        <${Table} headings=${["", "Key", "Cause", "Record"]} rows=${rows} ids=${shown} empty="None here." />
      </div>
      <div class="row end">
        ${number > 1 && link(Math.min(number - 1, pages), "Previous")}
        <span class="muted">Page ${count(number)} of ${count(pages)} · ${plural(total, "letter")}</span>
        ${number < pages && link(number + 1, "Next")}
      </div>`;
  });
}

/** @param {ViewProps} props */
export function Letters({ status, query }) {
  const filter = { cause: query.get("cause") || null, exact_cause: query.get("exact_cause"), key: query.get("key") };
  const number = Math.max(1, Number.parseInt(query.get("page") ?? "") || 1);
  const search = (/** @type {Record<string, string>} */ { cause, key }) =>
    go("letters", { cause: cause || null, key: key || null });
  return html`<${ByCause} status=${status} />
    <${Card}
      title="Letters, oldest first"
      actions=${query.size > 0 && html`<a href=${address("letters")}>Show all</a>`}
    >
      <${Form} key=${JSON.stringify(filter)} onSubmit=${search}>
        <input
          name="cause"
          aria-label="Part of the cause"
          placeholder="Part of the cause"
          defaultValue=${filter.cause ?? filter.exact_cause ?? ""}
        />
        <input name="key" aria-label="Key" placeholder="Key" defaultValue=${filter.key ?? ""} />
        <button>Search</button>
      <//>
      <${List} key=${query.toString()} status=${status} filter=${filter} number=${number} />
    <//>`;
}
