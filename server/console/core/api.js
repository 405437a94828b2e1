// The server, as the pages see it. The token lives for as long as the tab, and travels only in a header.

import { shared } from "./view.js";

const TOKEN = "crewledger-token";
const UNREACHABLE = "the server cannot be reached";
const READ_MILLISECONDS = 20_000;
const CHANGE_MILLISECONDS = 45_000;

/** `who` is undefined until the server has answered, and null when nobody is signed in. */
export const session = shared({ who: undefined, reason: null });
export const me = () => session.get().who;
export const may = (...roles) => roles.some((role) => me()?.roles.includes(role));
export const maySteer = () => may("caller", "operator");

/** Tells two tokens of one name apart. It has only 16 bits, so that storing it gives away no token. */
function markOf(token) {
  const hash = [...(token ?? "")].reduce((sum, letter) => Math.imul(sum ^ letter.codePointAt(), 0x01000193), 1);
  return (hash >>> 16).toString(16);
}

/** Fires "changed" when this tab has changed something, so that every view reads again. */
export const changes = new EventTarget();

let clockError = 0;
/** The server's time, by which deadlines count, even if this machine's clock is wrong. */
export const now = () => Date.now() + clockError;

export class Refusal extends Error {
  constructor(status, detail) {
    super(Array.isArray(detail) ? detail.map(({ loc, msg }) => `${loc.at(-1)}: ${msg}`).join("; ") : detail);
    this.status = status;
  }
}

/** A tag for paths, in which every value stays one segment. */
export const path = (parts, ...values) => String.raw(parts, ...values.map(encodeURIComponent));

/** Empty values are left out, and a list repeats its name. */
export function withQuery(url, query = {}) {
  const pairs = Object.entries(query).flatMap(([name, values]) => [values].flat().map((value) => [name, value]));
  const search = new URLSearchParams(pairs.filter(([, value]) => value || value === 0)).toString();
  return search ? `${url}?${search}` : url;
}

/** Numbers that JavaScript would write differently, such as 12.0 or one of 17 digits, keep their source text. */
export const parseExactly = (text) =>
  JSON.parse(text, (_, value, context) =>
    typeof value === "number" && context && String(value) !== context.source ? JSON.rawJSON(context.source) : value,
  );

const USERS_VALUES = new Set(["payload", "arguments", "result", "input", "output"]);

/** Our own fields as plain numbers, and users' values exactly. */
function plain(value) {
  if (JSON.isRawJSON?.(value)) return Number(value.rawJSON);
  if (Array.isArray(value)) return value.map(plain);
  if (!value || typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([name, v]) => [name, USERS_VALUES.has(name) ? v : plain(v)]));
}

async function send(url, { headers, ...options }, milliseconds, silence) {
  const [token, sent] = [sessionStorage.getItem(TOKEN), Date.now()];
  let response, text;
  try {
    response = await fetch(url, {
      ...options,
      cache: "no-store",
      signal: AbortSignal.timeout(milliseconds),
      headers: { ...headers, ...(token && { Authorization: `Bearer ${token}` }) },
    });
    text = await response.text();
  } catch {
    throw new Refusal(0, silence);
  }
  const ahead = Date.parse(response.headers.get("Date")) + 500 - Date.now();
  if (Date.now() - sent < 1000) clockError = Math.abs(ahead) > 3000 ? ahead : 0;
  if (response.ok) return plain(parseExactly(text));
  if (response.status === 401 && me() && token === sessionStorage.getItem(TOKEN)) signOut("the token is no longer valid");
  throw new Refusal(response.status, reasonIn(text) ?? `the server answered ${response.status}`);
}

function reasonIn(text) {
  try {
    const { detail, message } = JSON.parse(text);
    return detail ?? message;
  } catch {
    return null;
  }
}

export const get = (url, query) => send(withQuery(url, query), {}, READ_MILLISECONDS, UNREACHABLE);

async function change(url, options) {
  try {
    return await send(url, options, CHANGE_MILLISECONDS, "the server did not answer, so check whether this was done");
  } finally {
    changes.dispatchEvent(new Event("changed"));
  }
}

/** A header holds bytes, and the server reads them as UTF-8. */
export const asHeader = (text) => String.fromCharCode(...new TextEncoder().encode(text));

const posting = (body, headers) => ({
  method: "POST",
  headers: { "Content-Type": "application/json", ...headers },
  body: JSON.stringify(body),
});

export const post = (url, body = {}, headers = {}) => change(url, posting(body, headers));

/** Ask what a command would do. */
export const rehearse = (url, body) => send(url, posting({ ...body, dry_run: true }), READ_MILLISECONDS, UNREACHABLE);

export const remove = (url, headers) => change(url, { method: "DELETE", headers });

/** With no token, this tries the one that the tab holds. */
export async function signIn(token) {
  if (token) sessionStorage.setItem(TOKEN, token);
  try {
    session.set({ who: { ...(await get("/whoami")), mark: markOf(sessionStorage.getItem(TOKEN)) } });
  } catch (error) {
    if (error.status !== 401) session.set({ who: null, reason: error.message });
    else signOut(token && "the server does not know that token");
  }
}

export function signOut(reason) {
  sessionStorage.removeItem(TOKEN);
  session.set({ who: null, reason });
}
