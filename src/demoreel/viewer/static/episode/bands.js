// Lanes of labelled bands, for the values that change in jumps, and the lane of findings.

import { colour } from "../canvas.js";
import { element } from "../dom.js";
import { grouped } from "../findings.js";

const HUES = [215, 150, 280, 45, 185, 330, 95];
const OFF = new Set(["False", "0", "0.0", ""]);

export function bandLanes(bands, timeline) {
  return element(
    "div.bands",
    bands.map((band) => bandLane(band, timeline)),
  );
}

function bandLane({ label, starts, texts, stop }, timeline) {
  const distinct = [...new Set(texts)].filter((text) => text !== null && !OFF.has(text));
  const hues = new Map(distinct.map((text, place) => [text, HUES[place % HUES.length]]));
  const surface = timeline.surface((context, width, height) => {
    const brief = new Set(); // drawn last and strongly, or their neighbours would hide them
    for (let run = runAt(starts, timeline.from); run < starts.length && starts[run] < timeline.to; run++) {
      const text = texts[run];
      if (text === null) continue;
      const [left, right] = [starts[run], starts[run + 1] ?? stop].map((point) => timeline.x(point, width));
      const room = Math.min(right, width) - Math.max(left, 0);
      if (room < 3 && hues.has(text)) brief.add(Math.round(left));
      context.fillStyle = hues.has(text) ? `hsl(${hues.get(text)} ${colour("band")})` : colour("wash");
      context.fillRect(Math.max(left, 0), 3, room > 4 ? room - 1 : Math.max(room, 1), height - 6);
      context.fillStyle = colour("ink");
      if (room > 24) context.fillText(fitted(context, text, room - 10), Math.max(left, 0) + 5, height / 2);
    }
    context.fillStyle = colour("accent");
    for (const x of brief) context.fillRect(Math.min(x, width - 2), 3, 2, height - 6);
  });
  return timeline.lane(label, (step) => texts[runAt(starts, step)] ?? "absent", surface);
}

export function findingLane(findings, timeline) {
  const atSteps = grouped(
    findings.filter(({ step }) => step !== null),
    ({ step }) => step,
  );
  if (!atSteps.size) return null;
  const surface = timeline.surface((context, width, height) => {
    for (const [step, here] of atSteps) {
      const x = Math.max(timeline.x(step + 0.5, width), step >= timeline.from ? 5 : -Infinity);
      const gravest = ["error", "warning"].find((name) => here.some(({ severity }) => severity === name));
      context.fillStyle = colour(gravest ?? "faint");
      context.fill(new Path2D(`M${x - 5} 6h10L${x} ${height - 6}z`));
    }
  });
  const codesAt = (step) =>
    atSteps
      .get(step)
      ?.map(({ code }) => code)
      .join(", ") ?? "";
  return element("div.bands.marked", timeline.lane("findings", codesAt, surface));
}

/** The last run that starts at or before `step`. */
function runAt(starts, step) {
  let [low, high] = [0, starts.length - 1];
  while (low < high) {
    const middle = Math.ceil((low + high) / 2);
    if (starts[middle] <= step) low = middle;
    else high = middle - 1;
  }
  return low;
}

function fitted(context, text, room) {
  const { width } = context.measureText(text);
  return width <= room ? text : `${text.slice(0, Math.max(0, Math.floor((text.length * room) / width) - 2))}…`;
}
