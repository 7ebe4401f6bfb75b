// The card on which a person decides an approval, in the inbox, in a chat and on a run's page.
import { get, me, path, post } from "./api.js";
import { code, preview } from "./code.js";
import { fill, h } from "./dom.js";
import { facts, button, badge, dialog, field, fold, form, notice } from "./ui.js";
import { parse, visible, when } from "./format.js";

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

/** `approval` comes from `/approvals`, which says whether this caller `may_approve`. */
function card(approval, onDecided = () => {}) {
  const { id, kind, tool, caller, deadline } = approval;
  const exact = JSON.stringify(approval.arguments, null, 2);
  async function decide(verb, body) {
    const decided = await post(path`/approvals/${id}/${verb}`, body);
    fill(controls, badge(decided.status));
    onDecided(decided);
  }

  const deny = () =>
    dialog(
      `Deny ${tool}?`,
      field("Reason", h("textarea", { name: "reason", rows: 3 }), "Optional. The model reads it, and the run goes on."),
      {
        confirm: "Deny",
        kind: "danger",
        submit: (data) => decide("deny", { reason: data.get("reason") }),
      },
    );
  const edit = () =>
    dialog(
      `Edit the call of ${tool}`,
      field(
        "Arguments",
        h("textarea.mono", { name: "args", rows: 12, value: exact, spellcheck: "false" }),
        "As JSON. The model is told of the change.",
      ),
      {
        confirm: "Approve with these",
        wide: true,
        submit: (data) => decide("approve", { args: json(data.get("args")) }),
      },
    );
  const grant = h("input", { type: "checkbox" });
  const { question, choices } = approval.arguments;
  const ways = {
    call: () => [
      button("Approve", () => decide("approve", grant.checked ? { grant: true } : {}), "primary", "check"),
      button("Edit", edit),
    ],
    interrupted: () => [
      button("It happened", () => decide("answer", { value: true })),
      button("It did not happen", () => decide("answer", { value: false })),
    ],
    question: () => [
      Array.isArray(choices) && choices.map((value) => button(String(value), () => decide("answer", { value }))),
      h(
        ".answer",
        form(
          h("input", { name: "value", required: true, "aria-label": "Your answer", placeholder: "Your answer" }),
          h("button.primary", "Answer"),
          (data) => decide("answer", { value: data.get("value") }),
        ),
      ),
    ],
  };
  const controls = h(
    ".actions",
    approval.may_approve && (ways[kind] ?? ways.call)(),
    (approval.may_approve || me.can.run) && button("Deny", deny),
    approval.may_approve
      ? kind === "call" && h("label.choice.muted", grant, "Allow for the rest of the thread")
      : h("small", "It waits for someone who may approve it."),
  );

  const shown = code(exact, "json");
  const mayOpen = caller.id === me.id || me.can.administer;
  return h(
    "article.card.approval",
    { "aria-label": `Approval of ${tool}` },
    h(
      "header",
      h("h2", HEADINGS[kind], kind !== "question" && [" ", h("code", tool)]),
      facts(
        approval.agent,
        caller.id && `for ${caller.id}`,
        when(approval.asked_at),
        deadline && ["expires ", when(deadline)],
        mayOpen && h("a", { href: path`#/runs/${approval.run}` }, "Timeline"),
      ),
    ),
    WARNINGS[kind] && notice("warn", WARNINGS[kind]),
    kind === "question" ? h("p.text", visible(String(question))) : described(approval.preview, shown),
    approval.queued_messages.length > 0 && [
      notice("warn", "Its caller has sent more since, which the agent has not read yet:"),
      approval.queued_messages.map((text) => h("p.text", visible(text))),
    ],
    controls,
  );
}

function described(text, exact) {
  if (/^@@ /m.test(text)) return [preview(text), fold("Exact arguments", exact)];
  return [text.includes("\n") ? preview(text) : text && h("p", visible(text)), exact];
}

function json(text) {
  try {
    return parse(text);
  } catch (error) {
    throw new Error(`The arguments are not valid JSON: ${error.message}`);
  }
}

/** A node whose `show(approvals)` adds and removes cards, and leaves alone those that a person may be typing in. */
export function approvalCards(onDecided) {
  const [node, cards] = [h(".stack"), new Map()];
  node.show = async (approvals) => {
    for (const [id, place] of cards) if (!approvals.some((each) => each.id === id)) (place.remove(), cards.delete(id));
    for (const approval of approvals.filter(({ id }) => !cards.has(id))) {
      const place = node.appendChild(h("div"));
      cards.set(approval.id, place);
      try {
        fill(place, card("may_approve" in approval ? approval : await get(path`/approvals/${approval.id}`), onDecided));
      } catch {
        (place.remove(), cards.delete(approval.id)); // it is tried again at the next look
      }
    }
  };
  return node;
}
