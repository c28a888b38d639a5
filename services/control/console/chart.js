// Stacked bars over time.

import { h } from "./dom.js";
import { time } from "./format.js";

const [WIDTH, HEIGHT] = [600, 150];

/**
 * The next of 1, 2, 5, 10, 20 and so on.
 * @param {number} value
 */
function rounded(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return ([1, 2, 5].find((step) => step * power >= value) ?? 10) * power;
}

/**
 * @param {string} title
 * @param {Sample[]} samples
 * @param {[string, (sample: Sample) => number | null][]} series From the bottom up.
 * @param {(value: number) => string} say
 */
export function chart(title, samples, series, say) {
  const ends = samples.map((sample) => Date.parse(sample.at));
  const [from, to] = [ends[0] - samples[0].seconds * 1000, ends[ends.length - 1]];
  const total = (/** @type {Sample} */ sample) => series.reduce((sum, [, read]) => sum + (read(sample) ?? 0), 0);
  const top = rounded(Math.max(...samples.map(total)) || 1);
  const words = (/** @type {Sample} */ sample) => series.map(([name, read]) => `${name} ${say(read(sample) ?? 0)}`);
  const bars = samples.map((sample, index) => {
    const width = ((sample.seconds * 1000) / (to - from)) * WIDTH;
    const x = ((ends[index] - from) / (to - from)) * WIDTH - width;
    let y = HEIGHT;
    const parts = series.map(([, read], layer) => {
      const height = ((read(sample) ?? 0) / top) * HEIGHT;
      y -= height;
      return h("rect", { class: `series${layer}`, x, y, width: width * 0.88, height });
    });
    return h("g", {}, h("title", {}, `${time(sample.at)}: ${words(sample).join(", ")}`), parts);
  });
  const grid = [0, HEIGHT / 2, HEIGHT].map((y) => h("line", { x1: 0, x2: WIDTH, y1: y, y2: y }));
  const latest = samples.findLast((sample) => series[0][1](sample) !== null);
  const isCurrent = latest === samples.at(-1) && Date.now() - to < 3000 * (latest?.seconds ?? 0) + 10_000;
  const legend = latest && [
    !isCurrent && h("small", {}, `last at ${time(latest.at)}:`),
    words(latest).map((text, layer) => h("span", { class: `key series${layer}` }, text)),
  ];
  const picture = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": title };
  const scale = [top, top / 2, 0].map((value) => h("span", {}, value ? say(value) : "0"));
  return h(
    "figure",
    { class: "chart" },
    h("figcaption", { class: "row" }, h("strong", {}, title), legend),
    h("div", { class: "scale" }, scale),
    h("svg", picture, grid, bars),
    h("div", { class: "row spread times" }, h("span", {}, time(from)), h("span", {}, time(to))),
  );
}
