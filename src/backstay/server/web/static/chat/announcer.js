// Tells a screen reader what a run has come to. The pieces of a streamed answer would drown it.
import { subject } from "../approval.js";
import { h } from "../dom.js";
import { words } from "../format.js";
import { allParsed } from "../markup.js";
import { waitTitle } from "../waits.js";

const MAX_SPOKEN = 1000;

export class Announcer {
  node = h(".spoken", { role: "log", "aria-label": "Announcements" });
  #last = "";

  async tell(run, turn) {
    await allParsed();
    const text = sentence(run, turn);
    const key = `${run.id} ${text}`;
    if (!text || key === this.#last) return;
    this.#last = key;
    this.node.replaceChildren(h("p", text.length > MAX_SPOKEN ? `${text.slice(0, MAX_SPOKEN)}… It goes on.` : text));
  }
}

function sentence({ status, message, approvals, waits, last_agent: agent }, turn) {
  if (approvals.length > 0) return `${agent} waits for a decision: ${approvals.map(subject).join(" ")}`;
  if (status === "waiting") return waits.map(waitTitle).join(". ");
  if (status !== "completed") return `${words(status)}. ${message}`;
  return turn.answer ? `${agent} answered: ${turn.lastReply.node.innerText}` : `${agent} has finished.`;
}
