// Conflicts, and how each was settled.

import { get, poll } from "./api.js";
import { h, show } from "./dom.js";
import { count, time, values } from "./format.js";
import { badge, linkTo, panel, quiet, table } from "./parts.js";

const MOST_SHOWN = 200;
const LONGEST_ROW = 300;

/** @type {Record<string, string>} */
const KINDS = {
  row_exists: "the row exists",
  row_missing: "the row is missing",
  row_changed: "another member has changed the row",
  unique_clash: "another row has its unique value",
  parent_missing: "another member has taken its parent away",
};

/**
 * The rows of a conflict between members, the winner's first.
 * @param {Conflict} own
 */
function sides({ incoming_wins, incoming, local, other_rows }) {
  if (incoming_wins === undefined) return null;
  const side = (/** @type {boolean} */ wins, /** @type {Row | null | undefined} */ row) => {
    const text = row ? values(row) : "deleted";
    const shown = text.length > LONGEST_ROW ? `${text.slice(0, LONGEST_ROW)}…` : text;
    return h("div", {}, h("small", {}, `${wins ? "Won" : "Lost"}: ${shown}`));
  };
  const met = [local, ...(other_rows ?? [])].map((row) => side(!incoming_wins, row));
  return incoming_wins ? [side(true, incoming), met] : [met, side(false, incoming)];
}

/**
 * @param {AbortSignal} signal
 * @param {string} stream All if it is empty.
 */
export function conflictsTable(signal, stream) {
  const element = h("div");
  const row = (/** @type {Conflict} */ own) => [
    time(own.recorded_at),
    linkTo(own),
    own.reason ? "From the site" : String(own.sequence),
    own.table ? [`${own.op} in ${own.table}: ${own.reason ?? KINDS[own.kind ?? ""]}`, sides(own)] : "All of it",
    values(own.key),
    badge(own.resolution),
  ];
  poll(signal, 3000, async () => {
    /** @type {{conflicts: Conflict[], total: number}} */
    const { conflicts, total } = await get("conflicts", { stream, limit: MOST_SHOWN }, signal);
    const headings = ["Time", "Stream", "Transaction", "Conflict", "Key", "Resolution"];
    const more = total > conflicts.length && quiet(`These are the newest ${conflicts.length} of ${count(total)}.`);
    show(element, table(headings, conflicts.toReversed().map(row), "There are no conflicts."), more);
  });
  return element;
}

/** @type {Page} */
export const conflictsPage = (signal) => panel("Conflicts", conflictsTable(signal, ""));
