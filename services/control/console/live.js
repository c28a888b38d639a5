// Transactions as they pass.

import { get, poll, Refusal } from "./api.js";
import { h, show } from "./dom.js";
import { counted, nameOf, time } from "./format.js";
import { field, notice, options, panel, quiet } from "./parts.js";

const [MOST_SHOWN, MOST_LINES, LONGEST_LINE] = [40, 2000, 1000];

/** @param {Transaction} transaction */
export function transactionView({ position, sequence, committed_at, streams, changes, omitted }) {
  const to = streams.map((own) => `${nameOf(own)} as ${own.sequence}`).join(", ");
  const facts = [
    committed_at && time(committed_at),
    sequence ? `transaction ${sequence}` : to && `to ${to}`,
    `at ${position}`,
    counted(changes.length + omitted, "change"),
  ];
  const lines = changes
    .slice(0, MOST_LINES)
    .map(({ sql }) => (sql.length > LONGEST_LINE ? `${sql.slice(0, LONGEST_LINE)}…` : sql));
  const rest = changes.length + omitted - lines.length;
  if (rest > 0) lines.push(`-- and ${rest} more`);
  return h("article", {}, h("small", {}, facts.filter(Boolean).join(" · ")), h("pre", {}, lines.join("\n")));
}

/** @type {Page} */
export function livePage(signal) {
  const [list, queue, table] = [h("div", { id: "transactions" }), h("select"), h("input", { placeholder: "public.*" })];
  const frozen = h("input", { type: "checkbox" });
  let watch = new AbortController();
  const restart = () => {
    watch.abort();
    watch = new AbortController();
    show(list);
    const [own, asked] = [AbortSignal.any([signal, watch.signal]), { queue: queue.value, table: table.value.trim() }];
    /** @type {{after: string | null, shown: Transaction[]}} */
    let { after, shown } = { after: null, shown: [] };
    poll(own, 500, async () => {
      if (frozen.checked) return;
      try {
        const query = { ...asked, after, glance: true, sql: true, limit: MOST_SHOWN, wait: after && 10 };
        /** @type {LogPage} */
        const page = await get("log", query, own);
        [after, shown] = [page.next, page.transactions.toReversed().concat(shown).slice(0, MOST_SHOWN)];
        const nothing = asked.table ? "No recent transaction has changed that table." : "Nothing has passed yet.";
        if (!frozen.checked) show(list, shown.length ? shown.map(transactionView) : quiet(nothing));
      } catch (error) {
        if (!(error instanceof Refusal && error.status >= 400 && error.status < 500)) throw error;
        show(list, notice("warn", error.message));
      }
    });
  };
  [queue.onchange, table.onchange] = [restart, restart];
  poll(signal, 5000, async () => {
    /** @type {Status} */
    const { sources, streams } = await get("status", {}, signal);
    const before = queue.value;
    const ofSources = options(sources.map(({ source }) => [source, `source ${source}`]));
    show(queue, ofSources, options(streams.map((stream) => [nameOf(stream), nameOf(stream)])));
    // Options are redrawn in place, so the chosen one may have come to stand for another queue.
    if ([...queue.options].some((option) => option.value === before)) queue.value = before;
    if (!queue.value) show(list, quiet("There is no queue yet."));
    else if (queue.value !== before) restart();
  });
  const hold = h("label", { class: "tick" }, frozen, "Hold still");
  const choices = h("div", { class: "row" }, field("Queue", queue), field("Table", table), hold);
  return panel("Live", choices, quiet("Newest first. Of a busy queue, it shows only some."), list);
}
