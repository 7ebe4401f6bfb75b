// The skills, the proposals about them, and one skill with its history.
import { all, get, me, orMissing, path, post, put, remove } from "../api.js";
import { code, diff } from "../code.js";
import { h } from "../dom.js";
import { count, when, words } from "../format.js";
import { liveView, paged } from "../lists.js";
import { watch } from "../live.js";
import { markdown } from "../markdown.js";
import {
  badge,
  button,
  dialog,
  empty,
  facts,
  field,
  fold,
  FormError,
  notice,
  page,
  row,
  section,
  toast,
} from "../ui.js";
import { TRIGGERS } from "./proposal.js";
import { schedulesOf } from "./schedules.js";

const BLANK = `---
name: my-skill
description: What it does, and when to use it.
---

## Procedure

1. The first step.

## Pitfalls

## Verification
`;
const FRONTMATTER = /^\uFEFF?\s*---\r?\n[^]*?\n---[^\n]*\n?/;
const link = ({ name }) => h("a", { href: path`#/skills/${name}` }, name);

export default async function skills(at) {
  if (at.id) return oneSkill(at);
  const admin = me.can.administer;
  const load = () =>
    Promise.all([
      all("/skills"),
      admin ? all("/proposals", { status: "waiting" }) : [],
      admin ? all("/skills", { removed: true }) : [],
    ]);
  const deletedLine = (skill) => row(link(skill), h("p.muted.clamp", skill.description));
  const draw = ([found, waiting, deleted]) => [
    waiting.length > 0 && section("To review", h("ul.list", waiting.map(proposalLine))),
    found.length
      ? section("All skills", h("ul.list", found.map(line)))
      : empty("skills", "No skills yet", "An admin can write one here, or the host can point to a folder of them."),
    deleted.length > 0 && fold("Deleted skills", h("ul.list", deleted.map(deletedLine))),
  ];
  return page(
    "Skills",
    "Pages that an agent reads before a task. Every version is kept.",
    admin && button("New skill", () => edit(null), "primary", "plus"),
    await liveView(admin ? ["skills", "proposals"] : ["skills"], at.signal, load, draw),
    admin && allProposals(at.signal),
  );
}

function line(skill) {
  return row(
    link(skill),
    h("p.muted.clamp", skill.description),
    skill.version && badge("", `Version ${skill.version}`),
    badge("", skill.path ? "In a folder" : "Stored"),
  );
}

function allProposals(signal) {
  const none = () => h("p.muted", "None yet. With learning switched on, corrections and failures lead to proposals.");
  const list = paged((cursor) => get("/proposals", { cursor }), proposalLine, none);
  watch("proposals", signal, list.reload);
  return fold("All proposals", list);
}

function proposalLine({ id, skill, diagnosis, reason, trigger, status, created_at: at }) {
  const href = path`#/proposals/${id}`;
  return row(
    h("a", { href }, skill || "A new skill"),
    [h("p.clamp", diagnosis || reason), facts(TRIGGERS[trigger], when(at))],
    status === "waiting" ? h("a.button", { href }, "Review") : badge(status),
  );
}

function oneSkill({ id, signal }) {
  const route = path`/skills/${id}`;
  async function load() {
    const versions = me.can.administer ? await all(`${route}/versions`) : [];
    const isDeleted = versions[0]?.text === "";
    return { versions, skill: isDeleted ? null : await get(route) };
  }
  function draw({ versions, skill }) {
    const entry = (version) => versionLine(version, skill);
    const history = versions.length > 0 && section("History", h("ul.list.tall", versions.map(entry)));
    if (!skill) return page(id, "This skill was deleted. Roll back to a version to bring it back.", [], history);
    const about = facts(
      skill.version && `Version ${skill.version}`,
      skill.path ? "In a folder" : "Stored",
      skill.allowed_tools && `May use ${skill.allowed_tools.join(", ") || "no tool"}`,
    );
    return page(
      id,
      skill.description,
      skill.editable && [
        button("Edit", () => edit(skill), "plain", "edit"),
        button("Delete", () => confirmDelete(skill), "plain", "trash"),
      ],
      h(".card", about, markdown(skill.text.replace(FRONTMATTER, "")), fold("Source", code(skill.text))),
      history,
    );
  }
  return liveView(["skills"], signal, load, draw);
}

/** `skill` is what the skill is now, or null if it was deleted. */
function versionLine(version, skill) {
  // Only the host may change a skill in a folder, as every tenant loads it.
  const mayRollBack = version.text && version.digest !== skill?.digest && !(skill?.path && me.tenant);
  return row(
    [
      version.text ? `Version ${version.version}` : "Deleted",
      " ",
      version.current && skill && badge("active", "Current"),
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
    mayRollBack && button("Roll back", () => confirmRollback(version, skill), "quiet", "undo"),
  );
}

function confirmRollback(version, skill) {
  async function submit() {
    await post(path`/skills/${version.skill}/rollback`, { to: version.number, replaces: skill?.digest ?? "" });
    toast(`${version.skill} is at version ${version.version} again.`);
  }
  const content = [h("p.muted", "The skill becomes this text again, byte for byte."), code(version.text)];
  dialog(`Roll back to version ${version.version}?`, content, { confirm: "Roll back", wide: true, submit });
}

async function confirmDelete({ name }) {
  const users = (await all("/agents")).filter((agent) => agent.skills.includes(name)).map((agent) => agent.name);
  const content = [
    h("p", "Its history is kept under “Deleted skills”, where you can bring it back."),
    users.length
      ? [
          h("p", "These agents can load it, and will go on without it:"),
          h(
            "ul.changes",
            users.map((each) => h("li", each)),
          ),
        ]
      : h("p", "No agent uses it."),
    await schedulesOf(users, "These schedules start those agents:"),
  ];
  async function submit() {
    await orMissing(remove(path`/skills/${name}`));
    toast(`Deleted ${name}.`);
    location.hash = "#/skills";
  }
  dialog(`Delete ${name}?`, content, { confirm: "Delete", kind: "danger", submit });
}

function edit(skill) {
  const text = h("textarea.mono", { rows: 18, required: true, spellcheck: "false", value: skill?.text ?? BLANK });
  let base = skill;

  async function submit() {
    const name = skill?.name ?? nameIn(text);
    try {
      await put(path`/skills/${name}`, { text: text.value, replaces: base?.digest ?? "" });
    } catch (error) {
      throw skill && error.status === 409 ? await showNewest() : error;
    }
    toast(`Saved ${name}.`);
    if (!skill) location.hash = path`#/skills/${name}`;
  }

  /** Returns the error that shows what others have saved. Having seen that, the person may save over it. */
  async function showNewest() {
    const versions = await all(path`/skills/${skill.name}/versions`);
    const since = versions.slice(
      0,
      Math.max(
        1,
        versions.findIndex((each) => each.digest === base.digest),
      ),
    );
    const who = [...new Set(since.map((each) => each.by || "Someone"))].join(" and ");
    base = versions[0];
    if (!base.text)
      return new FormError(`${who} deleted this skill while you were editing. Save again to bring it back.`);
    const message =
      `${who} changed this skill while you were editing, so your text was not saved. ` +
      "Add what you want of these changes to it. Saving again replaces their version.";
    return new FormError(message, { details: since.reverse().map((each) => diff(each.diff)) });
  }
  dialog(skill ? `Edit ${skill.name}` : "New skill", field("SKILL.md", text), { confirm: "Save", submit, wide: true });
}

function nameIn(control) {
  const stated = /^name:(.*)$/m.exec(FRONTMATTER.exec(control.value)?.[0] ?? "")?.[1] ?? "";
  const name = stated
    .replace(/\s#.*/, "")
    .trim()
    .replace(/^(["'])(.*)\1$/, "$2");
  if (!name)
    throw new FormError("The skill has no name. Give it a line such as “name: refunds” between two lines of ---.", {
      control,
    });
  const standard = name
    .normalize("NFKC")
    .toLowerCase()
    .match(/[\p{L}\p{N}]+/gu)
    ?.join("-")
    .slice(0, 64);
  if (name === standard) return name;
  const rule = "On the line “name:”, use up to 64 small letters, digits and single hyphens";
  throw new FormError(`The name “${name}” cannot be used. ${rule}, as in “${standard ?? "refunds"}”.`, { control });
}
