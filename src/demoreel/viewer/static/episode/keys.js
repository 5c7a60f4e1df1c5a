// The keyboard, and the list that explains it.

import { definitions, element } from "../dom.js";
import { takeEarlyKeys } from "./early-keys.js";

const LEAP = 10;
const CONTROLS = "button, summary, select, input[type=checkbox]"; // those that Space works
const TYPING = /^(.|Enter|Backspace|Escape|ArrowUp|ArrowDown)$/u;
const REPEATING = /^(Arrow|Page|[-+=]$)/;

/** Each row: what it does, and for each key its label, its names in `event.key`, and its action. */
function keyRows(commands, view) {
  const run =
    (name, ...given) =>
    (event, input) =>
      commands[name](input, ...given);
  const letter = (label, ...command) => [label, [label.toLowerCase()], run(...command)];
  const seek = (step) => view().player.seek(step);
  const move = (sign) => (event) => seek(view().player.step + sign * (event.shiftKey ? LEAP : 1));
  const scroll = (sign) => () => view().scroll(sign);
  return [
    ["Play or pause", ["Space", [" "], () => view().player.toggle()]],
    [`One step; with Shift, ${LEAP}`, ["←", ["arrowleft"], move(-1)], ["→", ["arrowright"], move(1)]],
    ["First or last step", ["Home", ["home"], () => seek(0)], ["End", ["end"], () => seek(Infinity)]],
    [
      "Zoom, as does Ctrl with the wheel",
      ["+", ["+", "="], () => view().timeline.zoom(2)],
      ["−", ["-"], () => view().timeline.zoom(0.5)],
    ],
    ["Scroll the curves", ["PgUp", ["pageup"], scroll(-1)], ["PgDn", ["pagedown"], scroll(1)]],
    ["Previous or next episode of the list", letter("P", "move", "previous"), letter("N", "move", "next")],
    ["Keep or drop; again to take it back", letter("K", "judge", "keep"), letter("D", "judge", "drop")],
    ["Trim: the first or last step to keep", letter("I", "trim", "start"), letter("O", "trim", "stop")],
    ["Success or failure", letter("S", "setSuccess", true), letter("F", "setSuccess", false)],
    ["Edit the task", letter("T", "editTask")],
    ["Label the steps up to here with a subtask, or edit the one here", letter("L", "labelSubtask")],
    ["Begin a subtask here, if not where the last one ends", letter("B", "beginSubtask")],
    ["Remove the subtask here", ["Del", ["delete", "backspace"], run("removeSubtask")]],
    ["Clear this episode's marks and labels", letter("X", "clear")],
    ["Undo; with Shift, redo", ["Z", ["z"], (event, input) => commands[event.shiftKey ? "redo" : "undo"](input)]],
    ["What the model sees", ["M", ["m"], () => view().model.toggle()]],
    ["Cancel a subtask, or dismiss a message", ["Esc", ["escape"], run("cancel")]],
  ];
}

/** Listen, and act on the keys that came before. */
export function bindKeys({ queue, editor }, commands, view) {
  const keys = keyRows(commands, view).flatMap(([, ...own]) => own);
  const actions = new Map(keys.flatMap(([, names, act]) => names.map((name) => [name, act])));
  let usesPointer = false; // Space on a control that was reached by Tab works it. After a click, it still means play.
  addEventListener("pointerdown", () => (usesPointer = true), true);
  addEventListener("keydown", ({ key }) => key === "Tab" && (usesPointer = false));

  const handle = (event) => {
    const { target } = event;
    const key = event.key.toLowerCase();
    const isShortcut = event.ctrlKey || event.metaKey || event.altKey;
    if (isShortcut && (key !== "z" || event.altKey)) return;
    if (!actions.has(key) && !(queue.isHolding && TYPING.test(event.key))) return;
    if (key === " " && !queue.isHolding && target.matches(CONTROLS) && !usesPointer) return;
    event.preventDefault();
    if (key === " " || key === "escape") target.blur(); // or Firefox would press it when the key comes up
    queue.input((input) => {
      if (editor.isOpen) return isShortcut || editor.type(event.key, input);
      if (!event.repeat || REPEATING.test(event.key)) actions.get(key)?.(event, input);
    });
  };
  addEventListener("keydown", (event) => editor.isOpen || handle(event));
  queue.hold(() => {}); // so that early keys wait as any others do, whatever they will turn out to mean
  takeEarlyKeys().forEach(handle);
}

export function keyList() {
  return definitions(keyRows().map(([text, ...keys]) => [keys.map(([label]) => element("kbd", label)), text]));
}
