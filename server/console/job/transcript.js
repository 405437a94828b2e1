// The models' text as it arrives: one block for each call, and only the newest of a very long job.

import { get, path } from "../core/api.js";
import { useLive } from "../core/live.js";
import { html, useLayoutEffect, useRef } from "../core/view.js";
import { Section } from "../parts/basics.js";

const MOST_EVENTS = 2000;
const MOST_CALLS = 50;

async function readOn(job, held = { cursor: Math.max(0, job.event_count - MOST_EVENTS), calls: new Map() }) {
  const { events, next_cursor } = await get(path`/jobs/${job.action_id}/events`, { cursor: held.cursor });
  const calls = new Map(held.calls);
  for (const { event, data } of events) {
    for (const id of data.discard ?? []) calls.delete(id);
    if (event !== "chunk" || !data.content) continue;
    const speaker = [data.agent_role, data.task_name].filter(Boolean).join(" · ") || "Model";
    calls.set(data.call_id, { speaker, text: (calls.get(data.call_id)?.text ?? "") + data.content });
  }
  const cut = held.cut ?? held.cursor > 0;
  return { cursor: next_cursor, calls: new Map([...calls].slice(-MOST_CALLS)), cut: cut || calls.size > MOST_CALLS };
}

export function Transcript({ job }) {
  const every = job.phase === "executing" ? 500 : 0;
  const { data } = useLive((held) => readOn(job, held), job.state_id, {
    every,
    when: `${job.phase} ${job.event_count}`,
  });
  const [box, following] = [useRef(), useRef(true)];
  useLayoutEffect(() => {
    if (box.current && following.current) box.current.scrollTop = box.current.scrollHeight;
  }, [data]);
  const onScroll = ({ target }) =>
    (following.current = target.scrollHeight - target.scrollTop - target.clientHeight < 40);
  const block = ([id, { speaker, text }]) =>
    html`<div key=${id}><div class="label">${speaker}</div><p class="prose">${text}</p></div>`;
  return (
    data?.calls.size > 0 &&
    html`<${Section} title="Model text" aside=${data.cut && html`<span class="quiet">The latest only</span>`}>
      <div class="transcript stack" ref=${box} onScroll=${onScroll} tabindex="0" role="log" aria-live="off"
        aria-label="Model text">
        ${[...data.calls].map(block)}
      </div>
    <//>`
  );
}
