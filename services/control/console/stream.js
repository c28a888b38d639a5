// One stream: its state with what can be done about it, its charts, tables and conflicts.

import { command, get, poll } from "./api.js";
import { chart } from "./chart.js";
import { comparePanel } from "./compare.js";
import { conflictsTable } from "./conflicts.js";
import { h, show } from "./dom.js";
import { count, duration, nameOf, size, time } from "./format.js";
import { transactionView } from "./live.js";
import {
  badge,
  field,
  findingNotice,
  notice,
  Outcome,
  options,
  panel,
  progress,
  prose,
  quiet,
  table,
  toneOf,
  withdrawQuestion,
} from "./parts.js";

const isLacking = (/** @type {Stream} */ stream) => stream.state === "live" && !stream.complete;

/**
 * The order is taken at once, and its effect shows only when the stream has tried again.
 * @param {string} name
 * @param {number | null} sequence
 */
async function afterForcing(name, sequence) {
  for (let tries = 0; tries < 60; tries++) {
    /** @type {Status} */
    const { streams } = await get("status");
    const stream = streams.find((own) => nameOf(own) === name);
    if (stream?.blocked_sequence === sequence) return notice("bad", `Forcing has not helped: ${stream.error}`);
    if (!stream || stream.sequence >= (sequence ?? 0)) return notice("good", `Transaction ${sequence} is applied.`);
    await new Promise((resolve) => setTimeout(resolve, 500));
  }
  return notice("plain", `Transaction ${sequence} is still being applied.`);
}

/**
 * @param {Stream} stream
 * @param {Outcome} outcome
 */
function actions(stream, outcome) {
  const [name, sequence] = [nameOf(stream), stream.blocked_sequence];
  /** @type {(label: string, route: string, more?: Row, question?: string) => HTMLElement} */
  const order = (label, route, more = {}, question) => {
    const work = async () => {
      const { detail } = await command(route, { stream: name, ...more });
      if (more.force) return afterForcing(name, sequence);
      return detail && notice("plain", detail);
    };
    return outcome.button(label, work, question);
  };
  return [
    ["paused", "stopped"].includes(stream.state) && order("Resume", "resume"),
    sequence !== null && [
      stream.can_force &&
        order("Force it", "resume", { force: true, sequence }, `Force transaction ${sequence}, as the error says?`),
      order("Skip it", "skip", { sequence }, `Skip all of transaction ${sequence}? The copy will lack it.`),
    ],
    stream.state !== "paused" && order("Pause", "pause"),
    order("Load again", "load", {}, `Replace the rows of all tables of ${name} with the source's?`),
  ];
}

/**
 * @param {Stream} stream
 * @param {Outcome} outcome
 * @param {Child} blocking
 */
function standing(stream, outcome, blocking) {
  const facts = [
    ["Source", stream.source],
    ["Lag", duration(stream.lag_seconds)],
    ["Delivered", `${count(Math.max(stream.sequence - stream.skipped, 0))} of ${count(stream.routed_sequence)}`],
    ...(stream.skipped > 0 ? [["Skipped", count(stream.skipped)]] : []),
    ["Backlog", size(stream.backlog_bytes)],
    ["Position", stream.position],
    ...(stream.mailbox
      ? [
          ["Confirmed", `${count(stream.mailbox.confirmed)} of ${count(stream.mailbox.sent)} commits`],
          ["Last heard from", stream.mailbox.last_heard_at ? time(stream.mailbox.last_heard_at) : "never"],
        ]
      : []),
  ].map(([term, value]) => h("div", {}, h("dt", {}, term), h("dd", {}, value)));
  const why = stream.error ?? (stream.waiting_for && `It waits for ${stream.waiting_for}.`);
  return h(
    "section",
    { class: `verdict ${isLacking(stream) ? "warn" : toneOf(stream.state)}` },
    h("h1", { class: "row" }, nameOf(stream), badge(stream.state), isLacking(stream) && badge("incomplete")),
    h("dl", { class: "row facts" }, facts),
    h("div", {}, why && h("p", {}, prose(why)), stream.load && progress(stream.load), blocking),
    h("div", { class: "row" }, actions(stream, outcome)),
  );
}

/**
 * @param {AbortSignal} signal
 * @param {string} stream
 */
function charts(signal, stream) {
  const pictures = h("div", { class: "halves" });
  const look = async () => {
    const since = span.value;
    /** @type {{samples: Sample[]}} */
    const { samples } = await get("history", { stream, since, points: 180 }, signal);
    if (since !== span.value) return;
    if (samples.length === 0) return show(pictures, quiet("There are no samples yet."));
    /** @type {Parameters<typeof chart>[2]} */
    const stages = [
      ["capture", (sample) => sample.capture_seconds],
      ["queue", (sample) => sample.queue_seconds],
      ["apply", (sample) => sample.apply_seconds],
    ];
    const perSecond = (/** @type {number} */ value) => `${count(value)}/s`;
    show(
      pictures,
      chart("Rate", samples, [["transactions", (sample) => sample.transactions_per_second]], perSecond),
      chart("Latency", samples, stages, duration),
    );
  };
  const spans = options([
    ["3m", "3 minutes"],
    ["30m", "30 minutes"],
    ["6h", "6 hours"],
    ["24h", "24 hours"],
    ["7d", "7 days"],
  ]);
  const span = h("select", { onchange: look }, spans);
  span.value = "30m";
  poll(signal, 3000, look);
  return panel("Rate and latency", h("div", { class: "corner" }, field("The last", span)), pictures);
}

/**
 * @param {string} queue
 * @param {number} sequence
 */
async function blockingTransaction(queue, sequence) {
  /** @type {LogPage} */
  const page = await get("log", { queue, from: sequence, to: sequence, sql: true });
  return () => page.transactions.map(transactionView);
}

/** @type {Page} */
export function streamPage(signal, name) {
  const [top, tables, outcome] = [h("div", { class: "page" }), h("div"), new Outcome()];
  /** @type {Map<number | null, () => Child>} */
  let blocking = new Map();
  const details = h("div", { class: "page" });
  const comparing = new Outcome();
  let wasComplete = false;
  let known = new AbortController();
  poll(signal, 1000, async () => {
    /** @type {Status} */
    const status = await get("status", {}, signal);
    const stream = status.streams.find((own) => nameOf(own) === name);
    // A stream that is defined anew under this name uses the same numbers for other transactions.
    if (!stream || !blocking.has(stream.blocked_sequence)) blocking = new Map();
    if (!stream) {
      withdrawQuestion();
      known.abort();
      known = new AbortController();
      show(details);
      return show(top, notice("warn", `There is no stream ${name}.`));
    }
    const sequence = stream.blocked_sequence;
    if (sequence !== null && !blocking.has(sequence)) {
      const views = blocking.set(sequence, () => null);
      const failed = (/** @type {Error} */ error) => {
        setTimeout(() => views.delete(sequence), 10_000);
        return () => quiet(`The transaction cannot be shown: ${error.message}`);
      };
      blockingTransaction(name, sequence)
        .catch(failed)
        .then((view) => views.set(sequence, view));
    }
    document.title = `${name} is ${isLacking(stream) ? "incomplete" : stream.state} · Millrace`;
    // A verdict on the copy says nothing of it once it has stopped or been loaded again.
    if (wasComplete && !stream.complete && stream.state !== "live") comparing.expire();
    wasComplete = stream.complete;
    const warnings = stream.findings.map(findingNotice);
    show(top, standing(stream, outcome, blocking.get(sequence)?.()), warnings);
    const byUrgency = stream.tables.toSorted((a, b) => Number(a.state === "live") - Number(b.state === "live"));
    const rows = byUrgency.map((own) => [own.table, badge(own.state)]);
    show(tables, table(["Table", "State"], rows, "It does not know its tables yet."));
    if (!details.firstChild) {
      const shown = AbortSignal.any([signal, known.signal]);
      const halves = h("div", { class: "halves" }, panel("Tables", tables), comparePanel(name, comparing));
      show(details, charts(shown, name), halves, panel("Conflicts", conflictsTable(shown, name)));
    }
  });
  return [top, outcome.element, details];
}
