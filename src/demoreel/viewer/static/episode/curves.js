// A lane for each dimension of the numeric fields, with the model's window drawn over it.

import { getParts } from "../api.js";
import { colour } from "../canvas.js";
import { element, foldable, later, problem } from "../dom.js";
import { numberText } from "../text.js";

const MARGIN = 6;
const DOT_PIXELS = 9; // steps that are further apart get a dot each

export function curveGroups(episode, timeline, model) {
  const group = (field) => foldable(field.key, () => later(() => lanes(episode, field, timeline, model)), field.shown);
  return element("div.curves", episode.curves.map(group));
}

async function lanes(episode, { field, key, names }, timeline, model) {
  const answer = await getParts(`${episode.route}/curves`, { field });
  const all = new (answer.bytes === 4 ? Float32Array : Float64Array)(answer.parts[0]);
  const lane = (name, dimension) => {
    const values = all.subarray(dimension * episode.length, (dimension + 1) * episode.length);
    const curve = new Curve(values, timeline);
    const line = timeline.surface((...given) => curve.paint(...given));
    const chunks = timeline.surface((...given) => {
      for (const chunk of model.chunksOf(key)) curve.paintChunk(chunk, chunk.values[dimension], ...given);
    });
    const update = () => {
      chunks.canvas.hidden = !model.chunksOf(key).length; // even an empty canvas is a layer to blend at each step
      chunks.redraw();
    };
    update();
    model.onChunks(key, update);
    const made = timeline.lane(name, (step) => numberText(values[step]), line, chunks);
    made.title = curve.low <= curve.high ? `${numberText(curve.low)} to ${numberText(curve.high)}` : "no finite value";
    return made;
  };
  return [answer.problem && problem(answer.problem), names.map(lane)];
}

/** One dimension over the episode, on a scale of its own. */
class Curve {
  low = Infinity;
  high = -Infinity;
  #values;
  #timeline;

  constructor(values, timeline) {
    this.#values = values;
    this.#timeline = timeline;
    for (let step = 0; step < values.length; step++) {
      if (!Number.isFinite(values[step])) continue;
      this.low = Math.min(this.low, values[step]);
      this.high = Math.max(this.high, values[step]);
    }
  }

  paint(context, width, height) {
    const { from, to } = this.#timeline;
    context.fillStyle = context.strokeStyle = colour("accent");
    if (to - from > width / 2) this.#paintColumns(context, width, height);
    else this.#paintLine(context, width, height);
    this.#paintHoles(context, width, height);
  }

  /** The slots of a window: dots where they are real, and rings on a tint where they are padding. */
  paintChunk({ steps, isPad }, values, context, width, height) {
    const [cell, origin] = [1, 0].map((point) => this.#timeline.x(point, width));
    const radius = Math.max(1.5, Math.min(3, (cell - origin) / 2.5));
    const xs = steps.map((step) => this.#timeline.x(step + 0.5, width));
    xs.forEach((x, slot) => {
      const [left, right] = [-0.5, 0.5].map((side) => Math.round(x + side * Math.max(1, cell - origin)));
      context.fillStyle = colour(isPad[slot] ? "padding-tint" : "chunk-tint");
      context.fillRect(left, 0, right - left, height);
    });
    context.lineWidth = 1;
    xs.forEach((x, slot) => {
      if (values[slot] === null) return;
      context.fillStyle = context.strokeStyle = colour(isPad[slot] ? "padding" : "chunk");
      context.beginPath();
      context.arc(x, Math.max(0, Math.min(this.#y(values[slot], height), height)), radius, 0, 2 * Math.PI);
      if (isPad[slot]) context.stroke();
      else context.fill();
    });
  }

  #y(value, height) {
    const share = this.high > this.low ? (value / 2 - this.low / 2) / (this.high / 2 - this.low / 2) : 0.5;
    return height - MARGIN - share * (height - 2 * MARGIN);
  }

  #stepsInView() {
    const { from, to } = this.#timeline;
    return [Math.max(0, Math.floor(from) - 1), Math.min(this.#values.length, Math.ceil(to) + 1)];
  }

  #paintLine(context, width, height) {
    const [first, end] = this.#stepsInView();
    const hasDots = width / (end - first) > DOT_PIXELS;
    const isFinite = (step) => Number.isFinite(this.#values[step]);
    context.beginPath();
    for (let step = first; step < end; step++) {
      if (!isFinite(step)) continue;
      const [x, y] = [this.#timeline.x(step + 0.5, width), this.#y(this.#values[step], height)];
      if (isFinite(step - 1)) context.lineTo(x, y);
      else context.moveTo(x, y);
      if (hasDots || !(isFinite(step - 1) || isFinite(step + 1))) context.fillRect(x - 1.5, y - 1.5, 3, 3);
    }
    Object.assign(context, { lineWidth: 1.5, lineJoin: "round" });
    context.stroke();
  }

  /** A bar from the least to the greatest value in each column of pixels, so that no spike is lost. */
  #paintColumns(context, width, height) {
    const { from, to } = this.#timeline;
    const values = this.#values;
    const perColumn = (to - from) / width;
    for (let x = 0; x < width; x++) {
      const first = Math.max(0, Math.floor(from + x * perColumn - 0.5));
      const last = Math.min(values.length - 1, Math.floor(from + (x + 1) * perColumn - 0.5));
      let [low, high] = [Infinity, -Infinity];
      for (let step = first; step <= last; step++) {
        const value = values[step];
        if (value < low && value > -Infinity) low = value;
        if (value > high && value < Infinity) high = value;
      }
      if (low > high) continue;
      const top = this.#y(high, height);
      context.fillRect(x, top - 0.75, 1, this.#y(low, height) - top + 1.5);
    }
  }

  /** A strip along the bottom, where a value is absent or not finite. */
  #paintHoles(context, width, height) {
    const [first, end] = this.#stepsInView();
    context.fillStyle = colour("error");
    for (let step = first, paintedTo = -Infinity; step < end; step++) {
      if (Number.isFinite(this.#values[step])) continue;
      const [left, right] = [step, step + 1].map((point) => Math.round(this.#timeline.x(point, width)));
      if (right < paintedTo) continue;
      paintedTo = Math.max(right, left + 2);
      context.fillRect(left, height - 3, paintedTo - left, 3);
    }
  }
}
