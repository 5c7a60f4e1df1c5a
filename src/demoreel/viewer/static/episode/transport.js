// Play, scrub, and choose the speed and the zoom.

import { element } from "../dom.js";
import { whole } from "../text.js";
import { choose, chosen } from "./choices.js";
import { ASSUMED_FPS } from "./player.js";

const SPEEDS = [0.25, 0.5, 1, 2, 4];

export function transport(episode, player, timeline) {
  const hasClock = episode.times !== null || episode.fps !== null;
  const last = episode.length - 1;
  const play = element("button.play", { title: "Play or pause (Space)", onclick: () => player.toggle() });
  const [place, time] = [new Text(), new Text()];
  const scrubber = element("input.scrubber", { type: "range", min: 0, max: last, ariaLabel: "Step" });
  // With the same margins as the axis, it stays in line with the cursor.
  timeline.onMargins = (before, after) => Object.assign(scrubber, { min: -before, max: last + after });
  scrubber.oninput = () => player.seek(scrubber.valueAsNumber);
  player.speed = chosen("speed", 1);
  const speed = element(
    "select",
    { ariaLabel: "Speed" },
    SPEEDS.map((value) => element("option", { value, selected: value === player.speed }, `${value}×`)),
  );
  speed.onchange = () => {
    player.speed = Number(speed.value);
    choose("speed", player.speed);
  };
  player.onPlaying((isPlaying) => {
    play.classList.toggle("playing", isPlaying);
    play.ariaLabel = isPlaying ? "Pause" : "Play";
  });
  player.onStep((step) => {
    scrubber.value = step;
    place.data = `step ${whole(step)} / ${whole(last)}`;
    if (hasClock) time.data = ` · ${player.timeOf(step).toFixed(2)} s`;
  });
  const zoom = (sign, label, factor) =>
    element("button", { ariaLabel: label, title: label, onclick: () => timeline.zoom(factor) }, sign);
  const assumed = element(
    "span.badge.warning",
    { title: "No rate is recorded. If you know it, give --fps." },
    `${ASSUMED_FPS} fps assumed`,
  );
  return element(
    "div.transport",
    element(
      "div.tools",
      play,
      element("span.place", place, element("span.time.faint", time)),
      !hasClock && assumed,
      speed,
      zoom("−", "Zoom out (-)", 0.5),
      zoom("+", "Zoom in (+)", 2),
    ),
    scrubber,
  );
}
