// What a person has typed and not yet sent. It outlasts Back, a reload, a closed tab and the end of its question.

import { me } from "./api.js";
import { shared } from "./view.js";

const KEPT_MILLISECONDS = 7 * 24 * 3600 * 1000;

/** By full key. The copy in memory keeps a draft that the browser has no room to store. */
const drafts = shared({});
const prefix = () => `crewledger-draft\n${me()?.name}\n${me()?.mark}\n`;

function readStored() {
  const found = Object.fromEntries(Object.entries(drafts.get()).filter(([, draft]) => draft.unstored));
  for (const [name, stored] of Object.entries(localStorage)) {
    if (!name.startsWith("crewledger-draft\n")) continue;
    const draft = JSON.parse(stored);
    if (Date.now() - draft.at < KEPT_MILLISECONDS) found[name] ??= draft;
    else localStorage.removeItem(name);
  }
  drafts.set(found);
}
readStored();
addEventListener("storage", readStored);

/** A draft that is `about` a job, as `{title, action_id}`, is listed once its field is no longer shown. */
export function saveDraft(key, text, about) {
  const name = prefix() + key;
  const { [name]: _, ...others } = drafts.get();
  const draft = { key, text, about, at: Date.now() };
  drafts.set(text ? { ...others, [name]: draft } : others);
  try {
    if (text) localStorage.setItem(name, JSON.stringify(draft));
    else localStorage.removeItem(name);
  } catch (error) {
    if (error.name !== "QuotaExceededError") throw error;
    draft.unstored = true;
  }
}

const mine = (all) => Object.entries(all).flatMap(([name, draft]) => (name.startsWith(prefix()) ? [draft] : []));

export const draftText = (key) => drafts.get()[prefix() + key]?.text ?? "";
export const useDraftText = (key) => drafts.use()[prefix() + key]?.text ?? "";
export const useDrafts = () => mine(drafts.use());

/** Drop every draft whose key begins so. */
export function dropDrafts(start = "") {
  for (const { key } of mine(drafts.get())) if (key.startsWith(start)) saveDraft(key, "");
}
