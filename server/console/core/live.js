// Keeping what a page shows up to date, and knowing when it is not.

import { changes, now } from "./api.js";
import { shared, useLayoutEffect, useRef, useState } from "./view.js";

/** A read that takes longer than this marks the page as out of date. A frozen server refuses nothing. */
const PATIENCE_MILLISECONDS = 4000;
const RETRY_MILLISECONDS = 2000;

/** Null while every view is up to date. Otherwise `since` when one has not been, and the `reason`. */
export const staleness = shared(null);
const behind = new Map();

function report(reader, trouble) {
  if (trouble) behind.set(reader, trouble);
  else if (!behind.delete(reader)) return;
  staleness.set([...behind.values()].sort((a, b) => a.since - b.since)[0] ?? null);
}

/**
 * Call `load(previous)` now, `every` so many milliseconds while the tab shows, and after each change from this tab.
 * With `every: 0` it is called until it has answered. A new `key` starts afresh; a new `when` only reads again.
 */
export function useLive(load, key, { every = 2000, when } = {}) {
  const [state, setState] = useState({});
  const latest = useRef({}).current;
  Object.assign(latest, { load, every });

  useLayoutEffect(() => {
    const stop = new AbortController();
    let data, timer, busy, again;
    let since = now();
    async function read() {
      clearTimeout(timer);
      again = false;
      busy = true;
      const silence = { since, reason: "the server is not answering" };
      timer = setTimeout(() => report(stop, behind.get(stop) ?? silence), PATIENCE_MILLISECONDS);
      let error = null;
      try {
        data = await latest.load(data);
        since = now();
      } catch (caught) {
        error = caught;
        if (!("status" in caught)) reportError(caught);
      }
      clearTimeout(timer);
      busy = false;
      if (stop.signal.aborted) return;
      const outage = error && !(error.status >= 400 && error.status < 500);
      report(stop, outage && { since, reason: error.message });
      // A refusal replaces what was shown. After an outage that stays, under the warning.
      if (error && !outage) data = undefined;
      setState({ key, data, error: data === undefined ? error : null });
      const pause = again ? 100 : outage ? RETRY_MILLISECONDS : latest.every;
      if (pause) timer = setTimeout(() => document.hidden || read(), pause);
    }
    latest.read = () => (busy ? (again = true) : read());
    const repeat = () => (latest.every || behind.has(stop)) && !document.hidden && latest.read();
    changes.addEventListener("changed", repeat, { signal: stop.signal });
    document.addEventListener("visibilitychange", repeat, { signal: stop.signal });
    latest.when = when;
    read();
    return () => {
      stop.abort();
      clearTimeout(timer);
      report(stop, null);
    };
  }, [key]);

  useLayoutEffect(() => {
    if (latest.when !== when) latest.read();
    latest.when = when;
  }, [when]);

  return state.key === key ? state : {};
}
