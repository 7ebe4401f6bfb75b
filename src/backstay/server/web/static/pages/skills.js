// The skills, the proposals about them, and one skill with its history.
import { all, get, me, path, post, put, remove } from "../api.js";
import { code, diff } from "../code.js";
import { h } from "../dom.js";
import { count, when, words } from "../format.js";
import { markdown } from "../markdown.js";
import { badge, button, dialog, empty, facts, field, fold, notice, page, paged, row, section, toast } from "../ui.js";
import { TRIGGERS } from "./proposal.js";

const BLANK = `---
name: my-skill
description: What it does, and when to use it.
---

## Procedure

1. The first step.

## Pitfalls

## Verification
`;

export default async function skills(at) {
  if (at.id) return skill(at);
  const [found, waiting] = await Promise.all([
    all("/skills"),
    me.can.administer && all("/proposals", { status: "waiting" }),
  ]);
  const line = ({ name, description, version, path: folder }) =>
    row(
      h("a", { href: path`#/skills/${name}` }, name),
      h("p.muted.clamp", description),
      version && badge("", `v${version}`),
      badge("", folder ? "In a folder" : "Stored"),
    );
  const none = () => h("p.muted", "None yet. With learning switched on, corrections and failures lead to proposals.");
  return page(
    "Skills",
    "Pages that an agent reads before a task. Every version is kept.",
    me.can.administer && button("New skill", () => edit(null), "primary", "plus"),
    waiting?.length > 0 && section("To review", h("ul.list", waiting.map(proposalLine))),
    found.length
      ? section("All skills", h("ul.list", found.map(line)))
      : empty("skills", "No skills yet", "An admin can write one here, or the host can point to a folder of them."),
    waiting &&
      fold(
        "All proposals",
        paged((cursor) => get("/proposals", { cursor }), proposalLine, none),
      ),
  );
}

function proposalLine({ id, skill, diagnosis, reason, trigger, status, created_at: at }) {
  const href = path`#/proposals/${id}`;
  return row(
    h("a", { href }, skill || "A new skill"),
    [h("p.clamp", diagnosis || reason), facts(TRIGGERS[trigger], when(at))],
    status === "waiting" ? h("a.button", { href }, "Review") : badge(status),
  );
}

async function skill({ id, reload }) {
  const route = path`/skills/${id}`;
  const found = await get(route);
  const versions = me.can.administer && (await all(`${route}/versions`));
  const drop = () =>
    dialog(`Delete ${id}?`, h("p", "Agents no longer load it. Its history is kept."), {
      confirm: "Delete",
      kind: "danger",
      submit: async () => (await remove(route), (location.hash = "#/skills")),
    });
  const name = (version) => (version.version ? `Version ${version.version}` : `Change ${version.number}`);
  const rollBack = (version) =>
    dialog(
      `Roll back to ${name(version).toLowerCase()}?`,
      [h("p.muted", "The skill becomes this text again, byte for byte."), code(version.text)],
      {
        confirm: "Roll back",
        wide: true,
        submit: async () => (await post(`${route}/rollback`, { to: version.number }), toast("Rolled back."), reload()),
      },
    );
  const entry = (version) =>
    row(
      [
        name(version),
        " ",
        version.current && badge("active", "Current"),
        " ",
        version.verdict && badge(version.verdict, `Gate: ${version.verdict}`),
      ],
      [
        version.reason && h("p", version.reason),
        facts(
          TRIGGERS[version.trigger] ?? words(version.trigger),
          version.by && `by ${version.by}`,
          when(version.at),
          version.scored > 0 && `passed ${version.passed} of ${count(version.scored, "scored run")}`,
          version.proposal && h("a", { href: path`#/proposals/${version.proposal}` }, "Proposal"),
        ),
        version.dropped &&
          notice("warn", "Runs have gone significantly worse with this version than with the one before."),
        version.diff && fold("What changed", diff(version.diff)),
      ],
      me.can.administer &&
        !version.current &&
        version.text &&
        button("Roll back", () => rollBack(version), "quiet", "undo"),
    );
  const body = found.text.replace(/^\uFEFF?\s*---\r?\n[^]*?\n---[^\n]*\n?/, "");
  return page(
    id,
    found.description,
    me.can.administer &&
      found.editable && [
        button("Edit", () => edit(found, reload), "plain", "edit"),
        button("Delete", drop, "plain", "trash"),
      ],
    h(
      ".card",
      facts(
        found.version && `Version ${found.version}`,
        found.path ? "In a folder" : "Stored",
        found.allowed_tools && `May use ${found.allowed_tools.join(", ") || "no tool"}`,
      ),
      markdown(body),
      fold("Source", code(found.text)),
    ),
    versions?.length > 0 && section("History", h("ul.list.tall", versions.map(entry))),
  );
}

function edit(found, onSaved) {
  const text = h("textarea.mono", { rows: 18, required: true, spellcheck: "false", value: found?.text ?? BLANK });
  async function submit() {
    const name = found?.name ?? /^name:\s*["']?([^\s"']+)/m.exec(text.value)?.[1];
    if (!name)
      throw new Error("The skill has no name. Give it a line such as “name: refunds” between the two --- lines.");
    if (!found && (await all("/skills")).some((each) => each.name === name))
      throw new Error(`There is a skill named ${name} already. Choose another name.`);
    // A textarea turns every line end into LF.
    const content = found?.text.includes("\r\n") ? text.value.replaceAll("\n", "\r\n") : text.value;
    await put(path`/skills/${name}`, { text: content, replaces: found?.digest });
    if (found) onSaved();
    else location.hash = path`#/skills/${name}`;
  }
  dialog(found ? `Edit ${found.name}` : "New skill", field("SKILL.md", text), { confirm: "Save", submit, wide: true });
}
