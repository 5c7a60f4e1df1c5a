// What each action does to a mark. All return a function from the mark to the parts of it that change.

import { whole } from "../text.js";

export const UNMARKED = { verdict: null, start: null, stop: null, task: null, success: null, subtasks: [] };

/** Whether `mark` has these values, in whichever parts they name. */
export const has = (mark, parts) =>
  Object.entries(parts).every(([name, value]) => JSON.stringify(mark[name]) === JSON.stringify(value));

/** The same value again takes it back. */
export const toggle = (name, value) => (mark) => ({ [name]: mark[name] === value ? null : value });

/** Make `step` the first or the last that is kept. On that step again, take it back. */
export const trim = (end, step) => (mark) => {
  const change = toggle(end, end === "stop" ? step + 1 : step)(mark);
  const { start, stop } = { ...mark, ...change };
  if (start === null || stop === null || start < stop) return change;
  const other = end === "stop" ? "start" : "end";
  const cause = `It would end at step ${whole(stop - 1)}, before it starts at step ${whole(start)}.`;
  throw new Error(`${cause} Move or remove the ${other} first.`);
};

/** A button that is lit goes out when it is clicked, wherever the cursor is. */
export const trimOrUntrim = (end, step) => (mark) => (mark[end] === null ? trim(end, step)(mark) : { [end]: null });

export const subtaskAt = ({ subtasks }, step) => subtasks.find(([start, stop]) => start <= step && step < stop);

export const removeSubtask = (step) => (mark) => ({
  subtasks: mark.subtasks.filter((span) => span !== subtaskAt(mark, step)),
});

/** Label some steps, in place of the subtask at the step `replaced`. Others give up the steps that this one covers. */
export const setSubtask = ([start, stop, text], replaced) => (mark) => {
  const others = replaced === null ? mark.subtasks : removeSubtask(replaced)(mark).subtasks;
  const before = others.map(([from, to, own]) => [from, Math.min(to, start), own]);
  const after = others.map(([from, to, own]) => [Math.max(from, stop), to, own]);
  return { subtasks: [...before, [start, stop, text], ...after].filter(([from, to, own]) => from < to && own) };
};
