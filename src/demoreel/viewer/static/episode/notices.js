// What could not be done. It stays in sight on later episodes, since a quick reviewer has moved on by then.

import { element, problem } from "../dom.js";

export class Notices {
  element = element("div.notices");
  /** How many there have been. */
  count = 0;
  #queue;
  #shown = new Map(); // by the id of their episode, or null

  constructor(queue) {
    this.#queue = queue;
  }

  add(id, text) {
    this.resolve(id, Infinity);
    const onclick = () => this.resolve(id, Infinity);
    const row = element("div", problem(text), element("button", { ariaLabel: "Dismiss", onclick }, "×"));
    this.count += 1;
    this.#shown.set(id, { row, since: this.#queue.inputs });
    this.element.append(row);
  }

  /** Remove an episode's notice, if it was in sight before the input with this number. */
  resolve(id, input) {
    if (!(this.#shown.get(id)?.since < input)) return;
    this.#shown.get(id).row.remove();
    this.#shown.delete(id);
  }

  dismiss(input) {
    for (const id of this.#shown.keys()) this.resolve(id, input);
  }
}
