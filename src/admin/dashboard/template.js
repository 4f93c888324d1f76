// Markup in template strings, by htm. Every value goes into the page as text, so no record can become markup.

import { html as htm } from "./vendor/preact.js";

/** @type {WeakMap<TemplateStringsArray, any>} */
const joined = new WeakMap();

/**
 * A line break counts as a space, as it does in HTML. htm would drop it, and run words together.
 * @param {TemplateStringsArray} strings
 * @param {unknown[]} values
 */
export function html(strings, ...values) {
  if (!joined.has(strings)) {
    const parts = strings.map((text) => text.replace(/\s*\n\s*/g, " "));
    joined.set(strings, parts);
  }
  return htm(joined.get(strings), ...values);
}
