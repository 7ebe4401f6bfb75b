// Where a message is written. Its text and files stay until the server has them, and outlive a reload.
import { fill, h, icon } from "../dom.js";
import { guarded, iconButton } from "../ui.js";
import { Attachments } from "./attachments.js";
import { keep, recall } from "./drafts.js";
import { mentions } from "./mentions.js";

const PLACEHOLDERS = {
  idle: "Write a message, or @ a file",
  working: "Add a message for its next step",
  waiting: "Write a message. You can go on while it waits.",
};

export const newRunId = () => `run_${crypto.getRandomValues(new BigUint64Array(1))[0].toString(36)}`;

export class Composer {
  #thread;
  #pickers;
  #send;
  #attachments;
  #stopper;
  #text = h("textarea", {
    "aria-label": "Message",
    "data-focus": matchMedia("(hover: hover)").matches, // A phone's keyboard would cover the thread.
  });
  #problem = h("p.notice.bad", { role: "alert" });
  #runId = newRunId(); // the same until the message changes, so that sending it again cannot start a second run

  /** `send(body, attachments)` starts a run, `stop()` cancels one, and `mentionable()` gives the names to offer. */
  constructor({ thread, pickers, send, stop, mentionable }) {
    this.#thread = thread;
    this.#pickers = pickers;
    this.#send = send;
    const draft = recall(`draft:${thread}`);
    this.#text.value = draft?.text ?? "";
    this.#attachments = new Attachments(draft?.attachments ?? [], () => this.#changed());
    this.#stopper = iconButton("Stop", "stop", stop);
    const offers = mentions(this.#text, mentionable, () => this.#changed());
    this.node = h(
      "form.composer",
      {
        tabindex: -1,
        onsubmit: guarded(
          () => this.#submit(),
          (error) => fill(this.#problem, error.message),
        ),
        oninput: () => this.#changed(),
        onpaste: (event) => this.#takeFiles(event, event.clipboardData),
        ondrop: (event) => this.#takeFiles(event, event.dataTransfer),
        ondragover: (event) => event.preventDefault(),
      },
      offers.node,
      pickers.warning,
      this.#problem,
      this.#attachments.node,
      this.#text,
      h("footer", this.#attacher(), pickers.node, this.#stopper, sender()),
    );
    this.#text.addEventListener("keydown", (event) => {
      const action = offers.actionOf(event.key) || (event.key === "Enter" && (() => this.node.requestSubmit()));
      if (!action || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      action();
    });
    this.setState("idle");
  }

  /** The thread is "idle", "working" or "waiting". */
  setState(state) {
    if (state !== "working" && document.activeElement === this.#stopper) this.#text.focus();
    this.#stopper.hidden = state !== "working";
    this.node.classList.toggle("steering", state === "working");
    this.#text.placeholder = PLACEHOLDERS[state];
  }

  /** Makes the draft that of another thread, after whatever that one has. */
  moveTo(thread) {
    const other = recall(`draft:${thread}`);
    keep(`draft:${this.#thread}`, null);
    this.#thread = thread;
    if (other?.text) this.#text.value = `${other.text}\n\n${this.#text.value}`;
    this.#changed();
  }

  #changed() {
    this.#runId = newRunId();
    const draft = { text: this.#text.value, attachments: this.#attachments.stored };
    const isKept = keep(`draft:${this.#thread}`, draft.text || draft.attachments.length > 0 ? draft : null);
    fill(this.#problem, !isKept && "This message is too long to be kept if you leave the page.");
  }

  async #submit() {
    const prompt = this.#text.value;
    const { picked } = this.#pickers;
    const attachments = await this.#attachments.ready();
    if (!prompt.trim() && attachments.length === 0) return this.#text.focus();
    const uploads = attachments.map(({ id }) => id);
    await this.#send({ ...picked, prompt, run_id: this.#runId, uploads }, attachments);
    // What was typed meanwhile stays, and so does the caret in it.
    if (this.#text.value.startsWith(prompt)) this.#text.setRangeText("", 0, prompt.length, "preserve");
    this.#attachments.removeSent(attachments);
  }

  #takeFiles(event, { files }) {
    if (files.length === 0) return;
    event.preventDefault();
    this.#attachments.add([...files]);
  }

  #attacher() {
    const chooser = h("input", { type: "file", multiple: true, hidden: true });
    chooser.addEventListener("change", () => {
      this.#attachments.add([...chooser.files]);
      chooser.value = "";
    });
    return [iconButton("Attach files", "attach", () => chooser.click()), chooser];
  }
}

const sender = () =>
  h(
    "button.icon.primary",
    { "aria-label": "Send", title: "Send (Enter). Shift+Enter starts a new line." },
    icon("send"),
  );
