// Saying whether an effect happened and what it returned, or correcting what was said.

import { parseExactly, path, post } from "../core/api.js";
import { draftText, saveDraft, useDraftText } from "../core/drafts.js";
import { json } from "../core/format.js";
import { html, useState } from "../core/view.js";
import { Block } from "../parts/basics.js";
import { Button, Field, Select } from "../parts/controls.js";
import { Confirm, openDialog } from "../parts/dialog.js";

const FORMS = [
  ["text", "Text, exactly as typed"],
  ["json", "JSON"],
  ["none", "Nothing (None)"],
];

/** Text stays text unless JSON or nothing is chosen. */
function valueOf(form, text) {
  if (form !== "json") return form === "text" ? text : null;
  try {
    return parseExactly(text);
  } catch (error) {
    throw new Error(`that is not JSON: ${error.message}`);
  }
}

function typeName(schema) {
  if (schema?.anyOf) return schema.anyOf.map(typeName).join(" or ");
  return { string: "text", null: "nothing" }[schema?.type] ?? schema?.title ?? schema?.type;
}

function Resolve({ receipt, outcome: first, correct }) {
  const { receipt_id, name, action_id, payload, result_schema } = receipt;
  const [outcome, setOutcome] = useState(first);
  const [key, about] = [(part) => `${receipt_id} ${part}`, { title: name, action_id }];
  const usual = result_schema?.type === "null" ? "none" : "text";
  const [form, text] = [useDraftText(key("form")) || usual, useDraftText(key("result"))];
  const happened = outcome === "applied";
  async function act() {
    const body = { outcome, note: draftText(key("note")).trim() || null, ...(correct && { correct }) };
    const result = happened ? { result: valueOf(form, text) } : {};
    await post(path`/receipts/${receipt_id}/resolve`, { ...body, ...result });
    return `${correct ? "Corrected" : "Resolved"} ${name}`;
  }
  const title = correct ? `Correct the resolution of ${name}` : `${name} ${happened ? "happened" : "did not happen"}`;
  const expected = typeName(result_schema);
  const stored = form === "json" ? "Read as JSON." : `Stored as ${json(valueOf(form, text)).slice(0, 80)}.`;
  return html`
    <${Confirm} title=${title} verb=${correct ? "Correct" : "Resolve"} drafts=${key("")} act=${act}>
      <${Block} label="Payload" value=${payload} />
      ${correct && receipt.status === "applied" && html`<${Block} label="Result until now" value=${receipt.result} />`}
      ${
        correct &&
        html`<${Select} label="Outcome" value=${outcome} onChange=${setOutcome}
        options=${[
          ["applied", "It happened"],
          ["not_applied", "It did not happen"],
        ]} />`
      }
      <p>
        ${happened ? "It is never performed again. A resume gets this result." : "A resume may perform it, so be sure."}
      </p>
      ${
        happened &&
        html`<${Select} label="Kind of result" value=${form} options=${FORMS}
          onChange=${(v) => saveDraft(key("form"), v)} />
        <${Field} label="What it returned" rows="2" draft=${key("result")} about=${about} disabled=${form === "none"}
          hint="${expected ? `The function returns ${expected}. ` : ""}${stored}" />`
      }
      <${Field} label="Note (optional)" rows="2" maxlength="2048" draft=${key("note")} about=${about} />
    <//>
  `;
}

export function ResolveButtons({ receipt }) {
  const open = (outcome, correct) => () =>
    openDialog(html`<${Resolve} receipt=${receipt} outcome=${outcome} correct=${correct} />`);
  const off = receipt.status !== "uncertain";
  return html`
    <${Button} off=${off} onClick=${open("applied")}>It happened<//>
    <${Button} off=${off} onClick=${open("not_applied")}>It did not happen<//>
    <${Button} off=${!off || !receipt.resolved_by} onClick=${open(receipt.status, true)}>Correct<//>
  `;
}

/** What is known of an effect, in a sentence. */
export function finding({ status, resolved_by, undone, note }) {
  if (status === "uncertain") return "This may or may not have happened. Check the outside system, then say which.";
  if (status === "pending") return "This is being performed now.";
  const fact = status === "applied" ? `happened${undone ? ", and has been undone" : ""}` : "did not happen";
  return resolved_by ? `${resolved_by} found that this ${fact}${note ? `: “${note}”` : "."}` : `This ${fact}.`;
}
