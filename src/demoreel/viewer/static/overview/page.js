// The first page: what the dataset is, and its episodes.

import { getJson, latestOnly, watch, whenMarksChange } from "../api.js";
import { element, later, panel, problem } from "../dom.js";
import { datasetFindings } from "../findings.js";
import { keptFoldable, placeLeft } from "../listing.js";
import { counted, duration, whole } from "../text.js";
import { Episodes } from "./episodes.js";
import { actionHistograms, lengthHistogram } from "./histograms.js";
import { EpisodeList } from "./list.js";
import { tally } from "./tally.js";
import { treeNode } from "./tree.js";

export async function show(body, query) {
  history.scrollRestoration = "manual"; // the browser would try before the page has its height
  const place = placeLeft();
  const dataset = await getJson("dataset");
  const episodes = new Episodes(dataset);
  const [report, ranking] = [watch("findings"), watch("ranking")];
  const trouble = element("div.trouble");
  report.last.then(
    ({ findings }) => episodes.setFindings(findings),
    () => episodes.setFindings([]), // the panel of findings says why
  );
  ranking.last.then(
    (answer) => episodes.setRanking(answer.ranking),
    (error) => {
      episodes.setRanking([]);
      trouble.append(problem(`The episodes are not ranked. ${error.message}`));
    },
  );
  // Findings and reasons make rows taller, so a page that is to be as it was left needs those that are known.
  if (place) await Promise.allSettled([report, ranking].map(async ({ first, last }) => (await first).done && last));
  const [histograms, tree] = [getJson("histograms"), getJson("tree")];
  document.title = `${dataset.name} · demoreel`;
  body.append(
    heading(dataset),
    element(
      "main.overview",
      element(
        "div",
        missing(dataset.about),
        trouble,
        tally(dataset, episodes),
        new EpisodeList(dataset, episodes, query).element,
      ),
      element(
        "aside",
        panel(
          "Findings",
          element(
            "div.found",
            later(async () => datasetFindings(await report.last), "Checking…"),
          ),
        ),
        panel("Episode lengths", lengthHistogram(dataset.lengths)),
        panel(
          "Actions",
          later(async () => actionHistograms(await histograms), "Measuring…"),
        ),
        panel(
          "Structure",
          later(async () => element("div.tree", treeNode(await tree))),
        ),
      ),
    ),
  );
  keepMarksFresh(episodes, trouble);
  if (place) scrollBack(body, place, [histograms, tree]);
}

function keepMarksFresh(episodes, trouble) {
  let shown = null;
  const refresh = latestOnly(async () => {
    const failure = await getJson("marks").then(
      (marks) => episodes.setMarks(marks),
      (error) => problem(`The marks shown may be old. ${error.message}`),
    );
    shown?.remove();
    shown = failure;
    if (failure) trouble.append(failure);
  });
  whenMarksChange(refresh);
  refresh(); // one may have been saved since the dataset was asked for
}

/** The page keeps the height that it had until its slow panels have come, or it could not be scrolled as far. */
async function scrollBack(body, { top, height }, slow) {
  Object.assign(body.style, { minHeight: `${height}px`, overflowAnchor: "none" });
  scrollTo(0, top);
  await Promise.allSettled(slow);
  await new Promise(requestAnimationFrame);
  body.style.minHeight = "";
  await new Promise(requestAnimationFrame);
  body.style.overflowAnchor = "";
}

function heading({ name, about }) {
  const facts = [
    about.variant ? `${about.format} (${about.variant})` : about.format,
    counted(about.episodes, "episode"),
    counted(about.steps, "step"),
    about.fps && `${duration(about.steps / about.fps)} at ${Number(about.fps.toFixed(2))} fps`,
    about.tasks && counted(about.tasks, "task"),
    ...Object.entries(about.splits)
      .slice(0, 4)
      .map(([split, episodes]) => episodes && `${split} ${whole(episodes)}`),
  ];
  return element(
    "header.bar",
    element("h1", { title: about.path }, name),
    element("p.faint", facts.filter(Boolean).join(" · ")),
  );
}

function missing(about) {
  if (!about.missing.length) return null;
  const summary = `This dataset is only partly there: ${counted(about.missing.length, "problem")}`;
  return element(
    "div.panel.partial",
    keptFoldable("missing", summary, () => about.missing.map(problem)),
  );
}
