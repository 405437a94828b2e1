// How is each crew doing?

import { get } from "../core/api.js";
import { count, duration, money } from "../core/format.js";
import { useLive } from "../core/live.js";
import { pageUrl, useTitle } from "../core/router.js";
import { useSteady } from "../core/steady.js";
import { html } from "../core/view.js";
import { Empty, Pending, Section } from "../parts/basics.js";
import { ListBar, Tabs } from "../parts/listing.js";

const SPANS = [
  ["Hour", { hours: "1" }],
  ["Day", {}],
  ["Week", { hours: "168" }],
  ["30 days", { hours: "720" }],
];
const share = ({ failed, jobs }) => (failed ? `· ${Math.max(1, Math.round((100 * failed) / jobs))}% of jobs` : "");
const CHARTS = [
  {
    title: "Jobs",
    field: "jobs",
    format: count,
    tone: "busy",
    remark: ({ completed }) => `· ${count(completed)} completed`,
  },
  { title: "Failures", field: "failed", format: count, tone: "bad", remark: share },
  { title: "Mean time", field: "mean_seconds", format: duration, tone: "teal" },
  {
    title: "Cost",
    field: "cost",
    format: money,
    tone: "plum",
    remark: ({ unpriced }) => unpriced > 0 && `· ${count(unpriced)} not priced`,
  },
];

function shown({ field, format }, figures) {
  if (field === "cost" && figures.unpriced && !figures.cost) return "unknown";
  return figures[field] === null ? "–" : format(figures[field]);
}

function Chart({ chart, crew, labels }) {
  const values = crew.periods.map((figures) => figures[chart.field] ?? 0);
  const peak = Math.max(...values);
  const bar = (value, index) =>
    html`<span title="${labels[index]}: ${shown(chart, crew.periods[index])}"
      style=${{ "--height": value && Math.max(0.04, value / peak) }} />`;
  const description = peak
    ? `Highest: ${chart.format(peak)}, from ${labels[values.indexOf(peak)]}`
    : "None in this time";
  return html`
    <figure class="chart ${chart.tone}">
      <figcaption>
        <span class="label">${chart.title}</span>
        <span>
          <strong>${shown(chart, crew.total)}</strong> <span class="quiet">${chart.remark?.(crew.total)}</span>
        </span>
      </figcaption>
      <div class="bars" role="img" aria-label="${chart.title} over time. ${description}">${values.map(bar)}</div>
      <div class="spread label"><span>${labels[0]}</span><span>${peak > 0 && `peak ${chart.format(peak)}`}</span></div>
    </figure>
  `;
}

function Crew({ crew, labels, since }) {
  const link = (text, query) =>
    html`<a href=${pageUrl("jobs", { crew_id: crew.crew_id, since, ...query })}>${text}</a>`;
  const row = (figures, index) =>
    figures.jobs > 0 &&
    html`<tr>
      <th scope="row">${labels[index]}</th>
      ${CHARTS.map((chart) => html`<td class="number">${shown(chart, figures)}</td>`)}
    </tr>`;
  const links = html`<span class="actions">${link("Its jobs")}${link("Its failures", { status: "failed" })}</span>`;
  return html`
    <${Section} title=${crew.crew_id} aside=${links}>
      <div class="charts">
        ${CHARTS.map((chart) => html`<${Chart} chart=${chart} crew=${crew} labels=${labels} />`)}
      </div>
      <details>
        <summary>As a table</summary>
        <table class="figures">
          <thead>
            <tr>
              <th scope="col">From</th>
              ${CHARTS.map(({ title }) => html`<th scope="col" class="number">${title}</th>`)}
            </tr>
          </thead>
          <tbody>${crew.periods.map(row)}</tbody>
        </table>
      </details>
    <//>
  `;
}

function Crews({ overview: { crews, starts, period_seconds }, hours }) {
  const list = useSteady(crews, (crew) => crew.crew_id);
  const style = {
    ...(hours > 1 && { month: "short", day: "numeric" }),
    ...(period_seconds < 86400 && { hour: "numeric", minute: "2-digit" }),
  };
  const labels = starts.map((start) => new Date(start).toLocaleString([], style));
  return html`
    <${ListBar} list=${list}><span class="quiet">Jobs by their time of creation.</span><//>
    <div class="stack" ref=${list.ref}>
      ${list.rows.map(({ key, item }) => html`<${Crew} key=${key} crew=${item} labels=${labels} since="${hours}h" />`)}
      ${!list.rows.length && html`<div class="panel"><${Empty} title="No jobs in this time" /></div>`}
    </div>
  `;
}

export function OverviewPage({ query: { hours = "24" } }) {
  useTitle("Overview");
  const { data, error } = useLive(() => get("/overview", { hours }), hours, { every: 15_000 });
  return html`
    <div class="heading"><h1>Overview</h1><${Tabs} label="Time" tabs=${SPANS} /></div>
    ${data ? html`<${Crews} key=${hours} overview=${data} hours=${hours} />` : html`<${Pending} error=${error} />`}
  `;
}
