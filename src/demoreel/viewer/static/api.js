// Talk to the server, and keep the page's address true.

const SERVER_HEADER = "Demoreel-Server";
const MOST_KEPT_ALIVE = 20_000; // characters. A browser refuses a request of over 64 KB that may outlive its page
const POLL_MS = 1000;
const ADDRESS_MS = 350; // Safari refuses more than 100 changes in 30 seconds

// The server hands over the token once, after the "#". Unlike a cookie, this storage is not shared between ports.
const handedOver = new URLSearchParams(location.hash.slice(1)).get("token");
if (handedOver) {
  localStorage.setItem("token", handedOver);
  history.replaceState(null, "", location.pathname + location.search);
}
export const token = localStorage.getItem("token");

export function address(path, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== null && value !== ""));
  return given.size ? `${path}?${given}` : path;
}

/** An episode, or a place in it: the steps from `step` up to but not including `stop`, and a field. */
export function episodeAddress(id, { step = null, stop = null, field = null } = {}) {
  return address("/episode", { id, step, stop, field });
}

let pendingAddress = null;

/** Show this query in the address bar, without a new entry in the history. */
export function remember(query) {
  if (pendingAddress === null) setTimeout(flushAddress, ADDRESS_MS);
  pendingAddress = address(location.pathname, query);
}

export function flushAddress() {
  const isNew = pendingAddress !== null && pendingAddress !== location.pathname + location.search;
  if (isNew) history.replaceState(null, "", pendingAddress);
  pendingAddress = null;
}

addEventListener("beforeunload", flushAddress);

let serverName = ""; // of the server that this page first heard from

async function request(path, query, options) {
  const headers = { ...options?.headers, [SERVER_HEADER]: serverName, Authorization: `token ${token}` };
  const response = await fetch(address(`/api/${path}`, query), { ...options, headers }).catch(() => {
    throw new Error("The viewer does not answer. Is `demoreel view` still running?");
  });
  if (!response.ok) throw new Error(await response.text());
  serverName = response.headers.get(SERVER_HEADER);
  return response;
}

export async function getJson(path, query) {
  return (await request(path, query)).json();
}

export async function putJson(path, value) {
  const headers = { "Content-Type": "application/json" };
  const body = JSON.stringify(value);
  return (await request(path, {}, { method: "PUT", headers, body, keepalive: body.length < MOST_KEPT_ALIVE })).json();
}

/** A JSON header, with the binary `parts` that follow it. */
export async function getParts(path, query) {
  const buffer = await (await request(path, query)).arrayBuffer();
  let end = 4 + new DataView(buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(buffer.slice(4, end)));
  return { ...header, parts: header.sizes.map((size) => buffer.slice(end, (end += size))) };
}

export const asPicture = (jpeg) => createImageBitmap(new Blob([jpeg], { type: "image/jpeg" }));

/** Ask about work in the background: `first` is the first answer, and `last` the one with which the work is done. */
export function watch(path, query, signal = null) {
  const first = getJson(path, query);
  const last = first.then(async (answer) => {
    while (!answer.done) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      signal?.throwIfAborted();
      answer = await getJson(path, query);
    }
    if (answer.problem) throw new Error(answer.problem);
    return answer;
  });
  return { first, last };
}

const marksChannel = new BroadcastChannel("marks");

/** Tell this viewer's other tabs that a mark was saved. */
export const announceMarks = () => marksChannel.postMessage(null);

/** Call back when another tab has saved a mark, and on coming back to this tab, since anything may write the file. */
export function whenMarksChange(callback) {
  marksChannel.addEventListener("message", () => callback());
  addEventListener("focus", () => callback());
  document.addEventListener("visibilitychange", () => document.hidden || callback());
}

/** Wrap slow work so that one call runs at a time, and of those that came meanwhile only the last. */
export function latestOnly(work) {
  let isBusy = false;
  let waiting = null;
  return async (...given) => {
    waiting = given;
    if (isBusy) return;
    isBusy = true;
    try {
      while (waiting) {
        const next = waiting;
        waiting = null;
        await work(...next);
      }
    } finally {
      isBusy = false;
    }
  };
}
