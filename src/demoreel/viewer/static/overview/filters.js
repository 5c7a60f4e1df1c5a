// Which episodes the list keeps: those that the search and every filter let through.

import { element } from "../dom.js";
import { SEVERITIES } from "../findings.js";
import { collator, whole } from "../text.js";
import { recordedOutcome } from "./episodes.js";

const MOST_CHOICES = 200; // in one menu. A search narrows them down.
const MARKS = ["keep", "drop", "unmarked", "trimmed", "success", "failure", "relabelled", "subtasks"];

// `valuesOf` gives the choices that keep an episode. Those in `leading` come first in the menu.
const FILTERS = {
  task: { all: "All tasks", valuesOf: ({ task }) => [task || "(no task)"], leading: [] },
  split: { all: "All splits", valuesOf: ({ splits }) => splits, leading: [] },
  mark: {
    all: "All marks",
    valuesOf: (episode) => [...episode.marks, !episode.verdict && "unmarked", recordedOutcome(episode)].filter(Boolean),
    leading: MARKS,
  },
  finding: { all: "All findings", valuesOf: ({ tags }) => tags, leading: [...SEVERITIES, "suspect"] },
};

const plain = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();

export class Filters {
  search;
  #menus;
  #keywords = new Set([...MARKS, ...FILTERS.finding.leading]);

  constructor(query, onChange) {
    this.search = element("input", {
      type: "search",
      placeholder: "Search",
      title: 'Search ids, tasks, findings and marks. Put a "phrase" in quotes.',
      ariaLabel: "Search episodes",
      value: query.get("q") ?? "",
      oninput: onChange,
    });
    this.#menus = Object.keys(FILTERS).map((name) => new Menu(name, query.get(name) ?? "", onChange));
    const onclick = () => {
      for (const control of [this.search, ...this.#menus]) control.value = "";
      this.search.focus();
      onChange();
    };
    this.clear = element("button.quiet", { onclick }, "Clear filters");
    this.element = element(
      "div.filters",
      this.#menus.map((menu) => menu.element),
      this.clear,
    );
  }

  /** The search and the filters, as an address has them. */
  get query() {
    return Object.fromEntries([["q", this.search.value], ...this.#menus.map(({ name, value }) => [name, value])]);
  }

  /** Whether findings and ranks that are yet to come could let more episodes through. */
  get mayNeedFindings() {
    const { q, finding, mark } = this.query;
    return Boolean(q.trim() || finding) || ["success", "failure"].includes(mark);
  }

  /** Return the episodes that pass, and show beside each choice how many would pass with it. */
  apply(episodes) {
    const counts = this.#menus.map(() => new Map());
    const found = this.#searched(episodes).filter((episode) => {
      const values = this.#menus.map(({ name }) => FILTERS[name].valuesOf(episode));
      const failing = this.#menus.filter(({ value }, at) => value && !values[at].includes(value));
      this.#menus.forEach((menu, at) => {
        if (failing.some((other) => other !== menu)) return;
        for (const value of values[at]) counts[at].set(value, (counts[at].get(value) ?? 0) + 1);
      });
      return !failing.length;
    });
    this.#menus.forEach((menu, at) => menu.offer(counts[at]));
    this.clear.hidden = !Object.values(this.query).some(Boolean);
    return found;
  }

  /** Hide a menu that has nothing to choose between. */
  setUseful(name, isUseful) {
    const menu = this.#menus.find((one) => one.name === name);
    menu.element.hidden = !isUseful && !menu.value;
  }

  /** A whole task finds that task alone, and names of marks and severities find those. Other terms may be anywhere. */
  #searched(episodes) {
    const typed = plain(this.search.value);
    if (!typed) return episodes;
    const words = typed.split(" ");
    if (words.every((word) => this.#keywords.has(word))) {
      const named = (episode) => [FILTERS.mark, FILTERS.finding].flatMap(({ valuesOf }) => valuesOf(episode));
      return episodes.filter((episode) => words.every((word) => named(episode).includes(word)));
    }
    const tasks = new Map([...new Set(episodes.map(({ task }) => task))].map((task) => [task, plain(task)]));
    const exact = episodes.filter(({ task }) => tasks.get(task) === typed);
    if (exact.length && words.length > 1) return exact;
    const terms = [...typed.matchAll(/["“]([^"”]*)["”]?|\S+/g)].map(([word, phrase]) => phrase ?? word);
    return episodes.filter((episode) => {
      const { id, task, marks, tags } = episode;
      const text = [plain(id), tasks.get(task), ...marks, recordedOutcome(episode), ...tags].join("\n");
      return terms.every((term) => text.includes(term));
    });
  }
}

class Menu {
  #shown = "";

  constructor(name, value, onChange) {
    Object.assign(this, { name, value });
    const onchange = () => {
      this.value = this.element.value;
      onChange();
    };
    this.element = element("select", { ariaLabel: `Filter by ${name}`, onchange });
  }

  offer(counts) {
    const { all, leading } = FILTERS[this.name];
    const lead = (value) => (leading.includes(value) ? leading.indexOf(value) : leading.length);
    const commonest = [...counts.keys()].sort((a, b) => lead(a) - lead(b) || counts.get(b) - counts.get(a));
    const values = new Set([...commonest.slice(0, MOST_CHOICES), this.value].filter(Boolean));
    const choices = [...values]
      .sort((a, b) => lead(a) - lead(b) || collator.compare(a, b))
      .map((value) => [value, `${value} (${whole(counts.get(value) ?? 0)})`]);
    const shown = JSON.stringify([choices, counts.size]);
    if (shown !== this.#shown) {
      // new options would disturb a menu that is open
      const more = counts.size - MOST_CHOICES;
      this.element.replaceChildren(...[["", all], ...choices].map(([value, text]) => new Option(text, value)));
      if (more > 0) this.element.append(element("option", { disabled: true }, `${whole(more)} more: use the search`));
    }
    this.#shown = shown;
    this.element.value = this.value;
    this.element.classList.toggle("chosen", this.value !== "");
  }
}
