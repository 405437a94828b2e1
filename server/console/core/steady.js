// Lists that keep their order and their rows while someone is using them.

import { useLayoutEffect, useRedraw, useRef } from "./view.js";

const inUse = (element) =>
  // A finger gives no notice of where it will land.
  matchMedia("(hover: none)").matches ||
  Boolean(document.querySelector("dialog[open]")) ||
  Boolean(element?.matches(":hover") || element?.querySelector(":focus"));

/**
 * The `rows` to draw for `items`, each as `{key, item, gone}`. While the element that has `ref` is in use, or `hold`
 * is set, no row moves: one that has left is marked `gone`, and new ones are only counted in `waiting`, except that
 * they are added at the end while there is `room`. The list catches up `linger` milliseconds after its last use, or
 * on `settle()`.
 */
export function useSteady(items, keyOf, { hold = false, room = 0, linger = 0 } = {}) {
  const [ref, redraw] = [useRef(), useRedraw()];
  const memory = useRef({ shown: new Map(), calmSince: 0 }).current;
  const latest = new Map(items.map((item) => [keyOf(item), item]));
  const inStep = () => [...memory.shown.keys()].join("\n") === [...latest.keys()].join("\n");

  const busy = hold || inUse(ref.current);
  if (busy || !memory.behind) memory.calmSince = Date.now();
  if (!memory.shown.size || (!busy && Date.now() - memory.calmSince >= linger)) memory.shown = new Map(latest);
  for (const [key, item] of latest) if (memory.shown.has(key) || memory.shown.size < room) memory.shown.set(key, item);
  memory.behind = !inStep();

  useLayoutEffect(() => {
    const timer = memory.behind && setTimeout(redraw, 500);
    return () => clearTimeout(timer);
  });

  return {
    ref,
    rows: [...memory.shown].map(([key, item]) => ({ key, item, gone: !latest.has(key) })),
    waiting: [...latest.keys()].filter((key) => !memory.shown.has(key)).length,
    behind: memory.behind,
    settle() {
      memory.shown = new Map();
      redraw();
    },
  };
}
