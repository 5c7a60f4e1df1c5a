// The cursor, and the clock that moves it.

import { latestOnly } from "../api.js";

export const ASSUMED_FPS = 10;
const STALL_MS = 200; // after a longer wait for frames, play goes on from where it was instead of catching up
const LAG_MS = 200; // up to so far behind the clock, it catches up without leaving out a step
const EARLY_MS = 4; // so much too soon is on time: else a rate that divides the screen's would waver between two frames

export class Player {
  step = 0;
  speed = 1;
  #episode;
  #cameras;
  #onStep = [];
  #onPlaying = [];
  #run = null; // identifies the loop that is playing
  #showCameras;

  constructor(episode, cameras) {
    this.#episode = episode;
    this.#cameras = cameras;
    this.#showCameras = latestOnly(async (step) => {
      const frames = await cameras.load(step, "stills");
      if (!this.isPlaying) cameras.show(frames, step !== this.step);
    });
    cameras.onChoice = () => this.isPlaying || this.seek(this.step);
  }

  get isPlaying() {
    return this.#run !== null;
  }

  onStep(listener) {
    this.#onStep.push(listener);
  }

  onPlaying(listener) {
    this.#onPlaying.push(listener);
  }

  /** Seconds from the first step. */
  timeOf(step) {
    return this.#episode.times?.[step] ?? step / (this.#episode.fps ?? ASSUMED_FPS);
  }

  /** Pause, and move the cursor at once. The cameras follow together. */
  seek(step) {
    this.#setRun(null);
    const wanted = Math.max(0, Math.min(step, this.#episode.length - 1));
    this.#showCameras(wanted); // first, so that the server works while the page does
    this.#cameras.fadeUntilShown();
    this.#setStep(wanted);
  }

  stop() {
    this.#setRun(null);
  }

  toggle() {
    if (this.isPlaying) return this.seek(this.step);
    if (this.step === this.#episode.length - 1) this.seek(0);
    this.#setRun({});
    this.#play(this.#run);
  }

  /** The cursor moves only when every camera has the frame, so they never part. */
  async #play(run) {
    const last = this.#episode.length - 1;
    let time = this.timeOf(this.step);
    let before = null;
    for (let step = Math.min(this.step + 1, last); run === this.#run; ) {
      // Decoded before it is due, so that frames, cursor and values change in one repaint.
      this.#cameras.readAhead(step);
      const frames = await this.#cameras.load(step, "film");
      do {
        // Even an animation frame in which nothing changes has a cost, so none is asked for before it is of use.
        const dueAt = (before ?? 0) + Math.min((1000 * (this.timeOf(step) - time)) / this.speed, STALL_MS / 2);
        const wait = dueAt - performance.now() - EARLY_MS;
        if (wait > 0) await new Promise((resolve) => setTimeout(resolve, wait));
        const now = await new Promise(requestAnimationFrame);
        if (run !== this.#run) return;
        if (before !== null && now - before < STALL_MS) time += ((now - before) / 1000) * this.speed;
        before = now;
      } while (time + (EARLY_MS / 1000) * this.speed < this.timeOf(step));
      this.#cameras.show(frames, false);
      this.#setStep(step);
      if (step === last) return this.seek(last);
      step = Math.max(step + 1, this.#stepAt(time - (LAG_MS / 1000) * this.speed));
    }
  }

  #stepAt(time) {
    let step = this.step;
    while (step + 1 < this.#episode.length && this.timeOf(step + 1) <= time) step += 1;
    return step;
  }

  #setStep(step) {
    this.step = step;
    for (const listener of this.#onStep) listener(step);
  }

  #setRun(run) {
    this.#run = run;
    for (const listener of this.#onPlaying) listener(this.isPlaying);
  }
}
