// What the model sees: the sample at the cursor.

import { asPicture, getParts, latestOnly } from "../api.js";
import { paintPicture } from "../canvas.js";
import { element, problem } from "../dom.js";
import { counted, whole } from "../text.js";
import { choose, keepingFold } from "./choices.js";

const MOST_SLOTS = 64;
const REST = 5; // in play, it rests so many times as long as a sample took, which leaves the cameras their time

export class ModelInput {
  #episode;
  #timeline;
  #chunks = [];
  #listeners = [];
  #hasMargins = false;
  #isWanted = false; // opened by its key, and not yet scrolled to
  #place = element("span.faint");
  #body = element("div.entries");
  #details;
  #restsUntil = 0;
  #update = latestOnly(async (step) => {
    const start = performance.now();
    this.#restsUntil = Infinity;
    this.#body.ariaBusy = true;
    await this.#load(step);
    this.#body.ariaBusy = false;
    this.#restsUntil = performance.now() + REST * (performance.now() - start);
  });

  constructor(episode, player, timeline) {
    this.#episode = episode;
    this.#timeline = timeline;
    const summary = element("summary", "What the model sees ", this.#place);
    const details = element("details", summary, this.#body, hint(episode));
    this.#details = keepingFold("model", details, episode.hasRecipe);
    this.#details.ontoggle = () => this.#update(player.step);
    this.element = element("section.panel.model", this.#details);
    const isResting = () => player.isPlaying && performance.now() < this.#restsUntil;
    player.onStep((step) => this.#details.open && !isResting() && this.#update(step));
  }

  toggle() {
    this.#details.open = this.#isWanted = !this.#details.open;
    choose("model", this.#details.open);
  }

  chunksOf(key) {
    return this.#chunks.filter((chunk) => chunk.key === key);
  }

  onChunks(key, listener) {
    this.#listeners.push({ key, listener });
  }

  async #load(step) {
    if (!this.#details.open) return this.#show("", [], []);
    try {
      const sample = await getParts(`${this.#episode.route}/sample`, { step });
      const pictures = await Promise.all(sample.parts.map(asPicture));
      this.#show(
        `at step ${whole(step)}`,
        [...(sample.problem ? [problem(sample.problem)] : []), ...sample.entries.map((one) => entryRow(one, pictures))],
        sample.chunks,
      );
      this.#makeRoom(sample);
    } catch (error) {
      this.#show(`at step ${whole(step)}`, [problem(error)], []);
    }
  }

  #show(place, rows, chunks) {
    const keys = new Set([...this.#chunks, ...chunks].map((chunk) => chunk.key));
    this.#place.textContent = place;
    this.#body.replaceChildren(...rows);
    if (this.#isWanted && rows.length) {
      this.#isWanted = false;
      this.element.scrollIntoView({ block: "nearest" });
    }
    this.#chunks = chunks;
    for (const { key, listener } of this.#listeners) if (keys.has(key)) listener();
  }

  /** Once, so that the axis holds still: as much as the windows reach past their origin, within reason. */
  #makeRoom({ chunks }) {
    if (this.#hasMargins || !chunks.length) return;
    this.#hasMargins = true;
    const offsets = chunks.flatMap(({ steps, origin }) => steps.map((step) => step - origin));
    const reach = (sign) => offsets.reduce((far, offset) => Math.max(far, sign * offset), 0);
    this.#timeline.setMargins(...[-1, 1].map((sign) => Math.min(Math.ceil(reach(sign)), this.#episode.length)));
  }
}

function hint({ hasRecipe, stopsAt }) {
  const text = hasRecipe
    ? stopsAt !== null && `This is what your function ${stopsAt} gets. A recipe file holds no code to go on with.`
    : "These are the windows that demoreel info suggests. For yours, give --recipe.";
  return text && element("p.faint", text);
}

/** Takes its frames from the start of `pictures`. */
function entryRow(entry, pictures) {
  const padded = entry.isPad?.filter(Boolean).length;
  const remarks = [
    padded && `${whole(padded)} of ${whole(entry.isPad.length)} padding`,
    entry.fillerDimensions && counted(entry.fillerDimensions, "filler dimension"),
    entry.nonFinite && `${whole(entry.nonFinite)} not finite`,
  ];
  const form = [entry.shape.join("×"), entry.dtype, entry.values, entry.legend].filter(Boolean).join(" · ");
  const frames = entry.frames.map((frame) => frameFigure(frame, pictures.shift()));
  const slots = entry.isPad?.length <= MOST_SLOTS && entry.isPad.map((isPad) => element(isPad ? "i.pad" : "i"));
  return element(
    frames.length ? "div.entry.pictured" : "div.entry",
    element("p", element("b", entry.key), " ", element("span.faint", form)),
    frames.length ? element("div.history", frames) : slots && element("span.slots", slots),
    element("span.padding", remarks.filter(Boolean).join(", ")),
  );
}

function frameFigure({ offset, isPad }, picture) {
  const canvas = element("canvas");
  paintPicture(canvas, picture);
  const caption = [offset !== null && `offset ${offset}`, isPad && "padding"].filter(Boolean).join(": ");
  return element(isPad ? "figure.pad" : "figure", canvas, element("figcaption", caption));
}
