// How far the review has come, and the command that uses its marks.

import { element } from "../dom.js";
import { keptFoldable } from "../listing.js";
import { counted, whole } from "../text.js";

export function tally({ packCommand, marksFile }, episodes) {
  const counts = element("span.counts");
  const bars = { keep: element("span.keep"), drop: element("span.drop") };
  const command = element("code");
  const copied = element("span.faint", { ariaLive: "polite" });
  const choice = (checked) => {
    const [input, text] = [
      element("input", { type: "radio", name: "taken", checked, onchange: update }),
      element("span"),
    ];
    return { input, text, label: element("label", input, text) };
  };
  const [notDropped, onlyKept] = [choice(true), choice(false)];

  const use = element(
    "div.use",
    element("div.choices", { role: "radiogroup", ariaLabel: "Episodes to take" }, notDropped.label, onlyKept.label),
    element("p.command", command),
    element("div.tools", element("button", { onclick: copy }, "Copy the command"), copied),
  );
  const advice = element("p", "Open an episode, and press K to keep it or D to drop it. N opens the next.");

  function update() {
    const total = episodes.all.length;
    const [kept, dropped] = ["keep", "drop"].map(
      (name) => episodes.all.filter(({ verdict }) => verdict === name).length,
    );
    const unmarked = total - kept - dropped;
    counts.textContent = `${whole(kept)} kept · ${whole(dropped)} dropped · ${whole(unmarked)} unmarked`;
    use.hidden = dropped === total || episodes.all.every(({ marks }) => !marks.length); // the command would fail
    advice.hidden = !use.hidden;
    bars.keep.style.width = `${(100 * kept) / total}%`;
    bars.drop.style.width = `${(100 * dropped) / total}%`;
    notDropped.text.textContent = `The kept and the unmarked: ${counted(total - dropped, "episode")}`;
    onlyKept.text.textContent = `Only the kept: ${counted(kept, "episode")}`;
    onlyKept.input.disabled = kept === 0;
    if (kept === 0) notDropped.input.checked = true;
    command.textContent = onlyKept.input.checked ? `${packCommand} --only-kept` : packCommand;
    copied.textContent = "";
  }

  async function copy() {
    try {
      await navigator.clipboard.writeText(command.textContent);
      copied.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(command); // a page that is not on loopback has no clipboard
      copied.textContent = "Selected: copy it with the keyboard";
    }
  }

  const summary = [counts, element("span.progress", bars.keep, bars.drop), element("span.invite", "Use the marks")];
  const contents = () => [advice, use, element("p.faint.note", "Marks are saved in ", element("code", marksFile))];
  update();
  episodes.onChange(update);
  return element("section.panel.tally", keptFoldable("tally", summary, contents));
}
