// The form of a stored agent, and the differences between two of its versions.
import { all, get, path, put } from "../api.js";
import { code } from "../code.js";
import { fill, h } from "../dom.js";
import { badge, field, fold, form, FormError, select, toast } from "../ui.js";

export const MODES = {
  declared: "When a tool asks for it",
  writes: "For every call but reads",
  always: "For every call",
  "read-only": "Read only: refuse every write",
};
const BUDGET = { usd: "Dollars", tokens: "Tokens", steps: "Model calls", tool_calls: "Tool calls", seconds: "Seconds" };
const BLANK = {
  description: "",
  instructions: "",
  model: "",
  approval: "declared",
  tools: [],
  skills: [],
  memory: false,
  budget: null,
};
const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const without = (names, others) => names.filter((name) => !others.includes(name));

/** The part of an agent that is saved. */
export const settingsOf = (agent) => Object.fromEntries(Object.keys(BLANK).map((name) => [name, agent[name]]));

export function budgetText(budget) {
  const set = Object.keys(BUDGET).filter((name) => (budget?.[name] ?? null) !== null);
  return set.map((name) => `${BUDGET[name]}: ${budget[name]}`).join(", ") || "No limit of its own";
}

/** The form that saves `agent`, or a new agent if that is null. */
export function agentForm(agent, catalog, onSaved) {
  let base = agent ?? { ...BLANK, version: 0 };
  const fields = h(".stack", settingFields(base, catalog));
  const nameInput = h("input", { name: "name", required: true, autocomplete: "off", "data-focus": true });
  const nameField = field("Name", nameInput, "Letters, digits, hyphens and underscores, with no spaces.");

  async function save(data) {
    const name = agent?.name ?? checkedName(nameInput);
    const mine = settingsFrom(data, base);
    let saved;
    try {
      saved = await put(path`/agents/${name}`, { ...mine, replaces: base.version });
    } catch (error) {
      if (error.status !== 409) throw error;
      throw agent ? await takeInNewest(mine) : new FormError(error.message, { control: nameInput });
    }
    toast(`Saved version ${saved.version} of ${name}.`);
    onSaved(saved);
  }

  /** Brings what someone else has saved into the form, and returns the error that says so. */
  async function takeInNewest(mine) {
    const [[newest], offered] = await Promise.all([all(path`/agents/${agent.name}/versions`), get("/catalog")]);
    const who = newest.by || "Someone";
    const before = base;
    base = { ...newest.agent, version: newest.removed ? 0 : newest.agent.version };
    fill(fields, settingFields(merged(before, mine, base), offered));
    if (newest.removed)
      return new FormError(`${who} deleted this agent while you were editing. Save again to bring it back.`);
    const message =
      `${who} saved version ${base.version} while you were editing, so yours was not saved. ` +
      "The form now has their changes as well as yours, and yours where you both changed a field. Check it, and save again.";
    return new FormError(message, { details: changes(before, base) });
  }
  return form([!agent && h(".card", nameField), fields], h("button.primary", "Save"), save);
}

function checkedName(input) {
  const name = input.value.trim();
  if (/^[A-Za-z_][\w-]{0,63}$/.test(name)) return name;
  const example = name
    .normalize("NFD")
    .replace(/\p{M}/gu, "")
    .match(/[A-Za-z]\w*/g)
    ?.join("-")
    .slice(0, 64);
  const rule = "Use up to 64 of the letters A to Z, digits, hyphens and underscores, and start with a letter";
  throw new FormError(`The name “${name}” cannot be used. ${rule}, as in “${example ?? "front-desk"}”.`, {
    control: input,
  });
}

/** The settings in the form. Whatever the person has not changed is exactly as it is in `base`. */
function settingsFrom(data, base) {
  const amounts = Object.keys(BUDGET).map((name) => [name, data.get(name) === "" ? null : Number(data.get(name))]);
  const chosen = (name) =>
    [...new Set([...base[name], ...data.getAll(name)])].filter((each) => data.getAll(name).includes(each));
  // A browser changes the line ends of what it shows in a field.
  const flat = (text) => text.replace(/[\r\n]/g, "");
  const lines = (text) => text.replace(/\r\n?/g, "\n");
  return {
    description: data.get("description") === flat(base.description) ? base.description : data.get("description"),
    instructions:
      lines(data.get("instructions")) === lines(base.instructions)
        ? base.instructions
        : lines(data.get("instructions")),
    model: data.get("model"),
    approval: data.get("approval"),
    tools: chosen("tools"),
    skills: chosen("skills"),
    memory: data.has("memory"),
    budget: amounts.some(([, value]) => value !== null) ? Object.fromEntries(amounts) : null,
  };
}

/** `theirs`, with the changes from `base` to `mine` made to it. */
function merged(base, mine, theirs) {
  const pick = (read) => (same(read(mine), read(base)) ? read(theirs) : read(mine));
  const result = Object.fromEntries(Object.keys(BLANK).map((name) => [name, pick((each) => each[name])]));
  for (const name of ["tools", "skills"]) {
    const dropped = without(base[name], mine[name]);
    result[name] = [...new Set([...without(theirs[name], dropped), ...without(mine[name], base[name])])];
  }
  result.budget = Object.fromEntries(
    Object.keys(BUDGET).map((name) => [name, pick((each) => each.budget?.[name] ?? null)]),
  );
  return result;
}

function settingFields(agent, catalog) {
  const models = new Set([...catalog.models, agent.model].filter(Boolean));
  const memory = h(
    "label.choice",
    h("input", { type: "checkbox", name: "memory", checked: agent.memory }),
    h(
      ".grow",
      "Remember across threads",
      h("small.about", "It recalls what each person has told it, and their facts under Memory."),
    ),
  );
  const amounts = Object.keys(BUDGET).map((name) => amountField(name, agent.budget?.[name]));
  return [
    h(
      ".card",
      field("Description", h("input", { name: "description", maxlength: 1000, value: agent.description })),
      field("Instructions", h("textarea", { name: "instructions", rows: 7, value: agent.instructions })),
      h(
        ".columns",
        field("Model", select({ name: "model", required: true, value: agent.model }, [...models])),
        field("Ask for approval", select({ name: "approval", value: agent.approval }, Object.entries(MODES))),
      ),
      memory,
    ),
    h(".card", checkboxes("Tools", "tools", catalog.tools, agent.tools)),
    h(".card", checkboxes("Skills", "skills", catalog.skills, agent.skills)),
    h(".card", h("fieldset", h("legend", "Budget of a run"), h(".columns.narrow", amounts))),
  ];
}

function amountField(name, value) {
  const step = name === "usd" || name === "seconds" ? "any" : 1;
  const placeholder = name === "steps" ? "50" : "No limit";
  return field(BUDGET[name], h("input", { type: "number", name, min: 0, max: 1e9, step, value, placeholder }));
}

function checkboxes(legend, name, offered, chosen) {
  const missing = without(
    chosen,
    offered.map((each) => each.name),
  );
  const gone = missing.map((each) => ({ name: each, description: "No longer offered. Untick it to save." }));
  const checkbox = (each) =>
    h(
      "label.choice",
      h("input", { type: "checkbox", name, value: each.name, checked: chosen.includes(each.name) }),
      h(
        ".grow",
        h("code", each.name),
        " ",
        each.effect && each.effect !== "read" && badge("", "Writes"),
        h("small.about.clip", { title: each.description }, each.description),
      ),
    );
  const boxes = [...offered, ...gone].map(checkbox);
  return h(
    "fieldset",
    h("legend", legend),
    boxes.length ? h(".columns.halves", boxes) : h("small", `There are no ${name} to choose from.`),
  );
}

/** A list of what differs between two versions. */
export function changes(before, after) {
  const fromTo = (label, read) =>
    read(before) !== read(after) && `${label}: from “${read(before)}” to “${read(after)}”`;
  const names = (label, list) => list.length > 0 && `${label}: ${list.join(", ")}`;
  const found = [
    fromTo("Description", (each) => each.description),
    fromTo("Model", (each) => each.model),
    fromTo("Ask for approval", (each) => MODES[each.approval]),
    fromTo("Budget", (each) => budgetText(each.budget)),
    before.memory !== after.memory && `Memory: turned ${after.memory ? "on" : "off"}`,
    names("Tools added", without(after.tools, before.tools)),
    names("Tools removed", without(before.tools, after.tools)),
    names("Skills added", without(after.skills, before.skills)),
    names("Skills removed", without(before.skills, after.skills)),
    before.instructions !== after.instructions &&
      fold(
        "Instructions changed",
        h("small", "From"),
        code(before.instructions),
        h("small", "To"),
        code(after.instructions),
      ),
  ].filter(Boolean);
  return found.length
    ? h(
        "ul.changes",
        found.map((each) => h("li", each)),
      )
    : h("p.muted", "The settings are the same.");
}
