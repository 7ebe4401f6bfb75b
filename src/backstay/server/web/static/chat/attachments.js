// The files of a message that is being written. One that could not be uploaded stays listed, and holds the message back.
import { upload } from "../api.js";
import { fill, h, icon } from "../dom.js";
import { iconButton } from "../ui.js";

export class Attachments {
  node = h(".actions");
  #items; // each has a `name`, and in time either `stored` or an `error`
  #uploading = Promise.resolve();
  #onChange;

  constructor(stored, onChange) {
    this.#items = stored.map((each) => ({ name: each.name, stored: each }));
    this.#onChange = onChange;
    this.#draw();
  }

  get stored() {
    return this.#items.map((item) => item.stored).filter(Boolean);
  }

  add(files) {
    const items = files.map((file) => ({ name: file.name, file }));
    this.#items.push(...items);
    for (const item of items) this.#upload(item);
  }

  /** Waits for the files that are listed now, and returns them as they were stored. */
  async ready() {
    const listed = [...this.#items];
    await this.#uploading;
    const items = listed.filter((item) => this.#items.includes(item));
    const failed = items.find((item) => !item.stored);
    if (failed)
      throw new Error(`The message was not sent, because ${failed.name} is not attached. ${failed.error ?? ""}`);
    return items.map((item) => item.stored);
  }

  removeSent(sent) {
    this.#keep((item) => !sent.includes(item.stored));
  }

  #keep(isKept) {
    this.#items = this.#items.filter(isKept);
    this.#draw();
    this.#onChange();
  }

  #upload(item) {
    item.error = null;
    this.#draw();
    this.#uploading = this.#uploading.then(async () => {
      try {
        item.stored = await upload(item.name, item.file);
      } catch (error) {
        item.error = error.message;
      }
      this.#draw();
      this.#onChange();
    });
  }

  #draw() {
    const chip = (item) =>
      h(
        item.error ? "span.chip.failed" : "span.chip",
        icon(item.error ? "warning" : "file"),
        h("span.clip", item.stored || item.error ? item.name : `Uploading ${item.name}…`),
        item.error && iconButton(`Upload ${item.name} again`, "redo", () => this.#upload(item)),
        iconButton(`Remove ${item.name}`, "close", () => this.#keep((other) => other !== item)),
      );
    const problems = this.#items
      .filter((item) => item.error)
      .map(({ error }) => h("small.problem", { role: "status" }, error));
    fill(this.node, this.#items.map(chip), problems);
  }
}
