// What waits for me?

import { get, may } from "../core/api.js";
import { count, json } from "../core/format.js";
import { useLive } from "../core/live.js";
import { useTitle } from "../core/router.js";
import { html } from "../core/view.js";
import { verdict } from "../cards/approval.js";
import { Cards, PAGE_SIZE, UnsentDrafts, useCards } from "../cards/list.js";
import { Empty, Pending, jobLink, time } from "../parts/basics.js";
import { ListBar, Pager, Table, Tabs } from "../parts/listing.js";
import { badge } from "../parts/states.js";

export const sum = (sections, field) => Object.values(sections).reduce((total, counts) => total + counts[field], 0);

function Waiting({ page, section }) {
  const list = useCards(page.items);
  // The next page follows what is shown, which may end before the server's page does.
  const shown = list.rows.map(({ item }) => item.cursor).sort();
  const next = (page.next_cursor || list.waiting > 0) && shown.at(-1);
  const counted = section ? [page.sections[section]] : page.sections;
  const [mine, others] = [sum(counted, "can_act"), sum(counted, "total") - sum(counted, "can_act")];
  return html`
    <${ListBar} list=${list}>
      <span class="quiet">${count(mine)} for you${others > 0 && `, ${count(others)} for others`}. Most urgent first.</span>
    <//>
    <h2 class="unseen">Waiting</h2>
    <div class="stack" ref=${list.ref}>
      <${Cards} rows=${list.rows} />
      ${
        !list.rows.length &&
        html`<div class="panel">
        <${Empty} title="Nothing waits here">Whatever needs a person arrives by itself.<//>
      </div>`
      }
      <${Pager} next=${next} first="Most urgent" more="Next" />
      <${UnsentDrafts} rows=${list.rows} />
    </div>
  `;
}

function History({ query: { cursor, action_id } }) {
  const asked = { status: "all", cursor, action_id };
  const { data, error } = useLive(() => get("/approvals", asked), JSON.stringify(asked), { every: 5000 });
  if (!data) return html`<${Pending} error=${error} />`;
  const cells = (approval) => [
    html`<strong>${approval.name}</strong><div>${jobLink(approval.action_id)}</div>`,
    badge(approval.status === "pending" ? "awaiting_approval" : approval.status),
    html`<div class="prose">${verdict(approval)}</div><code class="clipped quiet">${json(approval.payload, 0)}</code>`,
    time(approval.decided_at ?? approval.created_at),
  ];
  return html`
    <${Table} key=${cursor} name="decisions" items=${data.approvals} keyOf=${(each) => each.approval_id} cells=${cells}
      columns=${[
        ["Request", "lead"],
        ["Outcome", "state"],
        ["Who and why", "wide"],
        ["When", "number"],
      ]}
      empty=${html`<${Empty} title="No approvals yet">Each request is kept here with who decided it, and why.<//>`} />
    <${Pager} next=${data.next_cursor} />
  `;
}

export function InboxPage({ query, sections }) {
  useTitle("Inbox");
  const history = query.section === "history";
  const asked = history ? { action_id: query.action_id, limit: 1 } : { ...query, limit: PAGE_SIZE };
  const { data, error } = useLive(() => get("/inbox", asked), JSON.stringify(query));
  const counts = data?.sections ?? sections;
  const tab = (label, section) => [label, { section }, counts?.[section].can_act ?? 0];
  const tabs = [
    ["All", {}, counts ? sum(counts, "can_act") : 0],
    may("operator", "approver") && tab("Approvals", "approvals"),
    tab("Questions", "questions"),
    may("operator") && tab("Uncertain", "effects"),
    tab("Stopped", "reviews"),
    may("operator") && tab("Undos", "undos"),
    may("operator", "approver") && ["Past approvals", { section: "history" }],
  ];
  const waiting = data
    ? html`<${Waiting} key=${JSON.stringify(query)} page=${data} section=${query.section} />`
    : html`<${Pending} error=${error} />`;
  return html`
    <div class="narrow stack">
      <div class="heading">
        <h1>Inbox${query.action_id && ` of ${query.action_id}`}</h1>
        ${query.action_id && html`<a href="#/inbox">Show every job</a>`}
      </div>
      <${Tabs} label="Sections" tabs=${tabs.filter(Boolean)} />
      ${history ? html`<${History} query=${query} />` : waiting}
    </div>
  `;
}
