// A question from a job, with free text, named options, or both.

import { get, maySteer, path, post } from "../core/api.js";
import { draftText, saveDraft } from "../core/drafts.js";
import { html, useState } from "../core/view.js";
import { Block, Notice } from "../parts/basics.js";
import { Button, Field, useAction } from "../parts/controls.js";
import { badge } from "../parts/states.js";
import { Card, needs, useFate } from "./card.js";

async function whyClosed(actionId, requestId) {
  const job = await get(path`/jobs/${actionId}/brief`).catch((error) =>
    error.status === 404 ? null : Promise.reject(error),
  );
  if (job?.waiting_for.some(({ request_id }) => request_id === requestId)) return null;
  const stopped = !job || ["cancelled", "failed"].includes(job.status);
  return stopped ? "Its job has stopped." : "It was answered elsewhere, or its time ran out.";
}

function summary({ option, feedback }) {
  const said = feedback && `: “${feedback.length > 200 ? `${feedback.slice(0, 200)}…` : feedback}”`;
  if (option !== undefined) return `You chose ${option}${said || "."}`;
  return said ? `You answered${said}` : "You accepted it.";
}

const isCut = (text) => text?.length >= 32_000 && [...text].length >= 32_000;
const CUT = "Only the first 32,000 characters are shown. The job's timeline has the whole text.";
const HINT = "Pick an option, and this goes with it as a comment. Or send only this, and a model picks from it.";

export function QuestionCard({ item, gone }) {
  const { request_id, step, task_name, message, output, options } = item.question;
  const [{ action_id }, draft, title] = [item.job, `${request_id} feedback`, task_name || step || "Question"];
  const [[sent, setSent], { busy, error, run }] = [useState(null), useAction()];
  const fate = useFate(item, gone, () => whyClosed(action_id, request_id));
  const closed = sent !== null || Boolean(fate && !busy);

  const send = (compose) => () =>
    run(async () => {
      const typed = draftText(draft);
      const answer = compose(typed.trim() && typed);
      await post(path`/jobs/${action_id}/feedback`, { request_id, ...answer });
      setSent(answer);
      if (draftText(draft) === typed) saveDraft(draft, "");
    });
  const refuse = (reason) => {
    throw new Error(reason);
  };
  const sendText = send((feedback) => (feedback ? { feedback } : refuse("type your feedback first")));
  const choose = (option) => send((feedback) => ({ option, feedback }));
  const accept = send((feedback) =>
    feedback ? refuse("accepting would drop your text; send it, or clear it first") : { feedback },
  );

  const off = closed || busy;
  const actions = html`
    ${options?.map((option) => html`<${Button} key=${option} off=${off} onClick=${choose(option)}>${option}<//>`)}
    ${options && html`<span class="quiet">or</span>`}
    <${Button} kind=${options ? "" : "primary"} off=${off} onClick=${sendText}>Send feedback<//>
    ${!options && output !== null && html`<${Button} off=${off} onClick=${accept}>Accept as it is<//>`}
  `;
  const lost = fate && `${fate}${draftText(draft) ? " Your text was not sent, and is kept." : ""}`;
  const status = sent ? summary(sent) : closed && lost;
  const onKeyDown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && !off && sendText();
  return html`
    <${Card} item=${item} title=${title} closed=${closed} error=${error} actions=${maySteer() && actions}
      status=${status || (!maySteer() && needs("caller or operator"))}
      badge=${sent !== null ? badge("completed", "Answered") : badge(closed ? "closed" : "awaiting_feedback")}>
      <p class="prose">${message}</p>
      ${output && html`<${Block} prose text=${output} />`}
      ${[message, output].some(isCut) && html`<${Notice} tone="wait">${CUT}<//>`}
      ${
        maySteer() &&
        html`<${Field} label="Your feedback" rows="2" draft=${draft} about=${{ title, action_id }}
          readOnly=${sent !== null} hint=${options && HINT} onKeyDown=${onKeyDown} />`
      }
    <//>
  `;
}
