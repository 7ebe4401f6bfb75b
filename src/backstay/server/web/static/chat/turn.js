// What was said and done in one run. It is drawn from stored messages or from events, and looks the same either way.
import { path, url } from "../api.js";
import { fill, h, icon } from "../dom.js";
import { Prose } from "../markdown.js";
import { fold, notice } from "../ui.js";
import { CallLine } from "./calls.js";

const HANDOFF = "transfer_to_";

export class Turn {
  node = h(".steps");
  prompt = null;
  /** Whether its messages leave out how a call ended, as they do once another run has overtaken it. */
  isPartial = false;
  #replies = new Map();
  #calls = new Map();
  #edits = new Set(); // the ids of the calls that an approver has edited
  #streaming = null;
  #promptFiles = h(".actions");

  /** `attachments` are those of a prompt that is to come as an event. Each has a `name`, and an `id` or an `href`. */
  constructor(attachments = []) {
    this.attachments = attachments;
  }

  get lastReply() {
    return [...this.#replies.values()].at(-1);
  }

  get answer() {
    return this.lastReply?.text ?? "";
  }

  setAttachments(attachments) {
    this.attachments = attachments;
    fill(this.#promptFiles, attachments.map(attachmentChip));
  }

  addMessage(message) {
    const { role, text, tool } = message;
    if (message.notice)
      this.node.append(fold(tool ? `The result of ${tool}` : "A note to the model", h("p.text.muted", text)));
    else if (role === "user") this.#say(text, message.attachments);
    else if (role === "tool") {
      this.#call(message.call, tool).end(message.outcome, text);
      this.isPartial ||= message.outcome === "pending";
      if (tool.startsWith(HANDOFF) && message.outcome === "ok") this.#handOff(tool.slice(HANDOFF.length));
    } else {
      this.#reply(message.index).set(text, message.reasoning);
      for (const call of message.calls) this.#call(call.id, call.name).setArguments(call.arguments);
    }
  }

  /** Takes a message's `edits`, which may be for the calls of any turn. */
  addEdits(edits) {
    for (const [id, given] of Object.entries(edits)) this.#calls.get(id)?.edit(given);
  }

  addEvent(event) {
    switch (event.type) {
      case "message_sent":
        return this.#say(event.text, this.prompt === null ? this.attachments : []);
      case "attempt_started":
        this.#endAttempt("");
        this.#streaming = this.#reply(event.id);
        return;
      case "text_delta":
        return this.#replies.get(event.attempt).addText(event.text);
      case "reasoning_delta":
        return this.#replies.get(event.attempt).addReasoning(event.text);
      case "reset":
        return this.#replies.get(event.attempt).set("", "");
      case "replied":
        return this.#endAttempt(event.text, event.reasoning);
      case "attempt_failed":
        return this.#endAttempt(event.kept);
      case "handed_off":
        return this.#handOff(event.agent);
      case "note":
        if (event.kind === "crashed")
          this.node.append(notice("plain", "The server stopped here. The run was picked up from its journal."));
        return;
      default:
        return this.#addCallEvent(event);
    }
  }

  #addCallEvent(event) {
    switch (event.type) {
      case "approval_decided":
        if (event.arguments) this.#edits.add(event.call);
        return;
      case "call_started": {
        const line = this.#call(event.call, event.tool); // After a crash, an idempotent call starts again.
        if (this.#edits.has(event.call)) line.edit(event.arguments);
        else line.setArguments(event.arguments);
        if (event.child) line.linkTo(event.child);
        return;
      }
      case "progress":
        return this.#calls.get(event.call)?.addProgress(event.text);
      case "call_waiting":
        return this.#calls.get(event.call)?.setState("waiting");
      case "call_finished":
      case "call_failed":
        this.#call(event.call, event.tool).setArguments(event.arguments);
        return this.#calls.get(event.call).end(event.outcome ?? "ok", event.result);
    }
  }

  #endAttempt(text, reasoning = "") {
    this.#streaming?.set(text, reasoning);
    this.#streaming = null;
  }

  #say(text, attachments) {
    const isPrompt = this.prompt === null;
    if (isPrompt) {
      this.prompt = text;
      this.setAttachments(attachments);
    }
    const files = isPrompt ? this.#promptFiles : h(".actions", attachments.map(attachmentChip));
    this.node.append(h(".said", files, text && h("p.text", text)));
  }

  #handOff(agent) {
    this.node.append(h("p.handoff", icon("agents"), `Handed to ${agent}`));
  }

  #reply(key) {
    const reply = new Reply();
    this.#replies.set(key, reply);
    this.node.append(reply.thinking, reply.node);
    return reply;
  }

  #call(id, tool) {
    if (!this.#calls.has(id)) {
      this.#calls.set(id, new CallLine(tool));
      this.node.append(this.#calls.get(id).node);
    }
    return this.#calls.get(id);
  }
}

class Reply {
  text = "";
  node = h(".reply");
  #prose = new Prose();
  #reasoning = h("p.text.muted");
  thinking = Object.assign(fold("Reasoning", this.#reasoning), { hidden: true });

  addText(piece) {
    if (!this.text) this.node.append(this.#prose.node);
    this.text += piece;
    this.#prose.append(piece);
  }

  addReasoning(piece) {
    this.thinking.hidden = false;
    this.#reasoning.append(piece);
  }

  set(text, reasoning) {
    this.text = text;
    this.#prose.set(text);
    if (!text) this.#prose.node.remove();
    else if (!this.node.firstChild) this.node.append(this.#prose.node);
    this.#reasoning.textContent = reasoning;
    this.thinking.hidden = !reasoning;
  }
}

/** A stored message's attachments, each with the address of its bytes. */
export const attachmentsOf = (thread, { index, attachments }) =>
  attachments.map((each, n) => ({ ...each, href: url(path`/threads/${thread}/messages/${index}/attachments/${n}`) }));

function attachmentChip({ name, href, media_type: type }) {
  if (href && type.startsWith("image/")) return h("img", { src: href, alt: name });
  return h(href ? "a.chip" : "span.chip", { href, download: href && name }, icon("file"), h("span.clip", name));
}
