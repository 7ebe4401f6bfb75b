// The card on which a person decides an approval, in the inbox, in a chat and on a run's page.
import { me, path, post } from "./api.js";
import { code, preview } from "./code.js";
import { fill, h } from "./dom.js";
import { parse, visible, when, words } from "./format.js";
import { questionForm } from "./question_form.js";
import { part } from "./parts.js";
import { badge, button, dialog, facts, field, fold, form, notice, toast } from "./ui.js";

const HEADINGS = {
  call: "Wants to call",
  repeat: "Wants to repeat",
  interrupted: "Was cut off in",
  question: "Has a question",
};
const WARNINGS = {
  repeat: "The same call is pending, or was interrupted earlier and may have happened already.",
  interrupted: "It is not known whether this call had its effect. Check, then say which. If it did not, it runs again.",
};
const GRANT = "Allow for the rest of the thread";
const MAX_SUBJECT = 160;

/** An approval from `/approvals`, which says whether this caller `may_approve`. It stays on show once it is decided. */
export class ApprovalCard {
  #asked;
  #onDecided;
  #call = part(".stack");
  #words = part(".stack");
  #controls = h(".actions.decision");
  isPending = true;

  constructor(approval, onDecided) {
    this.#asked = approval;
    this.#onDecided = onDecided;
    this.node = h(
      "article.card.approval",
      { "aria-label": `Approval of ${subject(approval)}`, tabindex: -1 },
      header(approval),
      this.#call,
      this.#words,
      this.#controls,
    );
    fill(this.#controls, this.#ways());
    this.update(approval);
  }

  update(approval) {
    if (!this.isPending) return;
    if (approval.status !== "pending") return this.#settle(approval);
    const { request, said_since: read, queued_messages: unread } = approval;
    this.#call.show(approval.arguments, () => callOf(approval));
    this.#words.show([request, read, unread], () => callersWords(approval));
  }

  #settle(decided) {
    const isEdited = decided.status === "approved" && exact(decided) !== exact(this.#asked);
    const unsent = this.#controls.querySelector("input[name=value]")?.value;
    this.isPending = false;
    this.node.style.minHeight = `${this.node.getBoundingClientRect().height}px`; // The cards below must not move.
    this.node.classList.add("decided");
    if (isEdited) this.#call.show(decided.arguments, () => callOf(decided));
    fill(
      this.#controls,
      badge(decided.status, words(decided.status) + (isEdited ? " with changes" : "")),
      facts(decided.decided_by?.id && `by ${decided.decided_by.id}`, decided.reason && visible(decided.reason)),
      unsent && decided.decided_by?.id !== me.id && h("p.text.muted", `Your answer was not sent: ${unsent}`),
    );
  }

  async #decide(verb, body) {
    const decided = await post(path`/approvals/${this.#asked.id}/${verb}`, body);
    this.update(decided);
    toast(
      `${words(decided.status)}: ${subject(decided)}${body.grant ? ` ${decided.tool} will not ask again here.` : ""}`,
    );
    this.#onDecided();
    return decided;
  }

  #ways() {
    const { kind, may_approve: mayApprove } = this.#asked;
    const deny = button("Deny", () => this.#deny());
    if (!mayApprove) return [me.can.run && deny, h("small", "It waits for someone who may approve it.")];
    const answer = (label, value) => button(label, () => this.#decide("answer", { value }));
    if (kind === "interrupted") return [answer("It happened", true), answer("It did not happen", false), deny];
    if (kind === "question" && this.#asked.arguments.schema) {
      return [questionForm(this.#asked.arguments.schema, (value) => this.#decide("answer", { value })), deny];
    }
    if (kind === "question") {
      const { choices } = this.#asked.arguments;
      const text = h("input", {
        name: "value",
        required: true,
        "aria-label": "Your answer",
        placeholder: "Your answer",
      });
      const send = () => this.#decide("answer", { value: text.value });
      return [
        Array.isArray(choices) && choices.map((value) => answer(String(value), value)),
        h(".answer", form(text, h("button.primary", "Answer"), send)),
        deny,
      ];
    }
    const grant = h("input", { type: "checkbox" });
    return [
      button("Approve", () => this.#decide("approve", { grant: grant.checked }), "primary", "check"),
      button("Edit", () => this.#edit(grant.checked)),
      deny,
      kind === "call" && h("label.choice.muted", grant, GRANT),
    ];
  }

  #deny() {
    const reason = h("textarea", { rows: 3 });
    dialog(
      `Deny ${this.#asked.tool}?`,
      [h("p", subject(this.#asked)), field("Reason", reason, "Optional. The model reads it, and the run goes on.")],
      { confirm: "Deny", kind: "danger", submit: () => this.#decide("deny", { reason: reason.value }) },
    );
  }

  #edit(isGranted) {
    const text = h("textarea.mono", { rows: 12, value: exact(this.#asked), spellcheck: "false" });
    const grant = h("input", { type: "checkbox", checked: isGranted });
    dialog(
      `Edit the call of ${this.#asked.tool}`,
      [
        field("Arguments", text, "As JSON. The model is told of the change."),
        this.#asked.kind === "call" && h("label.choice", grant, GRANT),
      ],
      {
        confirm: "Approve with these",
        wide: true,
        submit: () => this.#decide("approve", { args: argumentsIn(text.value), grant: grant.checked }),
      },
    );
  }
}

const exact = (approval) => JSON.stringify(approval.arguments, null, 2);

/** One line that tells this call from others of the same tool. */
export function subject({ kind, tool, preview: said, arguments: given }) {
  const values = Object.entries(given).map(([name, value]) => `${name}: ${JSON.stringify(value)}`);
  let text = `${tool} (${values.join(", ")})`;
  if (kind === "question") text = String(given.question);
  else if (said && !said.includes("\n")) text = said;
  return visible(text.length > MAX_SUBJECT ? `${text.slice(0, MAX_SUBJECT)}…` : text);
}

function header({ kind, tool, agent, caller, asked_at: askedAt, deadline, run }) {
  const mayOpen = caller.id === me.id || me.can.administer;
  return h(
    "header",
    h("h2", HEADINGS[kind], kind !== "question" && [" ", h("code", tool)]),
    facts(
      agent,
      caller.id && `for ${caller.id}`,
      when(askedAt),
      deadline && ["expires ", when(deadline)],
      mayOpen && h("a", { href: path`#/runs/${run}` }, "Timeline"),
    ),
  );
}

function callOf(approval) {
  const { kind, preview: said } = approval;
  if (kind === "question") return h("p.text", visible(String(approval.arguments.question)));
  const warning = WARNINGS[kind] && notice("warn", WARNINGS[kind]);
  const shown = code(exact(approval), "json");
  if (/^@@ /m.test(said)) return [warning, preview(said), fold("Exact arguments", shown)];
  return [warning, said.includes("\n") ? preview(said) : said && h("p", visible(said)), shown];
}

function callersWords({ caller, request, said_since: read, queued_messages: unread }) {
  const who = caller.id || "its caller";
  const quoted = (kind, label, texts) =>
    texts.some(Boolean) &&
    h(
      `.quoted.${kind}`,
      h("small", label),
      texts.map((text) => h("p.text", visible(text))),
    );
  return [
    quoted("request", `Requested by ${who}`, request),
    quoted("since", `Said since by ${who}`, read),
    quoted("unread", `Sent by ${who}, and not yet read by the agent`, unread),
  ];
}

function argumentsIn(text) {
  let given;
  try {
    given = parse(text);
  } catch (error) {
    throw new Error(`The arguments are not valid JSON: ${error.message}`);
  }
  if (given?.constructor !== Object) throw new Error('The arguments must be a JSON object, such as {"name": "value"}.');
  return given;
}
