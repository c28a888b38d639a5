// Calls to the REST API. The token lives as long as the browser's tab.

export class Refusal extends Error {
  /**
   * @param {number} status 0 if nothing has answered.
   * @param {string} detail
   */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** @returns {Record<string, string>} */
export function authorization() {
  const token = sessionStorage.getItem("token");
  return token ? { Authorization: `Bearer ${token}` } : {};
}

/**
 * Numbers beyond 2^53, such as large keys, keep their digits.
 * @param {string} _key
 * @param {unknown} value
 * @param {{source?: string}} [context]
 */
function exact(_key, value, context) {
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isRounded ? (context?.source ?? value) : value;
}

/** The control service serves the console's files without asking its store. */
async function whySilent() {
  const probe = fetch("./", { method: "HEAD", cache: "no-store", signal: AbortSignal.timeout(2000) });
  return probe.then(
    () => "Millrace runs, but its store does not answer in time. For `mirror`, the store is in the target database.",
    () => "Millrace does not answer. Check that its control service runs.",
  );
}

/**
 * @template T
 * @param {string} route
 * @param {RequestInit & {headers?: Record<string, string>}} options
 * @returns {Promise<Tagged<T>>}
 */
async function call(route, options) {
  const headers = { ...authorization(), From: "console", "Content-Type": "application/json", ...options.headers };
  const reply = await fetch(`v1/${route}`, { ...options, headers, cache: "no-store" }).catch(async () => {
    throw new Refusal(0, await whySilent());
  });
  const text = await reply.text();
  if (reply.ok) return { body: JSON.parse(text, exact), tag: reply.headers.get("ETag") };
  if (reply.status === 401) dispatchEvent(new Event("unauthorized"));
  const isProblem = reply.headers.get("Content-Type") === "application/problem+json";
  throw new Refusal(reply.status, isProblem ? JSON.parse(text).detail : `The server answers ${reply.status}.`);
}

/**
 * @template T
 * @param {string} route
 * @param {Record<string, string | number | boolean | null | undefined>} query Empty values are left out.
 * @param {AbortSignal} [signal]
 * @returns {Promise<T>}
 */
export async function get(route, query = {}, signal) {
  const given = Object.entries(query).flatMap(([key, value]) => (value ? [[key, String(value)]] : []));
  const limits = [AbortSignal.timeout(route === "status" ? 5000 : 120_000), ...(signal ? [signal] : [])];
  return (await call(`${route}?${new URLSearchParams(given)}`, { signal: AbortSignal.any(limits) })).body;
}

/**
 * One definition as it is stored now.
 * @template T
 * @param {string} collection
 * @param {string} name
 * @returns {Promise<Tagged<T>>}
 */
export function getDefinition(collection, name) {
  return call(`${collection}/${name}`, { signal: AbortSignal.timeout(120_000) });
}

/**
 * @template T
 * @param {string} route
 * @param {unknown} body
 * @param {Record<string, string>} headers
 * @returns {Promise<T>}
 */
export async function post(route, body, headers = {}) {
  return (await call(route, { method: "POST", body: JSON.stringify(body), headers })).body;
}

/**
 * Runs a command to its end.
 * @param {string} name
 * @param {Row} body
 * @returns {Promise<Job>}
 */
export async function command(name, body) {
  /** @type {Job} */
  let job = await post(name, body);
  while (job.state === "running") job = await get(`jobs/${job.id}`, { wait: 10 });
  if (job.state !== "done") throw new Refusal(409, job.detail ?? `It has ${job.state}.`);
  return job;
}

/**
 * Repeats `look` until the page is left. While it fails, the page says that what it shows is old.
 * @param {AbortSignal} signal
 * @param {number} pause In milliseconds.
 * @param {() => Promise<void>} look
 */
export async function poll(signal, pause, look) {
  const notice = /** @type {HTMLElement} */ (document.getElementById("offline"));
  let hasFailed = false;
  signal.addEventListener("abort", () => {
    notice.hidden = true;
  });
  while (!signal.aborted) {
    try {
      await look();
      notice.hidden ||= hasFailed;
      if (hasFailed && document.title.startsWith("The state is not known")) document.title = "Millrace";
      hasFailed = false;
    } catch (error) {
      if (signal.aborted) return;
      notice.textContent = `${error instanceof Error ? error.message : error} What is shown may be out of date.`;
      [notice.hidden, hasFailed] = [false, true];
      document.title = "The state is not known · Millrace";
    }
    await new Promise((resolve) => setTimeout(resolve, document.hidden ? Math.max(pause, 10_000) : pause));
  }
}
