// The findings of `check`.

import { get } from "./api.js";
import { h } from "./dom.js";
import { time } from "./format.js";
import { findingNotice, notice, Outcome, panel, quiet } from "./parts.js";

/** @type {Page} */
export function checkPage(signal) {
  const outcome = new Outcome();
  const check = async () => {
    /** @type {{findings: Finding[]}} */
    const { findings } = await get("check", {}, signal);
    const shown = findings.length ? findings.map(findingNotice) : notice("good", "There are no findings.");
    return [shown, quiet(`As of ${time(Date.now())}.`)];
  };
  outcome.run("Checking", check);
  const purpose = quiet("Compares the definitions with the real databases and queues.");
  return panel("Check", purpose, outcome.element, h("div", {}, outcome.button("Check again", check)));
}
