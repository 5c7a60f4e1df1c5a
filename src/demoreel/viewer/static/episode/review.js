// Go through episodes and mark them. What the page shows is what the server has saved.
//
// Every change, undo and move takes its turn in one queue, and works out what to do only then, from what the action
// before has left. `input` is always the number of the key or click that asked for it.

import { announceMarks, getJson, latestOnly, putJson, whenMarksChange } from "../api.js";
import { neighbours } from "../listing.js";
import { counted, episodeName } from "../text.js";
import { has, UNMARKED } from "./changes.js";
import { Editor } from "./editor.js";
import { Notices } from "./notices.js";
import { Queue } from "./queue.js";

const ELSEWHERE = "Its mark was changed in another tab or program, and is now shown. Try again to change it.";

export async function loadEpisode(id) {
  const episode = await getJson("episode", { id });
  if (episode.leftOut) return episode;
  return { ...episode, ...neighbours(episode), route: `episode/${episode.position}` };
}

export class Review {
  queue = new Queue();
  notices = new Notices(this.queue);
  episode;
  /** What became of the last change of this episode. */
  outcome = "";
  editor = new Editor(this.queue);
  onLeaving = () => {};
  onEpisode = () => {};
  onMark = () => {};
  #known; // by id, the mark that this tab last had
  #unseenUntil = new Map(); // by id, the last input that came before a change from elsewhere was shown
  #done = [];
  #undone = [];

  /** `marks`: all of the dataset's, by id. */
  constructor(episode, marks) {
    this.episode = episode;
    this.#known = new Map([...Object.entries(marks), [episode.id, episode.mark]]);
    whenMarksChange(latestOnly(() => this.#refresh()));
    addEventListener("beforeunload", (event) => this.queue.waiting > 0 && event.preventDefault());
  }

  get mark() {
    return this.#known.get(this.episode.id);
  }

  /** Those of all episodes, as this tab last had them. */
  get marks() {
    return [...this.#known.values()];
  }

  get canUndo() {
    return this.#done.some((entry) => !entry.failedAt);
  }

  /** `make`: one of changes.js. */
  change(input, make) {
    this.queue.add(async () => {
      const { id } = this.episode;
      try {
        const [change, old] = [make(this.mark), this.mark];
        await this.#save(input, change);
        const partsOf = (mark) => Object.fromEntries(Object.keys(change).map((name) => [name, mark[name]]));
        if (!has(old, partsOf(this.mark))) {
          this.#done.push({ id, from: partsOf(old), to: partsOf(this.mark) });
          this.#undone = [];
        }
        this.#report("Saved");
      } catch (error) {
        this.#done.push({ failedAt: this.queue.inputs });
        this.#fail(id, "Not saved", error);
      }
    });
  }

  undo(input) {
    this.queue.hold(() => this.#takeBack(input, this.#done, this.#undone, "Undone"));
  }

  redo(input) {
    this.queue.hold(() => this.#takeBack(input, this.#undone, this.#done, "Redone"));
  }

  /** `side`: "previous" or "next". */
  move(side) {
    this.queue.hold(async () => {
      const id = this.episode[side];
      if (id === null) this.#stay(`There is no ${side} episode.`, false);
      else await this.#open(id);
    });
  }

  /** Apply the last of `entries` in reverse. If it was made on another episode, go there, so that it is seen. */
  async #takeBack(input, entries, opposite, outcome) {
    while (entries.at(-1)?.failedAt < input) entries.pop();
    const entry = entries.pop();
    if (!entry || entry.failedAt) return; // pressed before the failure showed, it was meant for the change that failed
    const { id, from, to } = entry;
    if (id !== this.episode.id && !(await this.#open(id))) return entries.push(entry);
    const notDone = `Not ${outcome.toLowerCase()}`;
    if (!has(this.mark, to)) return this.#fail(id, notDone, new Error("It has since been changed elsewhere."));
    try {
      await this.#save(input, from);
      opposite.push({ id, from: to, to: from });
      this.#report(outcome);
    } catch (error) {
      entries.push(entry);
      this.#fail(id, notDone, error);
    }
  }

  async #save(input, change) {
    const { id, route, marksFile } = this.episode;
    if (input <= this.#unseenUntil.get(id)) throw new Error(ELSEWHERE);
    const { mark, isChanged } = await putJson(`${route}/mark`, { file: marksFile, id, seen: this.mark, change });
    if (!isChanged) {
      this.#learn(id, mark);
      throw new Error(ELSEWHERE);
    }
    this.#known.set(id, mark);
    this.notices.resolve(id, input);
    announceMarks();
  }

  /** Take in a mark that this tab did not make. If it is news, keys that were pressed before must not change it. */
  #learn(id, mark) {
    if (!has(this.#known.get(id) ?? UNMARKED, mark)) this.#unseenUntil.set(id, this.queue.inputs);
    this.#known.set(id, mark);
  }

  async #open(id) {
    this.onLeaving(true);
    const episode = await loadEpisode(id).catch((error) => ({ leftOut: [error.message] }));
    this.onLeaving(false);
    if (episode.leftOut) return this.#stay(`Could not open ${episodeName(id)}. ${episode.leftOut[0]}`, true);
    this.episode = episode;
    this.#learn(id, episode.mark);
    this.notices.resolve(null, Infinity);
    this.onEpisode();
    this.#report("");
    return true;
  }

  /** The keys that came meanwhile were meant for another episode. */
  #stay(cause, isFault) {
    const keys = this.queue.discardHeld();
    if (keys) this.notices.add(null, `${cause} That leaves ${counted(keys, "later key")} without effect.`);
    else if (isFault) this.notices.add(null, cause);
    else this.#report(cause);
    return false;
  }

  /** An answer is of use only if nothing has happened here since it was asked for. */
  async #refresh() {
    for (;;) {
      // An open editor must not have the mark change behind it, or its save would erase that change unseen.
      while (this.queue.waiting || this.editor.isOpen) await Promise.all([this.queue.idle(), this.editor.closed]);
      const { added } = this.queue;
      const mark = await getJson(`${this.episode.route}/mark`).catch(() => null); // the next save will say why
      if (added !== this.queue.added) continue;
      if (mark === null || has(this.mark, mark)) return;
      this.#learn(this.episode.id, mark);
      return this.#report("Changed elsewhere");
    }
  }

  #fail(id, outcome, error) {
    this.notices.add(id, `${outcome}: ${episodeName(id)}. ${error.message}`);
    this.#report(outcome);
  }

  #report(outcome) {
    this.outcome = outcome;
    this.onMark();
  }
}
