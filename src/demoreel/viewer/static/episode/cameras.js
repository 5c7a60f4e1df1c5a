// The cameras of an episode, which always show the same step.

import { paintPicture } from "../canvas.js";
import { element, foldable } from "../dom.js";
import { choose, chosen, keepingFold } from "./choices.js";
import { Frames } from "./frames.js";

const FADE_AFTER_MS = 250;
const SIDE_PITCH = 16; // a slight change of the window keeps the frames in hand

class Camera {
  constructor(episode, { field, key, size: [height, width], shown }, name) {
    this.key = key;
    this.name = name;
    this.stills = this.film = new Frames(episode, field);
    this.canvas = element("canvas", { role: "img", ariaLabel: key });
    this.problem = element("p.problem", { hidden: true });
    this.legend = element("span.faint");
    const screen = element("div.screen", this.canvas, this.problem);
    screen.style.setProperty("--ratio", width / height);
    // While they move, frames come no larger than they are shown: a fraction of the bytes, and of the decoding.
    new ResizeObserver(([{ contentRect }]) => {
      const pixels = Math.max(contentRect.width, contentRect.height, 1) * devicePixelRatio;
      const side = Math.ceil(pixels / SIDE_PITCH) * SIDE_PITCH;
      if (side >= Math.max(width, height)) this.film = this.stills;
      else if (side !== this.film.side) this.film = new Frames(episode, field, side);
    }).observe(screen);
    const caption = element("figcaption", element("span", { title: key }, name), this.legend);
    this.element = element("figure.camera", { hidden: !chosen(`camera ${key}`, shown) }, screen, caption);
    this.checkbox = element("input", { type: "checkbox", checked: !this.element.hidden });
  }

  /** A frame that is not there leaves no picture: the one before must not stand in for it. */
  show({ picture, problem, legend }) {
    this.canvas.hidden = !picture;
    this.problem.hidden = !problem;
    if (picture) paintPicture(this.canvas, picture);
    else this.problem.textContent = problem ?? "";
    if (this.legend.textContent !== (legend ?? "")) this.legend.textContent = legend ?? "";
  }
}

export class Cameras {
  onChoice = () => {};
  #all;
  #grid;
  #fading = null;

  constructor(episode) {
    const names = tellingNames(episode.cameras.map(({ key }) => key));
    this.#all = episode.cameras.map((camera, place) => new Camera(episode, camera, names[place]));
    this.#grid = element(
      "div.cameras",
      this.#all.map((camera) => camera.element),
    );
    const choices = () => this.#all.map((camera) => this.#choice(camera));
    const isCrowded = this.#all.length > 2 || this.#chosen.length < this.#all.length;
    const chooser = isCrowded && keepingFold("cameras", foldable("Choose cameras", choices));
    this.element = this.#all.length > 0 && element("div", this.#grid, chooser);
    this.#arrange();
  }

  get #chosen() {
    return this.#all.filter((camera) => !camera.element.hidden);
  }

  readAhead(step) {
    for (const camera of this.#chosen) camera.film.readAhead(step);
  }

  /** `from`: "stills", which have their full size, or "film". */
  async load(step, from) {
    const frames = await Promise.all(this.#chosen.map(async (camera) => [camera, await camera[from].load(step)]));
    return { step, frames };
  }

  /** `isBehind`: the cursor has moved on meanwhile. */
  show({ step, frames }, isBehind) {
    for (const [camera, frame] of frames) camera.show(frame);
    this.#grid.dataset.step = step;
    if (isBehind) return;
    clearTimeout(this.#fading);
    this.#fading = null;
    this.#grid.classList.remove("behind");
  }

  /** By a timer: a transition with a delay would cost each jump its animation frames, although few ever fade. */
  fadeUntilShown() {
    this.#fading ??= setTimeout(() => this.#grid.classList.add("behind"), FADE_AFTER_MS);
  }

  /** Show the camera with this key, if there is one, and return its element. */
  reveal(key) {
    const camera = this.#all.find((one) => one.key === key);
    if (camera?.element.hidden) this.#setShown(camera, true);
    return camera?.element;
  }

  #choice(camera) {
    camera.checkbox.onchange = ({ target }) => {
      choose(`camera ${camera.key}`, target.checked);
      this.#setShown(camera, target.checked);
    };
    return element("label.choice", { title: camera.key }, camera.checkbox, camera.name);
  }

  #setShown(camera, isShown) {
    camera.element.hidden = !isShown;
    camera.checkbox.checked = isShown;
    camera.show({}); // what it last showed is of another step
    this.#arrange();
    this.onChoice();
  }

  #arrange() {
    const columns = Math.ceil(Math.sqrt(this.#chosen.length)) || 1;
    this.#grid.style.setProperty("--columns", columns);
    this.#grid.style.setProperty("--rows", Math.ceil(this.#chosen.length / columns) || 1);
  }
}

/** Keys without the parts that all of them begin with, such as "observation.images.", which tell none from another. */
function tellingNames(keys) {
  const parts = keys.map((key) => key.split(/(?<=[./])/));
  const isShared = (place) => parts.every((own) => place < own.length - 1 && own[place] === parts[0][place]);
  let shared = 0;
  while (keys.length > 1 && isShared(shared)) shared += 1;
  return parts.map((own) => own.slice(shared).join(""));
}
