// The scale that the curves of one lane share. It spans the values in view, and names its two ends.

import { element } from "../dom.js";
import { numberText } from "../text.js";

const MARGIN = 8;
const FAR_ORDERS = 3; // in values so many powers of ten above their range, such as times, four digits show no change

export class Scale {
  #series;
  #timeline;
  #steps = "";
  #low;
  #high;
  #ends = [element("span"), element("span")];
  #decimals;
  element = element("div.scale", this.#ends);

  /** Each of `series` has `values`, and `exact` ones too if they are whole numbers that a float would round. */
  constructor(series, timeline) {
    this.#series = series;
    this.#timeline = timeline;
    this.#decimals = decimalsFor(series);
  }

  fit() {
    const [first, end] = this.#timeline.stepsInView(0);
    if (this.#steps === `${first} ${end}`) return;
    this.#steps = `${first} ${end}`;
    const found = this.#series
      .flatMap((one) => extremes(one.values, first, end).map((step) => ({ one, step, value: one.values[step] })))
      .sort((one, other) => one.value - other.value);
    const ends = [found.at(-1), found[0]];
    [this.#high, this.#low] = ends.map((end) => end?.value);
    ends.forEach((end, place) => (this.#ends[place].textContent = end ? this.textAt(end.one, end.step) : ""));
    this.#ends[1].hidden = this.#high === this.#low;
  }

  y(value, height) {
    const share = this.#high > this.#low ? (value / 2 - this.#low / 2) / (this.#high / 2 - this.#low / 2) : 0.5;
    return height - MARGIN - share * (height - 2 * MARGIN);
  }

  textAt(one, step) {
    const [value, decimals] = [one.values[step], this.#decimals];
    if (!Number.isFinite(value)) return String(value);
    if (one.exact) return String(one.exact[step]);
    return decimals === null ? numberText(value) : value.toFixed(Number.isInteger(value) ? 0 : decimals);
  }
}

/** The steps of the least and the greatest finite value, or none. */
function extremes(values, first, end) {
  let [low, high, steps] = [Infinity, -Infinity, []];
  for (let step = first; step < end; step++) {
    const value = values[step];
    if (value < low && value > -Infinity) [low, steps[0]] = [value, step];
    if (value > high && value < Infinity) [high, steps[1]] = [value, step];
  }
  return steps;
}

/** How many decimals show that these values change, or null if the usual digits do. */
function decimalsFor(series) {
  const ends = series.flatMap(({ values }) => extremes(values, 0, values.length).map((step) => values[step]));
  const [low, high] = [Math.min(...ends), Math.max(...ends)];
  const order = (number) => Math.floor(Math.log10(number));
  const size = order(Math.max(-low, high));
  if (!(high > low) || size < -3 || size - order(high - low) < FAR_ORDERS) return null;
  const { values } = series[0];
  const known = (values instanceof Float32Array ? 5 : 15) - size; // further digits would be made up
  return Math.max(0, Math.min(1 - order((high - low) / values.length), known));
}
