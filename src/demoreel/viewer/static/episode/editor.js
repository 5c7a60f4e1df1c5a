// The dialog in which a task or a subtask is typed, with earlier texts to choose from.

import { element } from "../dom.js";

const MOST_SUGGESTED = 6;
const TITLES = { task: "Task", subtask: "Subtask" };

export class Editor {
  /** Resolves when it is not open. */
  closed = Promise.resolve();
  #request = null;
  #onClosed;
  #earlier = [];
  #suggested = [];
  #title = element("h2", { id: "editor-title" });
  #text = element("input", { type: "text", autocomplete: "off", oninput: () => this.#suggest(this.#text.value) });
  #first = element("input", { type: "number", required: true, min: 0 });
  #last = element("input", { type: "number", required: true });
  #steps = element(
    "div.tools",
    element("label", "First step ", this.#first),
    element("label", "Last step ", this.#last),
  );
  #suggestions = element("div.suggestions");
  #remove = element("button.remove", { type: "button" });
  #form;

  constructor(queue) {
    this.#remove.onclick = () => queue.input((input) => this.#end(input, ""));
    const onsubmit = (event) => {
      event.preventDefault();
      queue.input((input) => this.#submit(input));
    };
    const onclose = () => this.isOpen && !this.element.open && this.#close(); // as by a phone's Back
    const cancel = element("button", { type: "button", onclick: () => this.#close() }, "Cancel");
    const buttons = element("div.tools", this.#remove, cancel, element("button.save", "Save"));
    const contents = [this.#title, this.#text, this.#suggestions, this.#steps, buttons];
    this.#form = element("form", { onsubmit, noValidate: true }, contents);
    this.element = element("dialog.editor", { onclose }, this.#form);
    this.element.setAttribute("aria-labelledby", this.#title.id);
    this.element.onkeydown = (event) => {
      if (event.key !== "Escape" || event.isComposing) return;
      event.preventDefault(); // the browser would close it only later, perhaps after the next key
      event.stopPropagation();
      this.#close();
    };
    this.#text.onkeydown = (event) => {
      if (!event.isComposing && this.#walk(event.key)) event.preventDefault();
    };
  }

  get isOpen() {
    return this.#request !== null;
  }

  /** `request`: its kind, text, earlier texts, any steps, its removal's name, and `save(input, text, start, stop)`. */
  open(request) {
    const { kind, text, earlier, steps, removal } = (this.#request = request);
    this.closed = new Promise((resolve) => (this.#onClosed = resolve));
    this.#title.textContent = this.#text.ariaLabel = TITLES[kind];
    this.#text.value = text;
    this.#steps.hidden = this.#first.disabled = this.#last.disabled = !steps;
    if (steps) {
      Object.assign(this.#first, { value: steps.start, max: steps.length - 1 });
      Object.assign(this.#last, { value: steps.stop - 1, max: steps.length - 1 });
    }
    Object.assign(this.#remove, { hidden: !removal, textContent: removal || "" });
    this.#earlier = earlier;
    this.#suggest("");
    this.element.showModal();
    this.#text.select();
  }

  /** Take a key that was pressed before the dialog was there. */
  type(key, input) {
    const field = this.#text;
    if (key === "Enter") return this.#submit(input);
    if (key === "Escape") return this.#close();
    if (this.#walk(key)) return;
    const { selectionStart: start, selectionEnd: end } = field;
    if (key === "Backspace") field.setRangeText("", start < end ? start : Math.max(0, start - 1), end, "end");
    else if ([...key].length === 1) field.setRangeText(key, start, end, "end");
    this.#suggest(field.value);
  }

  #suggest(typed) {
    const words = typed.toLowerCase().split(/\s+/);
    const fits = (text) => text !== this.#text.value && words.every((word) => text.toLowerCase().includes(word));
    this.#suggested = this.#earlier.filter(fits).slice(0, MOST_SUGGESTED);
    const onclick = (place) => () => this.#pick(place);
    const button = (text, place) => element("button", { type: "button", tabIndex: -1, onclick: onclick(place) }, text);
    this.#suggestions.replaceChildren(...this.#suggested.map(button));
  }

  /** Up and down go through the suggestions. Returns whether the key was one of them. */
  #walk(key) {
    const { length } = this.#suggested;
    if (!["ArrowUp", "ArrowDown"].includes(key) || !length) return false;
    const place = this.#suggested.indexOf(this.#text.value);
    this.#pick(key === "ArrowDown" ? (place + 1) % length : (Math.max(place, 0) + length - 1) % length);
    return true;
  }

  #pick(place) {
    this.#text.value = this.#suggested[place];
    this.#text.focus();
    [...this.#suggestions.children].forEach((button, own) => (button.ariaCurrent = own === place));
  }

  #submit(input) {
    this.#last.min = this.#first.value;
    if (this.#form.reportValidity()) this.#end(input, this.#text.value.trim());
  }

  #end(input, text) {
    const { save } = this.#request;
    const span = text ? [this.#first.valueAsNumber, this.#last.valueAsNumber + 1] : [0, 0];
    this.#close();
    save(input, text, ...span);
  }

  #close() {
    this.#request = null;
    this.#text.blur(); // or the next key could still land in it
    this.element.close();
    this.#onClosed();
  }
}
