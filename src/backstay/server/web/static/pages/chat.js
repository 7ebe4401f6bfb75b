// A thread: its stored turns, then the unfinished ones replayed from their events, so a reload loses nothing.
import { all, gather, get, me, news, path, post, tell } from "../api.js";
import { Announcer } from "../chat/announcer.js";
import { Belongings } from "../chat/belongings.js";
import { Composer } from "../chat/composer.js";
import { Conversation } from "../chat/conversation.js";
import { Pickers } from "../chat/pickers.js";
import { fill, h } from "../dom.js";
import { count } from "../format.js";
import { watch } from "../live.js";
import { allParsed } from "../markup.js";
import { part } from "../parts.js";
import { button, empty, notice } from "../ui.js";

const NOT_SENT = "The message was not sent. You can take it along to a new chat.";
const RUNS_WATCHED = 50;
const runsOf = (thread) => ({ thread, everyone: me.can.administer, details: true });

export default async function chat({ id, query, signal }) {
  const depth = Number(query.pages) || 1;
  const route = path`/threads/${id}`;
  const [agents, { models }, thread, choices, runs] = await Promise.all([
    all("/agents"),
    get("/catalog"),
    id && get(route),
    id ? get(`${route}/choices`) : { agent: query.agent },
    id && gather("/runs", runsOf(id), depth),
  ]);
  if (!id && agents.length === 0) return noAgents(models);
  const page = new Chat({ thread, agents, models, choices, depth, signal });
  // The runs are read before the messages: one that ends in between is then replayed, and not shown in part.
  if (id) page.load(runs.items.reverse(), await gather(`${route}/messages`, {}, depth), depth);
  await allParsed();
  return page.node;
}

class Chat {
  #id;
  #signal;
  #pickers;
  #composer;
  #conversation;
  #welcome;
  #belongings = new Belongings();
  #title = h("h1.clip");
  #standing = part(".standing");
  #sent = new Map(); // the attachments of the runs that this page has started, by the id that it chose
  #isDeleted = false;

  constructor({ thread, agents, models, choices, depth, signal }) {
    this.#id = thread?.id ?? "";
    this.#signal = signal;
    const isMine = me.can.run && (!thread || thread.caller.id === me.id);
    const announcer = new Announcer();
    const forRuns = {
      signal,
      isMine,
      isOffered: (wanted) => isOffered(wanted, agents, models),
      onChange: () => this.#drawStanding(),
      onRest: (run, turn) => announcer.tell(run, turn),
    };
    this.#conversation = new Conversation(forRuns, { atEnd: depth === 1 });
    this.#pickers = new Pickers(agents, models, choices);
    this.#pickers.setKeeper(choices.agent, thread?.agent);
    this.#composer = new Composer({
      thread: this.#id,
      pickers: this.#pickers,
      mentionable: () => this.#belongings.files.map((file) => file.path),
      stop: () => post(path`/runs/${this.#conversation.working.id}/cancel`),
      send: (body, attachments) => this.#send(body, attachments),
    });
    this.node = h(
      thread ? ".chat" : ".chat.fresh",
      h("header", this.#title, this.#belongings.node),
      this.#conversation.node,
      h(".dock", this.#standing, isMine ? this.#composer.node : readOnly()),
      announcer.node,
    );
    this.#setTitle(thread?.title);
    news.addEventListener("renamed", ({ detail }) => detail.id === this.#id && this.#setTitle(detail.title), {
      signal,
    });
    if (!thread) this.#conversation.log.append((this.#welcome = welcome(this.#pickers)));
  }

  load(runs, messages, depth) {
    const earlier = path`#/chat/${this.#id}?pages=${depth + 1}`;
    if (messages.next) this.#conversation.log.append(h("a.button.quiet", { href: earlier }, "Show earlier messages"));
    this.#conversation.load(this.#id, runs, messages.items.reverse(), { whole: !messages.next });
    this.#drawStanding();
    this.#watch();
  }

  #watch() {
    watch(`thread:${this.#id}`, this.#signal, () => this.#refresh());
  }

  async #refresh() {
    if (this.#isDeleted) return;
    try {
      const thread = await get(path`/threads/${this.#id}`);
      const [{ items: runs }] = await Promise.all([
        get("/runs", { ...runsOf(this.#id), limit: RUNS_WATCHED }),
        this.#belongings.load(this.#id),
      ]);
      this.#setTitle(thread.title);
      if (runs.length > 0) this.#pickers.setKeeper(runs[0].agent, thread.agent);
      this.#show(runs.reverse());
    } catch (error) {
      if (error.status !== 404) throw error;
      this.#isDeleted = true;
      this.#drawStanding();
    }
  }

  #show(runs) {
    // A tenant's name comes before the id that this page chose.
    this.#conversation.update(runs, (run) => this.#sent.get(run.id.split("~").pop()));
    this.#drawStanding();
  }

  async #send(body, attachments) {
    if (this.#isDeleted) throw new Error(NOT_SENT);
    const { working } = this.#conversation;
    const ifBusy = working && !working.details.is_workflow ? "steer" : "overtake";
    this.#sent.set(body.run_id, attachments);
    let run;
    try {
      run = await post("/runs", { ...body, thread: this.#id || undefined, create_thread: false, if_busy: ifBusy });
    } catch (error) {
      if (error.status === 404 && this.#id) await this.#refresh();
      throw this.#isDeleted ? new Error(NOT_SENT) : error;
    }
    if (this.#signal.aborted) return;
    if (!this.#id) this.#become(run);
    const { agent, model, skill } = body;
    const details = { choices: { agent, model, skill }, versions: [], undos: [] }; // until the list has them
    this.#conversation.addNew({ ...run, details }, attachments);
    this.#drawStanding();
    this.#conversation.scrollToEnd();
  }

  /** A new chat becomes its thread without being drawn again, so that typing goes on undisturbed. */
  #become({ thread, title }) {
    this.#id = thread;
    history.replaceState(history.state, "", path`#/chat/${thread}`);
    tell("address");
    this.#composer.moveTo(thread);
    this.#welcome.remove();
    this.node.classList.remove("fresh");
    this.#setTitle(title);
    this.#watch();
  }

  #setTitle(text) {
    if (this.#signal.aborted) return;
    this.#title.textContent = text || (this.#id ? "Untitled" : "New chat");
    document.title = `${this.#title.textContent} · Backstay`;
  }

  #drawStanding() {
    const { working, waiting, log } = this.#conversation;
    this.#composer.setState(working ? "working" : waiting.length > 0 ? "waiting" : "idle");
    const overtaken = waiting.filter(({ node }) => node !== log.lastChild);
    this.#standing.show([this.#isDeleted, overtaken.map(({ run }) => run.id)], () => {
      if (this.#isDeleted) return this.#deletedNotice();
      const label = `${count(overtaken.length, "earlier request")} still waiting`;
      return overtaken.length > 0 && button(label, () => overtaken[0].node.focus(), "quiet", "approvals");
    });
  }

  #deletedNotice() {
    const leave = () => {
      this.#composer.moveTo("");
      location.hash = "#/chat";
    };
    const text = h("span.grow", { role: "status" }, "This thread has been deleted.");
    return notice("warn", text, me.can.run && button("Go on in a new chat", leave));
  }
}

function isOffered({ agent, model, skill }, agents, models) {
  const found = agents.find(({ name }) => name === agent);
  return Boolean(found) && (!model || models.includes(model)) && (!skill || found.skills.includes(skill));
}

const readOnly = () =>
  notice(
    "plain",
    me.can.run ? "This thread is not yours, so you can only read it." : "Your role lets you read, but not start runs.",
  );

function welcome(pickers) {
  const about = h("p.muted");
  const describe = () =>
    fill(about, pickers.agent?.description || "Every step is journalled, so you can inspect it and undo it.");
  pickers.node.addEventListener("change", describe);
  describe();
  const logo = h("img", { src: "static/icon.svg", alt: "", width: 44, height: 44 });
  return h(".welcome", logo, h("h2", "What needs doing?"), about);
}

function noAgents(models) {
  const advice =
    models.length > 0
      ? "An admin can make one here, with no code."
      : "Whoever runs this server has to start it with a model, or with agents of their own.";
  const link = models.length > 0 && h("a.button", { href: "#/agents" }, "Go to agents");
  return empty("agents", "There is no agent yet", advice, link);
}
