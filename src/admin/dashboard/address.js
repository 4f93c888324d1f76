// Each view, with all that it shows, has an address: `#/VIEW?QUERY`.

import { withQuery } from "./api.js";
import { useEffect, useState } from "./vendor/preact.js";

/**
 * @param {string} view
 * @param {Query} [query]
 */
export const address = (view, query = {}) => withQuery(`#/${view}`, query);

/**
 * @param {string} view
 * @param {Query} [query]
 */
export function go(view, query) {
  location.hash = address(view, query);
}

export function useAddress() {
  const [hash, setHash] = useState(location.hash);
  useEffect(() => {
    const follow = () => setHash(location.hash);
    follow();
    addEventListener("hashchange", follow);
    return () => removeEventListener("hashchange", follow);
  }, []);
  const [, view = "", query = ""] = hash.match(/^#\/([^?]*)\??(.*)/s) ?? [];
  return { view: view || "overview", query: new URLSearchParams(query) };
}
