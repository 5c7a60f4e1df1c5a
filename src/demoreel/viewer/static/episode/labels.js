// An episode's task and success, and the lane of its subtasks.

import { element } from "../dom.js";
import { whole } from "../text.js";
import { hueOf } from "./bands.js";
import { subtaskAt, UNMARKED } from "./changes.js";
import { keyButton } from "./heading.js";

export class Labels {
  #episode;
  #player;
  #timeline;
  #commands;
  #mark = UNMARKED;
  #beginning = null; // the step at which a new subtask begins
  #task = element("p.task-text");
  #recorded = element("p.recorded.faint");
  #outcomes;
  #current = element("span.current");
  #spans = element("div.spans");
  #draft = element("div.draft");

  constructor(episode, player, timeline, commands) {
    this.#episode = episode;
    this.#player = player;
    this.#timeline = timeline;
    this.#commands = commands;
    const { click } = commands;
    this.#outcomes = new Map([
      [true, keyButton("keep", "Success", "S", click("setSuccess", true))],
      [false, keyButton("drop", "Failure", "F", click("setSuccess", false))],
    ]);
    const buttons = [keyButton("plain", "Edit task", "T", click("editTask")), ...this.#outcomes.values()];
    this.element = element("div.labels", element("div", this.#task, this.#recorded), element("div.tools", buttons));
    const track = element("div.track", this.#spans, this.#draft);
    const add = keyButton("plain", "Subtask", "L", click("labelSubtask"));
    add.title = "Label the steps up to the cursor, or drag along this lane";
    this.lane = element("div.lane.subtasks", element("div.tools", add, this.#current), track);
    this.#listen(track);
    timeline.onView(() => this.#place());
    player.onStep(() => this.#follow());
  }

  show(mark) {
    const recorded = this.#episode.task;
    const task = mark.task ?? recorded;
    this.#task.textContent = task || "No task";
    this.#task.classList.toggle("faint", !task);
    this.#recorded.textContent = mark.task === null ? "" : recorded ? `Recorded as: ${recorded}` : "None was recorded.";
    for (const [success, button] of this.#outcomes) button.ariaPressed = mark.success === success;
    const isSame = JSON.stringify(mark.subtasks) === JSON.stringify(this.#mark.subtasks);
    this.#mark = mark;
    if (!isSame) this.#spans.replaceChildren(...mark.subtasks.map((span) => this.#span(span)));
    this.#place();
  }

  toggleBeginning() {
    this.#beginning = this.#beginning === this.#player.step ? null : this.#player.step;
    this.#follow();
  }

  takeBeginning() {
    const step = this.#beginning;
    this.#beginning = null;
    this.#follow();
    return step;
  }

  #span([start, stop, text]) {
    const title = `${text}: steps ${whole(start)}–${whole(stop - 1)}`;
    const button = element("button", { title, onclick: this.#commands.click("labelSubtask", start) }, text);
    button.style.setProperty("--hue", hueOf([...new Set(this.#mark.subtasks.map((span) => span[2]))].indexOf(text)));
    return button;
  }

  #place() {
    this.#mark.subtasks.forEach(([start, stop], at) => this.#timeline.stretch(this.#spans.children[at], start, stop));
    this.#follow();
  }

  #follow() {
    const { step } = this.#player;
    const here = subtaskAt(this.#mark, step);
    this.#mark.subtasks.forEach((span, at) => this.#spans.children[at].classList.toggle("here", span === here));
    const text = here?.[2] ?? "";
    if (this.#current.title !== text) this.#current.textContent = this.#current.title = text;
    this.#draft.hidden = this.#beginning === null;
    if (this.#beginning === null) return;
    this.#timeline.stretch(this.#draft, Math.min(this.#beginning, step), Math.max(this.#beginning, step) + 1);
  }

  /** A drag along the free part of the lane chooses the steps of a new subtask. */
  #listen(track) {
    const seek = (event) => this.#player.seek(Math.floor(this.#timeline.pointAt(event, track)));
    track.onpointerdown = (event) => {
      if (event.button !== 0 || event.target.matches("button")) return;
      track.setPointerCapture(event.pointerId);
      seek(event);
      this.#beginning = this.#player.step;
    };
    track.onpointermove = (event) => {
      if (track.hasPointerCapture(event.pointerId)) seek(event);
    };
    track.onpointerup = (event) => {
      if (!track.hasPointerCapture(event.pointerId)) return;
      if (this.#beginning === this.#player.step) this.takeBeginning();
      else this.#commands.click("labelSubtask")();
    };
  }
}
