// The episodes as a table that sorts and searches. Only one page of it is ever in the document.

import { address, episodeAddress, remember, token } from "../api.js";
import { element } from "../dom.js";
import { badges, gravity, grouped } from "../findings.js";
import { duration, whole } from "../text.js";

const PAGE_SIZE = 25;
const collator = new Intl.Collator("en", { numeric: true });
const COLUMNS = {
  episode: { title: "Episode", order: (a, b) => a.position - b.position },
  task: { title: "Task", order: (a, b) => collator.compare(a.task, b.task) },
  length: { title: "Steps", order: (a, b) => a.length - b.length },
  findings: { title: "Findings", order: (a, b) => gravity(b.findings) - gravity(a.findings) },
  mark: { title: "Mark", order: (a, b) => b.mark.length - a.mark.length || collator.compare(a.mark[0], b.mark[0]) },
};

export class EpisodeList {
  #dataset;
  #episodes;
  #sort;
  #isReversed;
  #page;
  #search;
  #rows = new Map();
  #headers = new Map();
  #body = element("tbody");
  #count = element("span.faint", { role: "status" });
  #previous = element("button", { ariaLabel: "Previous page", onclick: () => this.#turnTo(this.#page - 1) }, "‹");
  #next = element("button", { ariaLabel: "Next page", onclick: () => this.#turnTo(this.#page + 1) }, "›");

  constructor(dataset, query) {
    this.#dataset = dataset;
    const marks = new Map(Object.entries(dataset.marks));
    this.#episodes = dataset.ids.map((id, position) => ({
      id,
      position,
      task: dataset.tasks[dataset.taskNumbers[position]],
      length: dataset.lengths[position],
      mark: markWords(marks.get(id) ?? {}),
      findings: [],
    }));
    const sort = query.get("sort") ?? "";
    this.#isReversed = sort.startsWith("-");
    this.#sort = Object.keys(COLUMNS).find((name) => [name, `-${name}`].includes(sort)) ?? "episode";
    this.#search = element("input", {
      type: "search",
      placeholder: "Search",
      title: "Search ids, tasks, findings and marks",
      ariaLabel: "Search episodes",
      value: query.get("q") ?? "",
      oninput: () => this.#turnTo(0),
    });
    const head = element(
      "thead",
      element(
        "tr",
        Object.keys(COLUMNS).map((name) => this.#header(name)),
      ),
    );
    this.element = element(
      "section.panel.list",
      element("div.tools", this.#search, this.#count, this.#previous, this.#next),
      element("table", head, this.#body),
    );
    this.#turnTo((parseInt(query.get("page")) || 1) - 1);
  }

  setFindings(findings) {
    const ofEpisodes = grouped(findings, (finding) => finding.episode);
    for (const episode of this.#episodes) episode.findings = ofEpisodes.get(episode.id) ?? [];
    this.#turnTo(this.#page);
  }

  #header(name) {
    const onclick = () => {
      this.#isReversed = this.#sort === name && !this.#isReversed;
      this.#sort = name;
      this.#turnTo(0);
    };
    const header = element(`th.${name}`, element("button", { onclick }, COLUMNS[name].title));
    this.#headers.set(name, header);
    return header;
  }

  #matching() {
    const words = this.#search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = ({ id, task, mark, findings }) => {
      const text = [id, task, ...mark, ...findings.map((one) => `${one.code} ${one.severity}`)].join(" ").toLowerCase();
      return words.every((word) => text.includes(word));
    };
    const { order } = COLUMNS[this.#sort];
    const found = words.length ? this.#episodes.filter(matches) : [...this.#episodes];
    return found.sort(this.#isReversed ? (a, b) => order(b, a) : order);
  }

  #turnTo(page) {
    const found = this.#matching();
    const lastPage = Math.max(0, Math.ceil(found.length / PAGE_SIZE) - 1);
    this.#page = Math.max(0, Math.min(page, lastPage));
    const first = this.#page * PAGE_SIZE;
    const shown = found.slice(first, first + PAGE_SIZE);
    // Rows that stay are kept, and with them their thumbnails.
    this.#rows = new Map(shown.map((episode) => [episode, this.#rows.get(episode) ?? this.#row(episode)]));
    for (const [{ findings }, row] of this.#rows) row.querySelector(".findings").replaceChildren(...badges(findings));
    this.#body.replaceChildren(...this.#rows.values());
    const range = `${whole(first + 1)}–${whole(first + shown.length)} of ${whole(found.length)}`;
    this.#count.textContent = found.length ? range : "No episode matches";
    this.#previous.disabled = this.#page === 0;
    this.#next.disabled = this.#page === lastPage;
    const direction = this.#isReversed ? "descending" : "ascending";
    for (const [name, header] of this.#headers) header.ariaSort = name === this.#sort ? direction : null;
    const sort = `${this.#isReversed ? "-" : ""}${this.#sort}`;
    remember({
      q: this.#search.value,
      sort: sort === "episode" ? null : sort,
      page: this.#page ? this.#page + 1 : null,
    });
  }

  #row({ id, position, task, length, mark }) {
    const { fps } = this.#dataset.about;
    const link = element("a", { href: episodeAddress(id) }, this.#thumbnail(position), element("span", id));
    return element(
      "tr",
      element("td.episode", link),
      element("td.task", element("span", { title: task }, task)),
      element("td.length", whole(length), fps && element("small.faint", duration(length / fps))),
      element("td.findings"),
      element(
        "td.mark",
        mark.map((word) => element(`span.badge.${word}`, word)),
      ),
    );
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

function markWords({ verdict, start, stop }) {
  return [verdict, (start ?? stop ?? null) !== null && "trimmed"].filter(Boolean);
}
