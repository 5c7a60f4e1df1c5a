// Keep, drop and trim. What the page shows is what the server has saved.

import { putJson } from "../api.js";
import { element } from "../dom.js";
import { whole } from "../text.js";

export class Marking {
  #episode;
  #player;
  #timeline;
  #mark;
  #saving = Promise.resolve();
  #waiting = 0; // changes that the server has not answered
  #failure = null; // kept until the next key that is pressed with it in view
  #isLeaving = false;
  #status = element("span.status.faint", { role: "status" });
  #buttons;

  constructor(episode, player, timeline) {
    this.#episode = episode;
    this.#player = player;
    this.#timeline = timeline;
    const button = (name, text, key, onclick) => element(`button.${name}`, { onclick }, text, element("kbd", key));
    this.#buttons = {
      keep: button("keep", "Keep", "K", () => this.judge("keep")),
      drop: button("drop", "Drop", "D", () => this.judge("drop")),
      start: button("trim", "Start here", "I", () => this.trim("start")),
      stop: button("trim", "End here", "O", () => this.trim("stop")),
    };
    this.#status.title = episode.marksFile;
    this.element = element("div.tools.marking", this.#status, Object.values(this.#buttons));
    this.#show(episode.mark, "");
    addEventListener("beforeunload", (event) => this.#waiting > 0 && event.preventDefault());
  }

  /** The same verdict again takes it back. */
  judge(verdict) {
    this.#change(() => ({ verdict: this.#mark.verdict === verdict ? null : verdict }));
  }

  /** Make the cursor's step the first or the last that is kept. On that step again, take it back. */
  trim(end) {
    const point = this.#player.step + (end === "stop" ? 1 : 0);
    this.#change(() => ({ [end]: this.#mark[end] === point ? null : point }));
  }

  clear() {
    this.#change(() => ({ verdict: null, start: null, stop: null }));
  }

  /** Go to `address` once every change is saved. If one was not, stay this once, so that the error is seen. */
  async leaveFor(address) {
    if (this.#isLeaving) return;
    this.#isLeaving = true;
    await this.#saving;
    if (this.#failure === null) return location.assign(address);
    this.#failure = null;
    this.#isLeaving = false;
  }

  #change(make) {
    if (this.#isLeaving) return; // the key was meant for the next episode
    if (this.#waiting === 0) this.#failure = null;
    this.#waiting += 1;
    const { route, id, marksFile } = this.#episode;
    this.#saving = this.#saving.then(async () => {
      try {
        const sent = { file: marksFile, id, seen: this.#mark, change: make() };
        const { mark, isChanged } = await putJson(`${route}/mark`, sent);
        this.#show(mark, "Saved");
        if (!isChanged) this.#failure = "Its mark was changed elsewhere.";
      } catch (error) {
        this.#failure = error.message;
      }
      this.#waiting -= 1;
      if (this.#failure === null) return;
      this.#status.textContent = `Not saved. ${this.#failure}`;
      this.#status.classList.add("unsaved");
    });
  }

  #show(mark, status) {
    this.#mark = mark;
    const { verdict, start = null, stop = null } = mark;
    const pressed = { keep: verdict === "keep", drop: verdict === "drop", start: start !== null, stop: stop !== null };
    for (const [name, button] of Object.entries(this.#buttons)) button.ariaPressed = pressed[name];
    const steps = (start ?? stop) !== null && `steps ${whole(start ?? 0)}–${whole((stop ?? this.#episode.length) - 1)}`;
    this.#status.textContent = [status, steps].filter(Boolean).join(" · ");
    this.#status.classList.remove("unsaved");
    this.#timeline.setTrim(mark);
  }
}
