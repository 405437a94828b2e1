// Signing in, the bar, the keys, and which page an address shows.

import { get, keepFresh, session } from "./api.js";
import { empty, errorSlot, fill, h, labelled, sync } from "./dom.js";
import { effectsPage, receiptPage } from "./effects.js";
import { inboxPage, readInbox } from "./inbox.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";

const [main, nav, account, banners] = ["main", "nav", "#account", "#banners"].map((s) => document.querySelector(s));
let page = new AbortController();
let signedIn = new AbortController();

function draw(section, id, query, signal) {
  if (section === "inbox") return inboxPage(signal);
  if (section === "jobs") return id ? jobPage(id, signal) : jobsPage(query, signal);
  if (section === "effects") return id ? receiptPage(id, signal) : effectsPage(query, signal);
  return h(".panel", empty("No such page", "Pick one from the bar above."));
}

function route() {
  page.abort();
  page = new AbortController();
  document.querySelector("dialog")?.close();
  if (!session.who) return;
  const [place, search] = (location.hash.slice(2) || "jobs").split("?");
  const [section, segment = ""] = place.split("/");
  // Unlike decodeURIComponent, this takes a mistyped escape without throwing.
  const id = new URLSearchParams(`id=${segment}`).get("id");
  for (const link of nav.children) link.ariaCurrent = link.hash === `#/${section}` ? "page" : null;
  document.title = `${id || section.charAt(0).toUpperCase() + section.slice(1)} · crewledger`;
  fill(main, draw(section, id, Object.fromEntries(new URLSearchParams(search)), page.signal));
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

function enter(who) {
  session.who = who;
  signedIn = new AbortController();
  const waiting = h("span.count");
  const link = (name, key, more) => h("a", { href: `#/${name.toLowerCase()}`, title: `Key: ${key}` }, name, more);
  fill(nav, link("Jobs", 1), link("Inbox", 2, waiting), session.may("operator") && link("Effects", 3));
  fill(
    account,
    h("span", who.name),
    h("span.quiet", who.roles.join(", ")),
    h("button", { onclick: () => leave() }, "Sign out"),
  );
  async function refresh() {
    const [{ total, more }, { pauses }] = await Promise.all([readInbox(), get("/pauses")]);
    fill(waiting, total && `${total}${more ? "+" : ""}`);
    const banner = ({ crew_id }) => h("p", `The queue of ${crew_id ?? "every crew"} is paused. Its new jobs wait.`);
    sync(banners, session.who ? pauses : [], ({ crew_id }) => crew_id, banner);
  }
  // The page reports a server that cannot be reached.
  keepFresh(refresh, () => {}, signedIn.signal, 5000);
  route();
}

function leave(reason) {
  session.who = null;
  session.forget();
  signedIn.abort();
  route();
  [nav, account, banners].forEach((part) => fill(part));
  document.title = "Sign in · crewledger";
  const [errors, setError] = errorSlot();
  setError(reason);
  const token = h("input", { type: "password", required: true, pattern: "\\s*[!-~]+\\s*", autocomplete: "off" });
  async function onsubmit(event) {
    event.preventDefault();
    session.keep(token.value.trim());
    try {
      enter(await get("/whoami"));
    } catch (error) {
      session.forget();
      setError(error.status === 401 ? new Error("the server does not know that token") : error);
    }
  }
  const help = [
    "The server's own is in ",
    h("code", ".crewledger/token"),
    ", or make one with ",
    h("code", "crewledger token create"),
    ".",
  ];
  const form = [
    h("h1", "Sign in"),
    labelled("Token", token),
    errors,
    h("button.primary", "Sign in"),
    h("p.quiet", help),
  ];
  fill(main, h("form.panel.sign-in", { onsubmit }, form));
  token.focus();
}

function onKey(event) {
  const typing = event.target.closest("input, textarea, select, dialog");
  if (typing || event.ctrlKey || event.metaKey || event.altKey) return;
  const stops = [...main.querySelectorAll("a.row, summary, article h3")];
  const step = { j: 1, k: -1 }[event.key];
  if (step) {
    const next = stops[Math.max(0, stops.indexOf(document.activeElement) + step)];
    if (next?.tagName === "H3") next.tabIndex = -1;
    next?.focus();
  } else if (event.key === "/") main.querySelector("[type=search]")?.focus();
  else if (/^[1-3]$/.test(event.key)) nav.children[event.key - 1]?.click();
  else return;
  event.preventDefault();
}

addEventListener("hashchange", route);
addEventListener("keydown", onKey);
session.events.addEventListener("expired", () => leave(new Error("the token is no longer valid")));
get("/whoami").then(enter, (error) => leave(error.status === 401 ? null : error));
