// The one order in which the user's actions happen, however long the server takes.

export class Queue {
  /** How many keys and clicks there have been. Each has its number, which tells what the user could see by then. */
  inputs = 0;
  /** How many actions have been added, and how many of them have not ended. */
  added = 0;
  waiting = 0;
  onChange = () => {};
  #last = Promise.resolve();
  #held = [];
  #isHolding = false;

  get isHolding() {
    return this.#isHolding;
  }

  /** Handle a key or a click, at once unless an action holds it back. `handle` gets its number. */
  input(handle) {
    const number = ++this.inputs;
    if (this.#isHolding) this.#held.push(() => handle(number));
    else handle(number);
  }

  /** Run `action` when all before it have ended. */
  add(action) {
    this.#enqueue(action, () => {});
  }

  /** Add an action that changes what keys mean, such as opening another episode. Later input waits for its end. */
  hold(action) {
    this.#isHolding = true;
    this.#enqueue(action, () => {
      this.#isHolding = false;
      while (!this.#isHolding && this.#held.length) this.#held.shift()();
    });
  }

  /** Forget the input that is held back, and return how much it was. */
  discardHeld() {
    return this.#held.splice(0).length;
  }

  async idle() {
    while (this.waiting) await this.#last;
  }

  #enqueue(action, atEnd) {
    this.added += 1;
    this.waiting += 1;
    this.onChange();
    this.#last = this.#last
      .then(action)
      .catch(reportError)
      .then(() => {
        this.waiting -= 1;
        atEnd();
        this.onChange();
      })
      .catch(reportError);
  }
}
