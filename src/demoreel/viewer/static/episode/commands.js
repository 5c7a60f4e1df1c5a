// What keys and buttons can do to the episode in view. Each command gets the number of its input first.

import { grouped } from "../findings.js";
import * as changes from "./changes.js";

function commonestFirst(texts) {
  const groups = [...grouped(texts.filter(Boolean), String)];
  return groups.sort(([, one], [, other]) => other.length - one.length).map(([text]) => text);
}

/** `view()` gives the parts of the page that belong to the episode which is open now. */
export function makeCommands(review, view, recordedTasks) {
  const { queue, editor } = review;
  const step = () => view().player.step;
  /** The editor opens on the mark that earlier keys have left, and gets what has been typed meanwhile. */
  const edit = (describe) => queue.hold(() => editor.open(describe()));

  const editSubtask = ([start, stop, text], replaced) => ({
    kind: "subtask",
    text,
    earlier: commonestFirst(review.marks.flatMap(({ subtasks }) => subtasks.map((span) => span[2]))),
    steps: { start, stop, length: review.episode.length },
    removal: replaced !== null && "Remove",
    save: (input, text, start, stop) => review.change(input, changes.setSubtask([start, stop, text], replaced)),
  });

  const commands = {
    move: (input, side) => review.move(side),
    judge: (input, verdict) => review.change(input, changes.toggle("verdict", verdict)),
    trim: (input, end) => review.change(input, changes.trim(end, step())),
    trimOrUntrim: (input, end) => review.change(input, changes.trimOrUntrim(end, step())),
    clear: (input) => review.change(input, () => changes.UNMARKED),
    undo: (input) => review.undo(input),
    redo: (input) => review.redo(input),
    setSuccess: (input, success) => review.change(input, changes.toggle("success", success)),
    editTask() {
      const recorded = review.episode.task.replace(/[\r\n]+/g, " ").trim(); // as one line of text can hold it
      edit(() => ({
        kind: "task",
        text: review.mark.task ?? recorded,
        earlier: [...new Set([...commonestFirst(review.marks.map(({ task }) => task)), ...recordedTasks])],
        removal: review.mark.task !== null && "Use the recorded task",
        save: (input, text) => review.change(input, () => ({ task: text && text !== recorded ? text : null })),
      }));
    },
    beginSubtask: () => view().labels.toggleBeginning(),
    /** Label the steps since the beginning. With none, edit the subtask here, or label the steps since the last. */
    labelSubtask(input, at = null) {
      const [here, beginning] = [at ?? step(), view().labels.takeBeginning()];
      view().player.seek(step());
      edit(() => {
        const { mark } = review;
        if (beginning !== null && at === null)
          return editSubtask([Math.min(beginning, here), Math.max(beginning, here) + 1, ""], null);
        if (changes.subtaskAt(mark, here)) return editSubtask(changes.subtaskAt(mark, here), here);
        const ends = [0, mark.start ?? 0, ...mark.subtasks.map(([, stop]) => stop)];
        return editSubtask([Math.max(...ends.filter((end) => end <= here)), here + 1, ""], null);
      });
    },
    removeSubtask: (input) => review.change(input, changes.removeSubtask(step())),
    cancel(input) {
      view().labels.takeBeginning();
      review.notices.dismiss(input);
    },
    /** Make a listener that runs a command in its turn, unless the editor has opened by then. */
    click:
      (name, ...given) =>
      () =>
        queue.input((input) => editor.isOpen || commands[name](input, ...given)),
  };
  return commands;
}
