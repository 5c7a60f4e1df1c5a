// A lane for each dimension of the numeric fields, with the model's window drawn over it.
// An action shares its lane, and its scale, with the dimension of the state that it commands.

import { getParts } from "../api.js";
import { colour } from "../canvas.js";
import { element, foldable, later, problem } from "../dom.js";
import { keepingFold } from "./choices.js";
import { Scale } from "./scale.js";

const DOT_PIXELS = 9; // steps that are further apart get a dot each
const INKS = ["accent", "partner"]; // of a lane's own curve, and of the state's

export class Curves {
  #episode;
  #timeline;
  #model;
  #groups;
  #read = new Map(); // by key, the promise of a field's values

  constructor(episode, timeline, model) {
    this.#episode = episode;
    this.#timeline = timeline;
    this.#model = model;
    this.#groups = new Map(episode.curves.map((field) => [field.key, this.#group(field)]));
    this.element = element("div.curves", ...this.#groups.values());
  }

  /** Unfold the field with this key, if there is one, and return its element. */
  reveal(key) {
    const group = this.#groups.get(key);
    if (group) group.open = true;
    return group;
  }

  #group(field) {
    const partners = [...new Set(field.partners.filter(Boolean).map(([key]) => key))];
    const legend = [element("span.own", field.key), partners.map((key) => element("span.partner", key))];
    const lanes = () => later(() => this.#lanes(field, partners));
    const group = foldable(partners.length ? legend : field.key, lanes);
    group.dataset.field = field.key;
    group.style.setProperty("--lanes", field.names.length); // its room is kept while it loads
    return keepingFold(`curves ${field.key}`, group, field.shown);
  }

  async #lanes({ key, names, partners }, partnerKeys) {
    const own = await this.#field(key);
    const unread = (error) => ({ problem: error.message });
    const others = await Promise.all(partnerKeys.map((one) => this.#field(one).catch(unread)));
    const lane = (name, dimension) => {
      const [partnerKey, place] = partners[dimension] ?? [];
      const partner = others[partnerKeys.indexOf(partnerKey)]?.series?.(place);
      return this.#lane(name, [own.series(dimension), partner].filter(Boolean));
    };
    const problems = new Set([own, ...others].map((one) => one.problem).filter(Boolean));
    return [[...problems].map(problem), names.map(lane)];
  }

  #field(key) {
    const { route, curves, length } = this.#episode;
    const read = async () => {
      const answer = await getParts(`${route}/curves`, { field: curves.find((one) => one.key === key).field });
      const all = new (answer.bytes === 4 ? Float32Array : Float64Array)(answer.parts[0]);
      const exact = answer.parts[1] && new (answer.isSigned ? BigInt64Array : BigUint64Array)(answer.parts[1]);
      const row = (array, dimension) => array?.subarray(dimension * length, (dimension + 1) * length);
      const series = (dimension) => ({ key, dimension, values: row(all, dimension), exact: row(exact, dimension) });
      return { problem: answer.problem, series };
    };
    if (!this.#read.has(key)) this.#read.set(key, read());
    return this.#read.get(key);
  }

  #lane(name, series) {
    const [timeline, model] = [this.#timeline, this.#model];
    const scale = new Scale(series, timeline);
    const curves = series.map(({ values }, place) => new Curve(values, scale, timeline, INKS[place]));
    const line = timeline.surface((...given) => {
      scale.fit();
      for (const curve of curves.toReversed()) curve.paint(...given);
    });
    const chunks = timeline.surface((...given) => {
      scale.fit();
      series.forEach(({ key, dimension }, place) => {
        for (const chunk of model.chunksOf(key)) curves[place].paintChunk(chunk, chunk.values[dimension], ...given);
      });
    });
    const update = () => {
      // Even an empty canvas is a layer to blend at each step.
      chunks.canvas.hidden = !series.some(({ key }) => model.chunksOf(key).length);
      chunks.redraw();
    };
    update();
    for (const { key } of series) model.onChunks(key, update);
    const values = series.map((one) => timeline.value((step) => scale.textAt(one, step)));
    const lane = timeline.lane(name, element("span.values", values), line, chunks);
    lane.append(scale.element);
    return lane;
  }
}

/** One dimension over the episode. */
class Curve {
  #values;
  #scale;
  #timeline;
  #ink;
  #hasHoles;

  constructor(values, scale, timeline, ink) {
    this.#values = values;
    this.#scale = scale;
    this.#timeline = timeline;
    this.#ink = ink;
    this.#hasHoles = !values.every(Number.isFinite);
  }

  paint(context, width, height) {
    const { from, to } = this.#timeline;
    context.fillStyle = context.strokeStyle = colour(this.#ink);
    if (to - from > width / 2) this.#paintColumns(context, width, height);
    else this.#paintLine(context, width, height);
    if (this.#hasHoles) this.#paintHoles(context, width, height);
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
      context.arc(x, Math.max(0, Math.min(this.#scale.y(values[slot], height), height)), radius, 0, 2 * Math.PI);
      if (isPad[slot]) context.stroke();
      else context.fill();
    });
  }

  #paintLine(context, width, height) {
    const [first, end] = this.#timeline.stepsInView(1);
    const hasDots = width / (end - first) > DOT_PIXELS;
    const isFinite = (step) => Number.isFinite(this.#values[step]);
    context.beginPath();
    for (let step = first; step < end; step++) {
      if (!isFinite(step)) continue;
      const [x, y] = [this.#timeline.x(step + 0.5, width), this.#scale.y(this.#values[step], height)];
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
      const top = this.#scale.y(high, height);
      context.fillRect(x, top - 0.75, 1, this.#scale.y(low, height) - top + 1.5);
    }
  }

  /** A strip along the bottom, where a value is absent or not finite. */
  #paintHoles(context, width, height) {
    const [first, end] = this.#timeline.stepsInView(1);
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
