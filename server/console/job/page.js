// One job: how it ended or what it waits for, and then what it has done.

import { get, may, maySteer, path } from "../core/api.js";
import { count, money, took } from "../core/format.js";
import { useLive } from "../core/live.js";
import { jobUrl, pageUrl, useTitle } from "../core/router.js";
import { html } from "../core/view.js";
import { Cards, PAGE_SIZE, UnsentDrafts, isAboutJob, useCards } from "../cards/list.js";
import { Empty, Facts, Pending, Section, jobLink, tagLinks, time } from "../parts/basics.js";
import { jobBadge, jobMarks } from "../parts/states.js";
import { ArchiveButton, CancelButton, ResumeButton, UndoButton } from "./actions.js";
import { ForkButton } from "./fork.js";
import { Outcome } from "./outcome.js";
import { Approvals, Children, Deliveries, History, Input, Undos } from "./related.js";
import { Timeline } from "./timeline.js";
import { Transcript } from "./transcript.js";
import { readOutline } from "./tree.js";
import { Waits } from "./waits.js";

/** The address may hold a state id, which leads to the job's own address. */
async function readJob(id) {
  try {
    return await get(path`/jobs/${id}/brief`);
  } catch (error) {
    const state = error.status === 404 && (await get(path`/flows/${id}`).catch(() => null));
    if (state && location.hash === jobUrl(id)) location.replace(jobUrl(state.action_id));
    throw error;
  }
}

const jobsWith = (name, value) => value && html`<a href=${pageUrl("jobs", { [name]: value })}>${value}</a>`;

function Summary({ job, rows }) {
  const saved = rows.reduce((sum, row) => sum + (row.replayed ? row.tokens : 0), 0);
  return html`
    <div class="panel padded">
      <${Facts} of=${{
        Crew: jobsWith("crew_id", job.crew_id),
        Operation: job.operation !== "run" && job.operation,
        Version: jobsWith("version", job.version),
        Created: time(job.created_at),
        Took: took(job),
        Attempts: String(job.attempt),
        Tokens: job.usage.total_tokens > 0 && count(job.usage.total_tokens),
        Cost: job.cost === null ? "unknown" : job.cost > 0 && money(job.cost),
        "Saved by replay": saved > 0 && `${count(saved)} tokens`,
        Priority: job.priority && String(job.priority),
        "Concurrency key": job.concurrency_key,
        Session: jobsWith("session_id", job.session_id),
        Children: job.children && `${count(job.children.completed)} of ${count(job.children.total)} completed`,
        Parent: jobLink(job.parent),
        "Forked from": jobLink(job.forked_from),
        Tags: tagLinks(job.tags),
        "State id": html`<code class="quiet">${job.state_id}</code>`,
      }} />
    </div>
  `;
}

function Job({ job }) {
  const { action_id, content_removed } = job;
  const [operator, running] = [may("operator"), job.status === "running"];
  const when = [
    job.phase,
    job.attempt,
    job.uncertain_effects.length,
    job.waiting_for.map((wait) => wait.request_id),
  ].join();
  const moving = running && !job.waiting_for.length;
  const outline = useLive((held) => operator && readOutline(action_id, held), action_id, {
    every: moving ? 2000 : 10_000,
    when,
  });
  const inbox = useLive(() => get("/inbox", { action_id, limit: PAGE_SIZE }), action_id, { every: 5000, when }).data;
  const cards = useCards(inbox?.items.filter((item) => !isAboutJob(item)) ?? []);
  const cause = outline.data?.cause ?? null;
  const timeline = !operator
    ? html`<${Section} title="Timeline"><${Empty} title="The timeline and the input need the operator role" /><//>`
    : outline.data
      ? html`<${Timeline} job=${job} rows=${outline.data.rows} />`
      : html`<${Section} title="Timeline"><${Pending} error=${outline.error} /><//>`;
  const actions = [ResumeButton, ForkButton, CancelButton, UndoButton, ArchiveButton];

  return html`
    <div class="stack" ref=${cards.ref}>
      <div class="heading job">
        <div class="title"><h1>${action_id}</h1><span role="status">${jobBadge(job)}</span>${jobMarks(job)}</div>
        ${maySteer() && html`<div class="actions">${actions.map((Action) => html`<${Action} job=${job} />`)}</div>`}
      </div>
      <${Outcome} job=${job} cause=${cause} />
      ${job.compensation && html`<${Undos} compensation=${job.compensation} linked=${operator} />`}
      <${Waits} job=${job} cause=${cause} />
      ${cards.rows.length > 0 && html`<h2 class="unseen">Waiting for a person</h2>`}
      <${Cards} rows=${cards.rows} />
      ${
        (inbox?.next_cursor || cards.waiting > 0) &&
        html`<a href=${pageUrl("inbox", { action_id })}>See all that this job waits for</a>`
      }
      ${inbox && html`<${UnsentDrafts} rows=${cards.rows} actionId=${action_id} />`}
      <${Summary} job=${job} rows=${outline.data?.rows ?? []} />
      <div class="columns">
        <div class="stack aside">
          ${operator && !content_removed && html`<${Input} job=${job} />`}
          ${!content_removed && html`<${Transcript} job=${job} />`}
          ${job.children && html`<${Children} job=${job} />`}
          ${may("operator", "approver") && html`<${Approvals} job=${job} />`}
          ${operator && html`<${Deliveries} job=${job} /><${History} job=${job} />`}
        </div>
        ${!content_removed && timeline}
      </div>
    </div>
  `;
}

export function JobPage({ id }) {
  useTitle(id);
  const { data, error } = useLive(() => readJob(id), id, { every: 1000 });
  const unknown = html`
    <h1>No such job</h1>
    <p>No job that you may see has the id “${id}”.</p>
    <p><a href=${pageUrl("jobs", { search: id })}>Search for it</a></p>
  `;
  return html`
    <a class="back" href="#/jobs">Jobs</a>
    ${data ? html`<${Job} job=${data} />` : error?.status === 404 ? unknown : html`<${Pending} error=${error} />`}
  `;
}
