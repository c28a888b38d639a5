// Whether all is well, what to do if not, and what flows where.

import { get, poll } from "./api.js";
import { h, show } from "./dom.js";
import { count, counted, duration, nameOf, size } from "./format.js";
import { badge, linkTo, panel, progress, prose, toneOf } from "./parts.js";

/** @param {Status} status */
function verdict({ streams, alerts, removing }) {
  const toned = (/** @type {string} */ tone) => streams.filter((stream) => toneOf(stream.state) === tone).length;
  const some = (/** @type {number} */ number) => `${number} of ${counted(streams.length, "stream")}`;
  if (streams.length === 0 && removing.length === 0) return ["plain", "Nothing is replicated yet"];
  if (toned("bad")) return ["bad", `${some(toned("bad"))} ${toned("bad") === 1 ? "needs" : "need"} you`];
  if (toned("warn")) return ["warn", `${some(toned("warn"))} not delivering`];
  if (alerts.some(isThreshold)) return ["warn", `${counted(alerts.filter(isThreshold).length, "alert")} to look at`];
  if (removing.length) return ["warn", `${counted(removing.length, "removal")} not finished`];
  if (toned("busy")) return ["busy", `${some(toned("busy"))} starting or loading`];
  const warnings = streams.flatMap((stream) => stream.warnings).length;
  const lacking = streams.filter((stream) => !stream.complete).length;
  if (lacking) return ["warn", `${some(lacking)} with an incomplete copy`];
  if (warnings) return ["warn", `${counted(streams.length, "stream")} live, with ${counted(warnings, "warning")}`];
  return ["good", `All is well: ${counted(streams.length, "stream")} live`];
}

/**
 * A stopped stream speaks for itself.
 * @param {{alert: string}} alert
 */
const isThreshold = (alert) => alert.alert !== "stopped";

/** @param {Status} status */
function concerns({ streams, alerts, removing }) {
  const gravity = (/** @type {Stream} */ stream) => (toneOf(stream.state) === "bad" ? 0 : 1);
  const ofStreams = streams
    .toSorted((one, other) => gravity(one) - gravity(other))
    .map((stream) => {
      const paused = stream.state === "paused" && "Changes collect in its queue until it is resumed.";
      const why = stream.error ?? (paused || (stream.waiting_for && `It waits for ${stream.waiting_for}.`));
      return why && h("li", {}, linkTo(stream), " ", badge(stream.state), " ", prose(why));
    });
  const warned = (/** @type {Stream} */ stream) =>
    stream.warnings.slice(-3).map((warning) => h("li", {}, linkTo(stream), ": ", prose(warning)));
  const others = [
    ...removing.map((line) => `Removing ${line}`),
    ...alerts.filter(isThreshold).map((alert) => alert.message),
  ];
  return [ofStreams, others.map((text) => h("li", {}, prose(text))), streams.map(warned)];
}

/**
 * @param {Stream} stream
 * @param {Definitions} definitions
 */
function destinationNode(stream, definitions) {
  const figures = [
    `lag ${duration(stream.lag_seconds)}`,
    `transaction ${count(stream.sequence)}`,
    stream.backlog_bytes > 0 && `backlog ${size(stream.backlog_bytes)}`,
    stream.warnings.length > 0 && counted(stream.warnings.length, "warning"),
  ];
  const members = definitions.peer_groups?.[stream.subscription]?.members;
  const member = members?.find((name) => stream.destination === `${stream.source}-${name}`);
  const end = member ? definitions.sources?.[member] : definitions.destinations?.[stream.destination];
  const node = h(
    "a",
    { class: `node ${toneOf(stream.state)}`, href: `#/stream/${nameOf(stream)}` },
    h("span", { class: "row spread" }, h("strong", {}, member ?? stream.destination), badge(stream.state)),
    h("small", {}, end?.url),
    h("span", {}, figures.filter(Boolean).join(" · ")),
    stream.load && progress(stream.load),
  );
  return h("li", {}, node);
}

/**
 * @param {Status} status
 * @param {Definitions} definitions
 */
function topology({ sources, streams }, definitions) {
  const branch = (/** @type {Child} */ label, /** @type {Child} */ twigs) =>
    h("li", {}, h("div", { class: "node" }, label), h("ul", {}, twigs));
  const sort = (/** @type {string} */ name) => {
    const group = definitions.peer_groups?.[name];
    return group ? `peer group, ${group.winner ?? "latest"} wins` : "subscription";
  };
  const sourceBranch = (/** @type {Status["sources"][0]} */ { source, held_log_bytes }) => {
    const own = streams.filter((stream) => stream.source === source);
    const subscriptions = [...Map.groupBy(own, (stream) => stream.subscription)].map(([name, ends]) =>
      branch(
        [h("strong", {}, name), h("small", {}, `${sort(name)}, ${counted(ends[0].tables.length, "table")}`)],
        ends.map((stream) => destinationNode(stream, definitions)),
      ),
    );
    const held = held_log_bytes !== null && h("span", {}, `retains ${size(held_log_bytes)} of WAL`);
    return branch([h("strong", {}, source), h("small", {}, definitions.sources?.[source]?.url), held], subscriptions);
  };
  return h("ul", { class: "topology" }, sources.map(sourceBranch));
}

/** @type {Page} */
export function overviewPage(signal) {
  const page = h("div", { class: "page" });
  poll(signal, 1000, async () => {
    /** @type {[Status, Definitions]} */
    const [status, definitions] = await Promise.all([get("status", {}, signal), get("export", {}, signal)]).catch(
      (error) => {
        const unknown = h("section", { class: "verdict bad" }, h("h1", {}, "The state is not known"));
        if (page.firstChild) page.firstChild.replaceWith(unknown);
        throw error;
      },
    );
    const [tone, headline] = verdict(status);
    document.title = `${headline} · Millrace`;
    const first = status.streams.length === 0 && h("li", {}, h("a", { href: "#/new" }, "Make a subscription"));
    show(
      page,
      h("section", { class: `verdict ${tone}` }, h("h1", {}, headline), h("ul", {}, concerns(status), first)),
      status.streams.length > 0 && panel("Topology", topology(status, definitions)),
    );
  });
  return page;
}
