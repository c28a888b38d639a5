// The form that makes a subscription: it tries both ends, lists the tables, and shows what will change.

import { get, getDefinition, post, Refusal } from "./api.js";
import { h } from "./dom.js";
import { counted } from "./format.js";
import { field, notice, Outcome, options, panel, quiet } from "./parts.js";

/** @param {string} id */
const nameInput = (id) =>
  h("input", { id, required: true, pattern: "[A-Za-z0-9_\\-]{1,63}", title: "Letters, digits, _ and -" });

/**
 * What the form says of one end at one moment.
 * @typedef {object} Chosen
 * @property {"source" | "destination"} kind
 * @property {string} name
 * @property {Connection} [added] Its definition, if it is a new one.
 */

/**
 * An end that is defined already, as a review has found it.
 * @typedef {Chosen & {found: Tagged<Connection>}} Used
 */

/** @type {(end: Chosen) => Promise<Tagged<Connection>>} */
const stored = ({ kind, name }) => getDefinition(`${kind}s`, name);

/** A source or a destination: one that is defined, or a new one. */
class End {
  outcome = new Outcome();

  /**
   * @param {"source" | "destination"} kind
   * @param {string[]} defined
   * @param {string} examples
   * @param {() => void} [redirected] Called at once, and whenever it comes to point somewhere else.
   */
  constructor(kind, defined, examples, redirected) {
    this.kind = kind;
    const known = options(defined.map((name) => [name, name]));
    this.choice = h("select", { id: `${kind}-choice` }, known, options([["", `a new ${kind}`]]));
    this.name = nameInput(`${kind}-name`);
    this.url = h("input", { id: `${kind}-url`, required: true, autocomplete: "off", spellcheck: "false" });
    this.topic = h("input", { id: `${kind}-topic` });
    const [url, topic] = [field("URL", this.url), field("Topic", this.topic)];
    url.classList.add("wide");
    const fields = h("div", { class: "row" }, field("Name", this.name), url, topic);
    const fresh = h("fieldset", {}, fields, quiet(examples));
    const adapt = () => {
      fresh.hidden = fresh.disabled = this.choice.value !== "";
      topic.hidden = !this.url.value.trim().startsWith("kafka:");
      this.outcome.clear();
      redirected?.();
    };
    [this.choice.onchange, this.url.oninput, this.topic.oninput] = [adapt, adapt, adapt];
    adapt();
    this.fields = [known.length > 0 && field("Use", this.choice), fresh];
  }

  /** @returns {Chosen} */
  chosen() {
    const kind = this.kind;
    if (this.choice.value) return { kind, name: this.choice.value };
    const [name, url] = [this.name.value.trim(), this.url.value.trim()];
    if (!name || !url) throw new Error(`Give the ${kind} a name and a URL.`);
    return { kind, name, added: url.startsWith("kafka:") ? { url, topic: this.topic.value.trim() } : { url } };
  }

  /** @param {(tables: string[]) => string} passed Says so. */
  testButton(passed) {
    const test = async (/** @type {AbortSignal} */ cleared) => {
      const end = this.chosen();
      const definition = end.added ?? (await stored(end)).body;
      /** @type {{findings: string[], tables: string[]}} */
      const { findings, tables } = await post("probe", { name: end.name, [end.kind]: definition });
      if (cleared.aborted) return null;
      return findings.length ? findings.map((finding) => notice("bad", finding)) : notice("good", passed(tables));
    };
    return [h("div", {}, this.outcome.button(`Test the ${this.kind}`, test)), this.outcome.element];
  }
}

class TableChoice {
  all = h("input", { type: "checkbox", id: "all-tables", checked: true });
  list = h("div", { class: "tables" });
  fields = [h("label", { class: "tick" }, this.all, "Every table, now and later"), this.list];

  withdraw() {
    this.list.replaceChildren(quiet("Test the source to list its tables."));
  }

  /**
   * What is ticked stays so, because it may have been reviewed.
   * @param {string[]} tables
   */
  offer(tables) {
    const ticked = new Set(this.ticked());
    const onchange = () => {
      this.all.checked = false;
    };
    const box = (/** @type {string} */ value) =>
      h("input", { type: "checkbox", value, checked: ticked.has(value), onchange });
    const boxes = [...new Set([...tables, ...ticked])]
      .sort()
      .map((table) => h("label", { class: "tick" }, box(table), table));
    this.list.replaceChildren(h("div", {}, boxes));
    this.all.onchange = () => {
      for (const own of this.list.querySelectorAll("input")) own.checked &&= !this.all.checked;
    };
  }

  ticked() {
    return [...this.list.querySelectorAll("input")].filter((box) => box.checked).map((box) => box.value);
  }

  chosen() {
    const tables = this.ticked();
    if (!this.all.checked && tables.length === 0) throw new Error("Choose at least one table, or every table.");
    return this.all.checked ? undefined : tables;
  }
}

/**
 * Adds definitions, and never replaces one.
 * @param {string} route
 * @param {Definitions} definitions
 * @returns {Promise<Defined>}
 */
function defineNew(route, definitions) {
  return post(route, definitions, { "If-None-Match": "*" }).catch((error) => {
    if (!(error instanceof Refusal && error.status === 412)) throw error;
    throw new Error(`A name is taken (${error.message}). Nothing was stored; choose another name and review again.`);
  });
}

/** @param {Used} end */
async function checkUnchanged(end) {
  const now = await stored(end).catch((error) => {
    if (!(error instanceof Refusal && error.status === 404)) throw error;
  });
  if (JSON.stringify(now) === JSON.stringify(end.found)) return;
  const what = `The ${end.kind} ${end.name} has been ${now ? "changed" : "removed"} since the review.`;
  throw new Error(`${what} Nothing was stored; review again.`);
}

/**
 * @param {Defined} defined
 * @param {Used[]} used
 */
function preview({ changes, source_changes, findings, notes }, used) {
  const steps = [
    ...used.map(({ kind, name, found }) => `use the ${kind} ${name} at ${found.body.url}`),
    ...changes.map((change) => `define the ${change.kind} ${change.name}`),
    ...source_changes,
  ];
  const items = steps.map((step) => h("li", {}, step));
  return [h("p", {}, "Millrace will:"), h("ul", {}, items), findings.concat(notes).map((text) => notice("warn", text))];
}

/**
 * Finds out what this subscription would do. Returns that, and the means to create just this one.
 * @param {string} name
 * @param {Chosen} source
 * @param {Chosen} destination
 * @param {string[] | undefined} tables
 */
async function review(name, source, destination, tables) {
  const ifNew = (/** @type {Chosen} */ end) => (end.added ? { [end.name]: end.added } : {});
  const definitions = {
    sources: ifNew(source),
    destinations: ifNew(destination),
    subscriptions: { [name]: { source: source.name, destinations: [destination.name], tables } },
  };
  // They are read before the dry run, so that a change during it is noticed too.
  const defined = [source, destination].filter((end) => !end.added);
  const used = await Promise.all(defined.map(async (end) => ({ ...end, found: await stored(end) })));
  const steps = preview(await defineNew("define?dry_run=true", definitions), used);
  const create = async () => {
    await Promise.all(used.map(checkUnchanged));
    await defineNew("define", definitions);
  };
  return { steps, create, stream: `${name}/${destination.name}` };
}

/**
 * @param {Definitions} definitions
 * @param {AbortSignal} signal
 */
function form({ sources = {}, destinations = {} }, signal) {
  const [tables, name, outcome] = [new TableChoice(), nameInput("subscription-name"), new Outcome()];
  const source = new End(
    "source",
    Object.keys(sources),
    // biome-ignore lint/suspicious/noTemplateCurlyInString: it is Millrace's own way to name a secret
    "postgres://user:password@host/database; a password may be ${secret:NAME}",
    () => tables.withdraw(),
  );
  const destination = new End(
    "destination",
    Object.keys(destinations),
    "postgres://, mysql://, sqlite:NAME.db, kafka:// or file:NAME",
  );
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    outcome.run("Examining both ends", async () => {
      const reviewed = await review(name.value, source.chosen(), destination.chosen(), tables.chosen());
      const create = async () => {
        // An edit could not call it back any more, and would hide how it has gone.
        fields.disabled = true;
        await reviewed.create().finally(() => {
          fields.disabled = false;
        });
        if (!signal.aborted) location.hash = `#/stream/${reviewed.stream}`;
        return null;
      };
      return [reviewed.steps, h("div", {}, outcome.button("Create the subscription", create))];
    });
  };
  const listed = (/** @type {string[]} */ found) => {
    tables.offer(found);
    return `It can be captured, and has ${counted(found.length, "table")}.`;
  };
  const naming = h("div", { class: "row" }, field("Name", name), h("button", { class: "primary" }, "Review"));
  const fields = h(
    "fieldset",
    {},
    panel("1. Source", source.fields, source.testButton(listed)),
    panel("2. Tables", tables.fields),
    panel(
      "3. Destination",
      destination.fields,
      destination.testButton(() => "Nothing stands in the way."),
    ),
    panel("4. Subscription", naming, outcome.element),
  );
  // Any edit voids the review, whether it is shown or under way.
  return h("form", { onsubmit, oninput: () => outcome.clear() }, fields);
}

/** @type {Page} */
export function subscribePage(signal) {
  const page = h("div");
  get("export", {}, signal).then(
    (definitions) => page.append(form(definitions, signal)),
    (error) => page.append(notice("bad", error.message)),
  );
  return page;
}
