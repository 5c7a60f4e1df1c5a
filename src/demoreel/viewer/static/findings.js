// Show what `demoreel check` found.

import { episodeAddress } from "./api.js";
import { element, foldable } from "./dom.js";
import { whole } from "./text.js";

const WEIGHTS = { error: 1e6, warning: 1e3 };
const MOST_LISTED = 50;

/** Orders lists of findings by their gravest, and then by their number. */
export const gravity = (findings) => findings.reduce((sum, { severity }) => sum + (WEIGHTS[severity] ?? 1), 0);

export function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(keyOf(item))) groups.set(keyOf(item), []);
    groups.get(keyOf(item)).push(item);
  }
  return groups;
}

function byCode(findings) {
  const groups = grouped(findings, ({ severity, code }) => `${severity} ${code}`);
  return [...groups.values()].sort((first, second) => gravity(second) - gravity(first));
}

function badge(group) {
  const { severity, code, message } = group[0];
  const text = group.length > 1 ? `${code} ×${whole(group.length)}` : code;
  return element(`span.badge.${severity}`, { title: `${severity}: ${message}` }, text);
}

export const badges = (findings) => byCode(findings).map(badge);

/** Findings by code, each with a link to where it is. Within an episode's page, `seek` follows those links. */
export function findingList(findings, seek = null) {
  if (!findings.length) return element("p.faint", "Nothing found.");
  const listed = (group) => [
    element("p.finding.faint", `${group[0].cause} ${group[0].remedy}`),
    group.slice(0, MOST_LISTED).map((finding) => element("p.finding", place(finding, seek), finding.message)),
    group.length > MOST_LISTED &&
      element("p.faint", `${whole(group.length - MOST_LISTED)} more; demoreel check lists all.`),
  ];
  return byCode(findings).map((group) => foldable(badge(group), () => listed(group), seek !== null));
}

function place({ episode, step }, seek) {
  if (episode === null || (seek && step === null)) return null;
  const words = [seek ? null : episode, step === null ? null : `step ${whole(step)}`].filter(Boolean).join(", ");
  const link = element("a", { href: episodeAddress(episode, step) }, words);
  if (seek) {
    link.addEventListener("click", (event) => {
      event.preventDefault();
      seek(step);
    });
  }
  return link;
}
