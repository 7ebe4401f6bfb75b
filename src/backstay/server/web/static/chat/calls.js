// A tool call in a chat: a folded line that shows the arguments that it ran with, and what came of it.
import { path } from "../api.js";
import { code } from "../code.js";
import { fill, h } from "../dom.js";
import { pretty, visible } from "../format.js";
import { badge, fold } from "../ui.js";

const PROGRESS_SHOWN = 4000;

export class CallLine {
  #gist = h("small.clip");
  #edited = h("span");
  #state = h("span", badge("running"));
  #arguments = h("div");
  #result = h("div");
  #link = h("div");
  #given = "";
  #progress = "";

  constructor(tool) {
    this.node = fold(
      [h("code", tool), this.#gist, this.#edited, this.#state],
      this.#arguments,
      this.#result,
      this.#link,
    );
  }

  setArguments(given) {
    if (!given || given === this.#given) return;
    this.#given = given;
    fill(this.#gist, visible(gist(given)));
    fill(this.#arguments, code(pretty(given), "json"));
  }

  /** An approver or a hook has given the call other arguments than the model did. */
  edit(given) {
    this.setArguments(given);
    fill(this.#edited, badge("edited"));
  }

  setState(status) {
    fill(this.#state, status !== "ok" && badge(status));
  }

  linkTo(child) {
    fill(this.#link, h("a", { href: path`#/runs/${child}` }, "The subagent's timeline"));
  }

  addProgress(text) {
    this.#progress = (this.#progress + text).slice(-PROGRESS_SHOWN);
    fill(this.#result, code(this.#progress));
  }

  end(outcome, text) {
    this.setState(outcome);
    fill(this.#result, text && code(text));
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
