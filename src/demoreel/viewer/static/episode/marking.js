// Keep, drop and trim. What the page shows is what the server has saved.

import { putJson } from "../api.js";
import { element } from "../dom.js";
import { whole } from "../text.js";

export class Marking {
  #episode;
  #player;
  #timeline;
  #mark;
  #saving = Promise.resolve(true);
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

  /** Resolves once every change is saved. It is false, once, if the last was not, so that the error is seen. */
  async saved() {
    const saving = this.#saving;
    const isSaved = await saving;
    if (saving === this.#saving) this.#saving = Promise.resolve(true);
    return isSaved;
  }

  #change(make) {
    const { route, id, marksFile } = this.#episode;
    this.#saving = this.#saving.then(async () => {
      try {
        this.#show(await putJson(`${route}/mark`, { file: marksFile, id, change: make() }), "Saved");
        return true;
      } catch (error) {
        this.#status.textContent = `Not saved. ${error.message}`;
        this.#status.classList.add("unsaved");
        return false;
      }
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
