// The list as it was left in this tab: its address, its order, how far it was scrolled, and which groups were open.

import { flushAddress, token } from "./api.js";
import { foldable } from "./dom.js";

const KEY = "list";
const MOST_NEAR = 10_000; // ids kept on each side of the page that was shown, since a browser stores only 5 MB

function read(storage) {
  const stored = JSON.parse(storage.getItem(KEY));
  return stored?.token === token ? stored : null; // or else it is of an earlier viewer on this port
}

function write(storage, state) {
  try {
    storage.setItem(KEY, JSON.stringify(state));
  } catch {
    storage.removeItem(KEY); // it is full, and the dataset's order is better than that of an earlier list
  }
}

// A link that is opened in a new tab starts with an empty session, so the list hands itself over in shared storage.
const isFromList = document.referrer.split("?")[0] === `${location.origin}/`;
let left = read(sessionStorage) ?? (isFromList ? read(localStorage) : null);
if (left) write(sessionStorage, left);

const here = () => location.pathname + location.search;

export const listAddress = () => left?.address ?? "/";

/** The ids before and after an episode, and its place from 1, in the list as it was left or else in the dataset. */
export function neighbours({ id, previous, next, position, episodes }) {
  const at = left?.ids.indexOf(id) ?? -1;
  if (at < 0) return { previous, next, place: position + 1, count: episodes };
  const { ids, skipped, count } = left;
  return { previous: ids[at - 1] ?? null, next: ids[at + 1] ?? null, place: skipped + at + 1, count };
}

/** Where the page was, if this is the address at which the list was left. */
export const placeLeft = () => (left?.address === here() ? left.place : null);

/** A `foldable` that is open again if it was when the list was left. */
export function keptFoldable(name, summary, make, open = false) {
  const details = foldable(summary, make, new Map(left?.folds).get(name) ?? open);
  details.dataset.fold = name;
  return details;
}

/** Store the list, whose episodes are `ids` in order, and whose page begins at `first` of them. */
export function leaveList(ids, first) {
  flushAddress();
  const folds = [...document.querySelectorAll("details[data-fold]")].map((one) => [one.dataset.fold, one.open]);
  const skipped = Math.max(0, first - MOST_NEAR);
  left = {
    token,
    address: here(),
    place: { top: scrollY, height: document.documentElement.scrollHeight },
    folds: [...new Map([...(left?.folds ?? []), ...folds])],
    ids: ids.slice(skipped, first + MOST_NEAR),
    skipped,
    count: ids.length,
  };
  for (const storage of [sessionStorage, localStorage]) write(storage, left);
}
