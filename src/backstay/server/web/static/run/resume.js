// The button that resumes a run, in a chat and on the run's page.
import { me, path, post } from "../api.js";
import { h } from "../dom.js";
import { words } from "../format.js";
import { button, dialog, field } from "../ui.js";

/** A run that has spent its budget would only stop again, unless an admin gives it more. */
export function resumeButton({ id, status, reason, parent, details }, kind) {
  const isSpent = ["usd", "tokens", "steps", "tool_calls", "seconds"].includes(reason);
  const isResumable = ["stopped", "failed"].includes(status) || reason === "restored";
  if (parent || !isResumable || details.undo_status === "rewound" || (isSpent && !me.can.administer)) return null;
  const submit = (budget) => post(path`/runs/${id}/resume`, { budget });
  return button("Resume", () => (isSpent ? askBudget(reason, submit) : submit()), kind);
}

function askBudget(reason, submit) {
  const amount = h("input", { type: "number", min: 0, step: reason === "usd" ? "any" : 1, required: true });
  const label = `New budget, in ${reason === "usd" ? "dollars" : words(reason).toLowerCase()}`;
  dialog("Resume with a larger budget", field(label, amount, "It includes what the run has used so far."), {
    confirm: "Resume",
    submit: () => submit({ [reason]: amount.valueAsNumber }),
  });
}
