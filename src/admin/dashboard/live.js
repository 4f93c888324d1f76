// Keeps a reply of the API up to date for as long as it is shown.

import { ApiError, request } from "./api.js";
import { useEffect, useState } from "./vendor/preact.js";

const GAP_MS = 2000;
const LONGEST_GAP_MS = 60_000;
/** A costly request is repeated less often: the gap is at least this many times as long as it took. */
const REST = 20;
const TIMEOUT_MS = 20_000;

const changes = new EventTarget();

/** Asks again for everything that is shown, as after an action. */
export const reloadAll = () => changes.dispatchEvent(new Event("change"));

/**
 * `data` is the latest reply and `at` its time. `error` is set if a later request has failed.
 * @template T
 * @typedef {{path: string | null, data?: T, at?: number, error?: ApiError}} Live
 */

/**
 * A hidden tab asks for nothing. A reply that says that it is not complete is asked for again at once.
 * @param {string | null} path null for nothing
 * @param {{everyMs?: number, timeoutMs?: number, parse?: (text: string) => unknown}} [options]
 * @returns {Live<any>}
 */
export function useLive(path, { everyMs, timeoutMs = TIMEOUT_MS, parse } = {}) {
  const [live, setLive] = useState(/** @type {Live<any>} */ ({ path }));
  useEffect(() => {
    if (path === null) return;
    let timer = 0;
    let spentMs = 0;
    // Only the latest request counts.
    let latest = 0;
    const load = async () => {
      clearTimeout(timer);
      if (document.hidden) return;
      const [own, began] = [++latest, performance.now()];
      const result = await request("GET", path, { timeoutMs, parse }).then(
        (data) => ({ data, at: Date.now(), error: undefined }),
        (/** @type {ApiError} */ error) => ({ error }),
      );
      if (own !== latest) return;
      const isGone = result.error?.status === 404;
      const isPartial = "data" in result && result.data.is_complete === false;
      setLive((before) => {
        const known = before.path === path && !isGone ? before : { path };
        // A whole reply from a little earlier, which says its age, is better than a part of a new one.
        return isPartial && known.data?.is_complete ? known : { ...known, ...result };
      });
      spentMs += performance.now() - began;
      const rest = result.error ? 0 : Math.min(REST * spentMs, LONGEST_GAP_MS);
      timer = setTimeout(load, isPartial ? 0 : (everyMs ?? Math.max(GAP_MS, rest)));
      if (!isPartial) spentMs = 0;
    };
    load();
    changes.addEventListener("change", load);
    document.addEventListener("visibilitychange", load);
    return () => {
      latest = NaN;
      clearTimeout(timer);
      changes.removeEventListener("change", load);
      document.removeEventListener("visibilitychange", load);
    };
  }, [path]);
  return live.path === path ? live : { path };
}
