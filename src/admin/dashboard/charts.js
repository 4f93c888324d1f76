// The totals over the last five minutes, as far as this page has seen them. What was not measured is a gap.

import { compact, duration } from "./format.js";
import { html } from "./template.js";
import { useLayoutEffect, useRef } from "./vendor/preact.js";
import { uPlot } from "./vendor/uplot.js";

const KEPT_SECONDS = 300;
const SHORTEST_SECONDS = 60;
/** Samples that are further apart are not joined. */
const GAP_SECONDS = 3;
const HEIGHT = 120;

/** @typedef {{label: string, tone: string, of: (sample: Sample) => number | null | undefined}} Series */

/** @type {{title: string, format: (value: number) => string, series: Series[]}[]} */
const CHARTS = [
  {
    title: "Records a second",
    format: compact,
    series: [{ label: "finished", tone: "blue", of: ({ totals }) => totals?.rates?.records }],
  },
  {
    title: "Calls a second",
    format: compact,
    series: [
      { label: "made", tone: "blue", of: ({ totals }) => totals?.rates?.requests },
      { label: "avoided", tone: "good", of: ({ totals }) => totals?.rates?.avoided },
    ],
  },
  {
    title: "Waiting",
    format: compact,
    series: [
      { label: "lag", tone: "blue", of: ({ totals }) => totals?.lag },
      { label: "pending", tone: "warn", of: ({ pending }) => pending },
    ],
  },
  {
    title: "From record to Redis",
    format: duration,
    series: [{ label: "freshness", tone: "blue", of: ({ totals }) => totals?.freshness_seconds }],
  },
];

/**
 * @param {Status | undefined} status
 * @returns {Sample[]}
 */
export function useSamples(status) {
  const kept = useRef({ status, samples: /** @type {Sample[]} */ ([]) });
  const { status: before, samples } = kept.current;
  if (!status || status === before) return samples;
  const time = Date.now() / 1000;
  const recent = status.name === before?.name ? samples.filter((sample) => sample.time > time - KEPT_SECONDS) : [];
  if (time - (recent.at(-1)?.time ?? time) > GAP_SECONDS) recent.push({ time: time - 1, totals: null, pending: null });
  recent.push({ time, totals: status.totals, pending: status.totals && status.pending.keys });
  kept.current = { status, samples: recent };
  return recent;
}

/**
 * @param {HTMLElement} figure
 * @param {typeof CHARTS[number]} chart
 */
function createPlot(figure, { series, format }) {
  // Asked at each drawing, so that the colors follow the theme.
  const color = (/** @type {string} */ selector) => () =>
    getComputedStyle(figure.querySelector(selector) ?? figure).color;
  const axis = { stroke: color(".muted"), font: "11px system-ui", ticks: { show: false } };
  /** @type {uPlot.Options} */
  const options = {
    width: figure.clientWidth,
    height: HEIGHT,
    legend: { show: false },
    cursor: { show: false },
    scales: {
      x: { range: (_, first, last) => [Math.min(first, last - SHORTEST_SECONDS), last] },
      y: { range: (_, __, peak) => [0, peak * 1.1 || 1] },
    },
    axes: [
      {
        ...axis,
        size: 24,
        space: 70,
        grid: { show: false },
        values: (_, times) => times.map((time) => new Date(time * 1000).toISOString().slice(11, 19)),
      },
      { ...axis, size: 52, grid: { stroke: "#8883", width: 1 }, values: (_, values) => values.map(format) },
    ],
    series: [
      {},
      ...series.map(({ tone }) => ({ stroke: color(`.${tone}`), width: 1.75, points: { size: 3, show: true } })),
    ],
  };
  return new uPlot(options, [[], ...series.map(() => [])], /** @type {HTMLElement} */ (figure.lastElementChild));
}

/** @param {{chart: typeof CHARTS[number], samples: Sample[]}} props */
function Chart({ chart, samples }) {
  const figure = useRef(/** @type {HTMLElement | null} */ (null));
  const plot = useRef(/** @type {uPlot | null} */ (null));
  useLayoutEffect(() => {
    const element = /** @type {HTMLElement} */ (figure.current);
    const created = createPlot(element, chart);
    const observer = new ResizeObserver(() => created.setSize({ width: element.clientWidth, height: HEIGHT }));
    plot.current = created;
    observer.observe(element);
    return () => {
      observer.disconnect();
      created.destroy();
    };
  }, []);
  useLayoutEffect(() => {
    const values = chart.series.map(({ of }) => samples.map((sample) => of(sample) ?? null));
    plot.current?.setData([samples.map(({ time }) => time), ...values]);
  }, [samples]);

  const latest = (/** @type {Series} */ { label, tone, of }) => {
    const value = of(samples[samples.length - 1]);
    return html`<span
      ><b class=${tone}>${typeof value === "number" ? chart.format(value) : "–"}</b>
      <span class="muted">${label}</span></span
    >`;
  };
  return html`<div class="card">
    <figure ref=${figure} aria-label=${chart.title}>
      <figcaption>
        <h2>${chart.title}</h2>
        <p class="row">${chart.series.map(latest)}</p>
      </figcaption>
      <div class="plot"></div>
    </figure>
  </div>`;
}

/** @param {{samples: Sample[]}} props */
export const Charts = ({ samples }) =>
  html`<div class="charts">${CHARTS.map((chart) => html`<${Chart} chart=${chart} samples=${samples} />`)}</div>`;
