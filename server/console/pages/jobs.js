// What is running?

import { get, may, maySteer } from "../core/api.js";
import { count, took, words } from "../core/format.js";
import { useLive } from "../core/live.js";
import { jobUrl, useTitle } from "../core/router.js";
import { html, useState } from "../core/view.js";
import { Empty, Pending, tag, time } from "../parts/basics.js";
import { AlsoFound, Choice, Filters } from "../parts/filters.js";
import { Pager, Table, Tabs } from "../parts/listing.js";
import { jobBadge, jobMarks, stateName } from "../parts/states.js";
import { BulkBar } from "./bulk.js";

const PHASES = ["executing", "queued", "waiting", "awaiting_approval", "awaiting_feedback", "needs_review"];
const STATUSES = ["completed", "failed", "cancelled"];
const TABS = [
  ["All", {}],
  ...PHASES.map((phase) => [stateName(phase), { phase }]),
  ...STATUSES.map((status) => [stateName(status), { status }]),
];
const FAILURES = "transient permanent invalid_input permission_denied rejected unacceptable_content incompatible_state";
const COLUMNS = [
  ["Job", "lead"],
  ["State", "state"],
  ["Crew", "crew"],
  ["Tokens", "number minor"],
  ["Took", "number minor"],
  ["Created", "number"],
];

function JobsTable({ page, query }) {
  const [ticked, setTicked] = useState(new Set());
  function toggle(job) {
    const next = new Set(ticked);
    if (!next.delete(job.state_id)) next.add(job.state_id);
    setTicked(next);
  }
  const cells = (job) => [
    html`<div class="named">
      ${
        maySteer() &&
        html`<input type="checkbox" aria-label="Select ${job.action_id}" checked=${ticked.has(job.state_id)}
          onChange=${() => toggle(job)} />`
      }
      <a class="id" data-stop href=${jobUrl(job.action_id)} title=${job.action_id}>${job.action_id}</a>
    </div>`,
    html`<div class="marks">
      ${jobBadge(job)}${jobMarks(job)}${job.error && html`<span class="quiet minor">${job.error.type}</span>`}
    </div>`,
    html`<div class="marks">
      ${job.crew_id}${job.version && tag(`version ${job.version}`)}${job.operation !== "run" && tag(job.operation)}
    </div>`,
    job.usage.total_tokens ? count(job.usage.total_tokens) : "–",
    took(job) ?? "–",
    time(job.created_at),
  ];
  const bar = (rows) =>
    maySteer() &&
    html`<${BulkBar} jobs=${rows.map(({ item }) => item)} ticked=${ticked} setTicked=${setTicked} query=${query} />`;
  const empty = Object.keys(query).length
    ? html`<${Empty} title="Nothing matches">Try one word or id, or fewer filters.<//>`
    : html`<${Empty} title="No jobs yet">A job shows here the moment that it is started.<//>`;
  return html`
    <${Table} name="jobs" columns=${COLUMNS} items=${page.jobs} keyOf=${(job) => job.state_id} cells=${cells}
      hold=${ticked.size > 0} bar=${bar} empty=${empty} />
    <${Pager} next=${page.next_cursor} />
  `;
}

export function JobsPage({ query }) {
  useTitle("Jobs");
  const key = JSON.stringify(query);
  const { data, error } = useLive(() => get("/jobs", query), key, { every: query.search ? 10_000 : 2000 });
  const failures = [["", "Any or none"], ...FAILURES.split(" ").map((name) => [name, words(name)])];
  return html`
    <div class="heading">
      <h1>Jobs</h1>
      ${may("caller") && html`<a class="button primary" href="#/start">Start a job</a>`}
    </div>
    <${Filters} hint=${may("operator") ? "Part of an id, a tag, an input or a payload" : "Part of an id or a tag"}
      others=${{ parent: "Children of", version: "Version", session_id: "Session" }}>
      <${Choice} name="failure_class" label="Failure" options=${failures} />
    <//>
    <${Tabs} label="State" tabs=${TABS} />
    ${query.search && may("operator") && html`<${AlsoFound} section="effects" list="receipts" noun="effect" />`}
    ${data ? html`<${JobsTable} key=${key} page=${data} query=${query} />` : html`<${Pending} error=${error} />`}
  `;
}
