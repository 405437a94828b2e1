// Preact and htm, as the rest of the console uses them. A value in a template becomes text, never markup.

import { useLayoutEffect, useReducer } from "../vendor/hooks.js";
import htm from "../vendor/htm.js";
import { h } from "../vendor/preact.js";

export * from "../vendor/hooks.js";
export { createContext, render } from "../vendor/preact.js";
export const html = htm.bind(h);

export const useRedraw = () => useReducer((count) => count + 1, 0)[1];

/** A value that several components show. `use()` reads it, and draws the component again when it is set. */
export function shared(value) {
  const readers = new Set();
  return {
    get: () => value,
    set(next) {
      value = next;
      readers.forEach((redraw) => redraw());
    },
    use() {
      const redraw = useRedraw();
      useLayoutEffect(() => {
        readers.add(redraw);
        return () => readers.delete(redraw);
      }, []);
      return value;
    },
  };
}
