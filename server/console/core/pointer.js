// Two rules for every page: a double click acts once, and the control that someone is at stays where it is.

const CONTROLS = "a, button, summary, label, input, textarea, select";

/** A page that has just been opened is read from its top, whatever lies under the pointer while its parts come in. */
const LOADING_MILLISECONDS = 700;

function swallow(event) {
  event.preventDefault();
  event.stopPropagation();
}

/** The second click would land on whatever the first one has put in its place, such as the button of a dialog. */
function actOnce() {
  const options = { capture: true };
  addEventListener("click", (e) => e.detail > 1 && e.target.closest("a, button, summary") && swallow(e), options);
  addEventListener(
    "keydown",
    (e) => e.repeat && e.key === "Enter" && !e.target.matches("textarea") && swallow(e),
    options,
  );
}

/** When the page grows or shrinks above the control under the pointer, or else the focused one, scroll to match. */
function holdInPlace() {
  let [pointer, anchor, gap, arrived] = [null, null, 0, 0];
  const main = () => document.querySelector("main");
  const onScreen = (node) => node.getBoundingClientRect().bottom > 0 && node.getBoundingClientRect().top < innerHeight;

  function choose() {
    const candidates = [pointer && document.elementFromPoint(...pointer), document.activeElement];
    const node = candidates.map((at) => at?.closest(CONTROLS)).find((at) => at?.closest("main") && onScreen(at));
    const settled = Date.now() - arrived > LOADING_MILLISECONDS;
    anchor = node && settled ? { node, scrollY, top: node.getBoundingClientRect().top + scrollY } : null;
    // The browser's own anchoring would correct for the same change a second time.
    document.documentElement.style.overflowAnchor = anchor ? "none" : "";
  }

  function restore() {
    const moved = anchor?.node.isConnected ? anchor.node.getBoundingClientRect().top + scrollY - anchor.top : 0;
    if (Math.abs(moved) >= 1 || (anchor?.node.isConnected && scrollY < anchor.scrollY && atEnd())) {
      // Where there is no room to scroll, the page is given some at its top or its end.
      const wanted = anchor.scrollY + moved - gap;
      gap = Math.max(0, -wanted);
      Object.assign(main().style, { marginTop: `${gap}px`, minHeight: `${Math.max(0, wanted) + innerHeight}px` });
      scrollTo(scrollX, Math.max(0, wanted));
    }
    choose();
  }
  const atEnd = () => scrollY + innerHeight >= document.documentElement.scrollHeight - 1;

  function release() {
    [pointer, anchor, gap, arrived] = [null, null, 0, Date.now()];
    if (main()) Object.assign(main().style, { marginTop: "", minHeight: "" });
  }

  const point = (at) => {
    pointer = at;
    choose();
  };
  addEventListener("pointermove", (event) => point([event.clientX, event.clientY]));
  addEventListener("pointerdown", (event) => point([event.clientX, event.clientY]));
  addEventListener("keydown", () => point(null));
  document.documentElement.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && point(null));
  for (const name of ["scroll", "focusin", "resize"]) addEventListener(name, choose, { capture: true });
  addEventListener("hashchange", release);
  new MutationObserver(restore).observe(document.body, { subtree: true, childList: true, characterData: true });
}

export function steadyThePointer() {
  actOnce();
  holdInPlace();
}
