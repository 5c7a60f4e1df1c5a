// Small histograms: of the episodes' lengths, and of each action dimension.

import { colour, Surface } from "../canvas.js";
import { element, problem } from "../dom.js";
import { counted, numberText } from "../text.js";

const MOST_LENGTH_BINS = 40;

export function lengthHistogram(lengths) {
  const low = lengths.reduce((a, b) => Math.min(a, b));
  const high = lengths.reduce((a, b) => Math.max(a, b));
  if (low === high) return element("p.faint", `Every episode has ${counted(low, "step")}.`);
  const width = Math.ceil((high - low + 1) / MOST_LENGTH_BINS); // whole steps, or the bars would form a comb
  const counts = new Array(Math.ceil((high - low + 1) / width)).fill(0);
  for (const length of lengths) counts[Math.floor((length - low) / width)] += 1;
  return histogram({ label: "steps", low, high, counts });
}

export function actionHistograms(fields) {
  if (!fields.length) return element("p.faint", "No field is named as an action.");
  return fields.map((field) => [
    element("h3", field.key),
    field.problem ? problem(field.problem) : null,
    element("div.histograms", field.dimensions.map(histogram)),
  ]);
}

function histogram({ label, low, high, counts }) {
  const caption = element("figcaption", { title: label }, label);
  if (low === high) {
    const only = low === null ? "no finite value" : `always ${numberText(low)}`;
    return element("figure.histogram", caption, element("p.faint.constant", only));
  }
  const most = Math.max(...counts);
  const surface = new Surface((context, width, height) => {
    const pitch = width / counts.length;
    const gap = pitch > 5 ? 1 : 0;
    context.fillStyle = colour("accent");
    counts.forEach((count, bin) => {
      const bar = count && Math.max(1.5, (height * count) / most); // a lone outlier still shows
      const [left, right] = [bin, bin + 1].map((edge) => Math.round(edge * pitch));
      context.fillRect(left, height - bar, right - left - gap, bar);
    });
  });
  const ends = element(
    "div.ends.faint",
    [low, high].map((end) => element("span", numberText(end))),
  );
  return element("figure.histogram", caption, surface.canvas, ends);
}
