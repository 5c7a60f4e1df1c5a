// One episode: its cameras and curves under one cursor.

import { getJson, remember } from "../api.js";
import { definitions, element, foldable, later } from "../dom.js";
import { findingPanels } from "../findings.js";
import { bandLanes, findingLane } from "./bands.js";
import { Cameras } from "./cameras.js";
import { keepingFold } from "./choices.js";
import { Curves } from "./curves.js";
import { keyList } from "./keys.js";
import { Labels } from "./labels.js";
import { ModelInput } from "./model.js";
import { Player } from "./player.js";
import { Timeline } from "./timeline.js";
import { transport } from "./transport.js";

const PAGE_SHARE = 0.85; // a page overlaps the one before, so that no lane is only ever seen in part

export class EpisodeView {
  #episode;
  #cameras;
  #curves;
  #bands;
  #watch;
  #plots;
  #pinned;
  #leaving = new AbortController();
  #place = {}; // that a link has named

  constructor(episode, commands) {
    this.#episode = episode;
    this.#cameras = new Cameras(episode);
    const player = (this.player = new Player(episode, this.#cameras));
    const timeline = (this.timeline = new Timeline(episode, player));
    this.model = new ModelInput(episode, player, timeline);
    this.labels = new Labels(episode, player, timeline, commands);
    this.#curves = new Curves(episode, timeline, this.model);
    this.#bands = getJson(`${episode.route}/bands`).then((bands) => bandLanes(bands, timeline));
    const findings = findingPanels(episode.id, (place) => this.reveal(place), this.#leaving.signal);
    timeline.append(
      later(async () => findingLane(await findings.found, timeline), ""),
      later(() => this.#bands, ""),
      this.#curves.element,
    );
    const folded = (name, make) => element("section.panel", keepingFold(name, foldable(name, make)));
    this.#watch = element(
      "div.watch",
      this.labels.element,
      this.#cameras.element,
      this.model.element,
      findings.element,
      episode.meta.length > 0 && folded("Recorded with this episode", () => definitions(episode.meta)),
      folded("Keys", keyList),
    );
    this.#pinned = element("div.pinned", transport(episode, player, timeline), timeline.axis, this.labels.lane);
    this.#plots = element("section.panel.plots", this.#pinned, timeline.element);
    new ResizeObserver(() => this.#measurePinned()).observe(this.#pinned);
    const kind = episode.cameras.length ? "main.episode-page" : "main.episode-page.no-cameras";
    this.element = element(kind, this.#watch, this.#plots);
    document.title = `${episode.id} · ${episode.dataset}`;
    player.onStep(() => this.#remember());
    player.onPlaying(() => this.#remember());
  }

  showMark(mark) {
    this.timeline.setTrim(mark);
    this.labels.show(mark);
  }

  /** Hand over to the next episode, with the same curves in sight. */
  replaceWith(next) {
    const { scrollTop } = this.#plots;
    this.player.stop();
    this.#leaving.abort();
    this.element.replaceWith(next.element);
    next.#plots.scrollTop = scrollTop;
    next.player.seek(0);
    return next;
  }

  /** Show the steps from `step` up to `stop`, and the field. Each may be null. */
  async reveal({ step = null, stop = null, field = null }) {
    this.#place = { step, stop, field };
    this.timeline.shade(step, stop);
    if (step !== null) this.player.seek(step);
    for (const earlier of this.element.querySelectorAll(".revealed")) earlier.classList.remove("revealed");
    if (field === null) return;
    const camera = this.#cameras.reveal(field);
    const curves = this.#curves.reveal(field);
    const bands = await this.#bands.catch(() => null); // they lie above the curves, and would push those down
    const shown = camera ?? curves ?? [...(bands?.children ?? [])].find((lane) => lane.dataset.field === field);
    this.#measurePinned();
    shown?.classList.add("revealed");
    shown?.scrollIntoView({ block: shown.offsetHeight > this.#room ? "start" : "nearest" });
  }

  /** By a page: the curves, unless the focus is in the other half. */
  scroll(sign) {
    const halves = this.#watch.contains(document.activeElement) ? [this.#watch, this.#plots] : [this.#plots];
    const canMove = ({ scrollTop, scrollHeight, clientHeight }) =>
      sign < 0 ? scrollTop > 0 : scrollTop + clientHeight < scrollHeight - 1;
    const scroller = halves.find(canMove) ?? document.scrollingElement;
    scroller.scrollBy(0, sign * PAGE_SHARE * (scroller === this.#plots ? this.#room : scroller.clientHeight));
  }

  get #room() {
    return this.#plots.clientHeight - this.#pinned.offsetHeight;
  }

  #measurePinned() {
    this.#plots.style.setProperty("--pinned", `${this.#pinned.offsetHeight}px`);
  }

  /** The address names the linked place for as long as the cursor is there. */
  #remember() {
    const { step, isPlaying } = this.player;
    const place = (this.#place.step ?? 0) === step ? this.#place : {};
    if (!isPlaying) remember({ id: this.#episode.id, ...place, step });
  }
}
