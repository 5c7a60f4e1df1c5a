// The page on which episodes are reviewed. They take turns in it without a reload, so no key is lost between two.

import { getJson } from "../api.js";
import { element, panel } from "../dom.js";
import { findingPanels } from "../findings.js";
import { makeCommands } from "./commands.js";
import { Heading, title } from "./heading.js";
import { bindKeys } from "./keys.js";
import { loadEpisode, Review } from "./review.js";
import { EpisodeView } from "./view.js";

export async function show(body, query) {
  const [first, marks, tasks] = await Promise.all([loadEpisode(query.get("id")), getJson("marks"), getJson("tasks")]);
  if (first.leftOut) return showLeftOut(body, first);
  const review = new Review(first, marks);
  const commands = makeCommands(review, () => view, tasks);
  const heading = new Heading(review, commands);
  let view = new EpisodeView(first, commands);
  review.queue.onChange = () => heading.update();
  review.onMark = () => {
    heading.update();
    view.showMark(review.mark);
  };
  review.onLeaving = (isLeaving) => (view.element.inert = isLeaving);
  review.onEpisode = () => {
    view = view.replaceWith(new EpisodeView(review.episode, commands));
    heading.showEpisode();
  };
  body.classList.add("one-screen");
  body.append(heading.element, view.element, review.notices.element, review.editor.element);
  heading.showEpisode();
  review.onMark();
  const [step, stop] = ["step", "stop"].map((name) => (/^\d+$/.test(query.get(name)) ? Number(query.get(name)) : null));
  view.player.seek(step ?? 0);
  view.reveal({ step, stop, field: query.get("field") });
  bindKeys(review, commands, () => view);
}

function showLeftOut(body, episode) {
  document.title = `${episode.id} · ${episode.dataset}`;
  const reasons = episode.leftOut.map((reason) => element("p", reason));
  const findings = findingPanels(episode.id, () => {});
  body.append(
    element("header.bar", element("h1", title(episode))),
    element("main.failed", panel("This episode is left out of the dataset", reasons), findings.element),
  );
}
