// One camera's frames, fetched in runs and kept while they are recent.

import { asPicture, getParts } from "../api.js";

const SHORTEST_RUN = 8; // so that play starts soon
const LONGEST_RUN = 30;
const MOST_KEPT = 600;

export class Frames {
  #episode;
  #query;
  #kept = new Map(); // step -> promise of { jpeg, problem, legend }, the oldest first
  #isReadingAhead = false;

  /** Larger frames are shrunk to `side` pixels, if it is given. */
  constructor(episode, field, side = null) {
    this.side = side;
    this.#episode = episode;
    this.#query = { field, side };
  }

  /** Resolves to { picture, legend } or to { problem }. */
  async load(step) {
    if (!this.#kept.has(step)) this.#fetch(step, 1);
    try {
      const { jpeg, problem, legend } = await this.#kept.get(step);
      return problem ? { problem } : { picture: await asPicture(jpeg), legend };
    } catch (error) {
      return { problem: error.message };
    }
  }

  /** Keep frames in hand beyond `step`. The server decodes each run of a video in one pass. */
  async readAhead(step) {
    let start = step;
    while (start <= step + 2 * LONGEST_RUN && this.#kept.has(start)) start += 1;
    if (this.#isReadingAhead || start > step + 2 * LONGEST_RUN || start >= this.#episode.length) return;
    this.#isReadingAhead = true;
    // No more than are in hand, so that they last until these have come.
    const count = Math.max(SHORTEST_RUN, Math.min(start - step, LONGEST_RUN));
    await this.#fetch(start, Math.min(count, this.#episode.length - start));
    this.#isReadingAhead = false;
  }

  #fetch(start, count) {
    const run = getParts(`${this.#episode.route}/frames`, { ...this.#query, step: start, count });
    const steps = Array.from({ length: count }, (_, place) => start + place);
    steps.forEach((step, place) => {
      const frame = run.then(
        ({ parts, problems, legend }) => ({ jpeg: parts[place], problem: problems[place], legend }),
        (error) => ({ problem: error.message }),
      );
      this.#kept.delete(step);
      this.#kept.set(step, frame);
    });
    for (const step of this.#kept.keys()) {
      if (this.#kept.size <= MOST_KEPT) break;
      this.#kept.delete(step);
    }
    return run.catch(() => steps.forEach((step) => this.#kept.delete(step))); // so that they are asked for again
  }
}
