// What a run waits for, other than a person's decision: a result, a time, its client or a subagent.
import { me, path, post } from "./api.js";
import { code } from "./code.js";
import { h, icon } from "./dom.js";
import { exactly, parse, visible, when } from "./format.js";
import { button, dialog, facts, field, fold, toast } from "./ui.js";

const SYMBOLS = { result: "schedules", time: "schedules", client: "out", subagent: "fork" };
const RESOLUTIONS = { duplicate: "This call has had its result already.", late: "This call no longer waits." };

export const waitLines = (run) => run.waits.filter(({ approval }) => !approval).map((wait) => waitLine(wait, run));

export function waitTitle({ kind, tool, agent, deadline }) {
  if (kind === "time") return `Sleeps until ${exactly(deadline)}`;
  if (kind === "result") return `Waits for the result of ${tool}`;
  if (kind === "client") return `Waits for the app that started it to carry out ${tool}`;
  return `Waits for its subagent ${agent}`;
}

function waitLine(wait, run) {
  const { kind, since, deadline, note, rejected, child } = wait;
  const mayResolve = kind === "client" ? me.can.run && run.caller.id === me.id : me.can.administer;
  return h(
    ".card.wait",
    h(
      ".actions",
      icon(SYMBOLS[kind]),
      h("strong.grow", waitTitle(wait)),
      facts(since && ["began ", when(since)], deadline && kind !== "time" && ["gives up ", when(deadline)]),
      child && h("a", { href: path`#/runs/${child}` }, "The subagent's run"),
      mayResolve && kind === "time" && button("Wake it now", () => resolve(wait, {})),
      mayResolve && ["result", "client"].includes(kind) && button("Give the result", () => askResult(wait)),
    ),
    note && h("p.text", visible(note)),
    rejected && h("p.text.muted", `An earlier result did not fit: ${rejected}`),
    ["result", "client"].includes(kind) && fold("Arguments", code(JSON.stringify(wait.arguments, null, 2), "json")),
  );
}

async function resolve({ key, tool }, outcome) {
  const { resolution } = await post("/waits/resolve", { key, ...outcome });
  if (RESOLUTIONS[resolution]) throw new Error(RESOLUTIONS[resolution]);
  toast(`The wait of ${tool} is over.`);
}

function askResult(wait) {
  const text = h("textarea.mono", { rows: 5, required: true, spellcheck: "false" });
  const failed = h("input", { type: "checkbox" });
  const takesText = !wait.schema || wait.schema.type === "string";
  const outcome = () =>
    failed.checked ? { error: text.value } : { result: takesText ? text.value : json(text.value) };
  dialog(
    `Give ${wait.tool} its result`,
    [
      field("Result", text, takesText ? "The model reads it." : "As JSON. The model reads it."),
      !takesText && fold("What it must fit", code(JSON.stringify(wait.schema, null, 2), "json")),
      h("label.choice", failed, "The call failed and had no effect. The text says why."),
    ],
    { confirm: "Give the result", submit: () => resolve(wait, outcome()) },
  );
}

function json(text) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`The result is not valid JSON: ${error.message}`);
  }
}
