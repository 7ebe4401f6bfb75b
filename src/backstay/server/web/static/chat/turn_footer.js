// What follows a turn that has ended: how it ended, its marks and versions, feedback, and the way to retry it.
import { get, path, post, upload } from "../api.js";
import { code } from "../code.js";
import { h, icon } from "../dom.js";
import { words } from "../format.js";
import { undoSentence, usageFacts } from "../marks.js";
import { resumeButton } from "../run/resume.js";
import { copyButton, dialog, facts, field, iconButton, notice, toast } from "../ui.js";
import { newRunId } from "./composer.js";

const TONES = { failed: "bad", stopped: "warn", cancelled: "plain" };

/** `isMine` says whether this person may add to the thread, and `isOffered(choices)` whether a run can have those. */
export function turnFooter(run, turn, { isMine, isOffered }) {
  const { status, details } = run;
  const hasOwnOutput = status === "completed" && !turn.answer && run.output !== null && run.output !== "";
  const mayRetry = isMine && turn.prompt !== null && isOffered(details.choices);
  return [
    hasOwnOutput && output(run.output),
    TONES[status] &&
      notice(
        TONES[status],
        h("span.grow", h("strong", `${words(status)}. `), run.message),
        isMine && resumeButton(run),
      ),
    details.undos.map((undo) => h("p.mark", icon(undo.kind), h("span", undoSentence(undo)))),
    h(
      "footer",
      versions(run),
      turn.answer && copyButton("Copy answer", turn.answer),
      isMine && thumbs(path`/runs/${run.id}/feedback`),
      mayRetry && iconButton("Edit and retry", "edit", () => editAndRetry(run, turn)),
      h("a.button.quiet", { href: path`#/runs/${run.id}` }, icon("runs"), "Timeline"),
      facts(details.is_workflow ? `workflow ${run.agent}` : run.last_agent, ...usageFacts(run.usage)),
    ),
  ];
}

const output = (value) =>
  typeof value === "string" ? h("p.text", value) : code(JSON.stringify(value, null, 2), "json");

function versions({ id, details }) {
  const here = details.versions.findIndex(({ run }) => run === id);
  if (here < 0) return null;
  const step = (label, sign, to) =>
    to
      ? h("a.button.icon", { href: path`#/chat/${to.thread}`, "aria-label": label, title: label }, sign)
      : h("span.gap");
  return h(
    "span.versions",
    step("Previous version", "‹", details.versions[here - 1]),
    h("small", `Version ${here + 1} of ${details.versions.length}`),
    step("Next version", "›", details.versions[here + 1]),
  );
}

function thumbs(route) {
  const good = iconButton("Good answer", "up", async () => mark(await post(route, { score: 1 })));
  const bad = iconButton("Bad answer", "down", correct);
  function mark({ score }) {
    good.ariaPressed = String(score !== null && score >= 0.5);
    bad.ariaPressed = String(score !== null && score < 0.5);
  }
  async function correct() {
    const text = h("textarea", { rows: 4, value: (await get(route)).correction });
    const submit = async () => mark(await post(route, { score: 0, correction: text.value.trim() || undefined }));
    const content = field("Correction", text, "Optional. It is evidence for improving the agent's skills.");
    dialog("What should it have done?", content, { confirm: "Send feedback", submit });
  }
  // A long thread would otherwise ask for every turn's feedback at once.
  const observer = new IntersectionObserver((entries) => {
    if (!entries.some((each) => each.isIntersecting)) return;
    observer.disconnect();
    get(route).then(mark, () => {});
  });
  observer.observe(good);
  return [good, bad];
}

function editAndRetry(run, turn) {
  const text = h("textarea", { rows: 5, required: turn.attachments.length === 0, value: turn.prompt });
  let runId = newRunId();
  let fork; // A second try goes to the same one.
  text.addEventListener("input", () => (runId = newRunId()));
  async function submit() {
    const uploads = [];
    for (const each of turn.attachments) uploads.push(each.id ?? (await uploadAgain(each)));
    fork ??= await post(path`/runs/${run.id}/fork`);
    await post("/runs", { ...run.details.choices, prompt: text.value, uploads, thread: fork.id, run_id: runId });
  }
  const hint = "It runs in a copy of the thread up to this turn. What the turn changed is not undone.";
  let hasRun = false;
  const node = dialog("Edit and retry", field("Message", text, hint), {
    confirm: "Retry",
    submit: () => submit().then(() => (hasRun = true)),
  });
  node.addEventListener("close", () => {
    if (!hasRun) return;
    location.hash = path`#/chat/${fork.id}`;
    toast("This is a new version, in a thread of its own. The earlier one is kept.");
  });
}

async function uploadAgain({ name, href }) {
  const response = await fetch(href);
  if (!response.ok) throw new Error(`${name} could not be read again. Reload the page, and then retry.`);
  return (await upload(name, await response.blob())).id;
}
