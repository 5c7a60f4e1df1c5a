// The keyboard, and the list that explains it.

import { definitions, element, foldable } from "../dom.js";

const LEAP = 10;

/** Listen, and return the list. */
export function bindKeys({ episode, player, timeline, marking, model, open }) {
  const move = (sign) => (event) => player.seek(player.step + sign * (event.shiftKey ? LEAP : 1));
  // Each row: what it does, and for each key its label, its names in `event.key`, and its action.
  const rows = [
    ["Play or pause", ["Space", [" "], () => player.toggle()]],
    [`One step; with Shift, ${LEAP}`, ["←", ["arrowleft"], move(-1)], ["→", ["arrowright"], move(1)]],
    ["First or last step", ["Home", ["home"], () => player.seek(0)], ["End", ["end"], () => player.seek(Infinity)]],
    [
      "Zoom, as does Ctrl with the wheel",
      ["+", ["+", "="], () => timeline.zoom(2)],
      ["−", ["-"], () => timeline.zoom(0.5)],
    ],
    ["Previous or next episode", ["P", ["p"], () => open(episode.previous)], ["N", ["n"], () => open(episode.next)]],
    [
      "Keep or drop; again to take it back",
      ["K", ["k"], () => marking.judge("keep")],
      ["D", ["d"], () => marking.judge("drop")],
    ],
    [
      "Trim: the first or last step to keep",
      ["I", ["i"], () => marking.trim("start")],
      ["O", ["o"], () => marking.trim("stop")],
    ],
    ["Clear this episode's marks", ["X", ["x"], () => marking.clear()]],
    ["What the model sees", ["M", ["m"], () => model.toggle()]],
  ];
  const actions = new Map(
    rows.flatMap(([, ...keys]) => keys.flatMap(([, names, act]) => names.map((name) => [name, act]))),
  );
  addEventListener("keydown", (event) => {
    const key = event.key.toLowerCase();
    if (!actions.has(key) || event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select")) return;
    if (key === " " && event.target.matches("input[type=checkbox]")) return;
    event.preventDefault();
    if (key === " ") event.target.blur(); // or a button that was clicked before would be pressed too
    if (!event.repeat || !/^[a-z ]$/.test(key)) actions.get(key)(event);
  });
  const list = () => definitions(rows.map(([text, ...keys]) => [keys.map(([label]) => element("kbd", label)), text]));
  return foldable("Keys", list);
}
