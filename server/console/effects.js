// Did that payment go out?

import { get, keepFresh, path } from "./api.js";
import { receiptCard } from "./cards.js";
import { badge, empty, errorSlot, h, show, stateName, time } from "./dom.js";
import { listing } from "./listing.js";

const STATUSES = ["uncertain", "pending", "applied", "not_applied"];

export const receiptUrl = (id) => `#/effects/${encodeURIComponent(id)}`;

export const effectsPage = (query, signal) =>
  listing({
    title: "Effects",
    name: "receipts",
    query,
    signal,
    filters: { All: {}, ...Object.fromEntries(STATUSES.map((status) => [stateName(status), { status }])) },
    lookUp: { hint: "Go to an operation or receipt id", url: receiptUrl },
    columns: [["Effect"], ["Outcome"], ["Payload", "clipped"], ["Operation id", "clipped"], ["When", "number"]],
    keyOf: (receipt) => receipt.receipt_id,
    cells: (receipt) => [
      h("a.row.id", { href: receiptUrl(receipt.receipt_id) }, receipt.name || "effect"),
      badge(receipt.status),
      h("code", receipt.payload === null ? "–" : JSON.stringify(receipt.payload).slice(0, 200)),
      h("code.quiet", receipt.operation_id),
      time(receipt.updated_at),
    ],
    nothing: ["No effects yet", "Each tool call or declared effect gets a receipt here before it is performed."],
  });

export function receiptPage(id, signal) {
  const [errors, setError] = errorSlot();
  const place = h("");
  async function refresh() {
    try {
      show(place, await get(path`/receipts/${id}`), receiptCard);
    } catch (error) {
      if (error.status !== 404) throw error;
      show(place, id, () => h(".panel", empty("No such receipt", `The ledger has no effect with the id “${id}”.`)));
    }
  }
  keepFresh(refresh, setError, signal);
  return [h("a.back", { href: "#/effects" }, "Effects"), h(".heading", h("h1", "Receipt")), errors, place];
}
