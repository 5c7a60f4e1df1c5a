// The first page: what the dataset is, and its episodes.

import { getFindings, getJson } from "../api.js";
import { element, foldable, later, panel, problem } from "../dom.js";
import { findingList } from "../findings.js";
import { counted, duration, whole } from "../text.js";
import { actionHistograms, lengthHistogram } from "./histograms.js";
import { EpisodeList } from "./list.js";
import { treeNode } from "./tree.js";

export async function show(body, query) {
  const dataset = await getJson("dataset");
  const list = new EpisodeList(dataset, query);
  const findings = getFindings();
  findings.then(
    (found) => list.setFindings(found),
    () => list.setFindings([]),
  );
  document.title = `${dataset.name} · demoreel`;
  body.append(
    heading(dataset),
    element(
      "main.overview",
      element("div", missing(dataset.about), list.element, marksNote(dataset)),
      element(
        "aside",
        panel(
          "Findings",
          later(async () => findingList(await findings), "Checking…"),
        ),
        panel("Episode lengths", lengthHistogram(dataset.lengths)),
        panel(
          "Actions",
          later(async () => actionHistograms(await getJson("histograms")), "Measuring…"),
        ),
        panel(
          "Structure",
          later(async () => element("div.tree", treeNode(await getJson("tree")))),
        ),
      ),
    ),
  );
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
    foldable(summary, () => about.missing.map(problem)),
  );
}

function marksNote({ marksFile }) {
  return element("p.faint.note", "Marks are saved in ", element("code", marksFile));
}
