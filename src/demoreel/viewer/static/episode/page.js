// One episode: its cameras and curves under one cursor.

import { episodeAddress, getJson, remember } from "../api.js";
import { definitions, element, foldable, later } from "../dom.js";
import { findingPanels } from "../findings.js";
import { whole } from "../text.js";
import { bandLanes, findingLane } from "./bands.js";
import { Cameras } from "./cameras.js";
import { curveGroups } from "./curves.js";
import { bindKeys } from "./keys.js";
import { Marking } from "./marking.js";
import { ModelInput } from "./model.js";
import { Player } from "./player.js";
import { Timeline } from "./timeline.js";
import { transport } from "./transport.js";

export async function show(body, query) {
  const episode = await getJson("episode", { id: query.get("id") });
  episode.route = `episode/${episode.position}`;
  const cameras = new Cameras(episode);
  const player = new Player(episode, cameras);
  const timeline = new Timeline(episode, player);
  const marking = new Marking(episode, player, timeline);
  const model = new ModelInput(episode, player, timeline);
  const open = (id) => id !== null && marking.leaveFor(episodeAddress(id));
  const findings = findingPanels(episode.id, ({ step }) => step !== null && player.seek(step));
  timeline.append(
    later(async () => findingLane(await findings.found, timeline), ""),
    later(async () => bandLanes(await getJson(`${episode.route}/bands`), timeline), ""),
    curveGroups(episode, timeline, model),
  );
  const recorded = foldable("Recorded with this episode", () => definitions(episode.meta));
  document.title = `${episode.id} · ${episode.dataset}`;
  body.classList.add("one-screen");
  body.append(
    heading(episode, open, marking),
    element(
      episode.cameras.length ? "main.episode-page" : "main.episode-page.no-cameras",
      element(
        "div.watch",
        episode.task && element("p.task-text", episode.task),
        cameras.element,
        model.element,
        findings.element,
        episode.meta.length > 0 && element("section.panel", recorded),
        element("section.panel", bindKeys({ episode, player, timeline, marking, model, open })),
      ),
      element(
        "section.panel.plots",
        element("div.pinned", transport(episode, player, timeline), timeline.axis),
        timeline.element,
      ),
    ),
  );
  const rememberUnlessPlaying = () => player.isPlaying || remember({ id: episode.id, step: player.step });
  player.onStep(rememberUnlessPlaying);
  player.onPlaying(rememberUnlessPlaying);
  player.seek(parseInt(query.get("step")) || 0);
}

function heading(episode, open, marking) {
  const name = /^\d+$/.test(episode.id) ? `episode ${episode.id}` : episode.id;
  const neighbour = (id, label, sign) =>
    element("button", { ariaLabel: label, title: label, disabled: id === null, onclick: () => open(id) }, sign);
  return element(
    "header.bar",
    element("h1", element("a", { href: "/" }, episode.dataset), element("span.faint", " / "), name),
    element(
      "nav.tools",
      neighbour(episode.previous, "Previous episode (P)", "‹"),
      neighbour(episode.next, "Next episode (N)", "›"),
      element("span.faint", `${whole(episode.position + 1)} of ${whole(episode.episodes)}`),
    ),
    marking.element,
  );
}
