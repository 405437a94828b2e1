// A list of cards, and the drafts whose cards are no longer in it.

import { saveDraft, useDrafts } from "../core/drafts.js";
import { useSteady } from "../core/steady.js";
import { html } from "../core/view.js";
import { Block, Section, jobLink, time } from "../parts/basics.js";
import { Arriving, Button } from "../parts/controls.js";
import { Confirm, openDialog } from "../parts/dialog.js";
import { ApprovalCard } from "./approval.js";
import { QuestionCard } from "./question.js";
import { EffectCard, ReviewCard, UndoCard } from "./stopped.js";

export const PAGE_SIZE = 25;
/** Long enough to read what became of a card. */
const LINGER_MILLISECONDS = 15_000;
const CARDS = {
  approvals: ApprovalCard,
  questions: QuestionCard,
  effects: EffectCard,
  reviews: ReviewCard,
  undos: UndoCard,
};

/** These are about a job as a whole, which its own page says at the top. */
export const isAboutJob = ({ section }) => section === "reviews" || section === "undos";

// A job that stops again is a new matter, and gets a new card.
const keyOf = (item) => (isAboutJob(item) ? `${item.section} ${item.key} ${item.job.attempt}` : item.key);

export const useCards = (items) => useSteady(items, keyOf, { room: PAGE_SIZE, linger: LINGER_MILLISECONDS });

export const Cards = ({ rows }) =>
  rows.map(
    ({ key, item, gone }, index) => html`
      <${Arriving} key=${key} place=${index}><${CARDS[item.section]} item=${item} gone=${gone} /><//>
    `,
  );

function discard({ key, text }) {
  const act = () => (saveDraft(key, ""), "Discarded the draft");
  openDialog(
    html`<${Confirm} title="Discard this draft?" verb="Discard" danger act=${act}><${Block} prose text=${text} /><//>`,
  );
}

/** Those of one job, or of all. */
export function UnsentDrafts({ rows, actionId }) {
  const hasCard = ({ key }) => rows.some(({ item }) => key.startsWith(`${item.key} `));
  const drafts = useDrafts().filter((d) => d.about && !hasCard(d) && (!actionId || d.about.action_id === actionId));
  const one = (draft) => html`
    <li key=${draft.key} class="stack tight">
      <p class="about"><strong>${draft.about.title}</strong>${jobLink(draft.about.action_id)}${time(draft.at)}</p>
      <${Block} prose text=${draft.text} />
      <div><${Button} kind="small" onClick=${() => discard(draft)}>Discard<//></div>
    </li>
  `;
  return (
    drafts.length > 0 && html`<${Section} title="Your unsent drafts"><ul class="lines">${drafts.map(one)}</ul><//>`
  );
}
