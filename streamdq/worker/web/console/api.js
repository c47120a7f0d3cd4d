// Client for the worker's API. Paths are relative, so the console also works under a reverse proxy's path prefix.

const TOKEN_STORAGE_KEY = "streamdq.token";
const MIN_POLL_DELAY_MS = 2000;

export const session = {
  role: null,
  get token() {
    return sessionStorage.getItem(TOKEN_STORAGE_KEY);
  },
  set token(token) {
    if (token) sessionStorage.setItem(TOKEN_STORAGE_KEY, token);
    else sessionStorage.removeItem(TOKEN_STORAGE_KEY);
  },
};

/** Encodes `params`. An array becomes a repeated parameter, and empty values are omitted. */
export function buildQueryString(params) {
  const pairs = Object.entries(params).flatMap(([name, value]) => [value].flat().map((item) => [name, item]));
  const queryString = new URLSearchParams(pairs.filter(([, value]) => value)).toString();
  return queryString && `?${queryString}`;
}

export const getGatePath = (gate, suffix) => `v1/gates/${encodeURIComponent(gate)}/${suffix}`;
export const getJson = (path, params = {}, signal = null) => sendRequest(path + buildQueryString(params), { signal });

/** A string `body` is sent unchanged; any other is serialized as JSON. */
export const postJson = (path, body) =>
  sendRequest(path, { method: "POST", body: typeof body === "string" ? body : JSON.stringify(body) });

const MAX_EXACT_DIGITS = 15;

/** Keeps a number as raw JSON if a float would change it, because that could alter an amount or merge two ids. */
export const parseJson = (text) =>
  JSON.parse(text, (_, value, context) =>
    typeof value === "number" && context && isRounded(value, context.source) ? JSON.rawJSON(context.source) : value,
  );

const getSignificantDigits = (literal) => literal.replace(/e.*|[-.]/gi, "").replace(/^0+|(?<!0)0+$/g, "");

function isRounded(value, literal) {
  if (Number.isInteger(value) && !Number.isSafeInteger(value)) return true;
  return literal.length > MAX_EXACT_DIGITS && getSignificantDigits(literal) !== getSignificantDigits(String(value));
}

async function sendRequest(path, options) {
  const headers = { "Content-Type": "application/json" };
  if (session.token) headers.Authorization = `Bearer ${session.token}`;
  const response = await fetch(path, { ...options, headers }).catch(() => {
    throw new Error("the worker is unreachable");
  });
  const isJson = response.headers.get("Content-Type")?.startsWith("application/json");
  const body = isJson ? parseJson(await response.text()) : { error: `unexpected HTTP ${response.status} response` };
  if (!response.ok || !isJson) throw Object.assign(new Error(body.error), { status: response.status });
  return body;
}

/** Calls `callback` until `signal` aborts. The delay grows with the call's duration. A hidden tab skips the call. */
export async function pollUntilAborted(callback, signal) {
  while (!signal.aborted) {
    const startTimeMs = performance.now();
    if (!document.hidden) await callback();
    const delayMs = Math.min(Math.max(MIN_POLL_DELAY_MS, 3 * (performance.now() - startTimeMs)), 5 * MIN_POLL_DELAY_MS);
    await new Promise((resolve) => setTimeout(resolve, delayMs));
  }
}
