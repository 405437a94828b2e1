// Starting a job from a form of its inputs.

import { asHeader, get, parseExactly, path, post } from "../core/api.js";
import { draftText, dropDrafts, saveDraft, useDraftText } from "../core/drafts.js";
import { randomSuffix } from "../core/format.js";
import { useLive } from "../core/live.js";
import { go, jobUrl, useTitle } from "../core/router.js";
import { html, useState } from "../core/view.js";
import { Notice, Pending, Problem } from "../parts/basics.js";
import { Button, Check, Field, useAction } from "../parts/controls.js";
import { toast } from "../parts/dialog.js";
import { Choice, useCrews } from "../parts/filters.js";

function parsed(text, name) {
  try {
    return parseExactly(text);
  } catch (error) {
    throw new Error(`${name} is not JSON: ${error.message}`);
  }
}

/** An input is text unless JSON is chosen for it, and an empty one is left out. */
function inputOf(names, key) {
  const more = parsed(draftText(key("more")).trim() || "{}", "“More inputs”");
  if (more?.constructor !== Object) throw new Error("“More inputs” must be a JSON object");
  const filled = names.map((name) => [name, draftText(key(`input ${name}`))]).filter(([, text]) => text);
  const typed = filled.map(([name, text]) => [
    name,
    draftText(key(`json ${name}`)) ? parsed(text, `the input ${name}`) : text,
  ]);
  return { ...more, ...Object.fromEntries(typed) };
}

function tagsOf(text) {
  const pairs = text
    .split("\n")
    .filter((line) => line.trim())
    .map((line) => /^\s*([^=]+?)\s*=\s*(.*?)\s*$/.exec(line));
  if (pairs.includes(null)) throw new Error("write each tag as name=value, on a line of its own");
  return Object.fromEntries(pairs.map((pair) => pair.slice(1)));
}

function Input({ name, required, draftKey }) {
  const asJson = Boolean(useDraftText(draftKey(`json ${name}`)));
  return html`
    <div class="input">
      <${Field} label=${required ? name : `${name} (optional)`} rows="1" required=${required}
        draft=${draftKey(`input ${name}`)} />
      <${Check} checked=${asJson} onChange=${(on) => saveDraft(draftKey(`json ${name}`), on ? "on" : "")}>
        <span class="unseen">${name} is </span>JSON
      <//>
    </div>
  `;
}

function Form({ crew }) {
  const { data, error: unknown } = useLive(() => get(path`/crews/${crew}/inputs`).catch(unlisted), crew, { every: 0 });
  // With an id of its own, a start that is sent again after a lost answer is still one job.
  const [suggested] = useState(() => `${crew.replace(/[^\w-]/g, "-")}-${randomSuffix()}`);
  const [{ busy, error, run }, key] = [useAction(), (part) => `start ${crew}\n${part}`];
  if (!data) return html`<${Pending} error=${unknown} />`;

  async function start() {
    const [action_id, at, priority] = [
      draftText(key("id")).trim() || suggested,
      draftText(key("at")),
      draftText(key("priority")),
    ];
    const options = {
      tags: tagsOf(draftText(key("tags"))),
      start_at: at ? new Date(at) : null,
      priority: Number(priority),
    };
    const body = { crew_id: crew, action_id, input: inputOf(data.inputs, key), ...options };
    await post("/jobs", body, {
      Prefer: "respond-async",
      "Idempotency-Key": asHeader(`console ${action_id.slice(0, 100)}`),
    });
    dropDrafts(key(""));
    toast(`Started ${action_id}`);
    go(jobUrl(action_id));
  }
  const more = html`<${Field} label="More inputs" hint="A JSON object." rows="2" draft=${key("more")} />`;
  return html`
    <form class="stack" onSubmit=${(event) => (event.preventDefault(), run(start))}>
      ${data.problem && html`<${Notice} tone="wait" title="Its inputs could not be listed">${data.problem}<//>`}
      ${data.inputs.map(
        (name) => html`<${Input} key=${name} name=${name} required=${data.required.includes(name)} draftKey=${key} />`,
      )}
      ${more}
      <div class="pairs">
        <${Field} label="Action id" placeholder=${suggested} maxlength="256" draft=${key("id")} />
        <${Field} label="Tags" placeholder="name=value, one a line" rows="1" draft=${key("tags")} />
        <${Field} label="Start at (optional)" type="datetime-local" draft=${key("at")} />
        <${Field} label="Priority" type="number" placeholder="0" draft=${key("priority")} />
      </div>
      <div><${Button} type="submit" kind="primary" off=${busy}>Start<//></div>
      <${Problem} error=${error} />
    </form>
  `;
}

function unlisted(error) {
  if (error.status !== 503) throw error;
  return { inputs: [], required: [], problem: error.message };
}

export function StartPage({ query }) {
  useTitle("Start a job");
  const crews = useCrews();
  const crew = query.crew_id ?? crews?.[0];
  return html`
    <div class="narrow stack">
      <a class="back" href="#/jobs">Jobs</a>
      <h1>Start a job</h1>
      ${
        crews
          ? html`<div class="panel padded stack">
            <${Choice} name="crew_id" label="Crew" value=${crew} options=${crews.map((name) => [name, name])} />
            ${crew && html`<${Form} key=${crew} crew=${crew} />`}
          </div>`
          : html`<${Pending} />`
      }
    </div>
  `;
}
