// Show what `demoreel check` found and why `demoreel rank` suspects an episode, with links to the places concerned.

import { episodeAddress, watch } from "./api.js";
import { element, foldable, later, panel } from "./dom.js";
import { keptFoldable } from "./listing.js";
import { episodeName, whole } from "./text.js";

export const SEVERITIES = ["error", "warning", "note"];
const WEIGHTS = { error: 1e6, warning: 1e3, note: 1 };
const MOST_LISTED = 50;

/** Orders lists of findings by their gravest, and then by their number. */
export const gravity = (findings) => findings.reduce((sum, { severity }) => sum + WEIGHTS[severity], 0);

export function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
    groups.get(keyOf(item)).push(item);
  }
  return groups;
}

function byCode(findings) {
  const groups = grouped(findings, ({ code }) => code);
  return [...groups.values()].sort((first, second) => gravity(second) - gravity(first));
}

/** The places of a finding or a reason: one for each run of steps, or else one without steps. */
export function placesOf({ spans, field }) {
  return (spans.length ? spans : [{ step: null, stop: null }]).map((span) => ({ ...span, field }));
}

const counts = (group) => `${group[0].code}${group.length > 1 ? ` ×${whole(group.length)}` : ""}`;

/** A badge for each code among one episode's findings, which leads to the first of them. */
export function badges(findings) {
  return byCode(findings).map((group) => {
    const { severity, episode, field, text } = group[0];
    const href = episodeAddress(episode, placesOf(group[0])[0]);
    const title = [severity, field, text].filter(Boolean).join(": ");
    return element(`a.badge.${severity}`, { href, title }, sign(severity), counts(group));
  });
}

/** Each severity has a shape of its own, so that colour is not needed to tell them apart. */
const sign = (severity) => element("span.sign", { role: "img", ariaLabel: severity });

/** The overview's findings, by code. */
export function datasetFindings({ findings, unchecked }) {
  const groups = byCode(findings).map((group) =>
    keptFoldable(`finding ${group[0].code}`, groupTitle(group), () => groupContents(group, null)),
  );
  return [groups.length ? groups : element("p.faint", "Nothing found in what was checked."), notChecked(unchecked)];
}

/**
 * An episode's panels of findings and rank. Their links call `reveal({ step, stop, field })`.
 * `found` resolves to the episode's findings, one for each place, and never fails. `signal` ends the waiting.
 */
export function findingPanels(id, reveal, signal = null) {
  const [report, ranking] = ["findings", "ranking"].map((path) => watch(path, { episode: id }, signal).last);
  const listed = (findings, open) =>
    byCode(findings).map((group) => foldable(groupTitle(group), () => groupContents(group, reveal), open));
  const findings = async () => {
    const answer = await report;
    const groups = grouped(answer.findings, ({ isShared }) => isShared);
    const shared = (groups.get(true) ?? []).map((one) => ({ ...one, episode: id }));
    return [
      listed(groups.get(false) ?? [], true),
      !answer.findings.length && element("p.faint", "Nothing found in what was checked."),
      shared.length > 0 && [element("h3.faint", "Shared with other episodes"), listed(shared, false)],
      notChecked(answer.unchecked),
    ];
  };
  const rank = async () => episodeRank(await ranking, reveal);
  return {
    element: element(
      "div.review",
      panel("Rank", element("div.ranked", later(rank, "Ranking…"))),
      panel("Findings", element("div.found", later(findings, "Checking…"))),
    ),
    found: report.then(
      (answer) => answer.findings.flatMap((one) => placesOf(one).map((place) => ({ ...one, ...place }))),
      () => [],
    ),
  };
}

function episodeRank({ ranking: [entry], count }, reveal) {
  if (!entry) return null;
  const place = `#${whole(entry.place)} of ${whole(count)}, from the worst`;
  if (!entry.reasons.length) return element("p.faint", `Not suspect. ${place}.`);
  const reasons = entry.reasons.map((reason) => reasonLine(entry.episode, reason, reveal));
  return [element("p", suspectBadge(entry), place), reasons];
}

export const suspectBadge = ({ reasons }) =>
  reasons.length > 0 && element("span.badge.warning", sign("warning"), "suspect");

export function reasonLine(episode, reason, reveal = null) {
  const links = placesOf(reason).map((place) => {
    const words = stepWords(place) ?? (place.field && "Show"); // its text names the field
    return words && [" ", placeLink(episode, place, words, reveal)];
  });
  return element("p.reason", reason.text, links);
}

function groupTitle(group) {
  const { severity } = group[0];
  return [
    element(`span.badge.${severity}`, sign(severity), counts(group)),
    element("span.faint.severity", { ariaHidden: true }, severity),
  ];
}

function groupContents(group, reveal) {
  const more = group.length - MOST_LISTED;
  return [
    group.slice(0, MOST_LISTED).map((finding) => findingLine(finding, reveal)),
    more > 0 && element("p.finding.faint", `${whole(more)} more. The list's filter shows their episodes.`),
    element("p.finding.faint", `${group[0].cause} ${group[0].remedy}`),
  ];
}

function findingLine(finding, reveal) {
  const places = where(finding, reveal).filter(Boolean);
  const separated = places.map((place, at) => [place, at + 1 < places.length ? ", " : ": "]);
  const isLinked = places.length > 0 || reveal || finding.episode === null;
  const last = !isLinked && [" ", placeLink(finding.episode, {}, "Show", null)];
  return element("p.finding", separated, finding.text, last);
}

/** Links to a finding's places. On an episode's own page, which has `reveal`, they leave out its id. */
function where(finding, reveal) {
  const { episode, field } = finding;
  if (episode === null) return [field && element("span.place", field)];
  return placesOf(finding).map((place, number) => {
    const named = number ? [] : [reveal || finding.namesEpisode ? null : episodeName(episode), field];
    const words = [...named, stepWords(place)].filter(Boolean).join(" · ");
    return words && placeLink(episode, place, words, reveal);
  });
}

function stepWords({ step, stop }) {
  if (step === null) return null;
  return stop > step + 1 ? `steps ${whole(step)}–${whole(stop - 1)}` : `step ${whole(step)}`;
}

function placeLink(episode, place, words, reveal) {
  const link = element("a.place", { href: episodeAddress(episode, place) }, words);
  link.onclick = (event) => {
    if (!reveal || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    reveal(place);
  };
  return link;
}

function notChecked(texts) {
  if (!texts.length) return null;
  const command = element("code", "demoreel check --deep");
  return element("p.faint.unchecked", `Not checked: ${texts.join("; ")}. `, command, " reads everything.");
}
