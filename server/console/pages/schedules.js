// What will run by itself, and how did it go last time?

import { get } from "../core/api.js";
import { fullTime } from "../core/format.js";
import { useLive } from "../core/live.js";
import { pageUrl, useTitle } from "../core/router.js";
import { html } from "../core/view.js";
import { Empty, Pending, jobLink, time } from "../parts/basics.js";
import { Table } from "../parts/listing.js";
import { badge, stateOf } from "../parts/states.js";

const COLUMNS = [
  ["Schedule", "lead"],
  ["Last outcome", "state"],
  ["Last run", "wide"],
  ["Next run", "next"],
];

function cells({ crew_id, name, cron, timezone, next_run_at, last_run, last_skipped_at }) {
  const skipped = last_skipped_at && (!last_run || Date.parse(last_skipped_at) > Date.parse(last_run.scheduled_for));
  return [
    html`<a class="id" data-stop href=${pageUrl("jobs", { crew_id, tag: `schedule=${name}` })}>${crew_id} · ${name}</a>
      <div class="quiet"><code>${cron}</code> ${timezone}</div>`,
    last_run ? badge(stateOf(last_run)) : badge("closed", "Has not run"),
    last_run &&
      html`<div class="clipped">${jobLink(last_run.action_id)}</div>
        <div class="quiet">
          ${time(last_run.scheduled_for)}${skipped && html`. Skipped ${time(last_skipped_at)}, as it was still open`}
        </div>`,
    next_run_at ? html`Next ${time(next_run_at)}<div class="quiet">${fullTime(next_run_at)}</div>` : "Never again",
  ];
}

export function SchedulesPage() {
  useTitle("Schedules");
  const { data, error } = useLive(() => get("/schedules"), "schedules", { every: 5000 });
  const empty = html`<${Empty} title="No schedules">Give a registry entry <code>schedules=[Schedule(...)]</code>.<//>`;
  return html`
    <div class="heading"><h1>Schedules</h1></div>
    ${
      data
        ? html`<${Table} name="schedules" columns=${COLUMNS} items=${data.schedules} cells=${cells} empty=${empty}
          keyOf=${({ crew_id, name }) => JSON.stringify([crew_id, name])} />`
        : html`<${Pending} error=${error} />`
    }
  `;
}
