// Numbers, times and values as words.

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1).replace(/[.?!]?$/, (end) => end || ".");
export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const words = (name) => name.replaceAll("_", " ");
export const fullTime = (moment) => new Date(moment).toLocaleString([], { dateStyle: "medium", timeStyle: "long" });

export function money(dollars) {
  if (dollars > 0 && dollars < 0.0001) return "< $0.0001";
  const digits = dollars && dollars < 1 ? { maximumSignificantDigits: 2 } : {};
  return dollars.toLocaleString("en", { style: "currency", currency: "USD", ...digits });
}

export function duration(seconds) {
  if (seconds < 1) return `${Math.round(Math.max(seconds, 0) * 1000)} ms`;
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
  if (seconds < 86400) return `${Math.floor(seconds / 3600)} h ${Math.floor((seconds % 3600) / 60)} min`;
  return `${Math.floor(seconds / 86400)} d ${Math.floor((seconds % 86400) / 3600)} h`;
}

/** Rounds towards now, so that a deadline never looks further off than it is. */
export function relative(moment, now) {
  const seconds = (new Date(moment) - now) / 1000;
  const span = Math.abs(seconds);
  if (seconds < 1 && span < 5) return "just now";
  const [unit, size] =
    span >= 172800 ? ["d", 86400] : span >= 7200 ? ["h", 3600] : span >= 120 ? ["min", 60] : ["s", 1];
  const text = `${Math.floor(span / size)} ${unit}`;
  return seconds > 0 ? `in ${text}` : `${text} ago`;
}

export const took = (job) =>
  job.finished_at && duration((Date.parse(job.finished_at) - Date.parse(job.started_at ?? job.created_at)) / 1000);

const escaped = (text) => text.replace(/[^]/g, (unit) => `\\u${unit.charCodeAt().toString(16).padStart(4, "0")}`);

/** A value as JSON. Characters that cannot be seen, or that reorder their neighbours, are spelled out. */
export const json = (value, indent = 2) =>
  JSON.stringify(value ?? null, null, indent).replace(/(?![ \n])[\p{C}\p{Z}\p{DI}]/gu, escaped);

/** A few random characters, for an id that the person may replace. */
export const randomSuffix = () =>
  Array.from(crypto.getRandomValues(new Uint8Array(4)), (byte) => byte.toString(16).padStart(2, "0")).join("");
