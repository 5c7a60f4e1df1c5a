// The episodes as a table that sorts and filters. Only one page of it is ever in the document.

import { address, episodeAddress, remember, token } from "../api.js";
import { element, fill } from "../dom.js";
import { badges, reasonLine, suspectBadge } from "../findings.js";
import { leaveList } from "../listing.js";
import { collator, duration, whole } from "../text.js";
import { recordedOutcome } from "./episodes.js";
import { Filters } from "./filters.js";

const PAGE_SIZE = 25;
const MOST_REASONS = 2; // in a row. The episode's page has them all.
const placeOf = ({ rank }) => rank?.place ?? Number.MAX_SAFE_INTEGER;
const byText = (a, b) => (a === b ? 0 : collator.compare(a, b));
const COLUMNS = {
  episode: { title: "Episode", order: (a, b) => a.position - b.position },
  task: { title: "Task", order: (a, b) => byText(a.task, b.task) },
  length: { title: "Steps", order: (a, b) => a.length - b.length },
  findings: { title: "Findings", order: (a, b) => b.gravity - a.gravity },
  rank: { title: "Rank", order: (a, b) => placeOf(a) - placeOf(b) },
  mark: { title: "Mark", order: (a, b) => !a.marks.length - !b.marks.length || byText(`${a.marks}`, `${b.marks}`) },
};

export class EpisodeList {
  #dataset;
  #episodes;
  #filters;
  #sort;
  #isReversed;
  #page;
  #found = [];
  #rows = new Map();
  #headers = new Map();
  #body = element("tbody");
  #empty = element("p.empty.faint");
  #pagers = [this.#pager({ role: "status" }), this.#pager({})];

  constructor(dataset, episodes, query) {
    this.#dataset = dataset;
    this.#episodes = episodes;
    const sort = query.get("sort") ?? "";
    this.#isReversed = sort.startsWith("-");
    this.#sort = Object.keys(COLUMNS).find((name) => [name, `-${name}`].includes(sort)) ?? "episode";
    this.#page = (parseInt(query.get("page")) || 1) - 1;
    this.#filters = new Filters(query, () => this.#select(0));
    const headers = Object.keys(COLUMNS).map((name) => this.#header(name));
    this.element = element(
      "section.panel.list",
      element("div.tools", this.#filters.search, this.#pagers[0].element),
      this.#filters.element,
      element("table", element("thead", element("tr", headers)), this.#body),
      this.#empty,
      element("footer", this.#pagers[1].element),
    );
    this.#select(this.#page);
    episodes.onChange(() => this.#select(this.#page));
    const leave = () =>
      leaveList(
        this.#found.map(({ id }) => id),
        this.#shownPage * PAGE_SIZE,
      );
    addEventListener("pagehide", leave);
    // A link may be opened in a new tab, and this page then stays.
    for (const name of ["click", "auxclick", "contextmenu"]) {
      addEventListener(name, ({ target }) => target.closest?.("a") && leave());
    }
  }

  get #isWaiting() {
    return this.#filters.mayNeedFindings && !(this.#episodes.isChecked && this.#episodes.isRanked);
  }

  get #lastPage() {
    return Math.max(0, Math.ceil(this.#found.length / PAGE_SIZE) - 1);
  }

  /** `#page` is the one asked for, which may come to exist only with the findings. */
  get #shownPage() {
    return Math.max(0, Math.min(this.#page, this.#lastPage));
  }

  #pager(properties) {
    const turn = (ariaLabel, pages, sign) => {
      const onclick = () => {
        this.#turnTo(this.#shownPage + pages);
        if (this.element.getBoundingClientRect().top < 0) this.element.scrollIntoView();
      };
      return element("button", { ariaLabel, onclick }, sign);
    };
    const [previous, next] = [turn("Previous page", -1, "‹"), turn("Next page", 1, "›")];
    const count = element("span.faint", properties);
    return { count, previous, next, element: element("div.tools.pager", count, previous, next) };
  }

  #header(name) {
    const onclick = () => {
      this.#isReversed = this.#sort === name && !this.#isReversed;
      this.#sort = name;
      this.#select(0);
    };
    const header = element(`th.${name}`, { scope: "col" }, element("button", { onclick }, COLUMNS[name].title));
    this.#headers.set(name, header);
    return header;
  }

  #select(page) {
    const { all } = this.#episodes;
    const { order } = COLUMNS[this.#sort];
    this.#filters.setUseful(
      "task",
      all.some(({ task }) => task !== all[0].task),
    );
    this.#filters.setUseful(
      "split",
      this.#dataset.splits.some(([, members]) => members.length % all.length),
    );
    this.#found = this.#filters.apply(all).sort(this.#isReversed ? (a, b) => order(b, a) : order);
    const direction = this.#isReversed ? "descending" : "ascending";
    for (const [name, header] of this.#headers) header.ariaSort = name === this.#sort ? direction : null;
    this.#turnTo(page);
  }

  #turnTo(page) {
    this.#page = page;
    if (!this.#isWaiting) this.#page = this.#shownPage;
    const first = this.#shownPage * PAGE_SIZE;
    const shown = this.#found.slice(first, first + PAGE_SIZE);
    this.#showRows(shown);
    this.#showCount(first, shown.length);
    const sort = `${this.#isReversed ? "-" : ""}${this.#sort}`;
    remember({
      ...this.#filters.query,
      sort: sort === "episode" ? null : sort,
      page: this.#page > 0 ? this.#page + 1 : null,
    });
  }

  /** Rows that stay are left in place, and with them their thumbnails, the focus, and a click that has begun. */
  #showRows(shown) {
    this.#rows = new Map(shown.map((episode) => [episode, this.#rows.get(episode) ?? this.#row(episode)]));
    const rows = [...this.#rows.values()];
    for (const row of rows) row.update();
    const now = this.#body.children;
    if (now.length === rows.length && rows.every((row, at) => row.element === now[at])) return;
    this.#body.replaceChildren(...rows.map((row) => row.element));
  }

  #showCount(first, shown) {
    const { isChecked, isRanked } = this.#episodes;
    const needsWork =
      this.#isWaiting || (this.#sort === "findings" && !isChecked) || (this.#sort === "rank" && !isRanked);
    const pending = needsWork && `still ${isChecked ? "ranking" : "checking"}…`;
    const range = shown ? `${whole(first + 1)}–${whole(first + shown)} of ${whole(this.#found.length)}` : "0 episodes";
    for (const { count, previous, next } of this.#pagers) {
      count.textContent = [range, pending].filter(Boolean).join(", ");
      previous.disabled = this.#shownPage === 0;
      next.disabled = this.#shownPage === this.#lastPage;
    }
    this.#body.ariaBusy = !(isChecked && isRanked);
    this.#pagers[1].element.hidden = this.#lastPage === 0;
    this.#empty.hidden = shown > 0;
    this.#empty.textContent = this.#isWaiting ? `None so far: ${pending}` : "No episode matches.";
  }

  #row(episode) {
    const { id, position, length } = episode;
    const { fps } = this.#dataset.about;
    const link = element("a", { href: episodeAddress(id) }, this.#thumbnail(position), element("span", id));
    const task = changingCell("task", (text) => element("span", { title: text }, text));
    const findings = changingCell("findings", badges);
    const rank = changingCell("rank", rankContents);
    const mark = changingCell("mark", markContents);
    const steps = element("td.length", whole(length), fps && element("small.faint", duration(length / fps)));
    return {
      element: element("tr", element("td.episode", link), task.cell, steps, findings.cell, rank.cell, mark.cell),
      update() {
        task.show(episode.task);
        findings.show(episode.findings);
        rank.show(episode.rank);
        mark.show(episode.marks, recordedOutcome(episode));
      },
    };
  }

  #thumbnail(position) {
    const field = this.#dataset.thumbnailField;
    if (field === null) return null;
    const image = element("img.thumbnail", { alt: "", loading: "lazy", fetchPriority: "low" });
    image.onerror = () => image.replaceWith(element("span.thumbnail.faint", "no frame"));
    image.src = address(`/api/episode/${position}/thumbnail`, { field, token });
    return image;
  }
}

/** A cell that is filled anew only when it is shown another value. */
function changingCell(name, make) {
  const cell = element(`td.${name}`);
  let shown = [];
  const show = (...values) => {
    if (values.some((value, at) => value !== shown[at])) fill(cell, make(...values));
    shown = values;
  };
  return { cell, show };
}

function markContents(marks, outcome) {
  const badge = (word) => element(`span.badge.${word}`, word);
  return [marks.map(badge), outcome && element("small.faint.outcome", `recorded ${outcome}`)];
}

function rankContents(rank) {
  if (!rank) return null;
  const more = rank.reasons.length - MOST_REASONS;
  return [
    element("span.place-number", `#${whole(rank.place)}`),
    suspectBadge(rank),
    rank.reasons.slice(0, MOST_REASONS).map((reason) => reasonLine(rank.episode, reason)),
    more > 0 && element("p.reason.faint", `and ${whole(more)} more`),
  ];
}
