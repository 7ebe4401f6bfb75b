// One run in a chat. It is drawn from stored messages or from live events, and looks the same either way.
import { path } from "./api.js";
import { code } from "./code.js";
import { fill, h, icon } from "./dom.js";
import { pretty, visible, words } from "./format.js";
import { markdown } from "./markdown.js";
import { badge, fold, notice } from "./ui.js";

export class Turn {
  node = h(".steps");
  prompt = null;
  #replies = new Map();
  #calls = new Map();
  #streaming = null;

  /** An attachment has a `name`, and once it is stored an `href`. `attachments` are those of a prompt that is to come as an event. */
  constructor(attachments = []) {
    this.attachments = attachments;
  }

  get answer() {
    return [...this.#replies.values()].at(-1)?.text ?? "";
  }

  addMessage(message) {
    if (message.notice) this.node.append(fold("A note to the model", h("p.text.muted", message.text)));
    else if (message.role === "user") this.#say(message.text, message.attachments);
    else if (message.role === "tool") this.#end(message.call, message.tool, message.outcome, message.text);
    else {
      Object.assign(this.#reply(message.index), { text: message.text, reasoning: message.reasoning }).draw();
      for (const call of message.calls) this.#call(call.id, call.name, call.arguments);
    }
  }

  addEvent(event) {
    const set = (reply, text, reasoning) => reply && Object.assign(reply, { text, reasoning }).draw();
    const settle = (text, reasoning = "", next = null) => (
      set(this.#streaming, text, reasoning),
      (this.#streaming = next)
    );
    const reply = this.#replies.get(event.attempt);
    switch (event.type) {
      case "message_sent":
        return this.#say(event.text, this.prompt === null ? this.attachments : []);
      case "attempt_started":
        return settle("", "", this.#reply(event.id));
      case "text_delta":
      case "reasoning_delta":
        reply[event.type === "text_delta" ? "text" : "reasoning"] += event.text;
        return reply.drawSoon();
      case "reset":
        return set(reply, "", "");
      case "replied":
        return settle(event.text, event.reasoning);
      case "attempt_failed":
        return settle(event.kept);
      case "call_started":
        return this.#call(event.call, event.tool, event.arguments, event.child);
      case "progress":
        return this.#calls.get(event.call)?.progress(event.text);
      case "call_finished":
      case "call_failed":
        return this.#end(event.call, event.tool, event.outcome ?? "ok", event.result, event.arguments);
      case "note":
        if (event.kind === "crashed")
          this.node.append(notice("plain", "The server stopped here. The run was picked up from its journal."));
    }
  }

  #say(text, attachments) {
    if (this.prompt === null) [this.prompt, this.attachments] = [text, attachments];
    const chip = ({ name, href, media_type: type }) =>
      href && type.startsWith("image/")
        ? h("img", { src: href, alt: name })
        : h(href ? "a.chip" : "span.chip", { href, download: href && name }, icon("file"), h("span.clip", name));
    this.node.append(h(".said", h(".actions", attachments.map(chip)), text && h("p.text", text)));
  }

  #reply(key) {
    const [thought, body] = [h("p.text.muted"), h(".reply")];
    const folded = Object.assign(fold("Reasoning", thought), { hidden: true });
    let timer, drawn;
    const reply = {
      text: "",
      reasoning: "",
      draw() {
        timer = clearTimeout(timer);
        folded.hidden = !(thought.textContent = reply.reasoning);
        if (drawn !== reply.text) fill(body, (drawn = reply.text) && markdown(reply.text));
      },
      // The whole reply is parsed again each time, so a longer one is drawn less often.
      drawSoon: () => (timer ??= setTimeout(reply.draw, 40 + reply.text.length / 200)),
    };
    this.#replies.set(key, reply);
    this.node.append(folded, body);
    return reply;
  }

  #call(id, tool, given, child) {
    if (this.#calls.has(id)) return this.#calls.get(id); // after a crash, an idempotent call starts again
    const [state, result] = [h("span", badge("running")), h("div")];
    const summary = [h("code", tool), h("small.clip", visible(gist(given))), state];
    const node = fold(
      summary,
      given && code(pretty(given), "json"),
      result,
      child && h("a", { href: path`#/runs/${child}` }, "The subagent's timeline"),
    );
    let output = "";
    this.#calls.set(id, {
      state,
      result,
      progress: (text) => fill(result, code((output = (output + text).slice(-4000)))),
    });
    this.node.append(node);
    return this.#calls.get(id);
  }

  #end(id, tool, outcome, text, given) {
    const { state, result } = this.#call(id, tool, given ?? "");
    fill(state, outcome !== "ok" && badge(outcome, words(outcome)));
    fill(result, text && code(text));
  }
}

/** A call's first arguments, to tell it from its neighbours while it is folded. */
export function gist(given) {
  const lines = pretty(given)
    .split("\n", 5)
    .slice(1)
    .filter((line) => line !== "}");
  return lines
    .map((line) => line.trim().replace(/^"([^"]*)":/, "$1:"))
    .join(" ")
    .slice(0, 160);
}
