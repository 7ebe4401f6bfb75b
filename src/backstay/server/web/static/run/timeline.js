// A run's steps, and then its undos. The costs of the rows add up to the run's.
import { all, path } from "../api.js";
import { gist } from "../chat/calls.js";
import { code } from "../code.js";
import { fill, h, icon } from "../dom.js";
import { count, duration, number, pretty, tokens, usd, visible, words } from "../format.js";
import { undoTitle } from "../marks.js";
import { part } from "../parts.js";
import { badge, button, facts, failure, loading } from "../ui.js";
import { showPrompt } from "./prompt.js";

const SYMBOLS = {
  message: "chat",
  model: "agents",
  call: "runs",
  approval: "approvals",
  handoff: "agents",
  crash: "warning",
  resume: "redo",
  end: "check",
  undo: "undo",
  redo: "redo",
  rewind: "rewind",
};
const LABELS = { message: "Message", crash: "The process died", resume: "Resumed", end: "Ended" };
const UNREPORTED =
  "The model did not report what this attempt used, so all that was reserved for it counts towards the limits.";

export class Timeline {
  node = h("ol.timeline");
  #run;
  #lines = new Map();

  constructor(run) {
    this.#run = run;
  }

  /** Brings the list up to date, with the marks of `run` if that is given. A step that is open stays open. */
  async load(run) {
    const steps = await all(path`/runs/${this.#run}/timeline`);
    if (run) steps.push(...innerRuns(run, steps), ...run.details.undos.map(undoStep));
    steps.sort((one, other) => Date.parse(one.at) - Date.parse(other.at));
    const longest = steps.reduce((most, step) => Math.max(most, worked(step)), 0.001);
    for (const step of steps) {
      if (!this.#lines.has(step.id)) {
        this.#lines.set(step.id, new StepLine(this.#run, step.kind));
        this.node.append(this.#lines.get(step.id).node);
      }
      this.#lines.get(step.id).show(step, worked(step) / longest);
    }
    return this.node;
  }
}

const worked = (step) => (["model", "call"].includes(step.kind) ? (step.seconds ?? 0) : 0);

function undoStep(undo, n) {
  return { id: `undo ${n}`, at: undo.at, kind: undo.kind, name: undoTitle(undo), output: undo.targets.join(", ") };
}

/** A run that a tool made counts towards this one, but has no step of its own. */
function innerRuns({ usage, updated_at: at }, steps) {
  const rest = (name) => usage[name] - steps.reduce((sum, step) => sum + (step[name] ?? 0), 0);
  const used = { input_tokens: rest("input_tokens"), output_tokens: rest("output_tokens"), usd: rest("usd") };
  const hasEnded = steps.at(-1)?.kind === "end" && Date.parse(steps.at(-1).at) <= Date.parse(at);
  return hasEnded && tokens(used) > 0
    ? [{ id: "inner", at, kind: "note", name: "runs made by its tools", ...used }]
    : [];
}

class StepLine {
  #run;
  #step;
  #summary = part("summary");
  #body = part(".stack");
  #details = h("details", { ontoggle: () => this.#drawBody() }, this.#summary, this.#body);
  #child;

  constructor(run, kind) {
    this.#run = run;
    this.node = h(`li.is-${kind}`, this.#details);
  }

  show(step, share) {
    this.#step = step;
    this.node.style.setProperty("--share", share);
    this.#summary.show(step, summaryOf);
    this.#drawBody();
  }

  #drawBody() {
    if (!this.#details.open) return;
    const { child } = this.#step;
    if (child) this.#child ??= { timeline: new Timeline(child), node: h(".stack", loading()) };
    this.#body.show(this.#step, (step) => [bodyOf(this.#run, step), this.#child?.node]);
    if (child) this.#loadChild(child);
  }

  async #loadChild(child) {
    const { timeline, node } = this.#child;
    try {
      await timeline.load();
      if (!node.contains(timeline.node))
        fill(node, h("a", { href: path`#/runs/${child}` }, "The subagent's run"), timeline.node);
    } catch (error) {
      fill(
        node,
        failure(error, () => this.#loadChild(child)),
      );
    }
  }
}

const isCall = ({ kind }) => kind === "call" || kind === "approval";

function labelOf({ kind, name }) {
  if (kind === "call") return h("code", name);
  if (kind === "approval") return ["Approval of ", h("code", name)];
  if (kind === "handoff") return `Handed to ${name}`;
  return LABELS[kind] ?? (kind === "note" ? words(name) : name);
}

function summaryOf(step) {
  const { kind, status, input, output } = step;
  const firstLine = (output || input || "").trim().split("\n", 1)[0].slice(0, 160);
  const bound = step.unreported ? "up to " : "";
  const isTimed = (kind === "model" || isCall(step)) && step.seconds !== null;
  return [
    h("span.symbol", icon(step.child ? "fork" : (SYMBOLS[kind] ?? "file"))),
    h("strong", labelOf(step)),
    status && status !== "ok" && badge(status),
    step.original && badge("edited"),
    h("small.clip.grow", visible(isCall(step) ? gist(input) : firstLine)),
    facts(
      tokens(step) > 0 && bound + count(tokens(step), "token"),
      step.usd > 0 && bound + usd(step.usd),
      isTimed && duration(step.seconds * 1000),
    ),
    h("span.span", { "aria-hidden": "true" }, ["model", "call"].includes(kind) && h("i")),
  ];
}

function bodyOf(run, step) {
  const text = (title, given) => given && [h("small", title), code(given)];
  const json = (title, given) => given && [h("small", title), code(pretty(given), "json")];
  const counts = `${number(step.input_tokens)} tokens in, ${number(step.output_tokens)} out`;
  let content = [text("Text", step.input), text("Text", step.output)];
  if (step.kind === "model") content = [text("Reasoning", step.input), text("Reply", step.output)];
  if (isCall(step))
    content = [
      json(step.original ? "Approved with" : "Arguments", step.input),
      json("The model had asked for", step.original),
      text("Result", step.output),
    ];
  return [
    facts(new Date(step.at).toLocaleString(), tokens(step) > 0 && !step.unreported && counts),
    step.unreported && h("p.muted", UNREPORTED),
    content,
    step.step &&
      h(
        ".actions",
        button("What the model saw", () => showPrompt(run, step.step)),
      ),
  ];
}
