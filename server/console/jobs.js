// What is running?

import { get } from "./api.js";
import { count, duration, h, jobBadge, jobUrl, stateName, time } from "./dom.js";
import { listing } from "./listing.js";

const PHASES = ["executing", "queued", "awaiting_approval", "awaiting_feedback", "needs_review"];
const STATUSES = ["completed", "failed", "cancelled"];

export const took = (job) =>
  job.finished_at && duration((Date.parse(job.finished_at) - Date.parse(job.started_at ?? job.created_at)) / 1000);

export function jobsPage(query, signal) {
  function crewFilter(address) {
    const onchange = () => (location.hash = address({ crew_id: select.value }));
    const select = h("select", { "aria-label": "Crew", onchange }, h("option", "All crews"));
    select.options[0].value = "";
    const offer = ({ crews }) => {
      const names = [...new Set([...crews, query.crew_id])].filter(Boolean);
      select.append(...names.map((crew) => h("option", { value: crew, selected: crew === query.crew_id }, crew)));
    };
    get("/health").then(offer, () => offer({ crews: [] }));
    return select;
  }

  return listing({
    title: "Jobs",
    name: "jobs",
    query,
    signal,
    filters: {
      All: {},
      ...Object.fromEntries(PHASES.map((phase) => [stateName(phase), { phase }])),
      ...Object.fromEntries(STATUSES.map((status) => [stateName(status), { status }])),
    },
    extra: crewFilter,
    lookUp: { hint: "Go to an action id", url: jobUrl },
    columns: [["Action"], ["Crew"], ["State"], ["Tokens", "number"], ["Took", "number"], ["Created", "number"]],
    keyOf: (job) => job.state_id,
    cells: (job) => [
      h("a.row.id", { href: jobUrl(job.action_id) }, job.action_id),
      [job.crew_id, job.operation !== "run" && h("span.tag", job.operation)],
      [
        jobBadge(job),
        job.uncertain_effects.length > 0 && h("span.tag.wait", `${job.uncertain_effects.length} uncertain`),
        job.attempt > 1 && h("span.tag", `attempt ${job.attempt}`),
      ],
      job.usage.total_tokens ? count(job.usage.total_tokens) : "–",
      took(job) ?? "–",
      time(job.created_at),
    ],
    nothing: ["No jobs yet", "A job shows here the moment that it is started, by POST /jobs or crewledger start."],
  });
}
