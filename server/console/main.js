// The frame around every page: the bar, the warnings, and which page the address shows.

import { get, may, session, signIn, signOut } from "./core/api.js";
import { dropDrafts, useDrafts } from "./core/drafts.js";
import { count, sentence } from "./core/format.js";
import { listenForKeys } from "./core/keys.js";
import { staleness, useLive } from "./core/live.js";
import { steadyThePointer } from "./core/pointer.js";
import { route } from "./core/router.js";
import { html, render, useLayoutEffect, useRef } from "./core/view.js";
import { JobPage } from "./job/page.js";
import { DeliveriesPage } from "./pages/deliveries.js";
import { EffectsPage, ReceiptPage } from "./pages/effects.js";
import { InboxPage, sum } from "./pages/inbox.js";
import { JobsPage } from "./pages/jobs.js";
import { OverviewPage } from "./pages/overview.js";
import { SchedulesPage } from "./pages/schedules.js";
import { SignIn } from "./pages/sign_in.js";
import { StartPage } from "./pages/start.js";
import { Notice, time } from "./parts/basics.js";
import { Button } from "./parts/controls.js";
import { Confirm, Dialogs, Toast, openDialog } from "./parts/dialog.js";

/** Those with a label are in the bar, where the keys 1, 2, ... open them. */
const PAGES = {
  jobs: { label: "Jobs", List: JobsPage, One: JobPage },
  inbox: { label: "Inbox", List: InboxPage },
  effects: { label: "Effects", List: EffectsPage, One: ReceiptPage, role: "operator" },
  overview: { label: "Overview", List: OverviewPage },
  schedules: { label: "Schedules", List: SchedulesPage },
  webhooks: { label: "Webhooks", List: DeliveriesPage, role: "operator" },
  start: { List: StartPage, role: "caller" },
};

function SignOut() {
  const unsent = useDrafts().length > 0;
  const act = () => (dropDrafts(), signOut(), "Signed out");
  const ask = () =>
    openDialog(html`<${Confirm} title="Sign out?" verb="Sign out" danger act=${act}>
      <p>This discards what you have typed and not sent.</p>
    <//>`);
  return html`<${Button} kind="small" onClick=${unsent ? ask : act}>Sign out<//>`;
}

function Bar({ who, section, waiting }) {
  const link = ([name, { label, role }], index) =>
    label &&
    (!role || may(role)) &&
    html`<a href="#/${name}" aria-current=${name === section ? "page" : null} aria-keyshortcuts=${index + 1}>
      ${label}${name === "inbox" && html` <span class="count ${waiting ? "wait" : ""}">${count(waiting)}</span>`}
    </a>`;
  return html`
    <header class="bar">
      <a class="brand" href="#/jobs"><img src="/console/icon.svg" alt="" width="22" height="22" />crewledger</a>
      <nav aria-label="Pages">${Object.entries(PAGES).map(link)}</nav>
      <div class="account">
        <span class="name">${who.name}</span><span class="roles quiet">${who.roles.join(", ")}</span><${SignOut} />
      </div>
    </header>
  `;
}

/** It lies over the page, so that its coming and going moves nothing. */
function StaleWarning() {
  const stale = staleness.use();
  useLayoutEffect(() => void document.body.classList.toggle("stale", Boolean(stale)), [stale]);
  return html`
    <div class="stale-warning">
      <span role="alert">${stale && `Out of date. ${sentence(stale.reason)} `}</span>
      ${stale && html`<span>Last updated ${time(stale.since)}.</span>`}
    </div>
  `;
}

function Page({ section, id, query, sections }) {
  const { List, One, role } = Object.hasOwn(PAGES, section) ? PAGES[section] : {};
  if (!List) return html`<h1>No such page</h1><p>Pick one from the bar above.</p>`;
  if (role && !may(role)) return html`<h1>Not for this token</h1><p>This page needs the ${role} role.</p>`;
  return id && One ? html`<${One} key=${id} id=${id} />` : html`<${List} query=${query} sections=${sections} />`;
}

function Frame({ who }) {
  const [place, main] = [route.use(), useRef()];
  const sections = useLive(() => get("/inbox", { limit: 1 }), "inbox", { every: 5000 }).data?.sections;
  const pauses = useLive(() => get("/pauses"), "pauses", { every: 10_000 }).data?.pauses ?? [];
  useLayoutEffect(() => {
    // A change of filter also drops the cursor, and must leave the focus in its field.
    if (!document.activeElement.closest(".filters, .tabs")) main.current.focus({ preventScroll: true });
    scrollTo(0, 0);
  }, [place.section, place.id, place.query.cursor]);
  const pause = ({ crew_id }) =>
    html`<${Notice} key=${crew_id} tone="wait">
      ${crew_id ? html`The crew <strong>${crew_id}</strong>` : "Every crew"} is paused. New jobs wait in the queue.
    <//>`;
  return html`
    <${Bar} who=${who} section=${place.section} waiting=${sections ? sum(sections, "can_act") : 0} />
    <main class="stack" tabindex="-1" ref=${main}>
      ${pauses.map(pause)}
      <${Page} ...${place} sections=${sections} />
    </main>
    <${Dialogs} />
  `;
}

function Console() {
  const { who, reason } = session.use();
  return html`
    ${who ? html`<${Frame} who=${who} />` : who === null && html`<${SignIn} reason=${reason} />`}
    <aside aria-label="Messages"><${Toast} /><${StaleWarning} /></aside>
  `;
}

steadyThePointer();
listenForKeys();
render(html`<${Console} />`, document.querySelector("#console"));
signIn();
