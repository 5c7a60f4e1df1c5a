// Lanes of labelled bands, for the values that change in jumps, and the lane of findings.

import { colour } from "../canvas.js";
import { element } from "../dom.js";

const HUES = [215, 150, 280, 45, 185, 330, 95];
const TONES = ["warning", "error"];
const OFF = new Set(["False", "0", "0.0", ""]);

export const hueOf = (place) => HUES[place % HUES.length];

export function bandLanes(bands, timeline) {
  return element(
    "div.bands",
    bands.map((band) => bandLane(band, timeline)),
  );
}

function bandLane({ label, starts, texts, stop }, timeline) {
  const distinct = [...new Set(texts)].filter((text) => text !== null && !OFF.has(text));
  const hues = new Map(distinct.map((text, place) => [text, hueOf(place)]));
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
  const value = timeline.value((step) => texts[runAt(starts, step)] ?? "absent");
  const lane = timeline.lane(label, value, surface);
  lane.dataset.field = label;
  return lane;
}

/** A triangle at each finding's first step, and a line under any further ones. */
export function findingLane(findings, timeline) {
  const placed = findings
    .filter(({ step }) => step !== null)
    .map((finding) => ({ ...finding, stop: finding.stop ?? finding.step + 1 }))
    .sort((one, other) => TONES.indexOf(one.severity) - TONES.indexOf(other.severity)); // the gravest on top
  if (!placed.length) return null;
  const surface = timeline.surface((context, width, height) => {
    for (const { step, stop, severity } of placed) {
      const x = Math.max(timeline.x(step + 0.5, width), step >= timeline.from ? 5 : -Infinity);
      context.fillStyle = colour(TONES.includes(severity) ? severity : "faint");
      context.fill(new Path2D(`M${x - 5} 6h10L${x} ${height - 6}z`));
      const [left, right] = [step, stop].map((point) => timeline.x(point, width));
      if (stop > step + 1) context.fillRect(left, height - 7, right - left, 3);
    }
  });
  const codesAt = (at) => new Set(placed.filter(({ step, stop }) => step <= at && at < stop).map(({ code }) => code));
  const value = timeline.value((step) => [...codesAt(step)].join(", "));
  return element("div.bands.marked", timeline.lane("findings", value, surface));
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
