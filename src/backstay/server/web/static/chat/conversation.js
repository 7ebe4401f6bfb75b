// The turns of a thread, in the order of their runs. An overtaken run goes on in its own place.
import { unfinished } from "../api.js";
import { holdWhenResized } from "../approval_list.js";
import { h } from "../dom.js";
import { RunView } from "./run_view.js";
import { attachmentsOf, Turn } from "./turn.js";

const NEAR_THE_END = 40;

export class Conversation {
  log = h(".log");
  node = h(".scroller", { tabindex: 0, role: "region", "aria-label": "Conversation" }, this.log);
  #views = new Map();
  #seen = new Set(); // the ids of runs, with those that are too early to be shown
  #chat;
  #atEnd;

  /** `chat` is as for a `RunView`. */
  constructor(chat, { atEnd }) {
    this.#chat = chat;
    this.#atEnd = atEnd;
    this.#keepAtEnd();
    holdWhenResized(this.log, chat.signal);
  }

  /** The run that a message would steer, if any. */
  get working() {
    const views = [...this.#views.values()];
    const running = views.find(({ run }) => run.status === "running");
    return (running ?? views.findLast((view) => view.isWorking))?.run;
  }

  get waiting() {
    return [...this.#views.values()].filter(({ run }) => run.status === "waiting");
  }

  /** Both lists are oldest first. Unless the messages are `whole`, runs from before them are left out. */
  load(thread, runs, messages, { whole }) {
    const turns = turnsOf(messages, thread);
    const ids = new Set(runs.map(({ id }) => id));
    for (const [id, turn] of turns) if (!ids.has(id)) this.log.append(h("article.turn", turn.node));
    const first = whole ? 0 : runs.findIndex(({ id }) => turns.has(id));
    runs.forEach((run, n) => {
      this.#seen.add(run.id);
      if (n >= first || unfinished(run)) this.#add(run, turns.get(run.id) ?? new Turn());
    });
  }

  /** Takes the latest runs, oldest first. `sentWith(run)` gives the attachments of one that is new. */
  update(runs, sentWith) {
    for (const run of runs) {
      if (this.#seen.has(run.id)) this.#views.get(run.id)?.update(run);
      else this.#add(run, new Turn(sentWith(run)));
    }
  }

  /** Takes a run that a message has started, or steered. */
  addNew(run, attachments) {
    if (!this.#seen.has(run.id)) this.#add(run, new Turn(attachments));
  }

  scrollToEnd() {
    this.#atEnd = true;
    this.node.scrollTop = this.node.scrollHeight;
  }

  #add(run, turn) {
    const view = new RunView(run, turn, this.#chat);
    this.#seen.add(run.id);
    this.#views.set(run.id, view);
    this.log.append(view.node);
  }

  #keepAtEnd() {
    const { node, log } = this;
    let top = 0;
    node.addEventListener("scroll", () => {
      const isNear = node.scrollHeight - node.scrollTop - node.clientHeight < NEAR_THE_END;
      this.#atEnd = isNear || (this.#atEnd && node.scrollTop >= top);
      top = node.scrollTop;
    });
    log.addEventListener("click", ({ target }) => {
      if (target.closest("summary")) this.#atEnd = false;
    });
    new ResizeObserver(() => this.#atEnd && this.scrollToEnd()).observe(log);
  }
}

/** By run id. What a fork inherits belongs to no run, and is kept under null. */
function turnsOf(messages, thread) {
  const turns = new Map();
  for (const message of messages) {
    if (!turns.has(message.run)) turns.set(message.run, new Turn());
    turns.get(message.run).addMessage({ ...message, attachments: attachmentsOf(thread, message) });
    for (const turn of turns.values()) turn.addEdits(message.edits);
  }
  return turns;
}
