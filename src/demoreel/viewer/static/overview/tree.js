// The structure that `demoreel tree` prints, as nested folds.

import { element } from "../dom.js";
import { keptFoldable } from "../listing.js";
import { whole } from "../text.js";

const OPEN_LEVELS = 3;

export function treeNode(node, above = []) {
  const [level, path] = [above.length, [...above, node.name]];
  const name = level ? node.name : node.name.split("/").filter(Boolean).at(-1);
  const heading = [element("span.name", name ?? "/"), " ", element("span.faint", remarks(node))];
  const attributes = Object.entries(node.attributes);
  if (!node.children.length && !attributes.length && !node.preview) return element("div.leaf", heading);
  const contents = () => [
    node.preview && element("div.leaf.faint", node.preview),
    attributes.map(([key, preview]) => element("div.leaf.faint.attribute", { title: preview }, `@${key} = ${preview}`)),
    node.children.map((child) => treeNode(child, path)),
  ];
  return keptFoldable(`tree ${path.join("/")}`, heading, contents, node.kind === "group" && level < OPEN_LEVELS);
}

function remarks(node) {
  return [
    node.link && `→ ${node.link}`,
    node.dtype,
    node.shape?.length && node.shape.join("×"),
    node.same_as && `the same group as ${node.same_as}`,
    node.repeats?.count > 1 && `and ${whole(node.repeats.count - 1)} more, to ${node.repeats.last}`,
    node.problem && `(${node.problem})`,
  ]
    .filter(Boolean)
    .join(" ");
}
