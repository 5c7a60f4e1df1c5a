// Make elements. A string always becomes a text node, so nothing from a dataset is ever parsed as HTML.

/** `element("a.link", { href }, "text", child)`. An object sets properties; false and null are skipped. */
export function element(selector, ...contents) {
  const [tag, ...classes] = selector.split(".");
  const made = document.createElement(tag);
  if (classes.length) made.className = classes.join(" ");
  for (const content of contents.flat(Infinity)) {
    if (content instanceof Node || typeof content === "string") made.append(content);
    else if (content) Object.assign(made, content);
  }
  return made;
}

export function problem(cause) {
  return element("p.problem", { role: "alert" }, cause instanceof Error ? cause.message : cause);
}

/** An element that shows what `load` resolves to, or its error: one failure leaves the rest of the page working. */
export function later(load, waiting = "Loading…") {
  const place = element("div", { ariaBusy: true }, element("p.faint", waiting));
  load()
    .catch(problem)
    .then((contents) => {
      fill(place, contents);
      place.ariaBusy = false;
    });
  return place;
}

/** Replace what is in `place` with contents as `element` takes them. */
export const fill = (place, contents) => place.replaceChildren(...element("div", contents).childNodes);

export function panel(title, ...contents) {
  return element("section.panel", element("h2", title), contents);
}

/** A `details` whose contents are made when it is first opened. */
export function foldable(summary, make, open = false) {
  const details = element("details", { open }, element("summary", summary));
  const unfold = () => details.append(element("div", make()));
  if (open) unfold();
  else details.addEventListener("toggle", unfold, { once: true });
  return details;
}

export function definitions(pairs) {
  return element(
    "dl",
    pairs.map(([name, value]) => [element("dt", name), element("dd", value)]),
  );
}
