// Canvases that stay sharp, and follow their size and the colour scheme.

import { element } from "./dom.js";

const dark = matchMedia("(prefers-color-scheme: dark)");
const colours = new Map();
const surfaces = new WeakMap(); // by their canvas. A listener for each would keep those of earlier episodes alive.
dark.addEventListener("change", () => {
  colours.clear();
  for (const canvas of document.querySelectorAll("canvas")) surfaces.get(canvas)?.redraw();
});

/** A colour of the style sheet, such as "accent". */
export function colour(name) {
  if (!colours.has(name)) colours.set(name, getComputedStyle(document.documentElement).getPropertyValue(`--${name}`));
  return colours.get(name);
}

/** A canvas that `paint(context, width, height)` fills, in CSS pixels, while it is on the screen. */
export class Surface {
  #paint;
  #size = null;
  #isVisible = false;
  #isStale = true;
  #isScheduled = false;

  constructor(paint) {
    this.#paint = paint;
    this.canvas = element("canvas");
    new ResizeObserver(([{ contentRect }]) => {
      this.#size = contentRect;
      this.redraw();
    }).observe(this.canvas);
    new IntersectionObserver((entries) => {
      this.#isVisible = entries.at(-1).isIntersecting;
      if (this.#isStale) this.redraw();
    }).observe(this.canvas);
    surfaces.set(this.canvas, this);
  }

  redraw() {
    this.#isStale = true;
    if (this.#isScheduled || !this.#isVisible) return;
    this.#isScheduled = true;
    requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    this.#isScheduled = false;
    if (!this.#size?.width) return;
    this.#isStale = false;
    const { canvas } = this;
    const [columns, rows] = [this.#size.width, this.#size.height].map((side) => Math.round(side * devicePixelRatio));
    const [width, height] = [columns / devicePixelRatio, rows / devicePixelRatio];
    if (canvas.width !== columns || canvas.height !== rows) Object.assign(canvas, { width: columns, height: rows });
    const context = canvas.getContext("2d");
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    context.clearRect(0, 0, width, height);
    context.font = "11px system-ui, sans-serif";
    context.textBaseline = "middle";
    this.#paint(context, width, height);
  }
}

/** Put a decoded frame on a canvas of its own size. */
export function paintPicture(canvas, picture) {
  const { width, height } = picture;
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  canvas.getContext("bitmaprenderer", { alpha: false }).transferFromImageBitmap(picture); // without a copy
}
