// The server, as the pages see it. The token lives for as long as the tab, and travels only in a header.

const KEY = "crewledger-token";

export const session = {
  who: null,
  /** Fires "expired" when the token is refused, and "changed" when this tab has changed something. */
  events: new EventTarget(),
  may: (...roles) => roles.some((role) => session.who.roles.includes(role)),
  keep: (token) => sessionStorage.setItem(KEY, token),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Refusal extends Error {
  constructor(status, detail) {
    super(Array.isArray(detail) ? detail.map(({ loc, msg }) => `${loc.at(-1)}: ${msg}`).join("; ") : detail);
    this.status = status;
  }
}

/** A tag for paths, in which every value stays one segment. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** JSON.parse would round an amount or an account number of more than 15 digits. */
export const parseExactly = (text) =>
  JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value,
  );

async function send(url, { headers, ...options } = {}) {
  const token = sessionStorage.getItem(KEY);
  const authorization = token ? { Authorization: `Bearer ${token}` } : {};
  let response;
  try {
    response = await fetch(url, { ...options, cache: "no-store", headers: { ...headers, ...authorization } });
  } catch {
    throw new Refusal(0, "the server cannot be reached");
  }
  if (response.ok) return response;
  if (response.status === 401 && session.who) session.events.dispatchEvent(new Event("expired"));
  const { detail } = await response.json().catch(() => ({}));
  throw new Refusal(response.status, detail ?? `the server answered ${response.status}`);
}

export async function get(url, query = {}) {
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return parseExactly(await (await send(search ? `${url}?${search}` : url)).text());
}

async function change(url, options) {
  try {
    return await (await send(url, options)).json();
  } finally {
    session.events.dispatchEvent(new Event("changed"));
  }
}

export const post = (url, body = {}) =>
  change(url, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

export function archive(actionId) {
  // A header holds bytes, and the server reads them as UTF-8.
  const confirmation = String.fromCharCode(...new TextEncoder().encode(actionId));
  return change(path`/jobs/${actionId}`, { method: "DELETE", headers: { "X-AIP-Archive-Confirmation": confirmation } });
}

/** Yield a job's events in batches until the stream ends. EventSource cannot send the token. */
export async function* events(actionId, cursor, signal) {
  const url = path`/jobs/${actionId}/events?cursor=${cursor}`;
  const response = await send(url, { headers: { Accept: "text/event-stream" }, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let block = await reader.read(); !block.done; block = await reader.read()) {
    const lines = (pending + block.value).split("\n");
    pending = lines.pop();
    yield lines.filter((line) => line.startsWith("data:")).map((line) => JSON.parse(line.slice(5)));
  }
}

/** Call `refresh` now, at intervals while the tab shows, and after each change. Returns a way to call it early. */
export function keepFresh(refresh, onError, signal, milliseconds = 2000) {
  let busy = false;
  let again = false;
  async function run() {
    again = busy;
    if (busy || signal.aborted) return;
    busy = true;
    try {
      await refresh();
      onError(null);
    } catch (error) {
      onError(error);
    }
    busy = false;
    if (again) setTimeout(run, 200);
  }
  const whenShown = () => document.hidden || run();
  const timer = setInterval(whenShown, milliseconds);
  signal.addEventListener("abort", () => clearInterval(timer));
  session.events.addEventListener("changed", run, { signal });
  document.addEventListener("visibilitychange", whenShown, { signal });
  run();
  return run;
}
