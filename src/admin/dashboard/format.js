// Numbers, times and users' text, as the page spells them.

export const UNKNOWN = "unknown";

/** @param {number | null | undefined} number */
export const count = (number) => number?.toLocaleString("en", { maximumFractionDigits: 4 }) ?? UNKNOWN;

/** @param {number} number */
export const compact = (number) => number.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

/**
 * @param {number} number
 * @param {string} noun
 */
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number[]} numbers */
export const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

/** @param {Counts} counts */
export const listCounts = (counts) =>
  Object.entries(counts)
    .filter(([, number]) => number > 0)
    .map(([name, number]) => `${count(number)} ${name}`)
    .join(", ") || "none";

/** @type {[number, string][]} */
const UNITS = [
  [86_400, "d"],
  [3600, "h"],
  [60, "min"],
];

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds > 0 && seconds < 1) return `${compact(seconds * 1000)} ms`;
  const [size, unit] = UNITS.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${compact(seconds / size)} ${unit}`;
}

/** @param {string | number} time RFC 3339, or Unix milliseconds */
export const dateTime = (time) => `${new Date(time).toISOString().slice(0, 19).replace("T", " ")} UTC`;

/** @param {string | number} time */
export const clock = (time) => dateTime(time).slice(11);

/** @param {Position} position */
export const place = ({ partition, offset, timestamp }) =>
  // A queue has no offsets, and the number that stands in for one means nothing to a reader.
  Number.isSafeInteger(offset)
    ? `partition ${partition}, offset ${offset}, ${dateTime(timestamp)}`
    : dateTime(timestamp);

const INVISIBLE = /[\p{Cc}\p{Bidi_Control}\u200b\u2028\u2029\ufeff]/gu;

/**
 * Spells out the characters that would be invisible, or would turn the text around.
 * @param {string} text
 */
export const visible = (text) =>
  text.replace(INVISIBLE, (character) =>
    character === "\n" ? character : `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

/** @type {Record<string, string>} */
const WAITS = {
  limit: "a rate or concurrency limit",
  answer: "an answer",
  retry: "the next attempt",
  outage: "the end of an outage",
  refusals: "a call that refuses every key",
  debounce: "the input to rest",
  rules: "rules that work",
  background: "a backfill or renewal",
};

/** @param {string} cause of a pending key */
export const waitsFor = (cause) => WAITS[cause] ?? cause;
