// Requests, cost and avoided calls, by call and day.

import { address } from "./address.js";
import { withQuery } from "./api.js";
import { count, listCounts } from "./format.js";
import { useLive } from "./live.js";
import { Card, Table, whenLoaded } from "./parts.js";
import { html } from "./template.js";

const PERIODS = ["7", "31", "400"];
const HEADINGS = ["Call", "#Requests", "#Failed", "#Cost", "#Avoided", "Avoided by"];

/** @param {Record<string, CallSpend>} calls */
const rows = (calls) =>
  Object.entries(calls).map(([name, call]) => [
    name,
    count(call.requests),
    count(call.failed),
    call.cost ? count(call.cost) : "–",
    count(call.avoided),
    listCounts(call.avoided_by),
  ]);

/** @param {ViewProps} props */
export function Spending({ query }) {
  const days = query.get("days") ?? "31";
  /** @type {import("./live.js").Live<Spend>} */
  const spend = useLive(withQuery("spend", { days }));
  const periods = PERIODS.map((it) =>
    it === days ? null : html`<a href=${address("spend", { days: it })}>${it} days</a>`,
  );
  const byDay = (/** @type {Spend} */ { days }) =>
    days.flatMap(({ day, calls }) => rows(calls).map((row) => [day, ...row]));
  const empty = "No calls in these days.";
  const daily = (/** @type {Spend} */ data) =>
    html`<${Table} headings=${["Day", ...HEADINGS]} rows=${byDay(data)} empty=${empty} />`;
  return html`<${Card} title="The last ${days} days" actions=${periods}>
      ${whenLoaded(spend, ({ total }) => html`<${Table} headings=${HEADINGS} rows=${rows(total)} empty=${empty} />`)}
      <small class="muted"
        >For all instances, across restarts. Cost is in the unit of each endpoint's <code>cost</code>.</small
      >
    <//>
    <${Card} title="By day (UTC)"> ${whenLoaded(spend, daily)} <//>`;
}
