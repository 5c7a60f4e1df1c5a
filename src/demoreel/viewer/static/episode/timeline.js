// Lanes that share one axis of steps, one zoom and one cursor.

import { colour, Surface } from "../canvas.js";
import { element } from "../dom.js";
import { whole } from "../text.js";

const FEWEST_STEPS = 8;
const TICK_PIXELS = 70;

export class Timeline {
  // The steps in view, as fractions: step `s` is a cell from `s` to `s + 1`.
  from = 0;
  to;
  onMargins = () => {};
  #length;
  #margins = [0, 0];
  #trim = {};
  #player;
  #shaded = [0, 0];
  #onView = [];
  #cursor = element("div.cursor");
  #cuts = [element("div.cut"), element("div.cut")];
  #shade = element("div.shade", { hidden: true });
  #overlay = element("div.overlay", this.#cuts, this.#shade, this.#cursor);

  constructor(episode, player) {
    this.#player = player;
    this.to = this.#length = episode.length;
    this.element = element("div.lanes", this.#overlay);
    this.axis = this.lane(
      "step",
      null,
      this.surface((...given) => this.#paintAxis(...given)),
    );
    this.axis.classList.add("axis");
    player.onStep((step) => this.#follow(step));
  }

  append(...lanes) {
    this.element.append(element("div", lanes));
  }

  onView(listener) {
    this.#onView.push(listener);
  }

  /** A surface that is drawn again when the view moves. */
  surface(paint) {
    const surface = new Surface(paint);
    this.onView(() => surface.redraw());
    return surface;
  }

  /** The text that `valueAt(step)` gives for the cursor. */
  value(valueAt) {
    const text = new Text(); // changed in place, which is cheaper than a new one at each step
    const value = element("span.value", text);
    const update = (step) => (text.data = valueAt(step));
    value.onpointerenter = () => (value.title = text.data); // in case it is cut short
    update(this.#player.step);
    this.#player.onStep(update);
    return value;
  }

  /** A row with a name, any values, and surfaces on top of each other. */
  lane(name, values, ...surfaces) {
    const plot = element(
      "div.plot",
      surfaces.map((surface) => surface.canvas),
    );
    this.#listen(plot);
    return element("div.lane", element("div.label", element("span.name", { title: name }, name), values), plot);
  }

  /** Where a point on the axis lies, in a plot that is `width` wide. */
  x(point, width = 1) {
    return ((point - this.from) / (this.to - this.from)) * width;
  }

  /** The first step in view and the end of them, with so many more on each side. */
  stepsInView(beyond) {
    return [Math.max(0, Math.floor(this.from) - beyond), Math.min(this.#length, Math.ceil(this.to) + beyond)];
  }

  /** Around `centre`, which stays where it is. */
  zoom(factor, centre = this.#player.step + 0.5) {
    const span = Math.max((this.to - this.from) / factor, FEWEST_STEPS);
    this.#view(centre - this.x(centre) * span, span);
  }

  /** Leave room for so many steps of padding before the episode, and after it. */
  setMargins(before, after) {
    const wasWhole = this.to - this.from >= this.#length + this.#margins[0] + this.#margins[1];
    this.#margins = [before, after];
    this.onMargins(before, after);
    this.#view(this.from, wasWhole ? Infinity : this.to - this.from);
  }

  setTrim(trim) {
    this.#trim = trim;
    this.#place();
  }

  /** Point out the steps from `start` up to `stop`, or none if one is null. */
  shade(start, stop) {
    this.#shade.hidden = start === null || stop === null;
    this.#shaded = [start, Math.min(stop, this.#length)];
    this.#place();
  }

  /** Lay an element over those of the steps from `start` up to `stop` that are in view. */
  stretch({ style }, start, stop) {
    const [left, right] = [start, stop].map((point) => 100 * Math.max(0, Math.min(this.x(point), 1)));
    Object.assign(style, { left: `${left}%`, width: `${right - left}%`, display: left < right ? "" : "none" });
  }

  /** The point on the axis that a pointer is at, over `plot`. */
  pointAt({ clientX }, plot) {
    const { left, width } = plot.getBoundingClientRect();
    return this.from + Math.max(0, Math.min((clientX - left) / width, 0.9999)) * (this.to - this.from);
  }

  #view(from, wanted) {
    const [first, end] = [-this.#margins[0], this.#length + this.#margins[1]];
    const span = Math.min(wanted, end - first);
    this.from = Math.max(first, Math.min(from, end - span));
    this.to = this.from + span;
    for (const listener of this.#onView) listener();
    this.#place();
  }

  #follow(step) {
    const span = this.to - this.from;
    if (step + 0.5 < this.from || step + 0.5 > this.to) this.#view(step - span * (step < this.from ? 0.9 : 0.1), span);
    else this.#placeCursor();
  }

  #placeCursor() {
    this.#cursor.style.translate = `${100 * this.x(this.#player.step + 0.5)}%`;
  }

  #place() {
    this.#placeCursor();
    this.stretch(this.#cuts[0], 0, this.#trim.start ?? 0);
    this.stretch(this.#cuts[1], this.#trim.stop ?? this.#length, this.#length);
    this.stretch(this.#shade, ...this.#shaded);
  }

  #listen(plot) {
    const seek = (event) => this.#player.seek(Math.floor(this.pointAt(event, plot)));
    plot.onpointerdown = (event) => {
      if (event.button !== 0) return;
      plot.setPointerCapture(event.pointerId);
      if (event.pointerType !== "touch") seek(event); // a finger may be about to scroll
    };
    plot.onpointermove = plot.onpointerup = (event) => {
      if (plot.hasPointerCapture(event.pointerId)) seek(event);
    };
    plot.onwheel = (event) => {
      const span = this.to - this.from;
      const isZoom = event.ctrlKey || event.metaKey;
      if (!isZoom && Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return;
      event.preventDefault();
      if (isZoom) this.zoom(Math.exp(-Math.max(-50, Math.min(event.deltaY, 50)) / 100), this.pointAt(event, plot));
      else this.#view(this.from + (event.deltaX / plot.clientWidth) * span, span);
    };
  }

  #paintAxis(context, width, height) {
    const least = Math.max(1, ((this.to - this.from) * TICK_PIXELS) / width);
    const pitch = [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(least))).find((one) => one >= least);
    context.fillStyle = colour("faint");
    for (
      let step = Math.max(0, Math.floor(this.from / pitch) * pitch);
      step < Math.min(this.to, this.#length);
      step += pitch
    ) {
      const x = Math.floor(this.x(step + 0.5, width));
      context.fillRect(x, height - 6, 1, 6);
      if (x >= 0 && x + 3 + context.measureText(whole(step)).width <= width)
        context.fillText(whole(step), x + 3, height / 2);
    }
  }
}
