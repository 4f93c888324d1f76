// Each instance, with its partitions, calls and blockers.

import { address } from "./address.js";
import { UNKNOWN, compact, count, dateTime, duration, listCounts, plural, sum } from "./format.js";
import { Card, Pill, Table, Text } from "./parts.js";
import { html } from "./template.js";

/** Of an instance's partitions, those with the most lag are shown at first. */
const FIRST_PARTITIONS = 8;

/** @param {{blocked: Blocker[], status: Status}} props */
export function Blockers({ blocked, status }) {
  const describe = (/** @type {Blocker} */ { subject, cause, for_seconds, instances }) => {
    const since = dateTime(Date.parse(status.now) - for_seconds * 1000).slice(11, 16);
    const isOnAll = instances?.length === status.instances.length;
    const where =
      instances && status.instances.length > 1 && `, on ${isOnAll ? "all instances" : instances.join(", ")}`;
    return html`<p class="blocker">
      <strong>${subject}</strong>: <${Text} text=${cause} /><br />
      <small class="muted">Since ${since} UTC, for ${duration(for_seconds)}${where}</small>
    </p>`;
  };
  return blocked.map(describe);
}

/** @param {{calls: Record<string, CallCounts>}} props */
export function Calls({ calls }) {
  const rows = Object.entries(calls).map(([name, call]) => [
    name,
    call.endpoint,
    html`<${Pill} state=${call.health === "up" && !call.made ? "not called yet" : call.health} />`,
    ...[call.made, call.failed, call.avoided, call.in_flight].map(count),
  ]);
  const headings = ["Call", "Endpoint", "Health", "#Requests", "#Failed", "#Avoided", "#In flight"];
  return html`<${Table} headings=${headings} rows=${rows} empty="The rules make no calls." />`;
}

/** @param {{instance: Instance, showsAll: boolean}} props */
function Partitions({ instance: { id, partitions }, showsAll }) {
  const isCut = !showsAll && partitions.length > FIRST_PARTITIONS;
  const shown = isCut
    ? partitions.toSorted((a, b) => (b.lag ?? 0) - (a.lag ?? 0)).slice(0, FIRST_PARTITIONS)
    : partitions;
  const rows = shown.map(({ partition, offset, lag, skipped }) => [
    partition,
    ...[offset, lag, sum(skipped.map(([first, end]) => end - first))].map(count),
  ]);
  return html`<div class="stack">
    <${Table} headings=${["Partition", "#Offset", "#Lag", "#Skipped"]} rows=${rows} empty="It owns no partition." />
    ${isCut && html`<a href=${address("instances", { all: id })}>All ${plural(partitions.length, "partition")}</a>`}
  </div>`;
}

/** @param {ViewProps} props */
export function Instances({ status, query }) {
  const card = (/** @type {Instance} */ instance) => {
    const { name, role, rates, silent_seconds, blocked, rules_version } = instance;
    const facts = [
      `${rates && !silent_seconds ? compact(rates.records) : UNKNOWN} records a second`,
      `${count(instance.in_flight)} in flight`,
      `rules version ${rules_version || UNKNOWN}`,
      `sluicebox ${instance.version}`,
    ];
    const isAiling = silent_seconds || blocked.some(({ subject }) => subject !== "gate");
    const state = html`<${Pill} state=${silent_seconds ? "silent" : role} />`;
    return html`<${Card} key=${instance.id} title=${name} tone=${isAiling ? "bad" : ""} actions=${state}>
      ${silent_seconds > 0 && html`<p>No heartbeat for ${duration(silent_seconds)}. This is what it said last.</p>`}
      <div class="stack ${silent_seconds ? "stale" : ""}">
        <p class="muted">${facts.join(" · ")}</p>
        <${Blockers} blocked=${blocked} status=${status} />
        ${
          rules_version > 0 &&
          html`<p>Records since ${dateTime(instance.started_at)}: ${listCounts(instance.records)}.</p>
            <div class="halves uneven">
              <${Partitions} instance=${instance} showsAll=${query.get("all") === instance.id} />
              <div><${Calls} calls=${instance.calls} /></div>
            </div>`
        }
      </div>
    <//>`;
  };
  const alone = html`<${Card} title="The other instances are unknown" tone="warn">
    <p>The instance that answers has not been able to read their heartbeats from Redis.</p>
  <//>`;
  return html`${!status.totals && alone}${status.instances.map(card)}`;
}
