// One run: its timeline, what it waits for, and its actions with undo, redo, rewind and fork.
import { all, get, me, path, post, unfinished } from "../api.js";
import { ApprovalList, holdWhenResized } from "../approval_list.js";
import { fill, h } from "../dom.js";
import { count, duration, number, usd, when, words } from "../format.js";
import { watch } from "../live.js";
import { reported, runMarks } from "../marks.js";
import { part } from "../parts.js";
import { resumeButton } from "../run/resume.js";
import { Timeline } from "../run/timeline.js";
import { badge, button, facts, failure, notice, page, row, section, stats } from "../ui.js";
import { reverse } from "../undo.js";
import { waitLines } from "../waits.js";

export default async function runPage({ id, signal, reload }) {
  const route = path`/runs/${id}`;
  const cards = new ApprovalList(signal);
  const timeline = new Timeline(id);
  const about = part("span");
  const buttons = part(".actions");
  const standing = part(".stack");
  const totals = part(".stack");
  const changes = part(".stack");

  async function draw() {
    const [run, actions, options] = await Promise.all([
      get(route, { details: true }),
      all(`${route}/actions`),
      get(`${route}/undo-options`),
    ]);
    const [isLatest] = await Promise.all([isLatestOfThread(run), timeline.load(run), cards.show(run.approvals)]);
    about.show([run.status, run.details, run.last_agent], () => factsOf(run));
    buttons.show([unfinished(run) || run.status, run.reason === "restored", options, isLatest], () =>
      controls(run, options, isLatest),
    );
    standing.show([run.status, run.message, run.interrupted, run.waits], () => standingOf(run));
    totals.show([run.usage, run.updated_at], () => totalsOf(run));
    changes.show([actions, options], () => actionList(run, actions, options));
    return run;
  }

  const { title } = await draw();
  const content = [standing, cards.node, totals, section("Timeline", timeline.node), changes];
  const node = h("div", page(title || "Untitled", about, buttons, content));
  holdWhenResized(node, signal);
  watch(`run:${id}`, signal, () =>
    draw().catch((error) => {
      if (error.status !== 404) throw error;
      fill(node, failure(error, reload));
    }),
  );
  return node;
}

/** Whether no later run has used its thread. Otherwise it cannot be resumed. */
async function isLatestOfThread({ thread, status, updated_at: updated }) {
  if (!["stopped", "failed"].includes(status)) return true;
  const { items } = await get("/runs", { thread, everyone: me.can.administer, limit: 1 });
  return items.every((newest) => Date.parse(newest.updated_at) <= Date.parse(updated));
}

function factsOf(run) {
  const { agent, last_agent: lastAgent, details } = run;
  const others = details.versions.map((version, n) => ({ ...version, label: `Version ${n + 1}` }));
  return facts(
    badge(run.status),
    ...runMarks(run),
    details.is_workflow ? `workflow ${agent}` : agent,
    lastAgent !== agent && `handed to ${lastAgent}`,
    details.choices.model && `model ${details.choices.model}`,
    details.choices.skill && `skill ${details.choices.skill}`,
    run.caller.id && `for ${run.caller.id}`,
    when(run.created_at),
    run.parent
      ? h("a", { href: path`#/runs/${run.parent}` }, "Parent run")
      : h("a", { href: path`#/chat/${run.thread}` }, "Open the chat"),
    ...others
      .filter((each) => each.run !== run.id)
      .map((each) => h("a", { href: path`#/runs/${each.run}` }, each.label)),
  );
}

function standingOf(run) {
  return [
    !unfinished(run) && run.message && notice(run.status === "failed" ? "bad" : "warn", run.message),
    run.interrupted.map(({ tool }) => notice("warn", `A call of ${tool} was cut off, and may have had its effect.`)),
    waitLines(run),
  ];
}

function totalsOf({ usage, created_at: created, updated_at: updated }) {
  const known = reported(usage);
  const most = usage.unreported_usd ? usd(usage.unreported_usd) : count(usage.unreported_tokens, "token");
  const split = { "Tokens in / out": `${number(usage.input_tokens)} / ${number(usage.output_tokens)}` };
  return stats({
    Cost: usd(known.usd),
    ...(usage.unreported_tokens ? { Tokens: number(known.tokens), "Not reported": `up to ${most}` } : split),
    "Model calls": number(usage.steps),
    "Tool calls": number(usage.tool_calls),
    Elapsed: duration(new Date(updated) - new Date(created)),
  });
}

function controls(run, options, isLatest) {
  if (!me.can.run) return null;
  const route = path`/runs/${run.id}`;
  const resume = isLatest && resumeButton(run, "primary");
  if (unfinished(run)) return [resume, button("Cancel the run", () => post(`${route}/cancel`), "plain", "stop")];
  const reverser = (verb) => button(words(verb), () => reverse(verb, route, run.thread), "plain", verb);
  const fork = async () => (location.hash = path`#/chat/${(await post(`${route}/fork`)).id}`);
  return [
    resume,
    options.undo.length > 0 && reverser("undo"),
    options.redo.length > 0 && reverser("redo"),
    options.rewind && reverser("rewind"),
    !run.parent && run.caller.id === me.id && button("Fork", fork, "plain", "fork"),
  ];
}

function actionList(run, actions, options) {
  function control(verb, { id, tool, targets }) {
    if (!options[verb].includes(id)) return null;
    const node = button(words(verb), () => reverse(verb, path`/actions/${id}`, run.thread), "quiet", verb);
    node.ariaLabel = `${words(verb)} ${tool} ${targets[0] ?? ""}`.trim();
    return node;
  }
  const line = (action) =>
    row(
      action.targets.join(", ") || action.tool,
      facts(action.tool, action.agent, when(action.at)),
      badge(action.status),
      control("undo", action),
      control("redo", action),
    );
  return actions.length > 0 && section("Actions", h("ul.list", actions.map(line)));
}
