// Diff and repair.

import { command } from "./api.js";
import { h } from "./dom.js";
import { counted, time, values } from "./format.js";
import { findingNotice, notice, panel, quiet, table } from "./parts.js";

const MOST_SHOWN = 200;
/** @type {Record<string, string>} */
const FLAWS = { insert: "missing", update: "changed", delete: "extra" };

/** @param {Job} job */
function rowDifferences({ total = 0, differences = [] }) {
  const rows = differences
    .slice(0, MOST_SHOWN)
    .map((own) => [own.table, values(own.key), FLAWS[own.op], values(own.source), values(own.destination)]);
  const more = total > rows.length && quiet(`These are the first ${rows.length}.`);
  return total > 0 && [table(["Table", "Key", "Row is", "At the source", "At the destination"], rows, ""), more];
}

/**
 * All that keeps the copy from being equal, other than the rows that were listed.
 * @param {Job} job
 */
function otherDifferences({ schema = [], not_compared = [], unmended = [] }) {
  return [
    ...schema.slice(0, MOST_SHOWN).map((own) => `${own.object}: ${own.difference}`),
    ...unmended.map((own) => `Rows of ${own.table} still differ, since the destination computes other values.`),
    ...not_compared.map((own) => `Not compared: ${own.table}. ${own.reason}`),
  ].map((text) => notice("warn", text));
}

/** @param {Job} job */
function diffVerdict({ total = 0, schema = [], not_compared = [] }) {
  const found = [total > 0 && counted(total, "row"), schema.length > 0 && counted(schema.length, "object")];
  if (found.some(Boolean)) return notice("warn", `Differences in ${found.filter(Boolean).join(" and ")}.`);
  if (not_compared.length > 0) return notice("warn", "Not everything was compared. The rest has no differences.");
  return notice("good", "Source and destination are equal.");
}

/** @param {Job} job */
function repairVerdict(job) {
  const objects = job.mended?.length ? ` and ${counted(job.mended.length, "object")}` : "";
  const mended = `Repaired ${counted(job.total ?? 0, "row")}${objects}.`;
  return otherDifferences(job).length ? notice("warn", `${mended} The following remains.`) : notice("good", mended);
}

/**
 * @param {string} stream
 * @param {import("./parts.js").Outcome} outcome
 */
export function comparePanel(stream, outcome) {
  /** @type {(route: string, verdict: (job: Job) => Child) => () => Promise<Child>} */
  const run = (route, verdict) => async () => {
    const job = await command(route, { stream });
    const details = [otherDifferences(job), rowDifferences(job), job.findings?.map(findingNotice)];
    return [verdict(job), details, quiet(`As of ${time(Date.now())}.`)];
  };
  const question = `Change what differs from the source at the destination of ${stream}?`;
  const buttons = h(
    "div",
    { class: "row" },
    outcome.button("Diff", run("diff", diffVerdict)),
    outcome.button("Repair", run("repair", repairVerdict), question),
  );
  return panel("Diff and repair", quiet("Both read all tables at both ends."), buttons, outcome.element);
}
