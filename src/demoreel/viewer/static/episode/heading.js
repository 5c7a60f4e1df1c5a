// The bar on top: which episode this is, the way to others, and its marks.

import { element } from "../dom.js";
import { listAddress } from "../listing.js";
import { episodeName, whole } from "../text.js";
import { has, UNMARKED } from "./changes.js";

export const keyButton = (name, text, key, onclick) =>
  element(`button.${name}`, { onclick, ariaKeyShortcuts: key }, text, element("kbd", { ariaHidden: true }, key));

export function title({ dataset, id }, onclick = null) {
  const link = element("a", { href: listAddress(), onclick }, dataset);
  return [link, element("span.faint", " / "), episodeName(id)];
}

/** It stays in place from one episode to the next, so that no click falls between two. */
export class Heading {
  #review;
  #title = element("h1");
  #place = element("span.faint");
  #status = element("span.status.faint", { role: "status" });
  #buttons;

  constructor(review, commands) {
    this.#review = review;
    const { click } = commands;
    const arrow = (side, label, sign) =>
      element("button", { ariaLabel: label, title: label, onclick: click("move", side) }, sign);
    this.#buttons = {
      previous: arrow("previous", "Previous episode (P)", "‹"),
      next: arrow("next", "Next episode (N)", "›"),
      keep: keyButton("keep", "Keep", "K", click("judge", "keep")),
      drop: keyButton("drop", "Drop", "D", click("judge", "drop")),
      start: keyButton("trim", "Start here", "I", click("trimOrUntrim", "start")),
      stop: keyButton("trim", "End here", "O", click("trimOrUntrim", "stop")),
      clear: keyButton("plain", "Clear", "X", click("clear")),
      undo: keyButton("plain", "Undo", "Z", click("undo")),
    };
    const { previous, next, ...marking } = this.#buttons;
    this.#status.title = review.episode.marksFile;
    this.element = element(
      "header.bar",
      this.#title,
      element("nav.tools", previous, next, this.#place),
      element("div.tools.marking", this.#status, Object.values(marking)),
    );
  }

  showEpisode() {
    const { episode } = this.#review;
    this.#title.replaceChildren(...title(episode, (event) => this.#leave(event)));
    this.#place.textContent = `${whole(episode.place)} of ${whole(episode.count)}`;
  }

  /** While actions wait, no button is disabled: what it can do is known only when its turn comes. */
  update() {
    const { episode, mark, queue, outcome, canUndo } = this.#review;
    const { verdict, start, stop } = mark;
    const lit = { keep: verdict === "keep", drop: verdict === "drop", start: start !== null, stop: stop !== null };
    for (const [name, isLit] of Object.entries(lit)) this.#buttons[name].ariaPressed = isLit;
    for (const end of ["start", "stop"]) this.#buttons[end].title = lit[end] ? "Click to remove this trim" : "";
    const useless = {
      previous: episode.previous === null,
      next: episode.next === null,
      clear: has(mark, UNMARKED),
      undo: !canUndo,
    };
    for (const [name, isUseless] of Object.entries(useless)) this.#buttons[name].disabled = isUseless && !queue.waiting;
    const steps = (start ?? stop) !== null && `steps ${whole(start ?? 0)}–${whole((stop ?? episode.length) - 1)}`;
    this.#status.textContent = [queue.waiting ? "…" : outcome, steps].filter(Boolean).join(" · ");
    this.element.ariaBusy = queue.waiting > 0;
  }

  /** Go back to the list once every change is saved. If one is not, stay, so that this is seen. */
  async #leave(event) {
    const { queue, notices } = this.#review;
    if (!queue.waiting || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    const { count } = notices;
    await queue.idle();
    if (notices.count === count) location.assign(listAddress());
  }
}
