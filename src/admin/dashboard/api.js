// Requests to the admin API. Paths are relative, so that the page also works under a proxy's prefix.

/** Longer than a dry run may take. */
const TIMEOUT_MS = 90_000;

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {number} status 0 if no answer came from sluicebox
   * @param {number} [line] where the mistake is in the rules that were sent
   */
  constructor(message, status, line) {
    super(message);
    this.status = status;
    this.line = line;
  }
}

/** The token lasts as long as the tab. */
export const token = {
  get: () => sessionStorage.getItem("token"),
  /** @param {string | null} value */
  set: (value) => (value === null ? sessionStorage.removeItem("token") : sessionStorage.setItem("token", value)),
};

/**
 * @param {string} path
 * @param {Query} query those that are null are left out
 */
export function withQuery(path, query) {
  const given = Object.entries(query).filter(([, value]) => value !== null && value !== undefined);
  return given.length ? `${path}?${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}` : path;
}

/**
 * A key goes in the query, since a browser would take `.` and `..` in a path for folders.
 * @param {string} key
 * @param {string} [action]
 * @param {Query} [query]
 */
export const keyPath = (key, action = "", query = {}) => withQuery(`keys/-${action}`, { key, ...query });

/**
 * Records and results keep every digit, for `JSON.stringify` to write back.
 * @param {string} text an explanation
 * @returns {Explanation}
 */
export function parseExplanation(text) {
  /** @type {(name: string, value: unknown, context?: {source?: string}) => unknown} */
  const keepDigits = (_, value, context) =>
    typeof value === "number" && context?.source ? /** @type {any} */ (JSON).rawJSON(context.source) : value;
  const [plain, exact] = [JSON.parse(text), JSON.parse(text, keepDigits)];
  plain.previous = exact.previous;
  if (plain.pending) plain.pending.record = exact.pending.record;
  for (const name of Object.keys(plain.calls)) plain.calls[name].result = exact.calls[name].result;
  return plain;
}

/**
 * Throws an ApiError, with the server's own words if it refused.
 * @param {string} method
 * @param {string} path
 * @param {object} [options]
 * @param {object | string} [options.body]
 * @param {number} [options.timeoutMs]
 * @param {string | null} [options.bearer] in place of the token that is kept
 * @param {(text: string) => any} [options.parse]
 * @returns {Promise<any>}
 */
export async function request(method, path, options = {}) {
  const { body, timeoutMs = TIMEOUT_MS, bearer = token.get(), parse = JSON.parse } = options;
  const doubt = method === "GET" ? "" : " The request may or may not have been carried out.";
  let response, text;
  try {
    response = await fetch(path, {
      method,
      headers: bearer ? { Authorization: `Bearer ${bearer}` } : {},
      body: typeof body === "object" ? JSON.stringify(body) : body,
      signal: AbortSignal.timeout(timeoutMs),
    });
    text = await response.text();
  } catch {
    throw new ApiError(`The server does not answer.${doubt}`, 0);
  }
  let reply;
  try {
    reply = response.ok ? parse(text) : JSON.parse(text);
  } catch {
    reply = null;
  }
  if (response.ok && reply) return reply;
  if (typeof reply?.error === "string") throw new ApiError(reply.error, response.status, reply.line);
  throw new ApiError(`A proxy or another server answered with status ${response.status}, not sluicebox.${doubt}`, 0);
}
