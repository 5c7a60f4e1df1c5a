// What is known of each episode: what the dataset says, its marks, its findings and its rank.

import { gravity, grouped } from "../findings.js";

const outcomeName = (success) => (success ? "success" : "failure");

/** "success" or "failure", if the data states it and no label overrules that. */
export const recordedOutcome = ({ isJudged, rank }) =>
  !isJudged && typeof rank?.success === "boolean" ? outcomeName(rank.success) : null;

export class Episodes {
  isChecked = false;
  isRanked = false;
  #byId;
  #listeners = [];
  #marks = null;

  constructor({ ids, lengths, tasks, taskNumbers, splits, marks }) {
    this.all = ids.map((id, position) => ({
      id,
      position,
      length: lengths[position],
      recordedTask: tasks[taskNumbers[position]],
      splits: [],
      findings: [], // its own
      shared: [], // the notes that most episodes have, which set none apart
      gravity: 0,
      rank: null,
      tags: [], // the severities and codes of all those, the codes of its reasons, and "suspect"
    }));
    this.#byId = new Map(this.all.map((episode) => [episode.id, episode]));
    for (const [name, positions] of splits) for (const position of positions) this.all[position].splits.push(name);
    this.setMarks(marks);
  }

  onChange(listener) {
    this.#listeners.push(listener);
  }

  setMarks(marks) {
    const text = JSON.stringify(marks);
    if (text === this.#marks) return; // drawing anew would take a link from under a click that gave the page its focus
    this.#marks = text;
    const byId = new Map(Object.entries(marks));
    for (const episode of this.all) {
      const { verdict = null, start, stop, task, success, subtasks } = byId.get(episode.id) ?? {};
      episode.verdict = verdict;
      episode.task = task ?? episode.recordedTask;
      episode.isJudged = typeof success === "boolean";
      episode.marks = [
        verdict,
        (start ?? stop ?? null) !== null && "trimmed",
        episode.isJudged && outcomeName(success),
        typeof task === "string" && "relabelled",
        subtasks?.length && "subtasks",
      ].filter(Boolean);
    }
    this.#changed();
  }

  setFindings(findings) {
    for (const [id, all] of grouped(findings, ({ episode }) => episode)) {
      const [own, shared] = [false, true].map((wanted) => all.filter(({ isShared }) => isShared === wanted));
      if (this.#byId.has(id)) Object.assign(this.#byId.get(id), { findings: own, shared, gravity: gravity(own) });
    }
    this.isChecked = true;
    this.#retag();
  }

  setRanking(ranking) {
    for (const entry of ranking) this.#byId.get(entry.episode).rank = entry;
    this.isRanked = true;
    this.#retag();
  }

  #retag() {
    for (const episode of this.all) {
      const tags = [...episode.findings, ...episode.shared].flatMap(({ severity, code }) => [severity, code]);
      const reasons = episode.rank?.reasons.flatMap(({ code }) => ["suspect", code]) ?? [];
      episode.tags = [...new Set([...tags, ...reasons])];
    }
    this.#changed();
  }

  #changed() {
    for (const listener of this.#listeners) listener();
  }
}
