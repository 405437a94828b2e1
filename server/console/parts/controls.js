// Buttons that act once, and fields that keep what was typed in them.

import { saveDraft, useDraftText } from "../core/drafts.js";
import { createContext, html, useContext, useId, useLayoutEffect, useRef, useState } from "../core/view.js";

/** How long buttons take no click after they have appeared or moved by themselves. */
const ARMING_MILLISECONDS = 600;
const Armed = createContext(true);

/** A click that was meant for whatever was here a moment ago must not reach the buttons inside. */
export function Arriving({ place, children }) {
  const [armedAt, setArmedAt] = useState(null);
  useLayoutEffect(() => {
    const timer = setTimeout(() => setArmedAt({ place }), ARMING_MILLISECONDS);
    return () => clearTimeout(timer);
  }, [place]);
  return html`<${Armed.Provider} value=${armedAt !== null && armedAt.place === place}>${children}<//>`;
}

/** A button that is `off` keeps its place and the focus, which a disabled one would drop. */
export function Button({ kind = "", off, onClick, type = "button", children, ...rest }) {
  const inert = !useContext(Armed) || Boolean(off);
  const click = (event) => (inert ? event.preventDefault() : onClick?.(event));
  return html`
    <button class="${kind} ${off ? "off" : ""}" type=${type} aria-disabled=${inert} onClick=${click} ...${rest}>
      ${children}
    </button>
  `;
}

/** `run(work)` does nothing while earlier work is in flight. Its error stays until the next try. */
export function useAction() {
  const [state, setState] = useState({ busy: false, error: null });
  const running = useRef(false);
  async function run(work) {
    if (running.current) return;
    running.current = true;
    setState({ busy: true, error: null });
    let error = null;
    try {
      await work();
    } catch (caught) {
      error = caught;
    }
    running.current = false;
    setState({ busy: false, error });
  }
  return { ...state, run };
}

/** A text field whose value is the draft with this key. */
export function Field({ label, hint, draft, about, rows, ...rest }) {
  const [value, id] = [useDraftText(draft), useId()];
  const onInput = (event) => saveDraft(draft, event.target.value, about);
  const shared = { id, value, onInput, autocomplete: "off", "aria-describedby": hint && `${id}-hint`, ...rest };
  return html`
    <div class="field">
      <label for=${id}>${label}</label>
      ${rows ? html`<textarea rows=${rows} ...${shared} />` : html`<input ...${shared} />`}
      ${hint && html`<small id="${id}-hint">${hint}</small>`}
    </div>
  `;
}

/** `options` are pairs of a value and its text. A value that is not among them is still shown as chosen. */
export function Select({ label, value = "", options, onChange }) {
  const id = useId();
  const all = options.some(([known]) => known === value) ? options : [...options, [value, value]];
  return html`
    <div class="field">
      <label for=${id}>${label}</label>
      <select id=${id} value=${value} onChange=${(event) => onChange(event.target.value)}>
        ${all.map(([each, text]) => html`<option key=${each} value=${each}>${text}</option>`)}
      </select>
    </div>
  `;
}

export const Check = ({ checked, onChange, children }) => html`
  <label class="check">
    <input type="checkbox" checked=${checked} onChange=${(event) => onChange(event.target.checked)} />
    <span>${children}</span>
  </label>
`;
