// Chooses the page by the address, and asks for the token when the API wants one.

import { auditPage } from "./audit.js";
import { checkPage } from "./check.js";
import { conflictsPage } from "./conflicts.js";
import { h } from "./dom.js";
import { livePage } from "./live.js";
import { overviewPage } from "./overview.js";
import { field, notice, panel, withdrawQuestion } from "./parts.js";
import { streamPage } from "./stream.js";
import { subscribePage } from "./subscribe.js";

/** @type {Map<string, Page>} */
const PAGES = new Map([
  ["stream", streamPage],
  ["live", livePage],
  ["conflicts", conflictsPage],
  ["check", checkPage],
  ["audit", auditPage],
  ["new", subscribePage],
]);

const byId = (/** @type {string} */ id) => /** @type {HTMLElement} */ (document.getElementById(id));
const main = /** @type {HTMLElement} */ (document.querySelector("main"));
let visit = new AbortController();

/**
 * @param {Page} page
 * @param {string} name
 */
function open(page, name) {
  visit.abort();
  visit = new AbortController();
  withdrawQuestion();
  document.title = "Millrace";
  main.replaceChildren(h("div", { class: "page" }, page(visit.signal, name)));
  byId("sign-out").hidden = !sessionStorage.getItem("token");
}

function route() {
  const [, page = "", ...name] = location.hash.split("/");
  if (page === "docs") {
    if (sessionStorage.getItem("token")) location.replace("docs/");
    else askForToken();
    return;
  }
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#/${page}` ? "page" : null;
  }
  open(PAGES.get(page) ?? overviewPage, name.join("/"));
}

function askForToken() {
  if (main.querySelector("#token")) return;
  const wasWrong = sessionStorage.getItem("token") !== null;
  sessionStorage.removeItem("token");
  const token = h("input", { id: "token", type: "password", required: true, pattern: "[ -~]+" });
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    sessionStorage.setItem("token", token.value.trim());
    route();
  };
  const form = h(
    "form",
    { class: "row", onsubmit },
    field("Token", token),
    h("button", { class: "primary" }, "Sign in"),
  );
  open(() => panel("Sign in", wasWrong && notice("bad", "That token is wrong."), form), "");
  token.focus();
}

/** @param {string | null} theme */
function setTheme(theme) {
  if (theme) document.documentElement.dataset.theme = theme;
}

byId("theme").onclick = () => {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (document.documentElement.dataset.theme ?? usual) === "dark" ? "light" : "dark";
  localStorage.setItem("theme", theme);
  setTheme(theme);
};
byId("sign-out").onclick = () => {
  sessionStorage.removeItem("token");
  route();
};
addEventListener("unauthorized", askForToken);
addEventListener("hashchange", () => {
  route();
  if (!main.contains(document.activeElement)) main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
setTheme(localStorage.getItem("theme"));
route();
