// Asking before acting, and saying afterwards what was done.

import { dropDrafts } from "../core/drafts.js";
import { html, shared, useLayoutEffect, useRef } from "../core/view.js";
import { Problem } from "./basics.js";
import { Button, useAction } from "./controls.js";

const shown = shared(null);
const message = shared(null);
const TOAST_MILLISECONDS = 6000;

/** The dialog keeps the values that it was opened with, whatever becomes of the page behind it. */
export const openDialog = (dialog) => shown.set(dialog);
addEventListener("hashchange", () => shown.set(null));

export function Dialogs() {
  // Whoever signs in next must not meet this person's dialog.
  useLayoutEffect(() => () => shown.set(null), []);
  return shown.use();
}

export function toast(text) {
  const note = { text };
  message.set(note);
  setTimeout(() => message.get() === note && message.set(null), TOAST_MILLISECONDS);
}

export function Toast() {
  const note = message.use();
  return html`<div class="toast" role="status">${note && html`<p>${note.text}</p>`}</div>`;
}

/** `act` returns what to tell the person. If it throws, the dialog stays and says why, and its `drafts` are kept. */
export function Confirm({ title, verb, danger, off, drafts, act, children }) {
  const [dialog, { busy, error, run }] = [useRef(), useAction()];
  useLayoutEffect(() => dialog.current.showModal(), []);
  function submit(event) {
    event.preventDefault();
    if (off) return;
    const element = dialog.current;
    run(async () => {
      try {
        toast(await act());
      } catch (failure) {
        if (!element.isConnected) toast(`${verb} failed: ${failure.message}`);
        throw failure;
      }
      if (drafts) dropDrafts(drafts);
      element.close();
    });
  }
  return html`
    <dialog ref=${dialog} aria-label=${title} onClose=${() => shown.set(null)}>
      <form onSubmit=${submit}>
        <h2 tabindex="-1" autofocus>${title}</h2>
        ${children}
        <div class="actions end">
          <${Button} onClick=${() => dialog.current.close()}>Back<//>
          <${Button} type="submit" kind=${danger ? "danger" : "primary"} off=${off || busy}>${verb}<//>
        </div>
        <${Problem} error=${error} />
      </form>
    </dialog>
  `;
}
