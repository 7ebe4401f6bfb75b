// One run of a chat: its turn, what it waits for, and its footer. It follows the run for as long as that is unfinished.
import { get, me, path, post, unfinished } from "../api.js";
import { ApprovalList } from "../approval_list.js";
import { fill, h, icon } from "../dom.js";
import { follow } from "../live.js";
import { undoSentence } from "../marks.js";
import { part } from "../parts.js";
import { button, loading, notice } from "../ui.js";
import { waitLines } from "../waits.js";
import { attachmentsOf, Turn } from "./turn.js";
import { turnFooter } from "./turn_footer.js";

// The tab's connection carries only so many runs. The others have their turn as these end.
const MAX_FOLLOWED = 16;
const MAX_PAGE = 200;
const queued = [];
let followed = 0;

async function inTurn(work) {
  if (followed < MAX_FOLLOWED) followed++;
  else await new Promise((go) => queued.push(go));
  try {
    await work();
  } finally {
    if (queued.length > 0) queued.shift()();
    else followed--;
  }
}

export class RunView {
  run;
  #turn;
  #chat;
  #cards;
  #steps = h(".steps-of-run");
  #state = part(".stack");
  #isFollowing = false;
  #hasStoredPrompt;

  /**
   * `turn` has the run's stored messages, if it has any. `chat` has the page's `signal` and what a footer needs. Its
   * `onChange(run)` follows each change of status, and `onRest(run, turn)` each wait or end that was seen to come.
   */
  constructor(run, turn, chat) {
    this.run = run;
    this.#turn = turn;
    this.#chat = chat;
    this.#hasStoredPrompt = turn.prompt !== null;
    this.#cards = new ApprovalList(chat.signal);
    this.node = h("article.turn", { tabindex: -1 }, this.#steps, this.#cards.node, this.#state);
    // Messages do not have a workflow's calls, or the prompt of a run that ended before it read that.
    const needsEvents = turn.prompt === null && !turn.node.firstChild;
    if (!isRewound(run) && (unfinished(run) || needsEvents || turn.isPartial || run.details.is_workflow))
      this.#follow();
    if (!unfinished(run)) fill(this.#steps, turn.node);
    this.#draw();
  }

  get isWorking() {
    return ["queued", "running"].includes(this.run.status);
  }

  /** Takes the run as a list has it. While it is followed its own stream says how it stands, which a list may lag behind. */
  update(run) {
    if (this.#isFollowing) this.run = { ...this.run, details: run.details };
    else if (Date.parse(run.updated_at) >= Date.parse(this.run.updated_at)) {
      const hasGoneOn = run.updated_at !== this.run.updated_at || run.status !== this.run.status;
      this.run = run;
      if (hasGoneOn) this.#follow();
    }
    if (this.run.status === "waiting" && run.status === "waiting") this.#cards.show(run.approvals);
    this.#draw();
  }

  /** Draws the turn again from its events. One that has ended keeps its stored form until they have all come. */
  async #follow() {
    const isLive = unfinished(this.run);
    const turn = new Turn(this.#turn.attachments);
    const showTurn = () => fill(this.#steps, (this.#turn = turn).node);
    const onEvent = (event) => {
      turn.addEvent(event);
      if (isLive && event.type === "run_started")
        this.#setRun({ ...this.run, status: "running", approvals: [], waits: [] });
    };
    const onRun = (run) => {
      if (this.#turn !== turn) showTurn();
      this.#setRun({ ...run, details: this.run.details });
      if (!this.#hasStoredPrompt) this.#findAttachments().catch(() => {});
      if (isLive && run.status !== "queued") this.#chat.onRest(run, turn);
    };
    this.#isFollowing = true;
    if (isLive) showTurn();
    try {
      await inTurn(() => follow(this.run.id, this.#chat.signal, onEvent, onRun));
    } catch (error) {
      this.#state.show(error.message, (message) => notice("bad", message));
    }
    this.#isFollowing = false;
  }

  /** Events do not have a prompt's attachments, so they are looked for among the thread's latest messages. */
  async #findAttachments() {
    const { id, thread, usage } = this.run;
    const limit = Math.min(MAX_PAGE, 2 * usage.steps + usage.tool_calls + 10);
    const { items } = await get(path`/threads/${thread}/messages`, { limit });
    const prompt = items.findLast((each) => each.run === id && each.role === "user" && !each.notice);
    if (!prompt?.attachments.length) return;
    this.#hasStoredPrompt = true;
    this.#turn.setAttachments(attachmentsOf(thread, prompt));
  }

  #setRun(run) {
    this.run = run;
    this.#cards.show(run.approvals);
    this.#draw();
    this.#chat.onChange(run);
  }

  #draw() {
    const { run } = this;
    this.#steps.hidden = this.#cards.node.hidden = isRewound(run);
    const shown = unfinished(run) ? [run.status, run.reason, run.waits] : [run, this.#turn.answer, this.#turn.prompt];
    this.#state.show(shown, () => {
      if (isRewound(run)) return rewound(run);
      if (!unfinished(run)) return turnFooter(run, this.#turn, this.#chat);
      if (run.status === "waiting") return waiting(run);
      return run.reason && run.reason !== "thread_busy" ? notice("warn", run.message) : loading();
    });
  }
}

const isRewound = (run) => run.details.undo_status === "rewound";

const rewound = (run) =>
  h(
    "p.mark",
    icon("rewind"),
    h(
      "span",
      h("a", { href: path`#/runs/${run.id}` }, run.title || "A turn"),
      " ",
      undoSentence(run.details.undos.at(-1)),
    ),
  );

function waiting(run) {
  const cancel = () => post(path`/runs/${run.id}/cancel`);
  return [waitLines(run), me.can.run && h(".actions", button("Cancel this request", cancel, "quiet", "close"))];
}
