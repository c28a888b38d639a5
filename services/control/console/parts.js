// What several pages are made of.

import { h, show } from "./dom.js";
import { count, duration, nameOf } from "./format.js";

/** @type {Record<string, string>} */
const TONES = {
  live: "good",
  loading: "busy",
  starting: "busy",
  retrying: "warn",
  paused: "warn",
  incomplete: "warn",
  stopped: "bad",
  lost: "bad",
};

/** @param {string} state */
export const toneOf = (state) => TONES[state] ?? "plain";

/** @param {string} state */
export const badge = (state) => h("span", { class: `badge ${toneOf(state)}` }, state);

/** @param {{subscription: string, destination: string}} stream */
export const linkTo = (stream) => h("a", { href: `#/stream/${nameOf(stream)}` }, nameOf(stream));

/**
 * Millrace's messages put commands in backticks.
 * @param {string} text
 */
export const prose = (text) =>
  text.split(/`(millrace [^`]*)`/).map((part, at) => (at % 2 ? h("code", {}, part) : part));

/**
 * @param {string} tone
 * @param {string} text
 */
export const notice = (tone, text) => h("p", { class: `notice ${tone}` }, prose(text));

const SEVERITIES = { note: "plain", warning: "warn", error: "bad" };

/** @param {Finding} finding */
export const findingNotice = ({ severity, code, message }) =>
  h("p", { class: `notice ${SEVERITIES[severity]}` }, prose(message), " ", h("small", {}, `[${code}]`));

/** @param {string} text */
export const quiet = (text) => h("p", { class: "quiet" }, text);

/**
 * @param {string} title
 * @param {...Child} children
 */
export const panel = (title, ...children) => h("section", { class: "panel" }, h("h2", {}, title), children);

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
export const field = (label, control) => h("label", { class: "field" }, h("span", {}, label), control);

/** @param {[string, string][]} choices Each value with its text. */
export const options = (choices) => choices.map(([value, text]) => h("option", { value }, text));

/**
 * @param {string[]} headings
 * @param {Child[][]} rows
 * @param {string} whenEmpty
 */
export function table(headings, rows, whenEmpty) {
  if (rows.length === 0) return quiet(whenEmpty);
  const head = headings.map((heading) => h("th", { scope: "col" }, heading));
  const cells = (/** @type {Child[]} */ row) => row.map((cell, at) => h("td", { "data-heading": headings[at] }, cell));
  const body = rows.map((row) => h("tr", {}, cells(row)));
  const whole = h("table", {}, h("thead", {}, h("tr", {}, head)), h("tbody", {}, body));
  return h("div", { class: "scroll", tabindex: 0 }, whole);
}

/** @param {LoadProgress} load */
export function progress(load) {
  const left = load.seconds_left === null ? "" : `, ${duration(load.seconds_left)} left`;
  const rows = `${count(load.rows)} of about ${count(load.estimated_rows)} rows`;
  return h(
    "div",
    { class: "progress" },
    h("progress", { max: Math.max(load.estimated_rows, load.rows, 1), value: load.rows, "aria-label": "Load" }),
    `${load.step}: ${load.tables_done} of ${load.tables} tables, ${rows}${left}`,
  );
}

/**
 * @param {string} question
 * @param {string} yes
 * @returns {Promise<boolean>}
 */
function confirmed(question, yes) {
  const dialog = h("dialog", { "aria-label": yes }, h("p", {}, question));
  const answer = (/** @type {string} */ value, /** @type {string} */ text) =>
    h("button", { class: value, onclick: () => dialog.close(value) }, text);
  dialog.append(h("div", { class: "row" }, answer("no", "Cancel"), answer("primary", yes)));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "primary");
    };
  });
}

/** Cancels an open question, for when what it asks about is no longer shown. */
export function withdrawQuestion() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close("no");
}

/** Where a page's buttons say how their work is going. One piece of work runs at a time. */
export class Outcome {
  element = h("div", { role: "status" });
  /** @type {AbortController | null} */
  #running = null;

  /**
   * @param {string} doing
   * @param {(cleared: AbortSignal) => Promise<Child>} work Returns what to show.
   */
  async run(doing, work) {
    if (this.#running) return this.element.append(notice("warn", `${doing}: not done. Try again once that has ended.`));
    this.#running = new AbortController();
    const cleared = this.#running.signal;
    show(this.element, notice("busy", `${doing}…`));
    const failed = (/** @type {Error} */ error) => notice("bad", error.message);
    const result = await work(cleared).catch(failed);
    if (cleared.aborted) return;
    show(this.element, result);
    this.#running = null;
  }

  /** Takes away a result that no longer holds. Work that is under way goes on. */
  expire() {
    if (!this.#running) show(this.element);
  }

  /** Takes away what is shown. Work that is under way will show nothing, and holds up no other. */
  clear() {
    this.#running?.abort();
    this.#running = null;
    show(this.element);
  }

  /**
   * @param {string} label
   * @param {(cleared: AbortSignal) => Promise<Child>} work
   * @param {string} [question] Asked first, for what cannot be undone.
   */
  button(label, work, question) {
    const onclick = async () => {
      if (!question || this.#running || (await confirmed(question, label))) await this.run(label, work);
    };
    return h("button", { type: "button", onclick }, label);
  }
}
