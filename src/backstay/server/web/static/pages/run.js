// One run: its timeline, what the model saw, and its actions with undo, redo, rewind and fork.
import { all, get, me, path, post, unfinished } from "../api.js";
import { approvalCards } from "../approval.js";
import { code } from "../code.js";
import { fill, h, icon } from "../dom.js";
import { count, duration, number, pretty, tokens, usd, visible, when, words } from "../format.js";
import { follow } from "../live.js";
import { gist } from "../turn.js";
import {
  badge,
  button,
  dialog,
  facts,
  failure,
  field,
  fold,
  loading,
  notice,
  page,
  row,
  section,
  stats,
} from "../ui.js";
import { reverse } from "../undo.js";

const SYMBOLS = {
  message: "chat",
  model: "agents",
  call: "runs",
  approval: "approvals",
  crash: "warning",
  resume: "redo",
  end: "check",
};
const LABELS = { message: "Message", crash: "The process died", resume: "Resumed", end: "Ended" };

export default async function runPage({ id, signal, reload }) {
  const route = path`/runs/${id}`;
  const [node, cards, steps] = [h("div"), approvalCards(), timeline(id)];
  let latest = 0;
  async function draw() {
    const turn = ++latest;
    const [run, actions] = await Promise.all([get(route), all(`${route}/actions`), steps.load()]);
    if (turn !== latest || signal.aborted) return run;
    cards.show(run.approvals);
    const mayChange = me.can.run && !unfinished(run);
    const about = facts(
      badge(run.status),
      run.agent,
      run.caller.id && `for ${run.caller.id}`,
      when(run.created_at),
      run.parent
        ? h("a", { href: path`#/runs/${run.parent}` }, "Parent run")
        : h("a", { href: path`#/chat/${run.thread}` }, "Open the chat"),
    );
    const { usage } = run;
    const content = page(
      run.title || run.id,
      about,
      me.can.run && controls(run, actions, reload),
      !unfinished(run) && run.message && notice(run.status === "failed" ? "bad" : "warn", run.message),
      run.interrupted.map(({ tool }) => notice("warn", `A call of ${tool} was cut off, and may have had its effect.`)),
      cards,
      stats({
        Cost: usd(usage.usd),
        "Tokens in / out": `${number(usage.input_tokens)} / ${number(usage.output_tokens)}`,
        "Model calls": number(usage.steps),
        "Tool calls": number(usage.tool_calls),
        Elapsed: duration(new Date(run.updated_at) - new Date(run.created_at)),
      }),
      section("Timeline", steps),
      actions.length > 0 &&
        section(
          "Actions",
          h(
            "ul.list",
            actions.map((action) => actionLine(action, mayChange, reload)),
          ),
        ),
    );
    fill(node, content);
    return run;
  }

  if (unfinished(await draw())) {
    let timer;
    const soon = () => (timer ??= setTimeout(() => ((timer = null), signal.aborted || draw().catch(() => {})), 500));
    follow(
      id,
      signal,
      (event) => event.id && soon(),
      () => {},
    ).catch((error) => fill(node, failure(error, reload)));
  }
  return node;
}

function controls(run, actions, reload) {
  const route = path`/runs/${run.id}`;
  if (unfinished(run))
    return [
      resumeButton(run, reload, "primary"),
      button("Cancel the run", async () => (await post(`${route}/cancel`), reload()), "plain", "stop"),
    ];
  const fork = async () => (location.hash = path`#/chat/${(await post(`${route}/fork`)).id}`);
  return [
    resumeButton(run, reload, "primary"),
    actions.some(({ status }) => status !== "undone") &&
      button("Undo", () => reverse("undo", route, reload), "plain", "undo"),
    actions.some(({ status }) => status.endsWith("undone")) &&
      button("Redo", () => reverse("redo", route, reload), "plain", "redo"),
    !run.parent && [
      button("Rewind", () => reverse("rewind", route, reload), "plain", "rewind"),
      button("Fork", fork, "plain", "fork"),
    ],
  ];
}

/** A run that has spent its budget would only stop again, unless an admin gives it more. */
export function resumeButton({ id, status, reason, parent }, reload, kind) {
  const spent = ["usd", "tokens", "steps", "tool_calls", "seconds"].includes(reason);
  const resumable = ["stopped", "failed"].includes(status) || reason === "restored";
  if (parent || !resumable || (spent && !me.can.administer)) return null;
  const submit = async (budget) => (await post(path`/runs/${id}/resume`, { budget }), reload());
  return button("Resume", () => (spent ? askBudget(reason, submit) : submit()), kind);
}

function askBudget(reason, submit) {
  const amount = h("input", { type: "number", min: 0, step: reason === "usd" ? "any" : 1, required: true });
  const label = `New budget, in ${reason === "usd" ? "dollars" : words(reason).toLowerCase()}`;
  dialog("Resume with a larger budget", field(label, amount, "It includes what the run has used so far."), {
    confirm: "Resume",
    submit: () => submit({ [reason]: amount.valueAsNumber }),
  });
}

function actionLine(action, mayChange, reload) {
  const verb = action.status === "undone" ? "redo" : "undo";
  const control = button(words(verb), () => reverse(verb, path`/actions/${action.id}`, reload), "quiet", verb);
  control.ariaLabel = `${words(verb)} ${action.tool} ${action.targets[0] ?? ""}`.trim();
  return row(
    action.targets.join(", ") || action.tool,
    facts(action.tool, action.agent, when(action.at)),
    badge(action.status),
    mayChange && control,
  );
}

/** A list whose `load()` brings it up to date. A step that has not changed keeps its node, and so stays open. */
function timeline(run) {
  const [node, drawn] = [h("ol.timeline"), new Map()];
  node.load = async () => {
    const steps = await all(path`/runs/${run}/timeline`);
    const longest = Math.max(
      0.001,
      ...steps.filter(({ kind }) => kind !== "approval").map(({ seconds }) => seconds ?? 0),
    );
    const lines = steps.map((step) => {
      const key = JSON.stringify(step);
      if (!drawn.has(key)) drawn.set(key, stepLine(run, step));
      drawn.get(key).style.setProperty("--share", step.kind === "approval" ? 0 : (step.seconds ?? 0) / longest);
      return drawn.get(key);
    });
    return fill(node, lines);
  };
  return node;
}

function stepLine(run, step) {
  const { kind, name, status, input, output, child } = step;
  const timed = ["model", "call", "approval"].includes(kind);
  const isCall = kind === "call" || kind === "approval";
  const label =
    LABELS[kind] ??
    (kind === "call"
      ? h("code", name)
      : kind === "approval"
        ? ["Approval of ", h("code", name)]
        : kind === "model"
          ? name
          : words(name));
  const summary = [
    h("span.symbol", icon(child ? "fork" : (SYMBOLS[kind] ?? "file"))),
    h("strong", label),
    status && status !== "ok" && badge(status),
    h(
      "small.clip.grow",
      visible(isCall ? gist(input ?? "") : (output || input || "").trim().split("\n", 1)[0].slice(0, 160)),
    ),
    facts(
      tokens(step) > 0 && count(tokens(step), "token"),
      step.usd > 0 && usd(step.usd),
      timed && step.seconds !== null && duration(step.seconds * 1000),
    ),
    h("span.span", { "aria-hidden": "true" }, timed && kind !== "approval" && h("i")),
  ];
  const part = (title, text, language) => text && [h("small", title), code(language ? pretty(text) : text, language)];
  const nested = child && h(".stack", loading());
  const details = fold(
    summary,
    facts(
      new Date(step.at).toLocaleString(),
      tokens(step) > 0 && `${number(step.input_tokens)} tokens in, ${number(step.output_tokens)} out`,
    ),
    part(isCall ? "Arguments" : kind === "model" ? "Reasoning" : "Text", input, isCall ? "json" : ""),
    part(kind === "model" ? "Reply" : isCall ? "Result" : "Text", output),
    step.step &&
      h(
        ".actions",
        button("What the model saw", () => showPrompt(run, step.step)),
      ),
    nested,
  );
  const loadChild = () =>
    timeline(child)
      .load()
      .then(
        (list) => fill(nested, h("a", { href: path`#/runs/${child}` }, "The subagent's run"), list),
        (error) => fill(nested, failure(error, loadChild)),
      );
  if (child) details.addEventListener("toggle", () => details.open && loadChild());
  return h(`li.is-${kind}`, details);
}

async function showPrompt(run, step) {
  const prompt = await get(path`/runs/${run}/prompt`, { step });
  const message = (each) =>
    h(
      ".change",
      h("strong", each.role === "tool" ? `Result of ${each.tool}` : words(each.role)),
      each.text && code(each.text),
      each.calls.map((call) => code(`${call.name}(${pretty(call.arguments)})`, "json")),
      each.attachments.map(({ name, size }) => h("small", `With ${name}, ${number(size)} bytes`)),
    );
  const content = [
    facts(
      prompt.model,
      Object.entries(prompt.estimate)
        .map(([kind, size]) => `${kind} ≈ ${number(size)}`)
        .join(", ") + " tokens",
    ),
    prompt.instructions && h(".change", h("strong", "Instructions"), code(prompt.instructions)),
    fold(count(prompt.tools.length, "tool"), code(JSON.stringify(prompt.tools, null, 2), "json")),
    prompt.output_schema && fold("Output schema", code(JSON.stringify(prompt.output_schema, null, 2), "json")),
    prompt.messages.map(message),
  ];
  dialog(`What the model saw at step ${prompt.step} of ${prompt.steps}`, content, { wide: true });
}
